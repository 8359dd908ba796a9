"""The work of PyTorch's RPC reinforcement-learning benchmark, which both backends do."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import nn

REQUESTS = 10 * 100  # by each observer: episodes x steps


@dataclass(frozen=True)
class Workload:
    world_size: int = 10  # the observers, the agent and the coordinator
    master_addr: str = "127.0.0.1"
    master_port: str = "29501"
    batch: bool = True
    state_size: str = "10-20-10"
    nlayers: int = 5
    out_features: int = 10

    @property
    def observers(self) -> int:
        return self.world_size - 2

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.state_size.split("-")))

    def model(self, *_: object) -> "nn.Module":
        """States to the logits that an action is sampled from."""
        from torch import nn

        width = self.out_features
        layers = (nn.Linear(width, width) for _ in range(self.nlayers))
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(self.shape), width), *layers)


class Samples(NamedTuple):
    agent: list[tuple[float, int]]  # seconds from a batch's first request to its answer, and its size
    observer: list[float]  # seconds from having a state to having its action


def measure(backend: str, workload: Workload) -> Samples:
    if backend == "torch-rpc":
        from bench.inference.torch_rpc import run
    else:
        from bench.inference.repertory import run
    return run(workload)
