"""Writes data sets with Minari's own library, and none of ours."""

from pathlib import Path

import minari
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage


def write(folder, observation_space, action_space, episodes):
    """Each episode is a dict of `EpisodeBuffer`'s arguments. Without flags, its last step is truncated."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", observation_space, action_space)
    storage.update_metadata({"dataset_id": "test-v0", "minari_version": minari.__version__})
    flags = lambda steps: {"terminations": [False] * steps, "truncations": [*[False] * (steps - 1), True]}  # noqa: E731
    storage.update_episodes(EpisodeBuffer(**flags(len(each["rewards"])) | each) for each in episodes)
    return folder


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def played(env, choose, episodes):
    """The episodes of a plain loop, in which `choose` takes the observation and `info`."""
    for seed in range(episodes):
        shown, actions, outcomes = [env.reset(seed=seed)], [], []
        while not (outcomes and any(outcomes[-1][1:])):
            actions.append(choose(*shown[-1]))
            observation, *outcome, info = env.step(actions[-1])
            shown.append((observation, info))
            outcomes.append(outcome)
        observations, infos = zip(*shown, strict=True)
        yield dict(
            zip(
                ("rewards", "terminations", "truncations"),
                map(list, zip(*outcomes, strict=True)),
                strict=True,
            )
        ) | {
            "observations": stacked(env.observation_space, observations),
            "actions": stacked(env.action_space, actions),
            "infos": {key: np.array([info[key] for info in infos]) for key in infos[0]},
        }


def record(folder, env, choose, episodes):
    return write(folder, env.observation_space, env.action_space, list(played(env, choose, episodes)))
