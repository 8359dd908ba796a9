"""Confidence intervals: of a mean, of a paired difference, and of an interquartile mean."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from repertory.core.data.columns import Array

_T_TABLE = (12.706, 4.303, 3.182, 2.776)  # Student's t at 97.5%, for 1 to 4 degrees of freedom
_NORMAL = 1.959964  # the normal distribution's quantile at 97.5%
_RESAMPLES = 2000


def t_quantile(freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t distribution with that many degrees of freedom.

    Beyond the table it uses Fisher's series, which is within 0.1%.
    """
    if freedom <= len(_T_TABLE):
        return _T_TABLE[freedom - 1]
    return _NORMAL + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5559 / freedom**3


def half_interval(values: Sequence[float]) -> float | None:
    """Returns half the width of the mean's 95% confidence interval, or None with fewer than two values."""
    if len(values) < 2:
        return None
    return t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def paired_difference(
    ours: Sequence[float], theirs: Sequence[float], seeds: Sequence[int]
) -> tuple[float, list[float] | None]:
    """Returns the mean difference of two policies' returns on the same episodes, and its 95% interval.

    Episodes with the same seed, such as the two of a match, are not independent, and so count as one.
    """
    by_seed: dict[int, list[float]] = {}
    for seed, first, second in zip(seeds, ours, theirs, strict=True):
        by_seed.setdefault(seed, []).append(first - second)
    mean = statistics.fmean(ours) - statistics.fmean(theirs)
    spread = half_interval([statistics.fmean(differences) for differences in by_seed.values()])
    return mean, None if spread is None else [mean - spread, mean + spread]


def interquartile_mean(values: Array) -> Array:
    """Returns the mean along the last axis, without its lowest and its highest quarter, each rounded down."""
    count = values.shape[-1]
    mean: Array = np.sort(values)[..., count // 4 : count - count // 4].mean(-1)
    return mean


def bootstrap_interval(values: Array) -> Array:
    """Returns the ends of the 95% percentile bootstrap interval of some values' `interquartile_mean`."""
    if len(values) == 1:
        return np.repeat(values, 2)
    interval: Array = np.percentile(interquartile_mean(values[_resamples(len(values))]), [2.5, 97.5])
    return interval


@functools.lru_cache(8)
def _resamples(count: int) -> Array:
    """Returns indices [resamples, count]. They are always the same, so that a report can be made again."""
    return np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
