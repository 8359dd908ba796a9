"""The bodies of the protocol's requests, as msgspec types that are made for the spaces at hand.

The same types check what clients send, and describe it in OpenAPI.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np
from msgspec import Meta

from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.settings.external import LONGEST_WAIT

LARGEST = 1e15  # of any number, whose square a float32 still holds
MOST_CALLS = 1024  # in one batch

_Real = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
_Flag = bool | Annotated[int, Meta(ge=0, le=1)]
_Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")]
_Sequence = Annotated[int, Meta(ge=1, le=2**53)]
_Info = Annotated[dict[str, _Real | bool | list[_Real] | str | None], Meta(max_length=256)]

SUMMARIES = {
    "start": "Starts an episode.",
    "act": "Asks for an action.",
    "reward": "Reports a reward between two actions, or only that the episode goes on.",
    "end": "Ends an episode.",
}
_MEANINGS = {
    "episode": "The episode's name, which no other episode in progress has.",
    "sequence": "The number of this request in its episode, from 1. A repeat of it counts once.",
    "score": "True plays the episode greedily for a score, false trains on it, and null lets the run choose.",
    "max_wait": "The seconds for which answers may be held back when the learner falls behind.",
    "resumed": "Whether this is the rest of an episode that the server lost, whose return says nothing.",
    "observation": "What is observed now. An array may also be its little-endian bytes, in JSON as base64.",
    "reward": "The reward since the episode's last request.",
    "mask": "A flag for each choice, which is true if that is allowed.",
    "action": "The action that the client takes, in place of the policy's.",
    "info": "Numbers for `policy.keep_info`, and at an episode's end for its measures.",
    "state": "The global state, for a centralised critic.",
    "ended": "The agents that leave the episode here, each with the reason.",
    "abandoned": "Whether the client gives the episode up, so that its return says nothing.",
    "truncated": "Whether the episode was cut short, as by a time limit, rather than having reached an end.",
}


def _lists(entry: Any, shape: tuple[int, ...]) -> Any:
    for length in reversed(shape):
        entry = Annotated[list[entry], Meta(min_length=length, max_length=length)]
    return entry


def value_type(space: Space, name: str, *, answer: bool = False) -> Any:
    """Returns the type of a space's values: those that a client may send, or the plainest for an `answer`."""
    if space.parts:
        parts = {
            str(key): value_type(part, f"{name}_{place}", answer=answer)
            for place, (key, part) in enumerate(space.parts)
        }
        return TypedDict(name, parts) if space.kind == "Dict" else tuple[*parts.values()]  # type: ignore[operator,misc]
    dtype = np.dtype(space.dtype)
    entry: Any
    if dtype.kind == "f":
        entry = float if answer else _Real | bool
    elif dtype.kind == "b" or space.kind == "MultiBinary":
        entry = _Flag
    elif space.categorical:
        entry = Annotated[int, Meta(ge=int(min(space.low)), le=int(max(space.high)))]
    else:
        limits = np.iinfo(dtype)
        entry = Annotated[int, Meta(ge=max(limits.min, -int(LARGEST)), le=min(limits.max, int(LARGEST)))]
    if answer or not space.shape:
        return _lists(entry, space.shape)
    size = space.size * dtype.itemsize
    array = _lists(entry, space.shape) | Annotated[bytes, Meta(min_length=size, max_length=size)]
    return array | entry if space.shape == (1,) else array


class Schema:
    """The types of the requests to one server.

    Args:
        agents: The spaces of each agent.
        by_agent: Whether observations, actions and the like are objects with a key for each agent. If not,
            there is one agent, and they stand by themselves.
        state_size: How many numbers the global state has, if that is known.

    Attributes:
        requests: The type of each kind of request.
        action: The type of the action in an answer.
    """

    def __init__(self, agents: Mapping[str, Spaces], *, by_agent: bool, state_size: int | None) -> None:
        self._agents = agents
        self._by_agent = by_agent
        observation = self._each("Observation", lambda spaces, name: value_type(spaces.observation, name))
        action = self._each("OwnAction", lambda spaces, name: value_type(spaces.action, name))
        self.action = self._each("Action", lambda spaces, name: value_type(spaces.action, name, answer=True))
        mask = self._each("Mask", lambda spaces, _: _lists(_Flag, (sum(spaces.action.groups),)))
        reward = self._each("Reward", lambda *_: _Real)
        reason = self._each("Ended", lambda *_: Literal["terminated", "truncated"])

        numbered = {"episode": _Name, "sequence": _Sequence}
        outcome = {"reward": reward, "info": self._each("Info", lambda *_: _Info)}
        if by_agent:
            outcome["state"] = _lists(_Real, (state_size,)) if state_size else list[_Real]
        wait = Annotated[float, Meta(ge=0, le=LONGEST_WAIT)]
        choosing = {"mask": mask, "action": action} | ({"ended": reason} if by_agent else {})
        self.requests = {
            "start": _struct(
                "Start", {}, {"episode": _Name, "score": bool, "max_wait": wait, "resumed": bool}
            ),
            "act": _struct("Act", {"observation": observation}, numbered | outcome | choosing),
            "reward": _struct("Report", numbered, {"reward": reward}),
            "end": _struct(
                "End", numbered, {"observation": observation, "truncated": bool, "abandoned": bool} | outcome
            ),
        }

    def _each(self, name: str, type_of: Callable[[Spaces, str], Any]) -> Any:
        """Returns the type of a field that each agent has a value in. Any agent may be left out."""
        if not self._by_agent:
            (only,) = self._agents.values()
            return type_of(only, name)
        by_spaces = {
            spaces: type_of(spaces, f"{name}{place}")
            for place, spaces in enumerate(dict.fromkeys(self._agents.values()))
        }
        names = {f"agent{place}": agent for place, agent in enumerate(self._agents)}
        fields = [(field, by_spaces[self._agents[agent]] | None, None) for field, agent in names.items()]
        return msgspec.defstruct(f"{name}ByAgent", fields, rename=names, forbid_unknown_fields=True)

    def by_name(self, value: Any) -> dict[str, Any]:
        """Returns a request's field as a dict of the values that it has for each agent."""
        if value is None:
            return {}
        values = msgspec.structs.astuple(value) if self._by_agent else (value,)
        return {agent: each for agent, each in zip(self._agents, values, strict=True) if each is not None}


def _struct(name: str, required: Mapping[str, Any], optional: Mapping[str, Any]) -> Any:
    def described(field: str, kind: Any) -> Any:
        return Annotated[kind, Meta(description=_MEANINGS[field])]

    fields: list[Any] = [(field, described(field, kind)) for field, kind in required.items()]
    fields += [(field, described(field, kind | None), None) for field, kind in optional.items()]
    return msgspec.defstruct(name, fields, forbid_unknown_fields=True)
