"""The probe's checks of what replay will be given: a user's sampler, goals, and a data set."""

from collections.abc import Mapping
from typing import NamedTuple

from repertory.core import user_code
from repertory.core.algorithms.base import Algorithm
from repertory.core.data.columns import Fields
from repertory.core.data.policy_spaces import ACTING, CENTRAL
from repertory.core.datasets.reading import DataSet
from repertory.core.errors import ConfigError
from repertory.core.replay.batches import Transitions
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config
from repertory.core.settings.data import OfflineSettings
from repertory.core.settings.replay import SAMPLERS

# A launch checks so much of a data set. Replay checks every episode as it reads it.
_CHECKED_EPISODES = 2000
_CHECKED_BYTES = 1 << 28


class DataSize(NamedTuple):
    """The size of a data set. Its `rows` are its steps, and a closing row for each of their segments."""

    episodes: int
    steps: int
    rows: int


def check_replay(config: Config, policy: str, algorithm: Algorithm) -> None:
    """Refuses a policy whose table could not be built, or would have nothing to serve."""
    entry = config.entry(policy)
    if entry.replay.sampler not in SAMPLERS:
        custom_sampler = user_code.resolve(entry.replay.sampler, "replay.sampler")
        user_code.require_takes(custom_sampler, "replay.sampler", "the capacity", "a random generator")
    if entry.frozen:
        return
    if isinstance(entry.settings, OfflineSettings) and not config.data.source:
        name = user_code.name_of(entry.settings.algorithm)
        raise ConfigError(f"{name} learns from recorded episodes, so it needs data.source", "data.source")
    if entry.replay.her and algorithm.wants.replayed:
        _check_goals(config, algorithm)


def _check_goals(config: Config, algorithm: Algorithm) -> None:
    from repertory.core.envs.goals import GoalFunctions

    obstacles = {
        "relabels single transitions, so it cannot serve a recurrent model or a layout of your own": (
            not isinstance(algorithm.wants, Transitions)
        ),
        "computes the rewards again, which would undo policy.on_episode": algorithm.settings.on_episode,
        "needs the environment, for its compute_reward": not config.env.given,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        raise ConfigError(f"replay.her {obstacle}", "replay.her")
    GoalFunctions(config.env, algorithm.spaces, Seeds(config.seed).child("goals")).close()


def check_data(
    config: Config, data_set: DataSet, algorithms: Mapping[str, Algorithm], steps: Mapping[str, Fields]
) -> DataSize:
    """Refuses a data set that the policy in training cannot learn from, and returns its size."""
    trained = [name for name in algorithms if not config.entry(name).frozen]
    if len(trained) != 1 or (config.data.offline and len(algorithms) > 1):
        raise ConfigError(
            f"data.source serves one policy, but there are {', '.join(algorithms)}", "data.source"
        )
    algorithm = algorithms[trained[0]]
    name = user_code.name_of(algorithm.settings.algorithm)
    if not algorithm.wants.replayed:
        message = f"{name} trains only on fresh steps, so it cannot use data.source"
        raise ConfigError(
            f"{message}; train bc on the data, and start from that with learner.load", "data.source"
        )
    own = [*(algorithm.choice.keys() - {"action"}), *algorithm.settings.keep_outputs]
    if lacking := sorted(own) or sorted(algorithm.spaces.seen.keys() & {ACTING, CENTRAL}):
        raise ConfigError(
            f"{name} stores {', '.join(lacking)}, which a data set does not have", "data.source"
        )

    rows, unchecked = data_set.steps + data_set.episodes, _CHECKED_BYTES
    numbers = range(min(data_set.episodes, _CHECKED_EPISODES))
    for fragment in data_set.fragments(numbers, algorithm, steps[trained[0]], reward_clip=None):
        rows += int(fragment["mark"][:-1].astype(bool).sum())  # Each flag inside an episode adds a row.
        unchecked -= sum(column.nbytes for column in fragment.values())
        if unchecked < 0:
            break
    return DataSize(data_set.episodes, data_set.steps, rows)
