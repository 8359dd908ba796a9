"""Finds what the plan should warn of: masks that would not hold, and wrappers that make a score mislead."""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorWrapper

from repertory.core.data.masks import INFO_KEYS, MASK_METHOD
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import MASK
from repertory.core.envs import atari, mask_detection, wrappers
from repertory.core.envs.adapters.game import SOLE_AGENT, Game, SingleAgentGame
from repertory.core.envs.adapters.gymnasium_vector import declared_mode
from repertory.core.envs.adapters.mask_method import find_mask_method
from repertory.core.envs.adapters.multi_agent_arrays import has_arrays
from repertory.core.errors import Concern
from repertory.core.seeds import Seeds

_KEY = "env.wrappers"
_MASK_ADVICE = f"give the mask as {MASK}, at the top of the observation or of each agent's info"

# The limits of a trial episode, which is played to see what wrappers do to observations and rewards.
_MOST_STEPS = 200
_MOST_SECONDS = 0.5
_COMPARED_STEPS = 4  # Only these first steps keep their observations, and are repeated.

_Steps: TypeAlias = list[tuple[Any, Any]]  # the observation and the reward of each step


def find_concerns(env: Any, agents: Mapping[str, Spaces]) -> tuple[Concern, ...]:
    """Returns all the concerns about an environment. It may play it, and take wrappers out of it."""
    found = [*_mask_concerns(env, agents), *_observation_statistics(env), *_reward_statistics(env)]
    if isinstance(env, VectorEnv) and not declared_mode(env):
        text = (
            "the vector environment does not say how it resets, so the step after an ending is taken to only"
        )
        advice = (
            'if it resets within the last step, set metadata["autoreset_mode"], and give info["final_obs"]'
        )
        found.append(Concern("env", f"{text} reset it, and is dropped; {advice}"))
    if atari.ends_at_lives(env):
        text = "a lost life would end the game, and cut its score; give episodic_life in env.kwargs"
        found.append(Concern("env", f"{text}, or return single environments or a SyncVectorEnv", fatal=True))
    if not any(concern.fatal for concern in found):
        for scored in _with_first_member(wrappers.unnormalized(env)):
            found += _score_concerns(scored, agents)
    return tuple(found)


def _with_first_member(env: Any) -> list[Any]:
    """Returns the environment, and the first one inside it if it is a `SyncVectorEnv`."""
    return [env, *wrappers.members(env)[:1]]


def _all_layers(env: Any) -> list[Any]:
    """Returns the layers of an environment, then those of its first member."""
    return list(itertools.chain.from_iterable(map(wrappers.layers, _with_first_member(env))))


def _class_names(layers: list[Any]) -> str:
    return " or ".join(type(layer).__name__ for layer in layers)


def _mask_concerns(env: Any, agents: Mapping[str, Spaces]) -> Iterator[Concern]:
    """Yields concerns about masks that may be about the wrong actions, or would not be obeyed."""
    any_masked = any(spaces.mask for spaces in agents.values())
    if any_masked:
        outside = itertools.takewhile(lambda layer: not hasattr(type(layer), MASK_METHOD), _all_layers(env))
        action_wrappers = [
            layer for layer in outside if isinstance(layer, gymnasium.ActionWrapper | VectorActionWrapper)
        ]
        if action_wrappers:
            text = f"{_class_names(action_wrappers)} changes actions; the mask must flag the choices"
            yield Concern(_KEY, f"{text} that go into it, not those that come out")

    unmasked = next((spaces for spaces in agents.values() if not spaces.mask), None)
    if unmasked is None:
        return
    if not unmasked.action.groups:
        if unmasked.observation.mask:
            yield Concern("env", f"{unmasked.action} has no choices, so {MASK} is only an input")
        return
    nested_masks = [leaf for leaf in unmasked.observation.leaves() if set(INFO_KEYS) & set(leaf.path)]
    if nested_masks:
        name = nested_masks[0].name
        text = f"{name} would not be obeyed; {_MASK_ADVICE}, or rename it if it is only an input"
        yield Concern("env", text, fatal=True)
    elif not any_masked and (concern := _mask_out_of_reach(env)):
        yield concern


def _mask_out_of_reach(env: Any) -> Concern | None:
    """Looks for signs that an environment in which no mask was found does have one."""
    layers = _all_layers(env)
    if find_mask_method(env):
        return Concern("env", f"{MASK_METHOD}() cannot be obeyed here; {_MASK_ADVICE}", fatal=True)
    if any(_observes_mask(layer) for layer in layers):
        text = f"a wrapper takes {MASK} out of the observation, so no mask holds; leave it there"
        return Concern(_KEY, f"{text}, or move it to info")
    for layer, name in itertools.product(layers, INFO_KEYS):
        if hasattr(type(layer), name):
            text = f"{type(layer).__name__}.{name} is not used, so no mask holds"
            return Concern("env", f"{text}; {_MASK_ADVICE}")
    if _holds_mask(mask_detection.first_turn(env).infos):
        return Concern("env", f"a mask deep in info is not used, so none holds; {_MASK_ADVICE}")
    return None


def _observes_mask(layer: Any) -> bool:
    space = getattr(layer, "observation_space", None)
    return isinstance(space, gymnasium.spaces.Dict) and MASK in space.spaces


def _holds_mask(info: Any, depth: int = 4) -> bool:
    """Whether nested dicts have a mask anywhere in their first `depth` levels."""
    if not depth or not isinstance(info, Mapping):
        return False
    for key, part in info.items():
        if (key in INFO_KEYS and part is not None) or _holds_mask(part, depth - 1):
            return True
    return False


def _layers_keeping(env: Any, statistics: str) -> list[Any]:
    return [layer for layer in _all_layers(env) if statistics in wrappers.own_attributes(layer)]


def _kept_out_of_reach(env: Any, statistics: str) -> bool:
    """Whether a wrapper inside an `AsyncVectorEnv`, and so in another process, keeps these statistics."""
    return not wrappers.members(env) and wrappers.members_have(env, statistics)


def _observation_statistics(env: Any) -> Iterator[Concern]:
    """Yields a concern if a wrapper keeps running statistics of observations, which no checkpoint holds."""
    normalizers = _layers_keeping(env, wrappers.OBSERVATION_STATISTICS)
    updating = [layer for layer in normalizers if getattr(layer, "update_running_mean", True)]
    if updating:
        name = _class_names(updating)
    elif _kept_out_of_reach(env, wrappers.OBSERVATION_STATISTICS):
        name = "a wrapper inside the vector environment"
    else:
        return
    text = f"{name} keeps statistics that are not saved, so a loaded policy would not reach its score"
    yield Concern(_KEY, f"{text}; use policy.normalize_observations instead", fatal=True)


def _reward_statistics(env: Any) -> Iterator[Concern]:
    """Yields a concern if a wrapper normalises rewards. It refuses the run if scoring cannot take it out."""
    advice = "policy.normalize_rewards does that for all environments at once, and is saved"
    normalizers = _layers_keeping(env, wrappers.REWARD_STATISTICS)
    if _kept_out_of_reach(env, wrappers.REWARD_STATISTICS):
        text = "a wrapper inside the vector environment scales rewards, and so the score"
        yield Concern(_KEY, f"{text}; {advice}", fatal=True)
    elif normalizers:
        text = f"{_class_names(normalizers[:1])} scales the rewards of training only, and scores leave it out"
        yield Concern(_KEY, f"{text}; {advice}")


def _score_concerns(env: Any, agents: Mapping[str, Spaces]) -> Iterator[Concern]:
    """Yields concerns about wrappers that change the rewards of a score, or remember earlier episodes.

    Gymnasium's wrappers are known by their classes. What a custom one does is found by playing an episode.
    """
    layers = [layer for layer in wrappers.layers(env) if isinstance(layer, gymnasium.Wrapper | VectorWrapper)]
    custom = [
        layer for layer in layers if not type(layer).__module__.startswith(("gymnasium.", "repertory."))
    ]
    changing_rewards = [layer for layer in layers if wrappers.changes_rewards(layer)]
    if custom and not isinstance(env, Game) and not has_arrays(env):
        with contextlib.suppress(Exception):  # A collector will meet the same error, and report it.
            bare, wrapped = _play_trial(env, agents, _MOST_STEPS)
            bare_again, wrapped_again = _play_trial(env, agents, _COMPARED_STEPS)
            bare_repeats = data_equivalence(bare[:_COMPARED_STEPS], bare_again[:_COMPARED_STEPS])
            if bare_repeats and not data_equivalence(wrapped[:_COMPARED_STEPS], wrapped_again):
                yield Concern(
                    _KEY,
                    f"{_class_names(custom)} gives other observations or rewards when an episode is repeated."
                    " What a wrapper remembers is not saved, so a loaded policy may not reach its score;"
                    " policy.normalize_observations and policy.normalize_rewards are saved",
                )
            if not changing_rewards and not np.isclose(_total_reward(bare), _total_reward(wrapped)):
                changing_rewards = custom
    if changing_rewards:
        yield Concern(
            _KEY,
            f"scores are of the rewards that the wrapper {_class_names(changing_rewards)} gives, not of the"
            " environment's own; policy.reward_clip and policy.on_episode change rewards for learning only",
        )


def _total_reward(steps: _Steps) -> float:
    return sum(float(np.sum(reward)) for _, reward in steps)


def _play_trial(env: Any, agents: Mapping[str, Spaces], most_steps: int) -> tuple[_Steps, _Steps]:
    """Plays the start of one fixed episode.

    Returns:
        Its steps as the bare environment gave them, and as they came out of the wrappers.
    """
    Seeds(0).seed_globals(gpus=False)
    episode = _random_episode(env, agents)
    next(episode)  # The steps that a wrapper takes during the reset are not recorded.
    bare = env.unwrapped
    bare_step = bare.step
    bare_steps: _Steps = []
    wrapped_steps: _Steps = []
    deadline = time.monotonic() + _MOST_SECONDS

    def record(steps: _Steps, observation: Any, reward: Any) -> None:
        kept = observation if len(steps) < _COMPARED_STEPS else None
        steps.append(copy.deepcopy((kept, reward)))

    def recording_step(action: Any) -> Any:
        result = bare_step(action)
        observation, reward = result[:2]
        record(bare_steps, observation, reward)
        return result

    bare.step = recording_step
    try:
        for observation, reward in itertools.islice(episode, most_steps):
            record(wrapped_steps, observation, reward)
            if len(wrapped_steps) >= _COMPARED_STEPS and time.monotonic() > deadline:
                break
    finally:
        del bare.step
    return bare_steps, wrapped_steps


def _random_episode(env: Any, agents: Mapping[str, Spaces]) -> Iterator[Any]:
    """Yields once after the reset, then the observation and reward of each random step, up to an ending."""
    if isinstance(env, VectorEnv):
        env.action_space.seed(0)
        yield env.reset(seed=0)
        over = False
        while not over:
            observations, rewards, *endings, _ = env.step(env.action_space.sample())
            over = bool(np.any(endings))
            yield observations, rewards
        return
    game = SingleAgentGame(env)
    rng = np.random.default_rng(0)
    turn = game.reset(0)
    yield turn
    while not turn.over:
        turn = game.step(mask_detection.random_actions(turn, agents, rng))
        yield turn.observations[SOLE_AGENT], turn.rewards[SOLE_AGENT]
