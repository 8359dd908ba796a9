"""Turns chosen actions, a row each, into the values that an environment takes."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from _arrays cimport plain, row_bytes, start, typed, vector

cnp.import_array()

cdef object empty = np.empty


cdef Py_ssize_t width_of(cnp.ndarray array) except -1:
    """Returns the values in a row of an array, having checked that it is float32, float64 or int64."""
    cdef int dtype = cnp.PyArray_TYPE(array)
    if not (dtype in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) or cnp.PyArray_EquivTypenums(dtype, cnp.NPY_INT64)):
        raise TypeError(f"actions must be float32, float64 or int64, not {array.dtype}")
    return row_bytes(array) // cnp.PyArray_ITEMSIZE(array)


cdef inline double value_at(const void* values, int dtype, Py_ssize_t index) noexcept:
    if dtype == cnp.NPY_FLOAT32:
        return (<const float*>values)[index]
    return (<const double*>values)[index] if dtype == cnp.NPY_FLOAT64 else (<const int64_t*>values)[index]


def scale(middle, half_width, out, chosen):
    """Sets out = middle + half_width * chosen. Those three are float64, and the first two have one row."""
    cdef Py_ssize_t row, i, width = width_of(plain(chosen, "chosen", False))
    cdef const double* middles = <double*>vector(middle, "middle", cnp.NPY_FLOAT64, width)
    cdef const double* half_widths = <double*>vector(half_width, "half_width", cnp.NPY_FLOAT64, width)
    if width_of(typed(out, "out", cnp.NPY_FLOAT64, True)) != width or len(out) != len(chosen):
        raise ValueError("out must have the shape of chosen")
    cdef double* to = <double*>start(out)
    cdef const void* given = start(chosen)
    cdef int dtype = cnp.PyArray_TYPE(chosen)
    for row in range(len(chosen)):
        for i in range(width):
            to[row * width + i] = middles[i] + half_widths[i] * value_at(given, dtype, row * width + i)


cpdef take_leaf(Py_ssize_t first, low, high, out, chosen):
    """Writes one leaf of the action space to `out`, from the columns of `chosen` that begin at `first`.

    For choices, `low` is int64 and is added to them, and `high` is None. Otherwise `low` and `high` are the
    float64 bounds that the values are clipped to.
    """
    cdef bint choices = high is None
    cdef int out_dtype = cnp.PyArray_TYPE(plain(out, "out", True))
    if not (out_dtype == cnp.NPY_INT64 if choices else out_dtype in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)):
        wide = empty(out.shape, np.int64 if choices else np.float64)
        take_leaf(first, low, high, wide, chosen)
        out[...] = wide
        return
    cdef Py_ssize_t row, i, stride = width_of(plain(chosen, "chosen", False))
    cdef Py_ssize_t width = width_of(out)
    cdef int dtype = cnp.PyArray_TYPE(chosen)
    if len(out) != len(chosen) or not 0 <= first <= stride - width:
        raise ValueError(f"actions of shape {chosen.shape} do not fit {out.dtype} {out.shape}")
    cdef const void* lows = vector(low, "low", cnp.NPY_INT64 if choices else cnp.NPY_FLOAT64, width)
    cdef const double* highs = NULL if choices else <double*>vector(high, "high", cnp.NPY_FLOAT64, width)
    cdef void* to = start(out)
    cdef double value
    for row in range(len(chosen)):
        for i in range(width):
            value = value_at(start(chosen), dtype, row * stride + first + i)
            if choices:
                (<int64_t*>to)[row * width + i] = <int64_t>value + (<const int64_t*>lows)[i]
                continue
            if value < (<const double*>lows)[i]:
                value = (<const double*>lows)[i]
            elif value > highs[i]:
                value = highs[i]
            if out_dtype == cnp.NPY_FLOAT32:
                (<float*>to)[row * width + i] = <float>value
            else:
                (<double*>to)[row * width + i] = value


def new_leaf(Py_ssize_t first, low, high, tuple shape, dtype, chosen):
    """Returns what `take_leaf` writes, in a new array whose rows have this shape and dtype."""
    out = empty((len(chosen), *shape), dtype)
    take_leaf(first, low, high, out, chosen)
    return out
