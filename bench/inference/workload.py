"""The work of PyTorch's RPC reinforcement-learning benchmark, which every backend does.

The network is 1 + `nlayers` linear layers of `out_features`, with nothing between them, and each
action is sampled from the softmax of its output.
"""

from dataclasses import dataclass
from typing import NamedTuple

BACKENDS = ("repertory", "repertory-torch", "torch-rpc")  # the second has the native path off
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


class Samples(NamedTuple):
    agent: list[tuple[float, int]]  # seconds from a batch's first request to its answer, and its size
    observer: list[float]  # seconds from having a state to having its action


def measure(backend: str, workload: Workload) -> Samples:
    if backend == "torch-rpc":
        from bench.inference import torch_rpc

        return torch_rpc.run(workload)
    from bench.inference import repertory

    return repertory.run(workload, native=backend == "repertory")
