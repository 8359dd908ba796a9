"""Everything that differs between a CPU and a GPU under PyTorch."""

import contextlib
import gc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from repertory.core.backends.all_reduce import SHARD
from repertory.core.backends.interface import Backend
from repertory.core.data.columns import Array
from repertory.core.tracing.watcher import without_garbage_collection

log = logging.getLogger(__name__)

Tensors: TypeAlias = dict[str, Tensor]
Result = TypeVar("Result")

FIRST_THREADS = torch.get_num_threads()  # PyTorch's setting before any backend changed it


def set_threads(count: int) -> None:
    """Sets the number of PyTorch's CPU threads, unless it is that already."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


class Gate:
    """Lets threads work side by side, except while one of them needs to be alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._alone: int | None = None

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Waits for any thread that is alone, and then keeps others from being so. It may be nested."""
        thread = threading.get_ident()
        if thread in self._working or thread == self._alone:
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: self._alone is None)
            self._working.add(thread)
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(thread)
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits for the other threads to leave, and keeps them out. It must be inside `shared`."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._working.discard(thread)  # Otherwise two that asked at once would wait for each other.
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._alone is None)
                self._alone = thread
                self._changed.wait_for(lambda: not self._working)
            yield
        finally:
            with self._changed:
                self._working.add(thread)
                if self._alone == thread:
                    self._alone = None
                self._changed.notify_all()


# A capture takes over state that the whole process shares, such as the GPU's random generator.
_gate = Gate()


class Device:
    """The device on which one network or trainer computes.

    On a GPU a trainer computes on the thread's current stream, as any code of a user's around it does.

    Args:
        serving: Whether it is for inference. That has a stream of its own, whose work goes first.
    """

    def __init__(self, backend: Backend, *, serving: bool = False) -> None:
        self.where = torch.device(backend.device)
        self.cuda = self.where.type == "cuda"
        self._bf16 = backend.bf16
        self._serving = serving
        if backend.threads:
            set_threads(backend.threads)
        if self.cuda:
            gc.collect()  # An earlier run in this process may still hold graphs and pinned memory.
            if self.where.index is not None:
                torch.cuda.set_device(self.where)  # Some calls would open a context on GPU 0 otherwise.
            # PyTorch hands out the same few streams again and again, but apart for each priority.
            self._stream = torch.cuda.Stream(self.where, priority=-1 if serving else 0)
            self._copy_stream = torch.cuda.Stream(self.where)
            self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which all work on this device's tensors must be done."""
        if not self.cuda:
            return contextlib.nullcontext()
        return self._on_own_stream() if self._serving else _gate.shared()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with _gate.shared(), torch.cuda.stream(self._stream):
            yield

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for forward passes, which is bfloat16 autocast if the backend asks for it."""
        if not self._bf16:
            return contextlib.nullcontext()
        # A cached cast would go stale in a captured graph.
        return torch.autocast(self.where.type, torch.bfloat16, cache_enabled=False)

    # Copying.

    def pin(self, memory: Array) -> None:
        """Lets the GPU copy straight from `memory`, which is kept for as long as this object is."""
        if not self.cuda:
            return
        with self.computing():
            if code := int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)):
                log.warning(
                    "could not pin %d bytes (CUDA error %d); copies will be slower", memory.nbytes, code
                )
                with contextlib.suppress(RuntimeError):  # The error stands until a launch has raised it.
                    torch.ones(1, device=self.where)
            else:
                weakref.finalize(self, _unpin, memory).atexit = False

    def put(self, columns: Mapping[str, Array]) -> Tensors:
        """Returns the columns as tensors of the same dtypes, without waiting for the copy to a GPU."""
        tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
        if not self.cuda:
            return tensors
        return {
            name: tensor if name == SHARD else tensor.to(self.where, non_blocking=True)
            for name, tensor in tensors.items()
        }

    def put_ahead(self, columns: Mapping[str, Array]) -> Callable[[], Tensors]:
        """Starts a `put` beside the work that is under way. Returns a function that gives its result."""
        if not self.cuda:
            return lambda: self.put(columns)
        with self.computing(), torch.cuda.stream(self._copy_stream):
            tensors = self.put(columns)
            copied = self._copy_stream.record_event()

        def arrived() -> Tensors:
            stream = torch.cuda.current_stream(self.where)
            with self.computing():
                stream.wait_event(copied)
                for tensor in tensors.values():
                    tensor.record_stream(stream)
            return tensors

        return arrived

    # CUDA graphs. These are called inside `computing`.

    @contextlib.contextmanager
    def as_in_a_capture(self) -> Iterator[None]:
        """Runs the block on the stream that captures, and its backward passes on this thread."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.cuda and not self._serving:
                current = torch.cuda.current_stream(self.where)
                self._stream.wait_stream(current)
                stack.callback(current.wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def capture(self, call: Callable[[], Result]) -> Callable[[], Result]:
        """Records `call` as a CUDA graph without running it, and returns a function that replays it.

        A device's graphs share their memory, so a replay's result is valid until the next replay of any.

        Raises:
            RuntimeError: The call does what a graph cannot, such as waiting for a value.
        """
        # The garbage collector could free another graph, which is an error during a capture.
        with _gate.alone(), without_garbage_collection(), self.as_in_a_capture(), _own_workspaces():
            pool = next((graph.pool() for graph in self._graphs), None)
            graph = torch.cuda.CUDAGraph()
            capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
            with capturing, _refusing_waits():
                result = call()
        self._graphs.add(graph)

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    # Its state.

    def generators(self) -> dict[str, torch.Generator]:
        """Returns the generators that draws come from, by their names in a saved state."""
        generators = {"random/torch": torch.default_generator}
        if self.cuda:
            generators["random/cuda"] = torch.cuda.default_generators[self._stream.device_index]
        return generators

    def metrics(self) -> dict[str, float]:
        """Returns a GPU's reserved memory and, if it can be read, its utilisation."""
        if not self.cuda:
            return {}
        metrics = {"gpu_memory_mb": torch.cuda.memory_reserved(self.where) / 2**20}
        # This needs nvidia-ml-py, which has errors of its own, such as on a MIG device.
        with contextlib.suppress(Exception):
            metrics["gpu_use"] = torch.cuda.utilization(self.where) / 100
        return metrics


def _unpin(memory: Array) -> None:
    with _gate.shared():
        torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Gives a capture cuBLAS workspaces that nothing else uses, since freeing any graph frees the usual."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Makes PyTorch raise before it waits for the GPU. A wait in a capture leaves CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It says that it may not notice every wait.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
