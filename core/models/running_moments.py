"""Running means and variances, for standardising observations and scaling rewards.

Moments are float32 [3, width]: the count, the mean and the variance of each column. They are kept among the
weights, so they are published and saved with them.
"""

import numpy as np

from repertory.core.data.columns import Array

LIMIT = 10.0  # Standardised values are clipped to plus or minus this.
EPSILON = 1e-8  # This is added to a variance before its root is taken.


def of(values: Array) -> Array:
    """Returns the moments of the rows of `values`, as float64."""
    mean = values.mean(0, dtype=np.float64)
    return np.array([np.full_like(mean, len(values)), mean, values.var(0, dtype=np.float64)])


def joined(parts: Array) -> Array:
    """Returns the moments of all the rows that have the moments `parts`, which is [parts, 3, width]."""
    counts, means, variances = parts.swapaxes(0, 1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return np.array([count, mean, (counts * (variances + (means - mean) ** 2)).sum(0) / count])


def merged(moments: Array, added: Array) -> Array:
    """Returns the moments with the `added` ones counted in."""
    return joined(np.array([moments, added], np.float64)).astype(np.float32)


def scale(moments: Array) -> Array:
    """Returns 1 over each column's standard deviation, or 1 until something has been counted."""
    count = moments[0]
    variance = moments[2]
    return np.where(count > 0, 1 / np.sqrt(variance + np.float32(EPSILON)), np.float32(1))
