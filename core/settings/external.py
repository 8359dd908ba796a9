"""The `env.external` section of a config, and the part of it that `repertory serve` shares."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from repertory.core.settings.endpoint import Endpoint
from repertory.core.settings.types import Count, File, Flag, NonNegative, Positive, Section, Text

LONGEST_WAIT = 3600  # seconds, for `max_wait`


def _bound(values: Any) -> Any:
    """Returns a Box's bound as one number if all its entries are alike, and otherwise as lists."""
    return values.flat[0].item() if (values == values.flat[0]).all() else values.tolist()


def _described(space: Any) -> Any:
    """Describes a Gymnasium space by its class and its constructor's arguments. Anything else stays as is."""
    if isinstance(space, dict):
        return {key: _described(value) for key, value in space.items()}
    if isinstance(space, list):
        return [_described(value) for value in space]
    match type(space).__name__:
        case "Box":
            arguments = {"shape": list(space.shape), "low": _bound(space.low), "high": _bound(space.high)}
            arguments["dtype"] = str(space.dtype)
        case "Discrete":
            arguments = {"n": int(space.n), "start": int(space.start)}
        case "MultiDiscrete":
            arguments = {
                "nvec": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": str(space.dtype),
            }
        case "MultiBinary":
            arguments = {"n": np.asarray(space.n).tolist()}
        case "Tuple":
            arguments = {"spaces": _described(list(space.spaces))}
        case "Dict":  # Pairs keep their order, whereas Gymnasium sorts the keys of a dict.
            arguments = {"spaces": [[key, _described(part)] for key, part in space.spaces.items()]}
        case _:
            return space
    return {"type": type(space).__name__, **arguments}


SpaceDescription = Annotated[dict[str, Any], BeforeValidator(_described)]


class ServerSettings(Section):
    """Where an HTTP server listens, whom it admits, and how much it takes from them."""

    listen: Text = "127.0.0.1:8791"
    """Clients connect to this `HOST:PORT`. Port 0 takes a free one. Any host but loopback needs
    `token_file`."""
    token_file: File | None = None
    """This file holds a secret of at least 16 characters, which each request must carry as
    `Authorization: Bearer SECRET`."""
    certificate: File | None = None
    """The server speaks TLS, with the certificate chain in this PEM file."""
    private_key: File | None = None
    """This PEM file holds the certificate's private key, unless the certificate's own file does."""
    max_request_bytes: Annotated[Count, Field(le=1 << 30)] = 4 << 20
    """A request with a larger body is refused."""
    request_timeout: Annotated[Positive, Field(le=86400)] = 30
    """A client has this many seconds to send a request's headers, again to send its body, and again to read
    the answer. A connection that is idle for so long is closed."""
    episode_timeout: Positive = 60
    """An episode of which nothing is heard for this many seconds counts as abandoned."""

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, value: str) -> str:
        try:
            Endpoint.parse(value)
        except ValueError:
            raise ValueError("should have the form HOST:PORT") from None
        return value

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.private_key and not self.certificate:
            raise ValueError("should have a certificate to go with its private key")
        return self


class ExternalAgent(Section):
    """An entry of `env.external.agents` gives the spaces in which one agent differs from the rest."""

    observation_space: SpaceDescription | None = None
    """This takes the place of `env.external.observation_space` for the agent."""
    action_space: SpaceDescription | None = None
    """This takes the place of `env.external.action_space` for the agent."""
    mask: Flag | None = None
    """This takes the place of `env.external.mask` for the agent."""


def _by_name(value: Any) -> Any:
    """Lets agents that have nothing of their own be given as a list of names."""
    is_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return dict.fromkeys(value) if is_names else value


class ExternalSettings(ServerSettings):
    """The `env.external` section has simulators outside the run drive its episodes, over HTTP."""

    observation_space: SpaceDescription | None = None
    """This describes what clients observe, by a Gymnasium class under `type` and its arguments, such as
    `{type: Box, shape: [4]}`. From Python it may be the space itself."""
    action_space: SpaceDescription | None = None
    """This describes the actions in the same way, such as `{type: Discrete, n: 2}`."""
    mask: Flag = False
    """If true, each request for an action also says which choices are allowed."""
    agents: Annotated[dict[str, ExternalAgent], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """An episode has the agents in this list. Give a section with a key for each agent instead, if some
    have an `observation_space`, an `action_space` or a `mask` of their own."""
    state_size: Count | None = None
    """Clients send a global state of this many numbers, for a centralised critic or for QMIX."""
    max_wait: Annotated[NonNegative, Field(le=LONGEST_WAIT)] = 5
    """When the learner falls behind, answers are held back for at most this many seconds, and then given
    anyway. An episode may ask for another limit as it starts."""

    @model_validator(mode="after")
    def _has_spaces(self) -> Self:
        for name in ("observation_space", "action_space"):
            everyone = self.agents and all(getattr(agent, name) for agent in self.agents.values())
            if not (getattr(self, name) or everyone):
                raise ValueError(f"should have an `{name}`")
        return self
