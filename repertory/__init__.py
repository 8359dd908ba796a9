"""Repertory, a fast and fault-tolerant runtime for distributed reinforcement learning.

`train` runs a config to its end, `Run` gives you the loop, and `load_policy` opens the result:

    result = repertory.train("ppo.yaml", {"env.id": "Acrobot-v1", "stop.mean_return": -100})
    action = repertory.load_policy(result.run_dir).act(observation)

`repertory.parts` has what an algorithm of your own is made from, and `repertory.native` has kernels
for returns and prioritized sampling. The packages `core`, `actors` and `configs` inside this one are
internal.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "ConfigError",
    "Event",
    "Policy",
    "Result",
    "Run",
    "RunError",
    "client",
    "distill",
    "evaluate",
    "export",
    "load_policy",
    "log",
    "log_scalar",
    "native",
    "parts",
    "register",
    "report",
    "train",
]

_HOMES = {
    "CheckpointError": "core.errors",
    "ConfigError": "core.errors",
    "Event": "actors.monitoring.events",
    "Policy": "core.playing.user_policy",
    "Result": "actors.session.session",
    "Run": "actors.api.run",
    "RunError": "core.errors",
    "distill": "actors.api.shrinking",
    "evaluate": "actors.api.evaluation",
    "export": "actors.api.exporting",
    "load_policy": "actors.api.policies",
    "log": "actors.runtime.user_metrics",
    "log_scalar": "actors.runtime.user_metrics",
    "register": "core.registry",
    "report": "actors.reporting.page",
    "train": "actors.api.training",
}

if TYPE_CHECKING:
    from repertory import client, native, parts
    from repertory.actors.api.evaluation import evaluate
    from repertory.actors.api.exporting import export
    from repertory.actors.api.policies import load_policy
    from repertory.actors.api.run import Run
    from repertory.actors.api.shrinking import distill
    from repertory.actors.api.training import train
    from repertory.actors.monitoring.events import Event
    from repertory.actors.reporting.page import report
    from repertory.actors.runtime.user_metrics import log, log_scalar
    from repertory.actors.session.session import Result
    from repertory.core.errors import CheckpointError, ConfigError, RunError
    from repertory.core.playing.user_policy import Policy
    from repertory.core.registry import register
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> object:
        """Imports a public name on its first use, so that `status` and `stop` start at once."""
        if name not in __all__:
            raise AttributeError(f"module 'repertory' has no attribute {name!r}")
        if name not in _HOMES:
            return importlib.import_module(f"repertory.{name}")
        return getattr(importlib.import_module(f"repertory.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
