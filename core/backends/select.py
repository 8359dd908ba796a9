"""Builds things on the backend that is asked for, and imports PyTorch only if that backend needs it."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from repertory.core.backends.all_reduce import AllReduce
from repertory.core.backends.interface import Acting, Backend, Network, Trainer, Training
from repertory.core.backends.native.network import NativeNetwork
from repertory.core.backends.native.trainer import NativeTrainer
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import Runtime

log = logging.getLogger(__name__)


def make_network(acting: Acting, backend: Backend) -> Network:
    """Builds a network that acts. Its weights are yet to be loaded."""
    if backend.native:
        return NativeNetwork(acting, Runtime(notify=log.warning), threads=backend.threads)
    from repertory.core.backends.torch_network import TorchNetwork

    return TorchNetwork(acting, backend)


def make_trainer(training: Training, backend: Backend, seeds: Seeds, all_reduce: AllReduce | None) -> Trainer:
    """Builds a trainer, whose first weights come from `seeds`."""
    if backend.native:
        return NativeTrainer(training, seeds, backend, all_reduce)
    from repertory.core.backends.torch_trainer import TorchTrainer

    return TorchTrainer(training, seeds, backend, all_reduce)


@contextlib.contextmanager
def default_torch_state() -> Iterator[None]:
    """Gives PyTorch its usual settings for a while, whatever the calling program has changed.

    Gradients are on, and float32 is the default dtype. Afterwards those, the number of threads and the
    current GPU are as they were before. It never imports PyTorch.
    """
    torch = sys.modules.get("torch")
    threads_before = torch.get_num_threads() if torch else None
    try:
        with contextlib.ExitStack() as stack:
            if torch:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                if torch.cuda.is_initialized():
                    stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            yield
    finally:
        # Only `device` changes the threads, and PyTorch may have been imported in the meantime.
        if device := sys.modules.get("repertory.core.backends.device"):
            device.set_threads(threads_before or device.FIRST_THREADS)
