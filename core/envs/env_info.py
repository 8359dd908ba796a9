"""What a run must know about its environment before it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from repertory.core.data.policy_spaces import Spaces
from repertory.core.errors import Concern


@dataclass(frozen=True)
class EnvInfo:
    """What `build.probe` found out about an environment.

    Attributes:
        agents: The spaces of each agent.
        fixed_size: The size of a vector environment that cannot be asked for another.
        depth: The number of frames in a stack, if the environment says that it stacks frames.
        source: A digest of the files that define the environment.
        vector: Whether it is a vector environment or a `BatchEnv`.
        in_place: Whether it is a `BatchEnv`.
        better_vector: A value of `env.vector` that would step it faster, if there is one.
        atari: Whether its id names an Atari game.
        seats: The seat of each agent. It is empty for a Gymnasium environment without a player.
        state_size: How many numbers its global state has, if it has one.
        concerns: What the plan should warn of.
    """

    agents: dict[str, Spaces]
    fixed_size: int | None = None
    depth: int | None = None
    source: str | None = None
    vector: bool = False
    in_place: bool = False
    better_vector: str | None = None
    atari: bool = False
    seats: dict[str, str] = field(default_factory=dict)
    state_size: int | None = None
    concerns: tuple[Concern, ...] = ()

    def difference(self, expected: Mapping[str, Spaces], *, exactly: bool = False) -> str | None:
        """Says how the agents or their spaces differ from those expected, or returns None if they do not.

        `exactly` is as in `Spaces.difference`.
        """
        if self.agents.keys() != expected.keys():
            unshared = sorted(self.agents.keys() ^ expected.keys())
            return f"the environment's agents are not those of the run: {', '.join(unshared[:8])} differ"
        for agent, spaces in self.agents.items():
            if problem := spaces.difference(expected[agent], exactly=exactly):
                return problem
        return None

    def stacked(self, spaces: Spaces) -> tuple[str, ...]:
        """Returns the names of the observation's columns that are stacks of frames."""
        fields = spaces.observation.fields().items()
        return tuple(name for name, field in fields if len(field.shape) > 1 and field.shape[0] == self.depth)


def is_atari(name: str | None) -> bool:
    """Whether an environment's id is one of ale-py's, such as `ALE/Pong-v5`."""
    return name is not None and name.removeprefix("ale_py:").startswith("ALE/")
