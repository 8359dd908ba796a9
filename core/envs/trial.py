"""What only playing an environment at launch can show: its masks, and what its wrappers do to a score."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv

from core import masks
from core.actions import Actions
from core.envs import wrappers
from core.envs.arrays import has_arrays
from core.envs.games import SOLE_AGENT, Game, Solo, Turn
from core.errors import Concern, ConfigError
from core.masks import ASKED, MASK, MaskReader
from core.seeds import Seeds
from core.spaces import Spaces

_MOST_TURNS = 50
_REPEATED_STEPS = 4


def first_turn(env: Any) -> Turn:
    """After a reset. Of a vector or array environment, only that of its first row."""
    if isinstance(env, Game):
        return env.reset(None)
    result = env.reset()
    observation, info = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    if isinstance(env, VectorEnv) or has_arrays(env):
        observation, info = masks.row_of(observation, 0), masks.row_of(info, 0)
    return Turn({SOLE_AGENT: observation}, {SOLE_AGENT: info}, [SOLE_AGENT])


def _spaces_of(agent: Any, agents: Mapping[str, Spaces]) -> Spaces:
    return agents.get(str(agent)) or next(iter(agents.values()))  # an array's agents are all alike


def _random_moves(turn: Turn, agents: Mapping[str, Spaces], rng: np.random.Generator) -> dict[Any, Any]:
    moves = {}
    for agent in turn.acting:
        spaces, allowed = _spaces_of(agent, agents), None
        if spaces.action.groups:
            reader = MaskReader(spaces.action, bool(spaces.observation.mask), required=False)
            allowed = reader(turn.observations[agent], turn.infos.get(agent))[None]
        actions = Actions(spaces.action)
        moves[agent] = actions.each(actions.random(1, allowed, rng))[0]
    return moves


def _require_fit(spaces: Spaces, mask: Any, where: str, *, sure: bool = False) -> None:
    try:
        masks.flags(spaces.action, mask, f"{where}[{MASK!r}]", sure=sure)
    except ValueError as error:
        raise ConfigError(str(error), "env") from None


def _with_observed_mask(spaces: Spaces) -> Spaces:
    if not (spaces.action.groups and (mask := spaces.observation.mask)):
        return spaces
    highest = {leaf.name: leaf.space.bounds[1] for leaf in mask.leaves()}
    _require_fit(spaces, mask.tree(highest.__getitem__), "observation")
    return spaces if not mask.parts and mask.size == sum(spaces.action.groups) else spaces.with_flags()


def _with_given_mask(spaces: Spaces, observation: Any, info: Any) -> Spaces:
    if spaces.observation.mask and isinstance(observation, Mapping) and MASK in observation:
        _require_fit(spaces, observation[MASK], "observation", sure=True)
    for mask in (given := masks.given_in(info)):
        _require_fit(spaces, mask, "info")
    return spaces.with_flags() if given and not spaces.info else spaces


def with_masks(env: Any, agents: dict[str, Spaces]) -> dict[str, Spaces]:
    """Only playing can show whether `info` has masks: until an agent of each kind has had a turn."""
    found = {spaces: _with_observed_mask(spaces) for spaces in agents.values()}
    unseen, rng = {spaces for spaces in found if spaces.action.groups}, np.random.default_rng(0)
    turn = first_turn(env) if unseen else None
    for _ in range(_MOST_TURNS):
        if turn is None:
            break
        for agent in turn.acting:
            if (kind := _spaces_of(agent, agents)) in unseen:
                unseen.remove(kind)
                found[kind] = _with_given_mask(found[kind], turn.observations[agent], turn.infos.get(agent))
        if not unseen or not isinstance(env, Game):
            break
        turn = env.reset(None) if (turn := env.step(_random_moves(turn, agents, rng))).over else turn
    return {agent: found[spaces] for agent, spaces in agents.items()}


def concerns(env: Any, agents: Mapping[str, Spaces]) -> tuple[Concern, ...]:
    """For the plan: masks that would not hold, and wrappers under which a score misleads."""
    found = [*_unheeded_masks(env, agents), *_statistics(env)]
    return (*found, *(() if found else _reshaping(env, agents)))


def _unheeded_masks(env: Any, agents: Mapping[str, Spaces]) -> Iterator[Concern]:
    unmasked = next((spaces for spaces in agents.values() if not spaces.mask), None)
    if unmasked is None:
        return
    if not unmasked.action.groups:
        if unmasked.observation.mask:
            yield Concern("env", f"{unmasked.action} has no choices, so {MASK} is only an input")
        return
    if deep := next((leaf for leaf in unmasked.observation.leaves() if MASK in leaf.path), None):
        text = f"{deep.name} would not be obeyed; move it to the top of the observation or to info"
        yield Concern("env", f"{text}, or rename it if it is only an input", grave=True)
    elif any(spaces.mask for spaces in agents.values()):
        return
    elif callable(getattr(wrappers.holder(env, ASKED), ASKED, None)):
        text = f"{ASKED}() cannot be obeyed here; give each agent's mask in its info, as {MASK}"
        yield Concern("env", text, grave=True)
    elif any(_shows_mask(layer) for layer in wrappers.layers(env)):
        text = f"a wrapper takes {MASK} out of the observation, so no mask holds; leave it there"
        yield Concern("env.wrappers", f"{text}, or move it to info")


def _shows_mask(layer: Any) -> bool:
    space = getattr(layer, "observation_space", None)
    return isinstance(space, gymnasium.spaces.Dict) and MASK in space.spaces


def _statistics(env: Any) -> Iterator[Concern]:
    """Of wrappers that keep running statistics, which no checkpoint holds."""
    inside = "a wrapper inside the vector environment"
    observing = wrappers.holder(env, wrappers.OBSERVATION_STATISTICS)
    if getattr(observing, "update_running_mean", observing is not None) or wrappers.members_have(
        env, wrappers.OBSERVATION_STATISTICS
    ):
        name = inside if observing is None else type(observing).__name__
        text = f"{name} keeps statistics that are not saved, so a loaded policy would not reach its score"
        yield Concern("env.wrappers", f"{text}; use policy.normalize_observations instead", grave=True)
    advice = "policy.normalize_rewards does that for all environments at once, and is saved"
    if (scaling := wrappers.holder(env, wrappers.REWARD_STATISTICS)) is not None:
        text = f"{type(scaling).__name__} scales the rewards of training only, and scores leave it out"
        yield Concern("env.wrappers", f"{text}; {advice}")
    elif wrappers.members_have(env, wrappers.REWARD_STATISTICS):
        yield Concern("env.wrappers", f"{inside} scales rewards, and so the score; {advice}", grave=True)


def _reshaping(env: Any, agents: Mapping[str, Spaces]) -> Iterator[Concern]:
    layers = [layer for layer in wrappers.layers(env) if isinstance(layer, gymnasium.Wrapper)]
    foreign = [type(layer) for layer in layers if not type(layer).__module__.startswith("gymnasium.")]
    rewarding = [type(layer) for layer in wrappers.layers(env) if wrappers.changes_rewards(layer)]
    if foreign and not isinstance(env, Game | VectorEnv) and not has_arrays(env):
        with contextlib.suppress(Exception):  # a collector will meet it too, and report it
            (bare, shown), (bare_again, shown_again) = _played(env, agents), _played(env, agents)
            if data_equivalence(bare, bare_again) and not data_equivalence(shown, shown_again):
                text = f"{_names(foreign)} gives other observations or rewards when an episode is repeated"
                yield Concern(
                    "env.wrappers",
                    f"{text}. What a wrapper remembers is not saved, so a loaded policy may not reach its"
                    " score; policy.normalize_observations and policy.normalize_rewards are saved",
                )
            own, given = (sum(float(reward) for _, reward in steps) for steps in (bare, shown))
            if not np.isclose(own, given):
                rewarding = rewarding or foreign
    if rewarding:
        yield Concern(
            "env.wrappers",
            f"scores are of the rewards that the wrapper {_names(rewarding)} gives, not of the environment's"
            " own; policy.reward_clip and policy.on_episode change rewards for learning only",
        )


def _names(kinds: list[type]) -> str:
    return " or ".join(kind.__name__ for kind in kinds)


def _played(env: Any, agents: Mapping[str, Spaces]) -> tuple[list[Any], list[Any]]:
    """The start of one fixed episode, as observations and rewards: beneath the wrappers, and above them."""
    bare, game, rng = env.unwrapped, Solo(env), np.random.default_rng(0)
    below, step = list[Any](), bare.step

    def recording(action: Any) -> Any:
        result = step(action)
        below.append(copy.deepcopy(tuple(result[:2])))
        return result

    Seeds(0).seed_globals()
    turn, above = game.reset(0), list[Any]()
    bare.step = recording
    try:
        while len(above) < _REPEATED_STEPS and not turn.over:
            turn = game.step(_random_moves(turn, agents, rng))
            above.append(copy.deepcopy((turn.observations[SOLE_AGENT], turn.rewards[SOLE_AGENT])))
    finally:
        del bare.step
    return below, above
