"""Decides what runs each policy's network: native kernels or PyTorch, on which device, and where."""

import math
from collections.abc import Mapping
from typing import Literal

from repertory.actors.planning.probe import ProbeResult
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.provenance import built_in_twin
from repertory.core.backends.interface import Backend
from repertory.core.errors import ConfigError
from repertory.core.settings.config import Config

# Up to so many parameters, a forward pass costs less than a round trip to the learner.
_SMALL_MODEL = 200_000
# A native thread is worth having for so many seconds of each update, which is more if it may take a
# collector's core.
_SHARE_IN_TURNS = 60e-6
_SHARE_BESIDE_COLLECTORS = 150e-6
_SLOWER = "it is faster for a model of this size"


class BackendChooser:
    """Chooses the backends of a run's policies, each of which is given by its name.

    Args:
        config: The run's config.
        probed: Gives the sizes of the networks, and the number of GPUs.
        algorithms: The algorithm of each policy that has a network.
        cores: How many cores the run may use.
        in_turns: Whether collecting stops while the learner trains.

    Attributes:
        on_gpu: Whether the learner's device is a GPU.

    Raises:
        ConfigError: The machine has fewer GPUs than the config needs.
    """

    def __init__(
        self,
        config: Config,
        probed: ProbeResult,
        algorithms: Mapping[str, Algorithm],
        *,
        cores: int,
        in_turns: bool,
    ) -> None:
        self._config = config
        self._weights = probed.weights
        self._programs = probed.programs
        self._algorithms = algorithms
        self._cores = cores
        self._in_turns = in_turns
        self._device = _choose_device(config, probed.gpus)
        self.on_gpu = self._device != "cpu"

    def why_torch(self, policy: str) -> str | None:
        """Returns why a policy's updates need PyTorch, or None if the native kernels will make them."""
        learner = self._config.learner
        if learner.native is False:
            return "learner.native is false"
        programs = self._programs[policy]
        obstacle = self._obstacle_to_native_updates(policy)
        if learner.native is True:
            self._refuse(obstacle)
            if programs.optimizer_obstacle:
                self._refuse(f"the optimizer's step ({programs.optimizer_obstacle})")
            return None
        return obstacle or (None if programs.training_faster else _SLOWER)

    def why_acting_torch(self, policy: str) -> str | None:
        """Returns why a policy's acting on a CPU needs PyTorch, or None if the native kernels will do it."""
        native, programs = self._config.learner.native, self._programs[policy]
        if native is False:
            return "learner.native is false"
        if native is True:
            self._refuse(programs.acting_obstacle)
            return None
        return programs.acting_obstacle or (None if programs.acting_faster else _SLOWER)

    @staticmethod
    def _refuse(obstacle: str | None) -> None:
        if obstacle:
            comma = "," if ", at " in obstacle and not obstacle.endswith(("acting", ")")) else ""
            raise ConfigError(
                f"learner.native is true, but {obstacle}{comma} needs PyTorch", "learner.native"
            )

    def is_light(self, policy: str) -> bool:
        """Returns whether a policy's updates on a CPU are native, and too small for several threads."""
        return (
            self.why_torch(policy) is None
            and self._programs[policy].step_seconds < 2 * _SHARE_BESIDE_COLLECTORS
        )

    def cheapest_inference(self) -> Literal["learner", "collector"]:
        """Returns where acting costs least: in the collectors, if every network is small and native."""
        for policy in self._algorithms:
            if not (self._is_small(policy, acting=True) and self._acts_natively(policy)):
                return "learner"
        return "collector"

    def training(self, policy: str, collectors: int) -> Backend:
        """Returns the backend of a policy's updates."""
        learner = self._config.learner
        return Backend(
            native=self.why_torch(policy) is None,
            device=self._device,
            threads=self._threads(policy, collectors),
            graphs=self._captures_updates(policy),
            graphs_forced=learner.cuda_graphs is True,
            bf16=learner.bf16,
        )

    def serving(self, policy: str, collectors: int) -> Backend:
        """Returns the backend of a policy's inference in the learner."""
        return Backend(
            native=self._acts_natively(policy) and not self.on_gpu,
            device=self._device,
            threads=self._threads(policy, collectors),
            graphs=self._captures_inference(policy),
            graphs_forced=self._config.learner.cuda_graphs is True,
            bf16=self._config.learner.bf16,
        )

    def acting(self, policy: str, collectors: int) -> Backend:
        """Returns the backend of a policy's inference in a collector or the evaluator."""
        shares_learners_process = self._config.cluster.mode == "serial"
        threads = self._threads(policy, collectors) if shares_learners_process else 1
        return Backend(native=self._acts_natively(policy), threads=threads)

    def _obstacle_to_native_updates(self, policy: str) -> str | None:
        if self.on_gpu:
            return "a GPU"
        if self._config.learner.bf16:
            return "learner.bf16"
        return self._programs[policy].training_obstacle

    def _acts_natively(self, policy: str) -> bool:
        return self.why_acting_torch(policy) is None

    def _captures_updates(self, policy: str) -> bool:
        learner, algorithm = self._config.learner, self._algorithms[policy]
        training = algorithm.wiring.training()
        return (
            self.on_gpu
            and learner.cuda_graphs is not False
            and not learner.in_group  # A collective cannot be in a capture that one learner makes at a time.
            # Only these keep their rate in a tensor, where a graph sees it change.
            and all(training.optimizer_of(group) in ("adam", "adamw") for group in training.spec.trained)
        )

    def _captures_inference(self, policy: str) -> bool:
        wanted = self._config.learner.cuda_graphs
        if not self.on_gpu or wanted != "auto":
            return self.on_gpu and wanted is True
        # Its batches are padded, so no row may affect another. Tracing shows that of a user's code.
        traced = self._config.learner.native is not False and not self._programs[policy].acting_obstacle
        return traced or bool(built_in_twin(self._algorithms[policy]))

    def _threads(self, policy: str, collectors: int) -> int:
        """Returns how many threads each learner computes with."""
        learner = self._config.learner
        if learner.threads != "auto":
            return learner.threads
        if self.on_gpu or self._config.cluster.mode == "serial":
            return 1
        cores = max(self._cores // learner.count, 1)
        if self.why_torch(policy) is None:
            # With updates heavy enough for threads, the collectors mostly wait, so their cores can be used.
            share = _SHARE_IN_TURNS if self._in_turns else _SHARE_BESIDE_COLLECTORS
            learners = learner.count * learner.hosts
            free = cores if self._in_turns else max(cores - collectors, cores // 2, min(cores, 2))
            return max(min(free, int(self._programs[policy].step_seconds / learners / share)), 1)
        if all(self._is_small(name) for name in self._algorithms):
            return 1
        if self._in_turns:
            return cores
        return max(cores - collectors, cores // 2, 1)

    def _is_small(self, policy: str, *, acting: bool = False) -> bool:
        model = self._algorithms[policy].model
        return self._parameter_count(policy, acting=acting) <= _SMALL_MODEL and not model.convolutional

    def _parameter_count(self, policy: str, *, acting: bool = False) -> int:
        """Counts a network's parameters. With `acting`, the heads that only training uses are left out."""
        fields = self._weights[policy]
        if acting:
            fields = self._algorithms[policy].model.acting_weights(fields)
        return sum(math.prod(field.shape) for field in fields.values())


def _choose_device(config: Config, gpus: int) -> str:
    """Returns the learner's device, and refuses a config that needs more GPUs than the `gpus` there are."""
    device = config.learner.device
    learners = config.learner.count
    if device == "cpu":
        return device
    first_gpu = int(device.partition(":")[2] or 0)
    if learners > 1 and first_gpu < gpus < first_gpu + learners:
        message = f"each of {learners} learners needs a GPU, but PyTorch finds {gpus}"
        raise ConfigError(f"{message}; lower learner.count, or set learner.device=cpu", "learner.count")
    if device == "auto":
        return "cuda" if gpus and config.learner.native is not True else "cpu"
    if first_gpu >= gpus:
        message = f"learner.device is {device}, but PyTorch finds {gpus or 'no'} GPU"
        raise ConfigError(message, "learner.device")
    return device
