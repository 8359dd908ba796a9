"""Chooses one policy's actions in one group of environments, logs its steps, and writes them as fragments."""

import functools

import numpy as np

from repertory.actors.acting.joint_steps import JointSteps
from repertory.actors.planning.plan import PolicyPlan
from repertory.core.algorithms.acting import Way
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.backends.interface import Backend, Network
from repertory.core.data import columns, frame_stacks
from repertory.core.data.columns import Array, Columns
from repertory.core.data.episode_function import EpisodeFunction
from repertory.core.data.fragments import RUNNING_RETURN, step_fields
from repertory.core.data.policy_spaces import ACTING
from repertory.core.envs.interface import Lanes
from repertory.core.playing.opponents import NOBODY
from repertory.core.playing.policy import BatchPolicy, Calls
from repertory.core.seeds import Seeds
from repertory.native import STEP, TERMINATED
from repertory.native.steps.recorder import Recorder, running_returns


class FragmentWriter:
    """Acts for one policy in one group of environments, and keeps a log of its steps until they are sent.

    Args:
        owners: In a league, the array of `OpponentLanes.owners` that says which lanes an opponent has.
            Those are not logged.

    Attributes:
        after_step: What `record` does before it logs a tick.
        version: The version of the weights at the last tick.
    """

    def __init__(self, plan: PolicyPlan, algorithm: Algorithm, lanes: Lanes, owners: Array | None) -> None:
        self.plan = plan
        self.batch_policy = BatchPolicy(algorithm, lanes, whole=plan.acts_whole)
        # [lanes] bool, the lanes to log at this tick. A frozen policy logs none.
        logs_every_lane = not plan.frozen and owners is None
        self._logged = lanes.acting if logs_every_lane else np.zeros_like(lanes.acting)
        choice = self.batch_policy.choice
        team = JointSteps(lanes, choice, self._logged, plan.settings) if lanes.spaces.team else None
        shown = team or lanes
        self.recorder = Recorder(
            observation=shown.observation,
            final=shown.final,
            choice=team.choice if team else choice,
            reward=shown.reward,
            end=shown.end,
            acting=team.acting if team else self._logged,
            capacity=plan.log_rows,
            stacked=plan.stacked,
        )
        self._running_returns = np.zeros(lanes.count)  # [lanes] float64, carried between fragments
        self.version = 0
        self.after_step: Calls = list(self.batch_policy.after_step)
        if limit := plan.reward_clip:
            self.after_step.append(functools.partial(np.minimum, lanes.reward, limit, out=lanes.reward))
            self.after_step.append(functools.partial(np.maximum, lanes.reward, -limit, out=lanes.reward))
        if owners is not None and not plan.frozen:
            self.after_step.append(lambda: np.logical_and(lanes.acting, owners == NOBODY, out=self._logged))
        if team:
            self.after_step.append(team.update)
        self._on_episode: EpisodeFunction | None = None
        if plan.settings.on_episode:
            fields = step_fields(lanes.spaces.seen, algorithm.recorded)
            self._on_episode = EpisodeFunction(plan.settings.on_episode, fields)

    def prepare(self, explorer: Explorer, ticks: int) -> tuple[Way, Columns]:
        """Returns the function that the network must run for this tick, and its inputs.

        The fragment has `ticks` left, with this one. A frozen policy explores as when all schedules end.
        """
        return self.batch_policy.prepare(
            Explorer.settled(explorer.rng) if self.plan.frozen else explorer, ticks
        )

    def record(self, version: int) -> bool:
        """Logs the lanes as they stand, under this version of the weights. Returns whether the log is full.

        Call it before the first step, and after each.
        """
        for call in self.after_step:
            call()
        self.version = version
        return self.recorder.record(version)

    def flush(self, out: Columns, env_steps: int) -> tuple[int, int]:
        """Moves the logged steps to `out`, as a fragment.

        Args:
            out: The columns of a fragment slot.
            env_steps: The run's count, for the schedules of an algorithm that computes gradients here.

        Returns:
            The rows written, and the agent steps that they stand for.
        """
        self.batch_policy.noise.drop()
        steps_before = self.recorder.steps
        rows = self.recorder.flush(out, self.plan.held)
        if self._on_episode:
            self._on_episode.apply(frame_stacks.unpacked(columns.first(out, rows)))
        if RUNNING_RETURN in out:
            running_returns(
                reward=out["reward"][:rows],
                mark=out["mark"][:rows],
                lane=out["lane"][:rows],
                gamma=self.batch_policy.algorithm.settings.gamma,
                carried=self._running_returns,
                out=out[RUNNING_RETURN][:rows],
            )
        if self.plan.held and self.plan.table.wants.most_lag is not None:
            # An episode that was held back is dated by its end, or a round would drop its start as stale.
            out["version"][:rows] = self.version
        if ACTING in out:
            return rows, int(out[ACTING][:rows][out["mark"][:rows] == STEP].sum())
        return rows, steps_before - self.recorder.steps

    def metrics(self) -> dict[str, float]:
        """Returns the means of what the algorithm has measured in this collector since the last call."""
        return {}


class GradientWriter(FragmentWriter):
    """Sends a gradient in place of the steps, computed at the weights that took them.

    Args:
        network: The network that acts, and so has those weights.
    """

    def __init__(
        self, plan: PolicyPlan, algorithm: Algorithm, lanes: Lanes, owners: Array | None, network: Network
    ) -> None:
        super().__init__(plan, algorithm, lanes, owners)
        self._network = network
        self._steps = columns.allocate(plan.logged, plan.log_rows)  # the fragment, which is never sent
        native = plan.acting.native and not plan.programs.training_obstacle
        self._trainer = algorithm.trainer(Backend(native, threads=plan.acting.threads), Seeds(0))

    def flush(self, out: Columns, env_steps: int) -> tuple[int, int]:
        rows, steps = super().flush(self._steps, env_steps)
        if not steps:
            return 0, 0
        fragment = columns.first(self._steps, rows)
        self._trainer.load_weights(self._network.weights.arrays)
        batch = Batch(fragment, self._trainer.put(fragment), env_steps)
        algorithm = self.batch_policy.algorithm
        assert algorithm.wants.writer
        algorithm.wants.writer.write(
            fragment, out, functools.partial(algorithm.compute_gradient, self._trainer, batch)
        )
        # To replay, a gradient is an episode of one step, as old as the oldest step that went into it.
        out["mark"][:] = (STEP, TERMINATED)
        out["version"][:] = fragment["version"][fragment["mark"] == STEP].min()
        return 2, steps

    def metrics(self) -> dict[str, float]:
        return self._trainer.metrics()
