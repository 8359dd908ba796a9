"""`repertory.evaluate`, which scores a policy and compares it with others, and `record`, which logs it."""

import contextlib
import inspect
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import is_env_instance, with_objects
from repertory.core.checkpoints.loading import LoadedCheckpoint, find_checkpoint
from repertory.core.checkpoints.scoring import Episodes, Player, named
from repertory.core.config.load import load_config
from repertory.core.config.raw_values import apply_overrides, as_mapping
from repertory.core.datasets.writing import DataSetWriter
from repertory.core.errors import UsageError
from repertory.core.playing.confidence import paired_difference
from repertory.core.playing.user_policy import Policy
from repertory.core.playing.video import VideoWriter
from repertory.core.settings.actors import is_script
from repertory.core.settings.config import Config

_NO_ARGUMENTS: dict[str, Any] = {
    "env.kwargs": None,
    "env.evaluation_kwargs": None,
    "env.variants": [],
    "env.curriculum": [],
}


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 10,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    video: str | os.PathLike[str] | None = None,
    model: Any = None,
    *,
    baselines: Any = (),
    overrides: Mapping[str, Any] | None = None,
    algorithm: Any = None,
    sample: bool = False,
    against: Any = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Scores a policy on whole episodes in your own process, and compares it with any baselines.

    The episodes depend only on `seed` or `seeds`, so two calls with the same play the very same ones.

    Args:
        policy: A checkpoint or a run directory, a policy from `load_policy`, `"random"`, or a function from
            an observation to an action. The function may also take `mask` and `agent`, and is given one
            episode after another.
        env: A Gymnasium id, a function or class that makes an environment, or an environment, which is
            copied. By default it is the one that the policy, or else a baseline, was trained on. It gets that
            run's wrappers, and its `env.kwargs` unless it takes no arguments.
        episodes: How many episodes to play, unless `seeds` lists them.
        seed: The seed from which those of the episodes follow, and that of any random actions.
        seeds: The seed of each episode.
        video: A folder in which to write each of the policy's episodes, as `episode-N.mp4`.
        model: The `model` that `train` was given, if it cannot be imported by its name.
        baselines: Other policies to play the same episodes, in any form that `policy` takes. Give one, a
            list, or a dict of them by name.
        overrides: Values that replace the run's settings, by dotted key, such as `{"env.kwargs.size": 9}`.
        algorithm: The `algorithm` that `train` was given, if it cannot be imported by its name.
        sample: Whether trained policies draw their actions as a collector would, rather than greedily.
        against: An opponent to play matches with, from each side in turn: a path, `"random"` or a function.
        trust: Whether a checkpoint outside its run directory may import the modules that it names.

    Returns:
        What `repertory evaluate --json` prints: `mean_return`, its 95% `interval`, the episodes' `returns`,
            `lengths` and `seeds`, and the mean of each measure under `measures`. Episode `i` began with
            `reset(seed=seeds[i])`. Matches add `wins`, `draws` and `losses`. Under `baselines`, each has the
            same keys, and also `difference`, which is the policy's mean return less its own, and that
            number's paired 95% `difference_interval`.

    Raises:
        CheckpointError: A checkpoint is missing or damaged, or it needs `trust`.
        ConfigError: The environment or the model cannot be built, or they do not fit each other.
        ValueError: There are no episodes, a seed is negative, or no environment is known.

    Example:
        ```python
        result = repertory.evaluate("runs/my-run", episodes=100, baselines={"rule": my_rule})
        low, high = result["baselines"]["rule"]["difference_interval"]
        print("better" if low > 0 else "not shown to be better")
        ```
    """
    if seeds is not None:
        seeds = [operator.index(each) for each in seeds]
        episodes = len(seeds)
    if episodes < 1 or min([seed, *(seeds or ())]) < 0:
        raise UsageError("there must be at least 1 episode, and no seed may be negative")

    objects = with_objects({}, env=None, model=model, algorithm=algorithm)
    settings = with_objects(_for_env(env) | dict(overrides or {}), env=env, model=None, algorithm=None)
    with CallerState().protected(computing=True):
        ours = _player(policy, objects, settings, trust=trust)
        others = _baselines(baselines, objects, settings, trust=trust)
        config = _with_given_kwargs(_config([ours, *others.values()], settings), settings)
        opponents = (
            None if against is None else [os.fspath(against) if isinstance(against, Path) else against]
        )
        played = Episodes(config, episodes, seed, seeds, sample=sample, against=opponents, trust=trust)
        return compare(played, ours, others, video)


def record(
    policy: str,
    out: Path,
    *,
    episodes: int,
    seed: int,
    overrides: Mapping[str, Any],
    sample: bool,
    trust: bool,
) -> dict[str, Any]:
    """Plays episodes as `evaluate` does, and writes them to `out` as a Minari data set.

    The episodes that have finished are kept, whatever ends it. It returns what `evaluate` does, with the
    numbers of `episodes` and `steps` that were written.
    """
    writer = DataSetWriter(out, {"algorithm_name": next(iter(named([policy])))})
    with CallerState().protected(computing=True):
        ours = _player(policy, {}, overrides, trust=trust)
        config = _with_given_kwargs(_config([ours], overrides), overrides)
        played = Episodes(config, episodes, seed, sample=sample, against=[], trust=trust)
        try:
            summary = played.play(ours, steps_log=writer).summary()
        finally:
            writer.flush()
    if not writer.episodes:
        raise UsageError("no agent finished a step, so nothing was written; raise evaluator.max_steps")
    return summary | {"episodes": writer.episodes, "steps": writer.steps}


def compare(
    episodes: Episodes, ours: Player, baselines: Mapping[str, Player], video: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """Plays the episodes with each policy, and returns what `evaluate` does."""
    with contextlib.ExitStack() as stack:
        writer = None
        if video is not None:
            folder = Path(video).expanduser()
            writer = VideoWriter(lambda episode: folder / f"episode-{episode}.mp4")
            stack.enter_context(contextlib.closing(writer))
        result = episodes.play(ours, writer).summary()
    for name, baseline in baselines.items():
        theirs = episodes.play(baseline).summary()
        difference, interval = paired_difference(result["returns"], theirs["returns"], result["seeds"])
        theirs |= {"difference": difference, "difference_interval": interval}
        result.setdefault("baselines", {})[name] = theirs
    return result


def _for_env(env: Any) -> dict[str, Any]:
    """Returns the overrides that keep a run's arguments from an environment which takes none."""
    if env is None or isinstance(env, str):
        return {}
    takes_none = is_env_instance(env) or (inspect.isfunction(env) and not inspect.signature(env).parameters)
    return _NO_ARGUMENTS | {"env.stage": 0} if takes_none else {}


def _player(policy: Any, objects: Mapping[str, Any], settings: Mapping[str, Any], *, trust: bool) -> Player:
    """Returns a script as it is, and for anything else its checkpoint, with the environment's settings."""
    if isinstance(policy, Policy):
        loaded: LoadedCheckpoint = policy._checkpoint
        if len(policy._members) < len(loaded.checkpoint.policies):
            raise UsageError(
                "this policy plays only some of the agents; evaluate its whole run, whose measures have"
                " return/<policy> for each policy"
            )
        return loaded.with_overrides(settings)
    if _is_path(policy):
        return LoadedCheckpoint(policy, {**objects, **settings}, trust=trust, with_env=True)
    if not is_script(policy):
        raise UsageError(
            f'a policy should be a path, a loaded policy, "random" or a function, not {policy!r:.60}'
        )
    script: Player = policy
    return script


def _baselines(
    given: Any, objects: Mapping[str, Any], settings: Mapping[str, Any], *, trust: bool
) -> dict[str, Player]:
    def player(baseline: Any) -> Player:
        return _player(baseline, _needed(objects, baseline), settings, trust=trust)

    if isinstance(given, Mapping):
        return {str(name): player(each) for name, each in given.items()}
    return named([player(each) for each in (given if isinstance(given, list | tuple) else [given])])


def _needed(objects: Mapping[str, Any], baseline: Any) -> dict[str, Any]:
    """Returns the `model` and the `algorithm`, if the baseline is a checkpoint that had its own as well."""
    if not (objects and _is_path(baseline)):
        return {}
    saved = find_checkpoint(Path(baseline).expanduser()).config["policy"]
    own = {
        "policy.model.factory": saved["model"].get("factory"),
        "policy.algorithm": ":" in saved["algorithm"],
    }
    return {key: value for key, value in objects.items() if own[key]}


def _is_path(policy: Any) -> bool:
    if isinstance(policy, str):
        return Path(policy).exists() or not is_script(policy)
    return isinstance(policy, os.PathLike)


def _with_given_kwargs(config: Config, settings: Mapping[str, Any]) -> Config:
    """Lets an override of `env.kwargs` win over the stage, the variants and the saved `evaluation_kwargs`."""
    given: dict[str, Any] = {}
    apply_overrides(given, settings, origins={})
    env, given_env = config.env, as_mapping(given.get("env"))
    names = as_mapping(given_env.get("kwargs")).keys() - as_mapping(given_env.get("evaluation_kwargs")).keys()
    layers = [env.present_stage.kwargs, env.evaluation_kwargs, *env.variants]
    winners = {name: env.kwargs[name] for name in names if any(name in layer for layer in layers)}
    env = env.model_copy(update={"evaluation_kwargs": env.evaluation_kwargs | winners})
    return config.model_copy(update={"env": env})


def _config(players: Sequence[Player], settings: Mapping[str, Any]) -> Config:
    """Returns the config of the first checkpoint among the players, or else one of just the settings."""
    for player in players:
        if isinstance(player, LoadedCheckpoint):
            return player.config
    if not any(key.partition(".")[0] == "env" for key in settings):
        raise UsageError("a function or random needs an environment: pass env=, or env.id=ID to the command")
    return load_config({"policy": {"algorithm": "dqn"}}, settings).config  # No network is built for it.
