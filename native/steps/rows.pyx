"""Copies whole rows between arrays, by index."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from _arrays cimport ANY, apart, copy_row, indexes, plain, prefetch, row_bytes, same_rows, start

cnp.import_array()

cdef extern from *:
    void thread_fence "__atomic_thread_fence"(int) noexcept nogil
    int SEQUENTIAL "__ATOMIC_SEQ_CST"

cdef enum:
    AHEAD = 24  # rows between a prefetch and its use: enough to cover a miss to main memory


cdef Py_ssize_t check(cnp.ndarray indexed, cnp.ndarray packed, Py_ssize_t count) except -1:
    """Returns the bytes in a row, having checked that rows can be copied between the two arrays."""
    same_rows(indexed, packed)
    apart(indexed, packed)
    if len(packed) < count:
        raise ValueError(f"{count} indices were given for {len(packed)} rows")
    return row_bytes(indexed)


def gather(source, indices, out):
    """Sets out[i] = source[indices[i]], for int64 `indices`. Further rows of `out` are left as they are."""
    cdef const int64_t* index = indexes(indices, "indices", ANY, 0, len(plain(source, "source", False)))
    cdef Py_ssize_t i, n = len(indices), size = check(source, plain(out, "out", True), n)
    apart(indices, out)
    cdef const char* rows = <char*>start(source)
    cdef char* to = <char*>start(out)
    with nogil:
        for i in range(min(n, <Py_ssize_t>AHEAD)):
            prefetch(rows + index[i] * size)
        for i in range(n):
            if i + AHEAD < n:
                prefetch(rows + index[i + AHEAD] * size)
                prefetch(rows + (index[i + AHEAD] + 1) * size - 1)
            copy_row(to + i * size, rows + index[i] * size, size)


def scatter(source, indices, out, rows=None):
    """Sets out[indices[i]] = source[i] in order, for int64 `indices`. An index of -1 skips its row.

    Given int64 `rows`, it takes source[rows[i]] in place of source[i].
    """
    cdef const int64_t* index = indexes(indices, "indices", ANY, -1, len(plain(out, "out", True)))
    cdef Py_ssize_t i, n = len(indices), available = len(plain(source, "source", False))
    cdef const int64_t* row = NULL
    cdef Py_ssize_t size = check(out, source, n if rows is None else 0)
    apart(indices, out)
    if rows is not None:
        row = indexes(rows, "rows", n, 0, available)
        apart(rows, out)
    cdef const char* given = <char*>start(source)
    cdef char* to = <char*>start(out)
    with nogil:
        for i in range(n):
            if index[i] >= 0:
                copy_row(to + index[i] * size, given + (i if row == NULL else row[i]) * size, size)


def fence():
    """Keeps memory accesses before the call ahead of those after it, as other processors see them."""
    thread_fence(SEQUENTIAL)
