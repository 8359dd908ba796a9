"""Reads the arguments of `--space`, each of which gives the values that a search may try for one key."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from repertory.core.config.load import parse_values
from repertory.core.errors import UsageError
from repertory.core.settings.scalars import scalar

_RANGES: dict[str, Callable[[Any, Any], BaseDistribution]] = {
    "log": lambda low, high: FloatDistribution(low, high, log=True),
    "uniform": FloatDistribution,
    "int": IntDistribution,
    "logint": lambda low, high: IntDistribution(low, high, log=True),
}
_FORMS = "key=a,b,c, key=uniform(low,high), key=log(low,high), key=int(low,high) or key=logint(low,high)"


@dataclass(frozen=True)
class Space:
    """The distribution of each key. A choice is kept as JSON, since Optuna can store no list or dict."""

    distributions: dict[str, BaseDistribution]

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Space":
        """Reads each `key=values`, or raises `UsageError`."""
        distributions = dict(map(_parse, arguments))
        if len(distributions) < len(arguments):
            raise UsageError("--space takes each key once")
        return cls(distributions)

    def overrides(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Turns a trial's parameters into settings.

        A real number keeps four digits, which are all that count.
        """
        settings = dict(parameters)
        for key, value in parameters.items():
            if isinstance(value, str):
                settings[key] = json.loads(value)
            elif isinstance(value, float):
                settings[key] = float(f"{value:.4g}")
        return settings

    def extremes(self) -> dict[str, list[Any]]:
        """Returns, for each key, every choice or both ends of its range."""
        values = {}
        for key, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                values[key] = [json.loads(str(choice)) for choice in each.choices]
            else:
                assert isinstance(each, FloatDistribution | IntDistribution)
                values[key] = [each.low, each.high]
        return values


def _parse(argument: str) -> tuple[str, BaseDistribution]:
    key, _, text = argument.partition("=")
    if not key or not text.strip(", "):
        raise UsageError(f"--space {argument!r:.80} should have the form {_FORMS}")
    if key in ("run_dir", "seed"):
        raise UsageError(f"--space cannot search {key}, which each trial is given")
    call = re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text)
    if not call:
        return key, CategoricalDistribution([json.dumps(value) for value in parse_values(key, text)])

    kind, bounds = call[1], [scalar(bound.strip()) for bound in call[2].split(",")]
    numbers = all(type(bound) in (int, float) and math.isfinite(bound) for bound in bounds)
    if kind not in _RANGES or len(bounds) != 2 or not numbers:
        raise UsageError(f"--space {argument!r:.80} should have the form {_FORMS}")
    low, high = bounds
    if (
        low >= high
        or (kind.startswith("log") and low <= 0)
        or (kind.endswith("int") and (low % 1 or high % 1))
    ):
        raise UsageError(
            f"--space {argument!r:.80}: low must be below high, above 0 for log, and both whole for int"
        )
    return key, _RANGES[kind](low, high)
