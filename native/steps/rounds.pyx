"""Joins the segments of several fragments, and lays them out as an on-policy round.

The fragments' rows are numbered one after another, and a row's number is its *key*.
"""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int8_t, int64_t, uint8_t

from _arrays cimport ANY, CUT, STEP, apart, indexes, start, vector

cnp.import_array()

cdef enum:
    NONE = -1


def join(marks, lanes, tails, int64_t first):
    """Finds which earlier segments a fragment goes on with, and updates `tails` as `Ring.append` does.

    Args:
        marks: int8 [rows].
        lanes: int64 [rows].
        tails: int64 [lanes], the key of the CUT row that closed each lane's last segment, or -1.
        first: The key of the fragment's first row.

    Returns:
        int64 [rows]. For a step that starts from the observation in an earlier CUT row, it is that row's key.
        Otherwise it is -1.
    """
    cdef const int8_t* mark = <int8_t*>vector(marks, "marks", cnp.NPY_INT8, ANY)
    cdef Py_ssize_t i, n = len(marks)
    cdef int64_t* tail = <int64_t*>vector(tails, "tails", cnp.NPY_INT64, ANY, True)
    cdef const int64_t* lane = indexes(lanes, "lanes", n, 0, len(tails))
    apart(tails, lanes)
    joints = np.full(n, NONE, np.int64)
    cdef int64_t* joint = <int64_t*>start(joints)
    for i in range(n):
        if not STEP <= mark[i] <= CUT or (mark[i] == STEP and (i + 1 == n or lane[i + 1] != lane[i])):
            raise ValueError(f"row {i} of the fragment is not part of a closed segment")
        if i and mark[i - 1] == STEP:
            tail[lane[i]] = first + i if mark[i] == CUT else NONE
        elif mark[i] == STEP:
            joint[i] = tail[lane[i]]
        elif mark[i] != CUT:  # A CUT row by itself repeats the tail.
            tail[lane[i]] = NONE
    return joints


def lay_out(marks, joints, waiting, int64_t first, Py_ssize_t steps):
    """Takes the oldest steps that are waiting, as the longest segments that they make.

    Args:
        marks: int8 [rows], of consecutive fragments.
        joints: What `join` gave for them.
        waiting: bool [rows], which steps may be taken. Those that are taken are cleared.
        first: The key of the first row.
        steps: How many to take.

    Returns:
        The row of the round that each row goes to, or -1 for none; and the marks of the round's rows.
    """
    cdef const int8_t* mark = <int8_t*>vector(marks, "marks", cnp.NPY_INT8, ANY)
    cdef Py_ssize_t i, row, end = 0, n = len(marks), count = 0
    cdef const int64_t* joint = <int64_t*>vector(joints, "joints", cnp.NPY_INT64, n)
    cdef uint8_t* waits = <uint8_t*>vector(waiting, "waiting", cnp.NPY_BOOL, n, True)
    places, successors = np.full((2, n), NONE, np.int64)
    laid_out = np.empty(2 * steps, np.int8)
    cdef int64_t* place = <int64_t*>start(places)
    cdef int64_t* successor = <int64_t*>start(successors)  # of a CUT row, the step that starts from it
    cdef int8_t* out_mark = <int8_t*>start(laid_out)
    while end < n and steps:
        if waits[end]:
            if mark[end] != STEP or end + 1 == n:
                raise ValueError(f"row {end} is not a step")
            steps -= 1
            if first <= joint[end] < first + end:
                successor[joint[end] - first] = end
        end += 1
    for i in range(end):
        if not waits[i]:
            continue
        row = i
        while row < end and waits[row]:
            waits[row] = False
            place[row], out_mark[count] = count, STEP
            count += 1
            row = row + 1 if successor[row + 1] == NONE else successor[row + 1]
        place[row], out_mark[count] = count, CUT if mark[row] == STEP else mark[row]
        count += 1
    return places, laid_out[:count]
