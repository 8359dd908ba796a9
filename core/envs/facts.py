"""What a run must know about its environment before it starts."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from core.config.sections import Policy
from core.errors import ConfigError
from core.spaces import Spaces

SOLE_AGENT = "agent"


@dataclass(frozen=True)
class EnvFacts:
    agents: dict[str, Spaces]
    fixed_size: int | None = None  # of a vector environment that cannot be asked for another
    depth: int | None = None  # of its stacks of frames, if it says that it has any
    source: str | None = None  # a digest of the file that defines it
    vector: bool = False

    def difference(self, expected: Mapping[str, Spaces], *, exactly: bool = False) -> str | None:
        if self.agents.keys() != expected.keys():
            return f"the environment has agents {list(self.agents)}, not {list(expected)}"
        problems = (
            spaces.difference(expected[agent], exactly=exactly) for agent, spaces in self.agents.items()
        )
        return next(filter(None, problems), None)

    def stacked(self, spaces: Spaces) -> tuple[str, ...]:
        """The columns that are stacks of frames."""
        fields = spaces.observation.fields().items()
        return tuple(name for name, field in fields if len(field.shape) > 1 and field.shape[0] == self.depth)

    def assign(self, policies: Mapping[str, Policy]) -> dict[str, tuple[str, ...]]:
        """Each policy's agents. An agent belongs to the first policy with a pattern that matches it."""
        left, result = list(self.agents), {}
        for name, policy in policies.items():
            own = tuple(a for a in left if any(fnmatch.fnmatchcase(a, p) for p in policy.agents))
            if not own:
                message = f"policy {name} gets no agent; the agents are {', '.join(self.agents)}"
                raise ConfigError(message, f"policies.{name}")
            if other := next((a for a in own if self.agents[a] != self.agents[own[0]]), None):
                message = f"agents {own[0]} and {other} have different spaces, so they cannot share a policy"
                raise ConfigError(message, f"policies.{name}")
            left, result[name] = [agent for agent in left if agent not in own], own
        if left:
            raise ConfigError(f"no policy matches the agents {', '.join(left)}", "policies")
        return result
