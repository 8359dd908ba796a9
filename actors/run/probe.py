"""What only running users' code or PyTorch can tell. It runs once, at launch, in a process of its own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from actors.run.plan import prepare_process
from core import algorithms, references
from core.columns import Fields
from core.config.sections import SAMPLERS, Config
from core.envs.facts import EnvFacts
from core.envs.lineup import Lineup, line_up
from core.episodes import EpisodeFunction
from core.errors import CheckpointError, ConfigError
from core.fragments import step_fields
from core.models.backends import weight_fields
from core.models.initial import starting_weights
from core.saved import rivals
from core.seating import scripted
from core.seeds import Seeds

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm


@dataclass(frozen=True)
class Findings:
    env: EnvFacts
    lineup: Lineup
    weights: dict[str, Fields]  # by policy, but for scripts
    steps: dict[str, Fields]  # what is logged of each
    gpus: int


def probe(config: Config, registered: Mapping[str, bytes] | None = None, resuming: bool = False) -> Findings:
    from core.envs import build

    prepare_process(config, registered or {})
    env, weights, rng = build.probe(config.env, Seeds(config.seed)), {}, Seeds(0).generator()
    lineup, steps = line_up(config, env), {}
    for name, spaces in lineup.spaces.items():
        if not (policy := config.entry(name)).script:
            algorithm = algorithms.find(policy.settings.algorithm)(policy.settings, spaces)
            weights[name], steps[name] = (
                weight_fields(algorithm.model),
                step_fields(spaces.seen, algorithm.recorded),
            )
            if function := policy.settings.on_episode:
                steps[name] |= EpisodeFunction(function, steps[name]).added(steps[name])
            if policy.replay.sampler not in SAMPLERS:
                references.resolve(policy.replay.sampler, "replay.sampler")
    for hook in config.learner.hooks:
        references.resolve(hook.call, "learner.hooks")
    if not resuming:
        starting_weights(config, weights)
    if config.league.opponents:
        lineup.require_sides("league.opponents")
        if len(lineup.ours) < 2:
            raise ConfigError("a league needs a policy in training on each side", "league.opponents")
    scripted(config, lineup, rng)
    try:
        rivals(config.judges, lineup, rng)
    except CheckpointError as error:
        raise ConfigError(f"evaluator.opponents: {error}", "evaluator.opponents") from None
    return Findings(env, lineup, weights, steps, _gpus(config.learner.device))


def _gpus(device: str) -> int:
    """Spares a machine without a GPU the seconds that importing PyTorch takes."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device == "cpu" or (device == "auto" and (hidden or not any(map(os.path.exists, _GPU_DEVICES)))):
        return 0
    import torch

    return torch.cuda.device_count()
