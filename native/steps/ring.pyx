"""Keeps the books of a replay table: which row follows which, and which steps may be sampled."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t

from _arrays cimport (
    ANY, CUT, STEP, TERMINATED, TRUNCATED, apart, floats, indexes, new_vector, prefetch, start, vector
)

cnp.import_array()

cdef enum:
    NONE = -1


@cython.final
cdef class Ring:
    """A ring of `capacity` rows, overwritten oldest first, each linked to its neighbours in its episode.

    It holds only marks and links. The caller keeps the columns, in the rows that `append` chooses. Vectors of
    rows, keys, lanes and tails are int64, and marks are int8.

    A row's *key* is the number of rows written before it, so a key is never reused. A link leads
    to a newer row, which therefore outlasts it. A step is *live*, and may be sampled, once
    `window` steps from it are known or its episode has ended.

    A lane's *tail* is the key of the CUT row that closed its last segment, or -1. The lane's next
    step is written into that row, which joins the segments and keeps the observation once.
    """

    cdef readonly Py_ssize_t capacity, window, size  # `size` counts the live steps
    cdef readonly int64_t head  # the next key
    cdef bint removes  # whether `remove` has ever been given a row
    cdef dict arrays
    cdef int8_t* mark
    cdef int32_t* after  # [capacity] the next row of the episode, for a row marked STEP
    cdef int32_t* before  # [capacity] the row before, which may since have been overwritten, or NONE
    cdef uint8_t* live
    cdef int64_t* woken  # keys that went live in this call
    cdef Py_ssize_t woken_count

    def __cinit__(self, Py_ssize_t capacity, Py_ssize_t window):
        if not (0 < capacity < 2147483648 and 0 < window <= 65536):
            raise ValueError(f"cannot make a ring of {capacity} rows with windows of {window} steps")
        self.capacity, self.window = capacity, window
        self.arrays = {
            "mark": np.full(capacity, TRUNCATED, np.int8),
            "after": np.zeros(capacity, np.int32),
            "before": np.full(capacity, NONE, np.int32),
            "live": np.zeros(capacity, np.uint8),
        }
        self.mark = <int8_t*>start(self.arrays["mark"])
        self.after = <int32_t*>start(self.arrays["after"])
        self.before = <int32_t*>start(self.arrays["before"])
        self.live = <uint8_t*>start(self.arrays["live"])

    cdef inline int64_t key(self, int64_t row) noexcept nogil:
        """Returns the key of what a row holds."""
        cdef int64_t turn = self.head % self.capacity
        return self.head - turn + row - (self.capacity if row >= turn else 0)

    cdef inline bint holds(self, int64_t key) noexcept nogil:
        """Returns whether a key's row has been written, and not yet overwritten."""
        return 0 <= key < self.head and key >= self.head - self.capacity

    cdef inline int64_t previous(self, int64_t row) noexcept nogil:
        """Returns the row before `row` in its episode, or NONE if the ring does not hold one."""
        cdef int64_t other = self.before[row]
        return other if other != NONE and self.key(other) < self.key(row) else NONE

    cdef void wake(self, int64_t row, Py_ssize_t nearest, Py_ssize_t farthest) noexcept nogil:
        """Makes the steps that lie between `nearest` and `farthest` rows before `row` live."""
        cdef Py_ssize_t distance, i, last, first = self.woken_count
        for distance in range(1, farthest + 1):
            row = self.previous(row)
            if row == NONE:
                break
            if distance >= nearest and not self.live[row]:
                self.live[row] = True
                self.size += 1
                self.woken[self.woken_count] = self.key(row)
                self.woken_count += 1
        for i in range((self.woken_count - first) // 2):  # A queue needs them oldest first.
            last = self.woken_count - 1 - i
            self.woken[first + i], self.woken[last] = self.woken[last], self.woken[first + i]

    cdef object expect_woken(self, Py_ssize_t most):
        """Returns a new vector, in which `wake` will list up to `most` keys."""
        keys = new_vector(most, cnp.NPY_INT64)
        self.woken, self.woken_count = <int64_t*>start(keys), 0
        return keys

    def append(self, marks, lanes, tails):
        """Adds a fragment's rows, given their `marks` and `lanes`, and updates `tails` [lanes].

        Returns:
            The row that each one goes to (-1 for nowhere), the rows whose live step was overwritten, and
            the rows that went live.
        """
        cdef const int8_t* mark = <int8_t*>vector(marks, "marks", cnp.NPY_INT8, ANY)
        cdef Py_ssize_t i, n = len(marks), evictions = 0, closings = 0
        cdef int64_t* tail = <int64_t*>vector(tails, "tails", cnp.NPY_INT64, ANY, True)
        cdef const int64_t* lane = indexes(lanes, "lanes", n, 0, len(tails))
        apart(tails, lanes)
        apart(tails, marks)
        for i in range(n):
            if not STEP <= mark[i] <= CUT or (mark[i] == STEP and (i + 1 == n or lane[i + 1] != lane[i])):
                raise ValueError(f"row {i} of the fragment is not part of a closed segment")
            closings += mark[i] != STEP
        places, evicted_rows = new_vector(n, cnp.NPY_INT64), new_vector(n, cnp.NPY_INT64)
        woken = self.expect_woken(n + closings * self.window)
        cdef int64_t* place = <int64_t*>start(places)
        cdef int64_t* evicted = <int64_t*>start(evicted_rows)
        cdef int64_t row = NONE, last, joint
        cdef bint opens
        with nogil:
            for i in range(n):
                opens = i == 0 or mark[i - 1] != STEP
                last, row = row, NONE
                if opens:
                    joint, tail[lane[i]], last = tail[lane[i]], NONE, NONE
                    if not self.holds(joint):
                        if mark[i] != STEP:
                            place[i] = NONE
                            continue
                    elif mark[i] != STEP or joint >= self.head - self.capacity // 2:
                        row = joint % self.capacity
                    else:  # The tail will soon be overwritten, so the new step gets a fresh row.
                        last = self.previous(joint % self.capacity)
                        self.before[joint % self.capacity] = NONE
                if row == NONE:
                    row = self.head % self.capacity
                    self.head += 1
                    if self.live[row]:
                        self.live[row] = False
                        self.size -= 1
                        evicted[evictions] = row
                        evictions += 1
                    self.before[row] = last
                    if last != NONE:
                        self.after[last] = row
                place[i], self.mark[row] = row, mark[i]
                if not opens:
                    self.wake(row, self.window, self.window)
                if mark[i] == CUT:
                    tail[lane[i]] = self.key(row)
                elif mark[i] != STEP:
                    self.wake(row, 1, self.window - 1)
        return places, evicted_rows[:evictions], self.find(woken[:self.woken_count])[0]

    def close(self, tails):
        """Ends lanes that will send no more, as truncated. Returns the rows that went live."""
        cdef const int64_t* tail = <int64_t*>vector(tails, "tails", cnp.NPY_INT64, ANY)
        woken = self.expect_woken(len(tails) * self.window)
        cdef Py_ssize_t i
        for i in range(len(tails)):
            if self.holds(tail[i]) and self.mark[tail[i] % self.capacity] == CUT:
                self.mark[tail[i] % self.capacity] = TRUNCATED
                self.wake(tail[i] % self.capacity, 1, self.window - 1)
        return self.find(woken[:self.woken_count])[0]

    def remove(self, rows):
        """Stops these steps from being live. Windows that start earlier still pass through them."""
        cdef const int64_t* row = indexes(rows, "rows", ANY, 0, self.capacity)
        cdef Py_ssize_t i
        for i in range(len(rows)):
            self.removes = True
            self.size -= self.live[row[i]]
            self.live[row[i]] = False

    def keys(self, rows):
        """Returns the key of each of these rows."""
        cdef const int64_t* row = indexes(rows, "rows", ANY, 0, self.capacity)
        cdef Py_ssize_t i
        keys = new_vector(len(rows), cnp.NPY_INT64)
        cdef int64_t* key = <int64_t*>start(keys)
        cdef int64_t turn = self.head % self.capacity
        for i in range(len(rows)):
            key[i] = self.head - turn + row[i] - (self.capacity if row[i] >= turn else 0)
        return keys

    def find(self, keys, bint were_live=False):
        """Returns the rows of the keys that still name a live step, and those keys' positions in `keys`.

        `were_live` promises that each did name one, which saves a cache miss if none is ever removed.
        """
        cdef const int64_t* key = <int64_t*>vector(keys, "keys", cnp.NPY_INT64, ANY)
        cdef Py_ssize_t i, n = len(keys), found = 0
        rows, positions = new_vector(n, cnp.NPY_INT64), new_vector(n, cnp.NPY_INT64)
        cdef int64_t* row = <int64_t*>start(rows)
        cdef int64_t* position = <int64_t*>start(positions)
        cdef int64_t lap = self.head - self.head % self.capacity
        for i in range(n):
            if self.holds(key[i]):
                row[found] = key[i] - lap + (self.capacity if key[i] < lap else 0)
                position[found] = i
                found += (were_live and not self.removes) or self.live[row[found]]
        return (rows, positions) if found == n else (rows[:found], positions[:found])

    def windows(self, rows, rewards, double gamma, Py_ssize_t steps):
        """Computes the parts of an n-step return, by following each of `rows` for k <= `steps` steps.

        `rewards` is the table's column, float32 [capacity]. k is smaller where the episode's rows run out.

        Returns:
            For each row, the discounted sum of the rewards, the discount of what follows (gamma ** k, or 0
            after termination), and the row reached.
        """
        cdef const int64_t* first = indexes(rows, "rows", ANY, 0, self.capacity)
        cdef const float* reward = floats(rewards, "rewards", self.capacity)
        cdef Py_ssize_t i, _, n = len(rows)
        sums, discounts = new_vector(n, cnp.NPY_FLOAT32), new_vector(n, cnp.NPY_FLOAT32)
        reached = new_vector(n, cnp.NPY_INT64)
        cdef float* out_sum = <float*>start(sums)
        cdef float* out_discount = <float*>start(discounts)
        cdef int64_t* out_row = <int64_t*>start(reached)
        cdef int64_t row
        cdef double total, discount
        with nogil:
            for i in range(n):
                if i + 8 < n:
                    prefetch(self.mark + first[i + 8])
                    prefetch(self.after + first[i + 8])
                    prefetch(reward + first[i + 8])
                row, total, discount = first[i], 0, 1
                for _ in range(steps):
                    if self.mark[row] != STEP:
                        break
                    total += discount * reward[row]
                    discount *= gamma
                    row = self.after[row]
                out_sum[i], out_row[i] = total, row
                out_discount[i] = 0 if self.mark[row] == TERMINATED else discount
        return sums, discounts, reached

    def around(self, rows, Py_ssize_t before, Py_ssize_t after):
        """Returns the rows from `before` each step to `after` it, and their marks.

        Both are [len(rows), before + 1 + after]. Where the episode, or what is left of it, reaches no
        further, the row at the edge is repeated.
        """
        cdef const int64_t* chosen = indexes(rows, "rows", ANY, 0, self.capacity)
        if not (0 <= before <= 65536 and 0 <= after <= 65536):
            raise ValueError(f"cannot go {before} rows back and {after} ahead")
        cdef Py_ssize_t i, j, n = len(rows), length = before + 1 + after
        paths = np.empty((n, length), np.int64)
        cdef int64_t* path = <int64_t*>start(paths)
        cdef int64_t row
        with nogil:
            for i in range(n):
                path[before] = chosen[i]
                for j in range(before, 0, -1):
                    row = self.previous(path[j])
                    path[j - 1] = path[j] if row == NONE else row
                for j in range(before, length - 1):
                    path[j + 1] = self.after[path[j]] if self.mark[path[j]] == STEP else path[j]
                path += length
        return paths, self.arrays["mark"][paths]

    def among(self, rows, shares, Py_ssize_t most, bint whole):
        """Picks a row for each step, from up to `most` that follow it in its episode.

        With `whole`, it picks from those that follow the oldest step that is held, up to `most` rows back, as
        well. `shares` is float64, and says how far along them each row lies, from 0 to 1.
        """
        cdef const int64_t* chosen = indexes(rows, "rows", ANY, 0, self.capacity)
        cdef Py_ssize_t i, count, reach, n = len(rows)
        cdef const double* share = <double*>vector(shares, "shares", cnp.NPY_FLOAT64, n)
        if not 0 < most <= 1048576:
            raise ValueError(f"cannot go {most} rows ahead")
        picked, followed = new_vector(n, cnp.NPY_INT64), new_vector(2 * most + 1, cnp.NPY_INT64)
        cdef int64_t* out_row = <int64_t*>start(picked)
        cdef int64_t* path = <int64_t*>start(followed)
        cdef int64_t row
        with nogil:
            for i in range(n):
                row, reach, count = chosen[i], most, 0
                while whole and reach < 2 * most and self.previous(row) != NONE:
                    row, reach = self.before[row], reach + 1
                path[0] = row
                while count < reach and self.mark[row] == STEP:
                    row = self.after[row]
                    path[count] = row
                    count += 1
                out_row[i] = path[<Py_ssize_t>(share[i] * count) if 0 <= share[i] < 1 else max(count - 1, 0)]
        return picked

    def segments(self, rows):
        """Lays out steps, given oldest first, as the longest segments they make. Returns rows and marks."""
        cdef const int64_t* chosen = indexes(rows, "rows", ANY, 0, self.capacity)
        cdef Py_ssize_t i, n = len(rows), count = 0
        order, marks = new_vector(2 * n, cnp.NPY_INT64), new_vector(2 * n, cnp.NPY_INT8)
        flags = np.zeros(self.capacity, np.uint8)
        cdef int64_t* out_row = <int64_t*>start(order)
        cdef int8_t* out_mark = <int8_t*>start(marks)
        cdef uint8_t* waiting = <uint8_t*>start(flags)
        cdef int64_t row
        with nogil:
            for i in range(n):
                waiting[chosen[i]] = self.mark[chosen[i]] == STEP
            for i in range(n):
                row = chosen[i]
                if not waiting[row]:
                    continue
                while waiting[row]:
                    waiting[row] = False
                    out_row[count], out_mark[count] = row, STEP
                    count += 1
                    row = self.after[row]
                out_row[count], out_mark[count] = row, CUT if self.mark[row] == STEP else self.mark[row]
                count += 1
        return order[:count], marks[:count]

    def state(self):
        """Returns a copy of the ring's arrays and of `head`, for `restore`."""
        return {name: array.copy() for name, array in self.arrays.items()} | {"head": np.array([self.head])}

    def restore(self, state):
        """Takes over a `state` from a ring of the same capacity, having checked its links."""
        for name, array in self.arrays.items():
            vector(state[name], name, cnp.PyArray_TYPE(array), self.capacity)
        indexes(state["after"].astype(np.int64), "after", ANY, 0, self.capacity)
        indexes(state["before"].astype(np.int64), "before", ANY, NONE, self.capacity)
        indexes(state["live"].astype(np.int64), "live", ANY, 0, 2)
        self.head = indexes(state["head"], "head", 1, 0, 4611686018427387904)[0]
        for name, array in self.arrays.items():
            array[:] = state[name]
        self.size = np.count_nonzero(state["live"])
