"""The workload on `torch.distributed.rpc`: a coordinator, an agent, and an observer in each other rank."""

import math
import os
import threading
import time
from typing import Any

import torch
from torch import nn
from torch.distributed import rpc
from torch.futures import Future

from bench.inference.workload import REQUESTS, Samples, Workload


class _Agent:
    """One for each process. RPC calls it from a pool of threads."""

    def __init__(self, workload: Workload) -> None:
        width = workload.out_features
        layers = (nn.Linear(width, width) for _ in range(workload.nlayers))
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(workload.shape), width), *layers)
        self.size = workload.observers if workload.batch else 1
        self.lock = threading.Lock()
        self.waiting: list[tuple[torch.Tensor, Future[int]]] = []
        self.batches: list[tuple[float, int]] = []
        self.began = 0.0


_agent: _Agent


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def _act(state: torch.Tensor) -> Future[int]:
    answer: Future[int] = Future()
    with _agent.lock, torch.no_grad():
        if not _agent.waiting:
            _agent.began = time.perf_counter()
        _agent.waiting.append((state, answer))
        if len(_agent.waiting) == _agent.size:
            states, answers = zip(*_agent.waiting, strict=True)
            _agent.waiting = []
            actions = _agent.model(torch.stack(states)).softmax(1).multinomial(1)
            for each, action in zip(answers, actions.ravel().tolist(), strict=True):
                each.set_result(action)
            _agent.batches.append((time.perf_counter() - _agent.began, _agent.size))
    return answer


def _batches() -> list[tuple[float, int]]:
    return _agent.batches


def _observe(shape: tuple[int, ...]) -> list[float]:
    latencies = []
    for _ in range(REQUESTS):
        state, asked = torch.rand(shape), time.perf_counter()
        rpc.rpc_sync("rank1", _act, (state,))
        latencies.append(time.perf_counter() - asked)
    return latencies


def _rank(rank: int, workload: Workload, results: Any) -> None:
    global _agent
    os.environ.update(MASTER_ADDR=workload.master_addr, MASTER_PORT=workload.master_port)
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    _agent = _Agent(workload)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=workload.world_size)
    if rank == 0:
        observers = (f"rank{other}" for other in range(2, workload.world_size))
        calls = [rpc.rpc_async(name, _observe, (workload.shape,), timeout=0) for name in observers]
        latencies = [seconds for call in calls for seconds in call.wait()]
        results.append(Samples(rpc.rpc_sync("rank1", _batches), latencies))
    rpc.shutdown()


def run(workload: Workload) -> Samples:
    with torch.multiprocessing.get_context("spawn").Manager() as manager:
        results = manager.list()
        torch.multiprocessing.start_processes(_rank, (workload, results), workload.world_size)  # type: ignore[attr-defined, no-untyped-call]
        samples: Samples = results[0]
        return samples
