"""Turns what lanes see and do, tick by tick, into segments."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int8_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy

from _arrays cimport (
    CUT, LOST, STEP, TERMINATED, TRUNCATED, copy_row, floats, plain, row_bytes, same_rows, start, vector
)

from repertory.native.steps.rows import gather

cnp.import_array()

MOVED = "moved:"  # what the name of a stacked column's flags starts with

cdef enum:
    NONE = -1

ctypedef struct Column:
    const char* current  # a row for each lane
    const char* final
    char* log
    Py_ssize_t size  # the bytes of a row
    # Only for stacks of frames. Of a row that has moved on from the one before, the log has just the last.
    Py_ssize_t depth, frame
    uint8_t* moved


@cython.final
cdef class Recorder:
    """Logs the steps of one policy's lanes, from arrays that the environments and the policy keep rewriting.

    A step is complete, and takes `reward`, when its lane is next `acting` or has an `end`. It gets the
    version of that tick's weights. If it had the version that chose its action, a long wait for its outcome
    would always make it stale.

    Args:
        observation: Arrays with a row for each lane, of what the lane must act on.
        final: The same columns, with the last observation of an episode that has just ended.
        choice: Arrays with a row for each lane, of what the policy chose.
        reward: float32 [lanes].
        end: int8 [lanes]. It is 0, or how the lane's episode ended: TERMINATED, TRUNCATED or LOST.
        acting: bool [lanes], whether the lane must act.
        capacity: The rows that the log can hold, at least three for each lane.
        stacked: The observation's columns that are stacks of frames. A frame that repeats one of the step
            before is not copied, and `flush` writes them packed, as `core.data.frame_stacks` describes.
    """

    cdef readonly Py_ssize_t capacity, rows
    cdef readonly Py_ssize_t steps  # the complete steps in the log
    cdef Py_ssize_t lanes
    cdef dict log
    cdef list stacked, logged
    cdef tuple kept  # the arrays that the pointers lead into
    cdef Column* columns  # those of the observation, and then those of the choice
    cdef Py_ssize_t observed, count
    cdef const float* reward
    cdef const int8_t* end
    cdef const uint8_t* acting
    cdef int64_t* open_row  # [lanes] the row of the observation that the lane last saw
    cdef uint8_t* was_acting  # [lanes]
    cdef int8_t* mark
    cdef int64_t* lane
    cdef int64_t* before  # [capacity] the row before in the same segment, for a row that has moved on
    cdef float* logged_reward
    cdef int64_t* version

    def __cinit__(
        self, dict observation, dict final, dict choice, reward, end, acting, Py_ssize_t capacity, stacked=()
    ):
        self.lanes, self.capacity = len(plain(reward, "reward", False)), capacity
        self.reward = floats(reward, "reward", self.lanes)
        self.end = <int8_t*>vector(end, "end", cnp.NPY_INT8, self.lanes)
        self.acting = <uint8_t*>vector(acting, "acting", cnp.NPY_BOOL, self.lanes)
        if capacity < 3 * self.lanes:
            raise ValueError(f"a log of {capacity} rows is too short for {self.lanes} lanes")
        for array in [*observation.values(), *final.values(), *choice.values()]:
            if len(plain(array, "each array", False)) != self.lanes:
                raise ValueError(f"each array must have {self.lanes} rows, not {len(array)}")
        for name, array in observation.items():
            same_rows(array, final[name])
        self.log = {
            name: np.zeros((capacity, *array.shape[1:]), array.dtype)
            for name, array in (observation | choice).items()
        }
        if len(self.log) != len(observation) + len(choice):
            raise ValueError("an observation and a choice share a name")
        self.observed, self.count = len(observation), len(self.log)
        self.stacked = [name for name in observation if name in stacked]
        table = np.zeros(self.count * sizeof(Column) + 1, np.uint8)
        self.columns = <Column*>start(table)
        cdef Column* column = self.columns
        for name, array in (observation | choice).items():
            column.current, column.final = <char*>start(array), <char*>start(final.get(name, array))
            column.log, column.size = <char*>start(self.log[name]), row_bytes(array)
            if name in self.stacked:
                self.log[MOVED + name] = np.zeros(capacity, np.bool_)
                column.depth, column.moved = array.shape[1], <uint8_t*>start(self.log[MOVED + name])
                column.frame = column.size // column.depth
            column += 1
        self.log["reward"] = np.zeros(capacity, np.float32)
        self.log["version"] = np.zeros(capacity, np.int64)
        self.log["mark"] = np.zeros(capacity, np.int8)
        self.log["lane"] = np.zeros(capacity, np.int64)
        self.logged = list(self.log.values())
        self.mark, self.lane = <int8_t*>start(self.log["mark"]), <int64_t*>start(self.log["lane"])
        self.logged_reward = <float*>start(self.log["reward"])
        self.version = <int64_t*>start(self.log["version"])
        self.kept = (
            np.full(self.lanes, NONE, np.int64), np.zeros(self.lanes, np.uint8), np.zeros(capacity, np.int64),
            table, reward, end, acting, *observation.values(), *final.values(), *choice.values(),
        )
        self.open_row, self.was_acting = <int64_t*>start(self.kept[0]), <uint8_t*>start(self.kept[1])
        self.before = <int64_t*>start(self.kept[2])

    @property
    def full(self):
        """Whether the next tick might not fit."""
        return self.rows + 2 * self.lanes > self.capacity

    cdef inline const char* frame_of(self, const Column* column, Py_ssize_t row, Py_ssize_t frame) noexcept:
        """Returns where the log has one frame of a row's stack."""
        while column.moved[row] and frame < column.depth - 1:
            row, frame = self.before[row], frame + 1
        return column.log + row * column.size + frame * column.frame

    cdef bint has_moved_on(self, const Column* column, const char* stack, Py_ssize_t row) noexcept:
        """Returns whether a stack is that of a logged row, less its oldest frame and with one more."""
        cdef Py_ssize_t frame
        for frame in range(1, column.depth):
            if memcmp(stack + (frame - 1) * column.frame, self.frame_of(column, row, frame), column.frame):
                return False
        return True

    cdef inline Py_ssize_t add(self, Py_ssize_t lane, int8_t mark, Py_ssize_t before) noexcept:
        """Appends a row with the lane's observation, or its final one, and returns the row's index."""
        cdef Py_ssize_t i, skipped, row = self.rows
        cdef const Column* column
        cdef const char* source
        for i in range(self.observed):
            column, skipped = self.columns + i, 0
            source = (column.current if mark == CUT else column.final) + lane * column.size
            if column.moved != NULL:
                column.moved[row] = before != NONE and self.has_moved_on(column, source, before)
                skipped = column.moved[row] * (column.size - column.frame)
            copy_row(column.log + row * column.size + skipped, source + skipped, column.size - skipped)
        self.mark[row], self.lane[row], self.before[row] = mark, lane, before
        self.rows += 1
        return row

    def record(self, int64_t version):
        """Logs a tick, given the version of the weights that acted. Returns whether the log is then `full`.

        Call it after the first reset, and after each tick. A full log still takes a tick that adds no row.
        """
        cdef Py_ssize_t i, lane, row, before
        if self.rows + 2 * self.lanes > self.capacity:
            for lane in range(self.lanes):
                if self.acting[lane] or (self.open_row[lane] != NONE and self.end[lane] not in (0, LOST)):
                    raise OverflowError("the log is full; flush it first")
        cdef const Column* column
        cdef int8_t end
        for lane in range(self.lanes):
            row, end, before = self.open_row[lane], self.end[lane], NONE
            if self.was_acting[lane]:
                for i in range(self.observed, self.count):
                    column = self.columns + i
                    copy_row(column.log + row * column.size, column.current + lane * column.size, column.size)
            if row != NONE and (end or self.acting[lane]):
                self.open_row[lane] = NONE
                if end == LOST:
                    self.mark[row] = TRUNCATED
                else:
                    self.mark[row], self.version[row] = STEP, version
                    self.logged_reward[row] = self.reward[lane]
                    self.steps += 1
                    if end:
                        self.add(lane, TERMINATED if end == TERMINATED else TRUNCATED, row)
                    else:
                        before = row
            self.was_acting[lane] = self.acting[lane]
            if self.acting[lane]:
                self.open_row[lane] = self.add(lane, CUT, before)
        return self.rows + 2 * self.lanes > self.capacity

    def flush(self, out, Py_ssize_t hold=0):
        """Moves the log to the columns `out`, lane by lane, and returns the number of rows.

        An episode that is still going stays in the log, unless it has more than `hold` steps there.
        """
        order, staying = self.by_lane(), np.zeros(self.rows, np.uint8)
        cdef int64_t* index = <int64_t*>start(order)
        cdef uint8_t* stays = <uint8_t*>start(staying)
        cdef Py_ssize_t i, j, count = 0, opened = 0
        for i in range(self.rows):
            if self.mark[index[i]] == STEP:
                continue
            if self.mark[index[i]] == CUT:
                stays[index[i]] = True
            for j in range(opened, i + 1):
                if self.mark[index[i]] == CUT and i - opened <= hold:
                    stays[index[j]] = True
                else:
                    index[count] = index[j]
                    count += 1
            opened = i + 1
        order = order[:count]
        for i, (name, column) in enumerate(self.log.items()):
            if name in self.stacked:
                same_rows(column, plain(out[name], name, True))
                self.pack(self.columns + i, index, count, out[name])
            else:
                gather(column, order, out[name])
        self.keep(stays)
        return count

    cdef object by_lane(self):
        """Returns the log's rows, lane by lane and otherwise in order."""
        order, places = np.empty(self.rows, np.int64), np.zeros(self.lanes + 1, np.int64)
        cdef int64_t* index = <int64_t*>start(order)
        cdef int64_t* place = <int64_t*>start(places)
        cdef Py_ssize_t i
        for i in range(self.rows):
            place[self.lane[i] + 1] += 1
        for i in range(self.lanes):
            place[i + 1] += place[i]
        for i in range(self.rows):
            index[place[self.lane[i]]] = i
            place[self.lane[i]] += 1
        return order

    cdef int pack(self, const Column* column, const int64_t* rows, Py_ssize_t count, out) except -1:
        """Writes the frames that the log has of these rows to `out`, end to end."""
        if len(out) < count:
            raise ValueError(f"{count} rows do not fit {len(out)}")
        cdef char* to = <char*>start(out)
        cdef Py_ssize_t i, size
        for i in range(count):
            size = column.frame if column.moved[rows[i]] else column.size
            memcpy(to, column.log + (rows[i] + 1) * column.size - size, size)
            to += size
        return 0

    cdef void keep(self, const uint8_t* stays) noexcept:
        """Empties the log of all rows but those that are flagged."""
        cdef Py_ssize_t i, row, frame, size, logged = self.rows
        cdef const Column* column
        cdef char* log
        for i in range(self.observed):  # A stack is made whole if the row that it moved on from goes.
            column = self.columns + i
            for row in range(logged if column.moved != NULL else 0):
                if stays[row] and column.moved[row] and not stays[self.before[row]]:
                    log = column.log + row * column.size
                    for frame in range(column.depth - 1):
                        memcpy(log + frame * column.frame, self.frame_of(column, row, frame), column.frame)
                    column.moved[row] = False
        self.rows = self.steps = 0
        for row in range(logged):
            if not stays[row]:
                continue
            for i in range(len(self.logged) if row != self.rows else 0):
                log, size = <char*>start(self.logged[i]), row_bytes(<cnp.ndarray>self.logged[i])
                copy_row(log + self.rows * size, log + row * size, size)
            self.before[self.rows] = self.open_row[self.lane[self.rows]]
            self.open_row[self.lane[self.rows]] = self.rows
            self.steps += self.mark[self.rows] == STEP
            self.rows += 1


def running_returns(reward, mark, lane, double gamma, carried, out):
    """Computes the running return R = gamma R + r at each row of a fragment, to normalise rewards by.

    R starts from 0 in each episode.

    Args:
        reward: float32 [rows].
        mark: int8 [rows].
        lane: int64 [rows].
        gamma: The discount.
        carried: float64 [lanes], each lane's R. It is updated, to carry R into the next fragment.
        out: float32 [rows], to which R is written.
    """
    cdef Py_ssize_t t, rows = len(reward), lanes = len(carried)
    cdef const float* r = floats(reward, "reward", rows)
    cdef const int8_t* m = <int8_t*>vector(mark, "mark", cnp.NPY_INT8, rows)
    cdef const int64_t* own = <int64_t*>vector(lane, "lane", cnp.NPY_INT64, rows)
    cdef double* running = <double*>vector(carried, "carried", cnp.NPY_FLOAT64, lanes, True)
    cdef float* result = floats(out, "out", rows, True)
    for t in range(rows):
        if not 0 <= own[t] < lanes:
            raise IndexError(f"lane[{t}] is {own[t]}, outside [0, {lanes})")
        if m[t] == STEP:
            running[own[t]] = gamma * running[own[t]] + r[t]
        elif m[t] != CUT:
            running[own[t]] = 0
        result[t] = running[own[t]]
