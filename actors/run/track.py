"""A collector's side of one policy in one group of environments: choosing, logging, and sending."""

import numpy as np

from actors.run.plan import PolicyPlan
from core import columns
from core.algorithms.base import Algorithm, Batch
from core.columns import Columns
from core.envs.lanes import Lanes
from core.models.interface import Backend, Network
from core.policy import Pilot
from core.seeds import Seeds
from native import STEP, TERMINATED
from native.recorder import Recorder


class Track:
    def __init__(self, plan: PolicyPlan, algorithm: Algorithm, lanes: Lanes) -> None:
        self.plan, self.pilot = plan, Pilot(algorithm, lanes)
        self.recorder = Recorder(
            lanes.observation,
            lanes.final,
            self.pilot.choice,
            lanes.reward,
            lanes.end,
            lanes.acting,
            plan.log_rows,
        )
        self.recorder.record(0)

    def record(self, version: int) -> bool:
        """Call after each step. Returns whether the log is full."""
        self.pilot.stepped()
        if limit := self.plan.reward_clip:
            reward = self.pilot.lanes.reward
            np.maximum(np.minimum(reward, limit, out=reward), -limit, out=reward)
        self.recorder.record(version)
        return self.recorder.full

    def flush(self, out: Columns, env_steps: int) -> tuple[int, int]:
        """Returns the rows written, and the steps that they stand for."""
        logged = self.recorder.steps
        return self.recorder.flush(out, self.plan.held), logged - self.recorder.steps

    def metrics(self) -> dict[str, float]:
        return {}


class GradientTrack(Track):
    """Sends a gradient in place of the steps, at the weights that took them."""

    def __init__(self, plan: PolicyPlan, algorithm: Algorithm, lanes: Lanes, network: Network) -> None:
        super().__init__(plan, algorithm, lanes)
        self._network, self._log = network, columns.allocate(plan.logged, plan.log_rows)
        native = plan.acting.native and not algorithm.native_obstacle
        self._trainer = algorithm.trainer(Backend(native, threads=plan.acting.threads), Seeds(0))

    def flush(self, out: Columns, env_steps: int) -> tuple[int, int]:
        rows, steps = super().flush(self._log, env_steps)
        if not steps:
            return 0, 0
        host, trainer = columns.first(self._log, rows), self._trainer
        trainer.load_weights(self._network.weights.arrays)
        self.pilot.algorithm.digest(trainer, Batch(host, trainer.put(host), env_steps), out["gradient"][0])
        out["mark"][:], out["version"][:] = (STEP, TERMINATED), host["version"][host["mark"] == STEP].min()
        return 2, steps

    def metrics(self) -> dict[str, float]:
        return self._trainer.metrics()
