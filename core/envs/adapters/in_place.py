"""The adapter for a `BatchEnv`, which writes straight into the lanes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core.data import columns
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import ACTING, CENTRAL, FLAGS, Spaces
from repertory.core.envs.adapters.multi_agent_arrays import joined_actions
from repertory.core.envs.adapters.team_views import TeamViews
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.batch_env import BatchArrays, BatchEnv
from repertory.core.envs.finished import Episode, episode_of
from repertory.core.envs.interface import Envs, Lanes, Source, calling
from repertory.core.errors import ConfigError
from repertory.native import LOST
from repertory.native.steps.batch_stepper import BatchStepper
from repertory.native.steps.stepper import RESETTING


class InPlaceEnvs(Envs):
    """Steps one `BatchEnv`.

    If one policy plays every agent, the environment's arrays are that policy's lanes. Otherwise it has lanes
    of its own, whose rows are dealt out to the policies after each step.
    """

    def __init__(self, source: Source, env: BatchEnv, agent_mapping: AgentMapping, activity: Array) -> None:
        super().__init__(source, [env], env.num_envs, activity)
        self.lanes = agent_mapping.lanes(self.count)
        names = [str(name) for name in env.agent_names] or list(agent_mapping.by_agent)
        self._positions = agent_mapping.positions(names)
        self._all = self._lanes_of_all(len(names))
        self._columns = [name for name in self._all.observation if name not in (CENTRAL, ACTING)]
        # The rows of those lanes that each policy has.
        first_rows = np.arange(self.count)[:, None] * len(names)
        self._rows = {policy: (first_rows + own).ravel() for policy, own in self._positions.items()}
        self._dealing = len(self.lanes) > 1 or bool(agent_mapping.critics)
        self._seeing_state = agent_mapping.with_critic("state")
        self._team_views = TeamViews(agent_mapping, self.lanes)
        self._last_state = np.zeros((self.count, env.state_size), np.float32)  # before any reset
        self._bound: BatchEnv | None = None
        self._seeds: Sequence[int | None] | None = None  # of each environment, during a reset

        spaces = self._all.spaces
        actions = columns.allocate(spaces.action.fields("action"), self._all.count)
        info = np.full((len(env.info_names), self.count), np.nan)
        self._arrays = self._make_arrays(env, actions, info)
        teams = _teams(agent_mapping, names)
        self._measures = [*list(teams)[1:], *(f"info/{name}" for name in env.info_names)]
        self._stepper = BatchStepper(
            self._arrays,
            self._all,
            self._columns,
            checks=[each.check for each in spaces.observation.writers(self._all.observation, batched=True)],
            send_actions=self._all.actions.writers(actions),
            before_reset=[self._keep_state] if self._seeing_state else [],
            teams=np.array(list(teams.values()), np.float64),
            info=info,
            activity=activity,
            finished=self.finished.tables(self._measures),
            on_error=self._on_error,
        )

    def _lanes_of_all(self, agents: int) -> Lanes:
        """Returns the lanes that the environment writes to."""
        for lanes in self.lanes.values():
            if lanes.spaces.info and set(lanes.spaces.info.fields("info")) - {FLAGS, CENTRAL, ACTING}:
                message = "policy.keep_info cannot serve a BatchEnv, whose info is for an episode's end"
                raise ConfigError(f"{message}; put those numbers in the observation", "policy.keep_info")
        first, *others = self.lanes.values()
        if not others:
            return first
        spaces = Spaces(first.spaces.observation, first.spaces.action)
        return Lanes(spaces.with_flags() if FLAGS in first.observation else spaces, self.count * agents)

    def _make_arrays(self, env: BatchEnv, actions: columns.Columns, info: Array) -> BatchArrays:
        lanes = self._all
        shape = (self.count, len(env.agent_names)) if env.agent_names else (self.count,)

        def by_agent(column: Array) -> Array:
            return column.reshape(*shape, *column.shape[1:])

        flags = lanes.observation.get(FLAGS)
        if flags is not None:
            flags[:] = True
        return BatchArrays(
            observation=lanes.spaces.observation.tree(lambda name: by_agent(lanes.observation[name])),
            action=lanes.spaces.action.tree(lambda name: by_agent(actions[name]), "action"),
            reward=np.zeros(shape),
            terminated=np.zeros(shape, np.bool_),
            truncated=np.zeros(shape, np.bool_),
            resetting=np.zeros(self.count, np.bool_),
            acting=by_agent(lanes.acting),
            action_mask=None if flags is None else by_agent(flags),
            state=np.zeros_like(self._last_state) if env.state_size else None,
            info=dict(zip(env.info_names, info, strict=True)),
        )

    def reset(self, seeds: Sequence[int | None] | None = None) -> None:
        self._seeds = seeds
        try:
            super().reset(seeds)
        finally:
            self._seeds = None

    def _reset(self, member: int, seed: int | None) -> None:
        env = self._members[0]
        with calling(self._activity, RESETTING, 0):
            if env is not self._bound:
                self._stepper.call_reset, self._stepper.call_step = _functions(env, self._arrays)
                self._bound = env
            if seed is not None:
                each_given = self._seeds and len(self._seeds) == self.count and seed == self._seeds[0]
                env.seed(np.array(self._seeds) if each_given else seed + np.arange(self.count))
        written = self._arrays.reward, self._arrays.terminated, self._arrays.truncated
        for array in written:
            array.fill(0)
        self._stepper.reset()
        if any(array.any() for array in written):
            raise ValueError(
                "the reset wrote a reward or an ending; does bind return (reset, step), in that order?"
            )
        if self._dealing:
            self._all.end[:] = 0
            self._deal()

    def rest(self, index: int) -> None:
        """Does nothing, since a batch always steps all its environments."""

    def running_episode(self, index: int, length: int) -> Episode:
        return episode_of(self._stepper.running(index), self._measures)

    def step(self, chosen: Mapping[str, Array]) -> int:
        if len(self.lanes) == 1:
            (actions,) = (chosen[policy] for policy in self.lanes)
        else:
            actions = joined_actions({name: chosen[name] for name in self.lanes}, self._positions, self.count)
        steps = self._stepper.step(self._all.actions.as_rows(actions, self._all.count))
        if self._dealing and steps:
            self._deal()
        self.has_worked = True
        return steps

    def bound_step(self, chosen: Mapping[str, Array]) -> Callable[[], int]:
        if self._dealing or not self.has_worked:
            return super().bound_step(chosen)
        (actions,) = chosen.values()
        return functools.partial(self._stepper.step, actions)

    def _on_error(self, error: Exception) -> None:
        self._recover(0, error)
        for lanes in self.lanes.values():
            lanes.end[:] = LOST

    def _keep_state(self) -> None:
        if not np.isfinite(self._arrays.state).all():
            raise ValueError("the state holds NaN or infinity")
        self._last_state[:] = self._arrays.state

    def _deal(self) -> None:
        """Gives each policy the rows of its agents, and the centralised critics what they see."""
        source = self._all
        for policy, lanes in self.lanes.items():
            if lanes is not source:
                pairs: list[tuple[Any, Any]] = [(source.reward, lanes.reward), (source.end, lanes.end)]
                pairs.append((source.acting, lanes.acting))
                for name in self._columns:
                    pairs.append((source.observation[name], lanes.observation[name]))
                    pairs.append((source.final[name], lanes.final[name]))
                for column, out in pairs:
                    column.take(self._rows[policy], 0, out)
            if policy in self._seeing_state:
                agents = len(self._positions[policy])
                lanes.observation[CENTRAL][:] = self._arrays.state.repeat(agents, 0)
                lanes.final[CENTRAL][:] = self._last_state.repeat(agents, 0)
        present = {policy: self._stepper.present[rows] for policy, rows in self._rows.items()}
        self._team_views.write(present, self._arrays.resetting)


def _functions(env: BatchEnv, arrays: BatchArrays) -> tuple[Callable[[], object], Callable[[], object]]:
    functions = env.bind(arrays)
    if not (isinstance(functions, tuple | list) and len(functions) == 2 and all(map(callable, functions))):
        raise TypeError(f"bind must return two functions, the reset and the step, and not {functions!r:.80}")
    return functions


def _teams(agent_mapping: AgentMapping, names: list[str]) -> dict[str, list[float]]:
    """Returns the agents that each return is the mean of, by its measure, as `BatchStepper` takes them."""
    teams = {"return": [*(1.0 for _ in names), 0.0]}
    if len(agent_mapping.agents) > 1:
        for policy, agents in agent_mapping.agents.items():
            teams[f"return/{policy}"] = [*(name in agents for name in names), np.nan]
    for side in (0, 1) if agent_mapping.sides else ():
        teams[f"side/{side}"] = [*(agent_mapping.sides[name] == side for name in names), 0.0]
    return teams
