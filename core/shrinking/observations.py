"""Real observations for a smaller policy to be fitted to: from its environment, or from a recording."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.data.columns import Array, Columns
from repertory.core.envs.agent_mapping import AgentMapping, map_agents
from repertory.core.envs.finished import Finished
from repertory.core.envs.interface import Envs
from repertory.core.playing.opponents import OpponentLanes, PolicyByAgent
from repertory.core.seeds import Seeds
from repertory.native import TERMINATED

Recording = Sequence[Sequence[Columns]]  # [episode][step], one row of each column that an agent sees

_ENVS = 8


class _Playback:
    """Shows one lane a recording's observations, over and over, whatever it does."""

    count = 1

    def __init__(self, agent_mapping: AgentMapping, recording: Recording) -> None:
        self.lanes = agent_mapping.lanes(1)
        self.finished = Finished()
        (self._lane,) = self.lanes.values()
        self._steps = [(seen, place == 0) for episode in recording for place, seen in enumerate(episode)]
        self._next = 0
        self._lane.acting[:] = True
        self.step({})

    def step(self, chosen: Mapping[str, Array]) -> int:
        lane = self._lane
        seen, begins = self._steps[self._next % len(self._steps)]
        lane.end[:] = TERMINATED if begins and self._next else 0
        for name, value in seen.items():
            lane.final[name][:] = lane.observation[name]
            lane.observation[name][0] = value
        self._next += 1
        return 1


class Observer:
    """Has players act on real observations, in episodes that go on from one call to the next.

    Attributes:
        agent_mapping: Which policy plays which agent.
    """

    def __init__(self, envs: Envs | _Playback, agent_mapping: AgentMapping) -> None:
        self.agent_mapping = agent_mapping
        self._envs = envs
        self._lanes = OpponentLanes(envs.lanes, agent_mapping)

    def seat(self, players: PolicyByAgent) -> None:
        """Says what plays each agent. Call it once, before `play`."""
        for env in range(self._envs.count):
            self._lanes.assign(env, players)

    def play(self, env_steps: int) -> None:
        """Takes at least so many env steps."""
        while env_steps > 0:
            env_steps -= self._envs.step(self._lanes.act({}))
            self._lanes.stepped()
            self._envs.finished.clear()


@contextlib.contextmanager
def observing(
    loaded: LoadedCheckpoint, policy: str | None, recording: Recording | None, seeds: Seeds
) -> Iterator[Observer]:
    """Gives an observer of one policy's recording, or else of the checkpoint's training environment."""
    if recording:
        name = loaded.policy_name(policy)
        state = loaded.checkpoint.policies[name]
        mapping = AgentMapping({name: state.agents[:1]}, {name: state.spaces})
        yield Observer(_Playback(mapping, recording), mapping)
        return
    from repertory.core.envs.build import build, probe  # which import Gymnasium
    from repertory.core.envs.factory import EnvFactory

    config = loaded.config
    mapping = map_agents(config, probe(config.env, seeds))
    seeds.seed_globals()
    with contextlib.closing(build(EnvFactory(config.env, "collector", seeds, _ENVS), mapping)) as envs:
        envs.reset()
        yield Observer(envs, mapping)
