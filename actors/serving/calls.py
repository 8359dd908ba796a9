"""Turns a request's body into a `Call`, whose values have been checked and are in the pipeline's form."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from repertory.actors.serving.encodings import Encoding, Refusal
from repertory.actors.serving.schema import LARGEST, Schema
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import ACTING, CENTRAL, FLAGS, Spaces
from repertory.core.data.spaces import MASK, Space
from repertory.native import TERMINATED, TRUNCATED

_UNBOUNDED = 1e9  # One observation of 1e12 has been seen to turn SAC's weights into NaN.

Answer = dict[str, Any] | Refusal


@dataclass(eq=False, slots=True)
class Call:
    """One request to start an episode, to act, to report a reward, or to end an episode.

    Attributes:
        body: The request as it came, in one of the types of `Schema.requests`.
        fingerprint: A number that a repeat of the request has too.
        seen: What each agent observes, as one row of each column of its `Spaces.seen`.
        acting: The agents for which it asks an action.
        rewards: What each agent has earned since the episode's last request.
        own_actions: The actions that the client chose itself, as `ActionLayout.chosen` gives them.
        ends: For each agent that leaves here, `TERMINATED` or `TRUNCATED`.
        measures: The numbers in the `info` of an episode's end, as means over the agents.
        future: Where the HTTP server waits for the answer.
    """

    kind: str
    body: Any
    fingerprint: int
    seen: dict[str, Columns] = field(default_factory=dict)
    acting: list[str] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    own_actions: dict[str, Array] = field(default_factory=dict)
    ends: dict[str, int] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    future: "asyncio.Future[Answer]" = field(init=False)


class _AgentReader:
    """Checks and converts the values of the agents that have certain spaces."""

    def __init__(self, spaces: Spaces, *, bounded: bool) -> None:
        boxes = [leaf for leaf in spaces.observation.leaves() if bounded and leaf.space.kind == "Box"]
        self._bounds = {leaf: tuple(map(_bound_for_training, leaf.space.bounds)) for leaf in boxes}
        self._spaces = spaces
        self._actions = ActionLayout(spaces.action)
        self._mask, self._needs_mask = spaces.mask, spaces.mask_in_info
        self._row = spaces.blank(1)
        self._row.pop(CENTRAL, None)
        self._row.pop(ACTING, None)
        self._writers = spaces.writers(self._row, final=True)
        self._kept = [
            leaf
            for leaf in (spaces.info.leaves("info") if spaces.info else ())
            if leaf.name in self._row and leaf.name != FLAGS
        ]

    def seen(
        self, observation: Any, mask: Any, info: Mapping[str, Any], suffix: str, *, acts: bool
    ) -> Columns:
        """Returns an agent's row of each column. `suffix` is what the names of its fields end in."""
        spaces = self._spaces
        if mask is None and acts and self._needs_mask:
            raise Refusal(
                422, f"mask{suffix}", "it is missing; this policy must be told which choices are allowed"
            )
        if mask is not None and self._mask != FLAGS:
            problem = (
                "the observation has one already"
                if spaces.mask
                else "this policy takes none; see env.external.mask"
            )
            raise Refusal(422, f"mask{suffix}", problem)
        shown = {} if mask is None else {MASK: np.array(mask, np.bool_)}
        for _, (key,), space in self._kept:
            value = info.get(str(key))
            if isinstance(value, str) or (value is not None and np.size(value) != space.size):
                raise Refusal(422, f"info{suffix}.{key}", f"it should have {space.size} number(s)")
            if value is not None:
                shown[str(key)] = np.reshape(value, space.shape)
        try:
            observation = _arrays(spaces.observation, observation)
            for writer in self._writers:
                writer.write(observation, 0, shown)
        except ValueError as error:
            raise Refusal(422, f"observation{suffix}", str(error)) from None
        for (name, path, _), (low, high) in self._bounds.items():
            values = self._row[name][0]
            if (outside := (values < low) | (values > high)).any():
                place = np.unravel_index(outside.argmax(), outside.shape)
                keys = "".join(
                    f"[{key}]" if isinstance(key, int) else f".{key}" for key in (*path, *map(int, place))
                )
                problem = f"it is {values[place]:g}, outside its space's {low[place]:g} to {high[place]:g}"
                raise Refusal(422, f"observation{suffix}{keys}", problem)
        if acts and self._mask:
            flags = self._row[self._mask].ravel()
            if not np.logical_or.reduceat(flags, self._actions.starts).all():
                name = f"observation{suffix}.{MASK}" if mask is None else f"mask{suffix}"
                raise Refusal(422, name, "it allows no action")
        return {name: column[0].copy() for name, column in self._row.items()}

    def own_action(self, given: Any, seen: Columns, suffix: str) -> Array:
        """Returns an action that the client chose, which must be one that the policy could have."""
        actions, mask = self._actions, self._mask
        try:
            chosen = actions.chosen(_arrays(actions.space, given))
        except ValueError as error:
            raise Refusal(422, f"action{suffix}", str(error)) from None
        if not np.allclose(actions.clipped(chosen[None]), chosen, rtol=1e-3):
            raise Refusal(422, f"action{suffix}", "it lies outside the bounds of its space")
        if mask and actions.forbidden(chosen[None], seen[mask][None])[0]:
            raise Refusal(422, f"action{suffix}", "the mask forbids it")
        return chosen


def _bound_for_training(bound: Array) -> Array:
    """Returns a Box's bound, or `_UNBOUNDED` where it has none."""
    if bound.dtype.kind != "f":
        return bound
    wide = bound.astype(np.float64)
    return np.where(np.abs(wide) > LARGEST, np.copysign(_UNBOUNDED, wide), wide)


def _arrays(space: Space, value: Any) -> Any:
    """Returns a value of a space, with an array for each leaf that came as bytes."""
    if space.kind == "Dict":
        return {key: _arrays(part, value[str(key)]) for key, part in space.parts}
    if space.parts:
        return tuple(_arrays(part, value[key]) for key, part in space.parts)
    if not isinstance(value, bytes):
        return value
    is_flags = space.dtype == "bool" or space.kind == "MultiBinary"
    array = np.frombuffer(value, np.dtype("u1" if space.dtype == "bool" else space.dtype).newbyteorder("<"))
    least, most = (0, 1) if is_flags else (-LARGEST, LARGEST)
    if not least <= float(array.min()) <= float(array.max()) <= most:
        raise ValueError(f"its bytes hold NaN, or a number outside {least:g} to {most:g}")
    return array.reshape(space.shape)


class CallReader:
    """Reads the requests to one server. Its first arguments are those of `Schema`.

    Args:
        bounded: Whether an observation must lie within its Box. A run asks that, since one that is far
            outside could break what all clients share.
    """

    def __init__(
        self,
        agents: Mapping[str, Spaces],
        *,
        by_agent: bool,
        state_size: int | None = None,
        bounded: bool = False,
    ) -> None:
        self.schema = Schema(agents, by_agent=by_agent, state_size=state_size)
        self.by_agent = by_agent
        self._agents = agents
        readers = {spaces: _AgentReader(spaces, bounded=bounded) for spaces in set(agents.values())}
        self._readers = {agent: readers[spaces] for agent, spaces in agents.items()}

    def read(self, kind: str, parsed: Any, encoding: Encoding) -> Call:
        """Returns the call that a parsed body makes, or raises a `Refusal`."""
        body = encoding.typed(parsed, self.schema.requests[kind])
        call = Call(kind, body, _fingerprint(kind, body) if body.episode else 0)
        if kind == "start":
            return call
        if (body.episode is None) != (body.sequence is None):
            absent = "episode" if body.episode is None else "sequence"
            raise Refusal(422, absent, "it is missing; `episode` and `sequence` go together")
        by_name = self.schema.by_name
        call.rewards = by_name(body.reward)
        if kind == "reward":
            return call

        infos = by_name(body.info)
        masks = {}
        if kind == "end":
            call.ends = dict.fromkeys(
                self._agents, TRUNCATED if body.truncated or body.abandoned else TERMINATED
            )
            call.measures = _mean_numbers(infos)
        else:
            masks = by_name(body.mask)
            for agent, reason in by_name(body.ended).items() if self.by_agent else ():
                call.ends[agent] = TRUNCATED if reason == "truncated" else TERMINATED
        for agent, observation in by_name(body.observation).items():
            call.seen[agent] = self._readers[agent].seen(
                observation,
                masks.get(agent),
                infos.get(agent, {}),
                self.suffix(agent),
                acts=agent not in call.ends,
            )
        call.acting = [agent for agent in call.seen if agent not in call.ends]
        for agent, action in by_name(body.action).items() if kind == "act" else ():
            if agent not in call.acting:
                raise Refusal(422, f"action{self.suffix(agent)}", "this agent does not act here")
            call.own_actions[agent] = self._readers[agent].own_action(
                action, call.seen[agent], self.suffix(agent)
            )
        return call

    def suffix(self, agent: str) -> str:
        """Returns what is added to a field's name to name one agent's value in it."""
        return f".{agent}" if self.by_agent else ""

    def action_answer(self, actions: dict[str, Any]) -> dict[str, Any]:
        """Returns the answer that gives each agent its action."""
        return {"action": actions if self.by_agent else next(iter(actions.values()))}


def _fingerprint(kind: str, body: Any) -> int:
    try:
        return hash((kind, msgspec.msgpack.encode(body, order="deterministic")))
    except UnicodeEncodeError:  # JSON can hold half of a surrogate pair, and only `info` has free text.
        raise Refusal(422, "info", "it holds text that is not valid Unicode") from None


def _mean_numbers(infos: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    by_name: dict[str, list[float]] = {}
    for info in infos.values():
        for key, value in info.items():
            if isinstance(value, int | float) and key.isprintable() and len(key) <= 64:
                by_name.setdefault(f"info/{key}", []).append(value)
    return {name: sum(values) / len(values) for name, values in by_name.items()}
