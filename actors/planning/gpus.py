"""Finds the GPUs that a run can use, if it would gain from any."""

import os
from collections.abc import Mapping

from repertory.core.backends.interface import Programs
from repertory.core.errors import Concern, ConfigError
from repertory.core.settings.config import Config

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # These are of NVIDIA, WSL and ROCm.
# Native updates that are estimated to take less than this on one thread are faster than any on a GPU.
_SHORT_UPDATE_SECONDS = 1e-3


def find(config: Config, programs: Mapping[str, Programs]) -> tuple[int, list[Concern]]:
    """Returns how many GPUs there are for the learner, and a warning if `auto` met one that does not work.

    Raises:
        ConfigError: `learner.device` names a GPU that does not work.
    """
    device = config.learner.device
    if device == "cpu" or (device == "auto" and (_plainly_none() or _better_on_cpu(config, programs))):
        return 0, []
    import torch

    count = torch.cuda.device_count()
    if int(device.partition(":")[2] or 0) >= count:
        return count, []
    try:  # A GPU is counted even if its driver is too old, or PyTorch was built without kernels for it.
        torch.ones(1, device="cuda" if device == "auto" else device).item()
    except RuntimeError as error:
        problem = f"PyTorch cannot use the GPU ({str(error).splitlines()[0]})"
        if device != "auto":
            raise ConfigError(f"learner.device is {device}, but {problem}", "learner.device") from None
        return 0, [Concern("learner.device", f"{problem}, so the learner runs on the CPU")]
    return count, []


def _plainly_none() -> bool:
    """Returns whether the machine shows no GPU, which spares it the seconds that importing PyTorch takes."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(map(os.path.exists, _DEVICE_FILES))


def _better_on_cpu(config: Config, programs: Mapping[str, Programs]) -> bool:
    """Returns whether the config asks for the native kernels, or they make every update sooner."""
    learner = config.learner
    if learner.native != "auto":
        return learner.native
    if learner.bf16 or learner.cuda_graphs is True:
        return False
    return all(
        not each.training_obstacle and 0 < each.step_seconds < _SHORT_UPDATE_SECONDS
        for name, each in programs.items()
        if not config.entry(name).frozen
    )
