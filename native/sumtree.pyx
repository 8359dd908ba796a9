"""Samples indices in proportion to their priorities, for prioritized replay (Schaul et al., 2016)."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from _arrays cimport ANY, cache_aligned, floats, indexes, new_vector, prefetch, start, vector

cnp.import_array()

cdef enum:
    WAYS = 16  # float32 children in a node: one cache line
    MAX_LEVELS = 9
    BLOCK = 256  # leaves that share one cached maximum

MAX_PRIORITY = 1e28  # 2**31 of these still add up in float32
cdef float LARGEST = MAX_PRIORITY
cdef float UNKNOWN = -1  # a block's maximum, after the leaf that held it was lowered

cdef extern from "sumtree.h" nogil:
    float node_sum(const float* node)
    void descend_level(const float* level, const float* below, double* mass, int64_t* index, Py_ssize_t n)
    void descend_level_wide(const float*, const float*, double*, int64_t*, Py_ssize_t)
    bint has_wide_vectors()
    void raise_all(float* x, Py_ssize_t n, float exponent)

cdef bint wide = has_wide_vectors()


def _use_wide_vectors(bint wanted):
    """Turns the AVX2 form of the descent on or off, so that tests can reach both forms."""
    global wide
    wide = wanted and has_wide_vectors()


@cython.final
cdef class SumTree:
    r"""A fixed number of priorities, from which indices can be drawn in proportion.

    Index $i$ has the priority $p_i$, which is 0 at first, and is drawn with the probability

    $$
    P(i) = \frac{p_i}{\sum_j p_j}
    $$

    The priorities are the leaves of a 16-way tree of sums, so setting or drawing one takes logarithmic time.
    A sum is always recomputed from its children, never adjusted, so it cannot drift. A batch walks the tree
    one level at a time, so that its cache misses overlap.

    Arrays must be C-contiguous NumPy arrays of exactly the dtype given. Another type or dtype raises
    `TypeError`, and a wrong shape or layout raises `ValueError`. Only one thread may use a tree at a time.

    Args:
        capacity: The number of priorities, from 1 to `2**31 - 1`.
    """

    cdef readonly Py_ssize_t capacity
    """The number of priorities. Indices run from 0 to `capacity - 1`."""
    cdef int depth
    cdef float* level[MAX_LEVELS]  # level[0] holds the leaves; level[depth - 1] is the root node
    cdef Py_ssize_t nodes[MAX_LEVELS]  # how many nodes each level has
    cdef float* peak  # [blocks] the largest leaf of each block, or UNKNOWN
    cdef Py_ssize_t blocks
    cdef object memory  # the array that holds the levels and the peaks

    def __cinit__(self, Py_ssize_t capacity):
        if not 0 < capacity < 2147483648:
            raise ValueError(f"capacity must be between 1 and 2**31 - 1, not {capacity}")
        self.capacity = capacity
        self.blocks = (capacity + BLOCK - 1) // BLOCK
        cdef Py_ssize_t size = 0, count = capacity
        while self.depth == 0 or count > 1:
            count = (count + WAYS - 1) // WAYS
            self.nodes[self.depth] = count
            size += count * WAYS
            self.depth += 1
        self.memory = np.zeros(size + self.blocks + 16, np.float32)
        cdef float* at = cache_aligned(self.memory)
        for d in range(self.depth):
            self.level[d] = at
            at += self.nodes[d] * WAYS
        self.peak = at

    @property
    def total(self):
        """The sum of all the priorities."""
        return node_sum(self.level[self.depth - 1])

    @property
    def maximum(self):
        """The largest priority that the tree holds at this moment."""
        cdef Py_ssize_t block, i
        cdef float peak, best = 0
        with nogil:
            for block in range(self.blocks):
                peak = self.peak[block]
                if peak == UNKNOWN:
                    for i in range(block * BLOCK, min((block + 1) * BLOCK, self.capacity)):
                        peak = max(peak, self.level[0][i])
                    self.peak[block] = peak
                best = max(best, peak)
        return best

    def values(self):
        """Returns a copy of all the priorities, as a float32 `[capacity]` array."""
        return np.array(<float[:self.capacity]>self.level[0])

    def _at(self, indices):
        """Returns the priorities of some indices, without copying the rest."""
        return np.asarray(<float[:self.capacity]>self.level[0])[indices]

    def update(self, indices, values, float exponent=1, float offset=0):
        r"""Sets the priorities of some indices.

        An index that is given the value $x$ gets the priority

        $$
        p = (x + \epsilon)^\alpha
        $$

        A priority of 0 is never drawn. Where $x + \epsilon$ is 0 the priority is 0, even if $\alpha$ is 0.

        Args:
            indices: int64 `[n]`. The indices to set. If one is repeated, its last value counts.
            values: float32 `[n]`. The value $x$ for each index, from 0 to 1e28, such as the size of a TD
                error.
            exponent: The exponent $\alpha$, from 0 to 1. The lower it is, the more even the sampling.
            offset: The offset $\epsilon$, from 0 to 1, which gives a value of 0 a chance to be drawn.

        Raises:
            IndexError: An index is negative, or not below `capacity`. Nothing is set.
            ValueError: A value is NaN, or a number is outside its range. Nothing is set.
        """
        cdef const int64_t* index = indexes(indices, "indices", ANY, 0, self.capacity)
        cdef Py_ssize_t i, n = len(indices)
        cdef const float* value = floats(values, "values", n)
        if not (0 <= exponent <= 1 and 0 <= offset <= 1):
            raise ValueError(f"exponent and offset must lie in [0, 1], not {exponent} and {offset}")
        for i in range(n):
            if not 0 <= value[i] <= LARGEST:
                raise ValueError(f"values[{i}] is {value[i]}; a priority must lie in [0, 1e28]")
        cdef float* leaves = self.level[0]
        cdef float* peak
        raised = new_vector(n, cnp.NPY_FLOAT32)
        cdef float* new = <float*>start(raised)
        with nogil:
            for i in range(n):
                prefetch(leaves + index[i])
                new[i] = value[i] + offset
            if exponent != 1:
                raise_all(new, n, exponent)
            for i in range(n):
                peak = self.peak + <size_t>index[i] // BLOCK
                if peak[0] != UNKNOWN and new[i] >= peak[0]:
                    peak[0] = new[i]
                elif leaves[index[i]] == peak[0]:
                    peak[0] = UNKNOWN
                leaves[index[i]] = new[i]
            self.resum(index, n)

    cdef void resum(self, const int64_t* index, Py_ssize_t n) noexcept nogil:
        """Recomputes the sums above the `n` leaves in `index`."""
        cdef Py_ssize_t i, node, last
        cdef int d
        for d in range(1, self.depth):
            if self.nodes[d - 1] <= n:  # There are no more nodes than changes, so recompute them all.
                for node in range(self.nodes[d - 1]):
                    self.level[d][node] = node_sum(self.level[d - 1] + node * WAYS)
                continue
            last = -1
            for i in range(n):
                node = index[i] >> (4 * d)
                if node != last:
                    self.level[d][node] = node_sum(self.level[d - 1] + node * WAYS)
                    last = node

    cdef void descend(self, double* mass, int64_t* index, Py_ssize_t n) noexcept nogil:
        """Writes to `index` the leaf that each of `n` masses falls in. It overwrites `mass`."""
        cdef Py_ssize_t i
        cdef int d
        for i in range(n):
            index[i] = 0
        for d in range(self.depth - 1, -1, -1):
            if wide:
                descend_level_wide(self.level[d], self.level[d - 1] if d else NULL, mass, index, n)
            else:
                descend_level(self.level[d], self.level[d - 1] if d else NULL, mass, index, n)

    cdef double filled_total(self) except -1:
        """Returns the sum of all the priorities, and raises if it is 0."""
        cdef double total = node_sum(self.level[self.depth - 1])
        if total == 0:
            raise ValueError("the tree is empty")
        return total

    def find(self, masses):
        r"""Finds the index at which the running sum of the priorities passes each of some masses.

        For a mass $m$, this is the first index $i$ for which

        $$
        p_0 + \dots + p_i > m
        $$

        Masses that are uniform between 0 and `total` therefore give independent draws. The result is never
        an index of priority 0, even for a mass of `total` or more.

        Args:
            masses: float64 `[n]`. The masses $m$, each at least 0.

        Returns:
            A new int64 `[n]` array of indices.

        Raises:
            ValueError: Every priority is 0, or a mass is negative or NaN.
        """
        vector(masses, "masses", cnp.NPY_FLOAT64, ANY)
        self.filled_total()
        if not (masses >= 0).all():
            raise ValueError("masses must not be negative or NaN")
        cdef Py_ssize_t n = len(masses)
        left, indices = masses.copy(), new_vector(n, cnp.NPY_INT64)
        cdef double* mass = <double*>start(left)
        cdef int64_t* index = <int64_t*>start(indices)
        with nogil:
            self.descend(mass, index, n)
        return indices

    def sample(self, uniforms, Py_ssize_t batch, float beta):
        r"""Draws one or more batches of indices in proportion to priority, with their importance weights.

        Sampling is stratified: `total` is divided into `batch` equal parts, and a batch has one draw from
        each. With the uniform number $u_k$, draw $k$ of a batch is the index that `find` gives for the mass

        $$
        m_k = \frac{k + u_k}{\mathrm{batch}} \cdot \mathrm{total}
        $$

        Its importance weight is scaled so that the largest in its batch is 1. If $p_k$ is the priority of
        draw $k$, and $p_\mathrm{min}$ is the least priority drawn in that batch, the weight is

        $$
        w_k = \left( \frac{p_\mathrm{min}}{p_k} \right)^\beta
        $$

        Args:
            uniforms: float64 `[n]`. A random number from 0 to 1 for each draw, such as `rng.random(n)`. The
                tree has no randomness of its own.
            batch: The number of draws in a batch. It must divide `n`.
            beta: The exponent $\beta$, from 0 to 1. With 0 every weight is 1, and with 1 the weights undo
                the bias of sampling by priority.

        Returns:
            The indices, as a new int64 `[n]` array, and their weights, as a new float32 `[n]` array. Each
                has one batch after another.

        Raises:
            ValueError: Every priority is 0, `batch` does not divide `n`, or a number is outside its range.
        """
        cdef const double* uniform = <double*>vector(uniforms, "uniforms", cnp.NPY_FLOAT64, ANY)
        cdef Py_ssize_t i, first, n = len(uniforms)
        if batch < 1 or n % batch:
            raise ValueError(f"{n} uniforms do not make whole batches of {batch}")
        if not 0 <= beta <= 1:
            raise ValueError(f"beta must lie in [0, 1], not {beta}")
        for i in range(n):
            if not 0 <= uniform[i] <= 1:
                raise ValueError(f"uniforms[{i}] is {uniform[i]}, outside [0, 1]")
        cdef double stratum = self.filled_total() / batch
        masses = new_vector(batch, cnp.NPY_FLOAT64)
        indices, weights = new_vector(n, cnp.NPY_INT64), new_vector(n, cnp.NPY_FLOAT32)
        cdef double* mass = <double*>start(masses)
        cdef int64_t* index = <int64_t*>start(indices)
        cdef float* weight = <float*>start(weights)
        cdef float least
        with nogil:
            for first in range(n // batch):
                for i in range(batch):
                    mass[i] = (i + uniform[first * batch + i]) * stratum
                self.descend(mass, index, batch)
                least = self.level[0][index[0]]
                for i in range(batch):
                    weight[i] = self.level[0][index[i]]
                    least = min(least, weight[i])
                for i in range(batch):
                    weight[i] = max(least / weight[i], <float>1e-37)
                raise_all(weight, batch, beta)
                index += batch
                weight += batch
        return indices, weights
