"""What only running users' code or PyTorch can tell. It runs once, at launch, in a process of its own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from actors.run.plan import prepare_process
from core import algorithms
from core.columns import Fields
from core.config.sections import Config
from core.envs.facts import EnvFacts
from core.errors import CheckpointError, ConfigError
from core.models.backends import weight_fields
from core.models.initial import read_initial
from core.seeds import Seeds

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm


@dataclass(frozen=True)
class Findings:
    env: EnvFacts
    weights: dict[str, Fields]  # by policy
    gpus: int


def probe(config: Config, registered: Mapping[str, bytes] | None = None, resuming: bool = False) -> Findings:
    from core.envs import build

    prepare_process(config, registered or {})
    env, weights = build.probe(config.env, Seeds(config.seed)), {}
    for name, agents in env.assign(config.all_policies).items():
        settings = config.all_policies[name].settings
        weights[name] = weight_fields(
            algorithms.find(settings.algorithm)(settings, env.agents[agents[0]]).model
        )
    if config.learner.load and not resuming:
        try:
            read_initial(Path(config.learner.load), weights)
        except CheckpointError as error:
            raise ConfigError(f"learner.load: {error}", "learner.load") from None
    return Findings(env, weights, _gpus(config.learner.device))


def _gpus(device: str) -> int:
    """Spares a machine without a GPU the seconds that importing PyTorch takes."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device == "cpu" or (device == "auto" and (hidden or not any(map(os.path.exists, _GPU_DEVICES)))):
        return 0
    import torch

    return torch.cuda.device_count()
