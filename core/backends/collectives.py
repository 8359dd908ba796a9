"""Connects learners to each other with `torch.distributed`: Gloo on CPUs, and NCCL on GPUs.

Only tensors of numbers pass between learners, and never a pickle.
"""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import psutil

from repertory.core.data.columns import Array

# While its values for all learners fit in so many bytes, each learner sends them to every other at once.
# That takes one round trip, where Gloo's all-reduce takes two for each further learner.
_DIRECT_BYTES = 1 << 21
MOST_CONNECTING_SECONDS = 60  # however long the learners may wait for each other afterwards


class GroupBrokenError(RuntimeError):
    """Another learner has gone, cannot be reached, or did not do its part in time."""


@contextlib.contextmanager
def _on_the_network() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo begins a message with a place in its own source, and ends it with general advice.
        text = str(error).partition("\n")[0]
        raise GroupBrokenError((text.partition("] ")[2] or text).partition(". ")[0]) from None


class Rendezvous:
    """One learner's copy of the entries by which learners find each other. Its owner passes them round."""

    def __init__(self) -> None:
        import torch.distributed

        self.store: Any = torch.distributed.HashStore()  # type: ignore[attr-defined]
        self._known: set[str] = set()

    def take_own(self) -> dict[str, bytes]:
        """Returns the entries that this learner has made since the last call."""
        keys = set(self.store.list_keys()) - self._known
        self._known |= keys
        return {key: self.store.get(key) for key in keys}

    def add(self, entries: Mapping[str, bytes]) -> None:
        """Takes in the entries of other learners."""
        for key in entries.keys() - self._known:
            self._known.add(key)
            self.store.set(key, entries[key])


class Connection:
    """One learner's connection to all the others. Making it waits for them, and so does each method.

    Whatever waits raises `GroupBrokenError` if it cannot go on. The connection is then of no more use.

    Args:
        rank: This learner's number, counting from 0.
        size: The number of learners.
        rendezvous: Where they find each other.
        address: The one IP address of this machine at which to listen for them.
        seconds: The longest wait for another learner.
        device: This learner's device.
    """

    def __init__(
        self, rank: int, size: int, rendezvous: Rendezvous, *, address: str, seconds: float, device: str
    ) -> None:
        import torch
        import torch.distributed

        self.rank = rank
        self.size = size
        # Those under way, by the id of their tensor. Each keeps the sockets open, so only this holds them.
        self._works: dict[int, Any] = {}
        timeout = datetime.timedelta(seconds=seconds)
        to_connect = datetime.timedelta(seconds=min(seconds, MOST_CONNECTING_SECONDS))
        rendezvous.store.set_timeout(to_connect)
        distributed: Any = torch.distributed
        with _on_the_network():
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
            options._timeout = to_connect
            options._threads = 2  # so that two collectives can be on their way at once
            store = distributed.PrefixStore("gloo", rendezvous.store)
            self._groups = {"cpu": distributed.ProcessGroupGloo(store, rank, size, options)}
            self._groups["cpu"].set_timeout(timeout)
            if device != "cpu":
                os.environ["NCCL_SOCKET_IFNAME"] = "=" + _interface_with(address)
                os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # A timeout would otherwise end the process.
                options = distributed.ProcessGroupNCCL.Options()
                options._timeout = timeout
                store = distributed.PrefixStore("nccl", rendezvous.store)
                self._groups["cuda"] = distributed.ProcessGroupNCCL(store, rank, size, options)
                with torch.cuda.device(device):  # NCCL uses the rendezvous only at its first collective.
                    self.add_up(torch.zeros(1, device=device))

    def add_up(self, values: Any) -> None:
        """Replaces the values of a contiguous array or tensor by their sum, which is the same in all."""
        self.start_adding(values)()

    def start_adding(self, values: Any) -> Callable[[], None]:
        """Begins an `add_up`, and returns a function that waits for its end."""
        import torch

        flat = torch.as_tensor(values).view(-1)
        parts = None
        with _on_the_network():
            if flat.is_cpu and flat.nbytes * self.size <= _DIRECT_BYTES:
                parts = torch.empty((self.size, len(flat)), dtype=flat.dtype)
                self._works[id(flat)] = self._groups["cpu"].alltoall_base(
                    parts, flat.repeat(self.size, 1), [], []
                )
            else:
                self._works[id(flat)] = self._groups[flat.device.type].allreduce([flat])

        def wait() -> None:
            with _on_the_network():
                self._works.pop(id(flat)).wait()
            if parts is not None:
                # Plain additions in the order of the ranks give the same bits on any processor.
                torch.add(parts[0], parts[1], out=flat)
                for part in parts[2:]:
                    flat.add_(part)

        return wait

    def broadcast(self, data: bytes) -> bytes:
        """Returns the bytes that rank 0 gave."""
        length = np.array([len(data)])
        self._broadcast(length)
        received = np.frombuffer(bytearray(length[0] if self.rank else data), np.uint8)
        self._broadcast(received)
        return received.tobytes()

    def _broadcast(self, values: Array) -> None:
        import torch

        with _on_the_network():
            self._groups["cpu"].broadcast([torch.from_numpy(values)]).wait()

    def close(self) -> None:
        """Closes the sockets, so that no other learner goes on waiting for this one."""
        if "cuda" in self._groups:
            self._groups["cuda"].abort()
        self._works.clear()
        self._groups.clear()


def _interface_with(address: str) -> str:
    """Returns the name of the network interface that has this IP address."""
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, found in interfaces if address in (each.address for each in found))
