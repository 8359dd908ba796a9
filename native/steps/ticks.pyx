"""Takes a collector's ticks one after another, without coming back to Python between them."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from _arrays cimport ANY, floats, plain, start

cnp.import_array()


cdef inline double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


@cython.final
cdef class Feed:
    """Deals out values that were drawn for several ticks at once. Each call fills `inputs` for one tick.

    Attributes:
        left: The number of ticks that it still has values for.
    """

    cdef public Py_ssize_t left
    cdef Py_ssize_t ticks
    cdef list inputs, blocks

    def __cinit__(self, inputs):
        self.inputs = [plain(array, "each input", True) for array in inputs]

    def fill(self, blocks, Py_ssize_t ticks):
        """Takes a block for each input, which has that input's rows for so many ticks."""
        blocks = [plain(block, "each block", False) for block in blocks]
        for array, block in zip(self.inputs, blocks, strict=True):
            if block.dtype != array.dtype or block.nbytes != ticks * array.nbytes:
                raise ValueError(f"a block of {block.shape} is not {ticks} times an input of {array.shape}")
        self.blocks, self.ticks, self.left = blocks, ticks, ticks

    def __call__(self):
        if not 0 < self.left <= self.ticks:
            raise IndexError("the feed is empty")
        cdef Py_ssize_t i, size, tick = self.ticks - self.left
        for i in range(len(self.inputs)):
            size = cnp.PyArray_NBYTES(<cnp.ndarray>self.inputs[i])
            memcpy(start(self.inputs[i]), <char*>start(self.blocks[i]) + tick * size, size)
        self.left -= 1


def all_zero(values):
    """Returns whether a float32 vector holds only zeros."""
    cdef const float* value = floats(values, "values", ANY)
    cdef Py_ssize_t i
    cdef bint found = False
    for i in range(len(values)):
        found |= value[i] != 0
    return not found


def take_ticks(
    list prepare, list choose, list act, step, list stepped, list record, Py_ssize_t most, double seconds
):
    """Takes up to `most` ticks, and begins none after `seconds`. The first must have been prepared.

    Each part of a tick is some functions without arguments, which are called in this order.

    Args:
        prepare: They write the inputs of the networks.
        choose: They run the networks, and return whether that worked. They must change nothing that lasts.
        act: They turn the results into actions.
        step: It steps the environments, and returns the env steps.
        stepped: They follow that.
        record: They log the tick, and return whether it must be the last.

    Returns:
        The ticks, their env steps, the seconds that went on `step`, and whether another tick has been
        prepared but could not be chosen for.
    """
    cdef Py_ssize_t ticks = 0, steps = 0
    cdef double began, ended = now(), deadline = ended + seconds, stepping = 0
    cdef bint last = False
    while True:
        for call in choose:
            if not call():
                return ticks, steps, stepping, True
        for call in act:
            call()
        began = now()
        steps += <Py_ssize_t>step()
        ended = now()
        stepping += ended - began
        for call in stepped:
            call()
        for call in record:
            last |= <bint>call()
        ticks += 1
        if last or ticks >= most or ended > deadline:
            return ticks, steps, stepping, False
        PyErr_CheckSignals()
        for call in prepare:
            call()
