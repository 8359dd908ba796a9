"""Runs lists of instructions. Operands are checked when a list is built or bound, and never while it runs."""

import os

import numpy as np

from repertory.native.machine.guards import first_broken

cimport cython
cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t
from libc.stdlib cimport calloc, free

cnp.import_array()

cdef extern from "kernels.h" nogil:
    enum:
        AXES
        OPERANDS
        SETTINGS

    ctypedef struct Operand:
        char* data
        int32_t dtype, itemsize
        int32_t stride[AXES]

    ctypedef struct Instruction:
        void* kernel
        void* loop
        int32_t axes, inner, operands, split, parts
        ptrdiff_t shape[AXES]
        double setting[SETTINGS]
        Operand operand[OPERANDS]

    ctypedef struct Entry:
        const char* name
        void* kernel
        void* loop
        int inner, operands

    ctypedef struct InstructionSet:
        const char* name
        const Entry* table
        int width

    const Entry* table_int64
    const Entry* table_float64
    int supported_sets(InstructionSet*)

cdef extern from "threads.h" nogil:
    ctypedef struct CrewState "Crew":
        int size

    ctypedef struct Strand:
        const Instruction* first
        ptrdiff_t count
        double* seconds

    double seconds_now()
    void start_crew(CrewState*, int)
    void end_crew(CrewState*)
    int run_instruction(const Instruction*, CrewState*)
    int run_fork(Strand*, CrewState*)

DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint32", "uint16", "uint8", "bool")
MOST_AXES = AXES
cdef object empty = np.empty
cdef dict itemsizes = {name: np.dtype(name).itemsize for name in DTYPES}

cdef InstructionSet supported[3]
cdef int supported_count = supported_sets(supported)
cdef InstructionSet chosen = supported[supported_count - 1]
cdef dict entries = {}  # the address of each kernel's entry, by its name and the dtype that it computes in


cdef void enter(const Entry* entry, str dtype):
    while entry.name != NULL:
        entries[entry.name.decode(), dtype] = <size_t>entry
        entry += 1


enter(table_int64, "int64")
enter(table_float64, "float64")
enter(chosen.table, "float32")


def instruction_sets():
    """Returns the names of the kernel sets that this processor can run. The last is the fastest."""
    return [supported[i].name.decode() for i in range(supported_count)]


def use_instruction_set(name):
    """Builds later routines on one of `instruction_sets()` in place of the fastest, for tests."""
    global chosen
    chosen = supported[<int>instruction_sets().index(name)]
    enter(chosen.table, "float32")


def vector_width():
    """Returns the number of floats in a vector of the instruction set in use."""
    return chosen.width


def kernels():
    """Returns the name of every kernel, paired with each dtype that it can compute in."""
    return entries.keys()


@cython.final
cdef class Crew:
    """Threads that share large instructions. They sleep when there is no work, and end with this object.

    Args:
        size: The number of threads, counting the one that calls `run`.
    """

    cdef CrewState* state
    cdef object process

    def __cinit__(self, int size):
        self.state = <CrewState*>calloc(1, sizeof(CrewState))
        if self.state == NULL:
            raise MemoryError
        self.process = os.getpid()
        start_crew(self.state, size)

    def __del__(self):
        if self.process == os.getpid():  # A forked child does not have the threads.
            end_crew(self.state)
            free(self.state)


ctypedef struct Link:  # an operand that lies in a slot
    char** pointer
    Py_ssize_t slot, offset

ctypedef struct Fork:
    Py_ssize_t start, middle, end, most_threads

ctypedef struct Slot:
    char* data
    Py_ssize_t needed, step  # the bytes that the instructions reach, and by which each run moves on
    Py_ssize_t room  # the runs that its array has rows for
    bint written


@cython.final
cdef class Routine:
    """A list of instructions, whose operands lie in numbered slots that are bound to arrays.

    Args:
        instructions: For each, `(kernel, dtype, shape, operands, settings, split, parts)`. The shape starts
            with the innermost axis. An operand is `(slot, dtype, offset, strides, reach, written)`: its
            offset is in bytes, its strides are in elements, and `reach` is how many elements an index may
            add. Threads may cut the axis `split` into as many as `parts`.
        slots: The number of slots.
        forks: In order, `(start, middle, end, most_threads)` for each two ranges of instructions that are
            independent. A crew of up to `most_threads` runs them at once.

    Attributes:
        seconds: float64 [instructions], the time that each has taken in runs that were timed.
    """

    cdef Instruction* instructions
    cdef Link* links
    cdef Slot* slots
    cdef Fork* forks  # The last starts past the instructions.
    cdef Py_ssize_t count, link_count, slot_count
    cdef list arrays  # what each slot is bound to, which is kept alive here
    cdef bint moved  # whether the operands' pointers are out of date
    cdef readonly cnp.ndarray seconds

    def __cinit__(self, list instructions, Py_ssize_t slots, forks=()):
        self.count, self.slot_count = len(instructions), slots
        self.instructions = <Instruction*>calloc(self.count + 1, sizeof(Instruction))
        self.links = <Link*>calloc(self.count * OPERANDS + 1, sizeof(Link))
        self.slots = <Slot*>calloc(slots + 1, sizeof(Slot))
        self.forks = <Fork*>calloc(len(forks) + 1, sizeof(Fork))
        if self.instructions == NULL or self.links == NULL or self.slots == NULL or self.forks == NULL:
            raise MemoryError
        end = 0
        for index, fork in enumerate(forks):
            if not end <= fork[0] < fork[1] < fork[2] <= self.count:
                raise ValueError(f"the fork {fork} is out of order")
            self.forks[<Py_ssize_t>index], end = Fork(fork[0], fork[1], fork[2], fork[3]), fork[2]
        self.forks[len(forks)].start = self.count
        self.arrays = [None] * slots
        self.seconds = np.zeros(self.count)
        for index in range(self.count):
            self.decode(self.instructions + <Py_ssize_t>index, instructions[index])

    def __dealloc__(self):
        free(self.instructions)
        free(self.links)
        free(self.slots)
        free(self.forks)

    cdef int decode(self, Instruction* op, tuple instruction) except -1:
        kernel, dtype, shape, operands, settings, split, parts = instruction
        cdef const Entry* entry = <const Entry*><size_t>entries[kernel, dtype]
        fits = len(shape) <= AXES and len(operands) == entry.operands and len(settings) <= SETTINGS
        if not fits or min(shape, default=1) < 1 or not 0 <= split < AXES or parts < 1:
            raise ValueError(f"{kernel} cannot take {len(operands)} operands over the shape {shape}")
        op.kernel, op.loop, op.inner, op.operands = entry.kernel, entry.loop, entry.inner, entry.operands
        op.axes, op.split, op.parts = len(shape), split, parts
        cdef Py_ssize_t i, o, slot
        for i in range(AXES):
            op.shape[i] = shape[i] if i < op.axes else 1
        for i in range(len(settings)):
            op.setting[i] = settings[i]
        for o in range(op.operands):
            slot, dtype, offset, strides, reach, written = operands[o]
            if not 0 <= slot < self.slot_count or min(offset, reach, *strides) < 0:
                raise ValueError(f"an operand of {kernel} lies outside the slots")
            op.operand[o].dtype, op.operand[o].itemsize = DTYPES.index(dtype), itemsizes[dtype]
            for i in range(op.axes):
                op.operand[o].stride[i] = strides[i]
                reach += strides[i] * (shape[i] - 1)
            self.slots[slot].needed = max(self.slots[slot].needed, offset + (reach + 1) * itemsizes[dtype])
            self.slots[slot].written |= <bint>written
            self.links[self.link_count] = Link(&op.operand[o].data, slot, offset)
            self.link_count += 1
        return 0

    def bind(self, Py_ssize_t slot, cnp.ndarray array not None):
        """Lets a slot stand for the whole of a C-contiguous array."""
        self.place(slot, array, 0, 0)

    cpdef bint bind_rows(self, tuple wanted, dict columns, Py_ssize_t start, Py_ssize_t rows) except -1:
        """Lets slots stand for `rows` rows of columns, which begin at `start` and move on with each run.

        Args:
            wanted: `(slot, name, dtype, shape)` for each column to bind, with the shape of one row.
            columns: The arrays by name.
            start: The first row of the first run.
            rows: The number of rows in one run.

        Returns:
            Whether every column has the dtype and the shape that is wanted.
        """
        cdef cnp.ndarray array
        cdef tuple shape
        cdef Py_ssize_t axis, row
        for slot, name, dtype, shape in wanted:
            array = <cnp.ndarray?>columns[name]
            if cnp.PyArray_NDIM(array) != len(shape) + 1:
                return False
            if <object>cnp.PyArray_DESCR(array) is not dtype and array.dtype != dtype:
                return False
            row = cnp.PyArray_ITEMSIZE(array)
            for axis in range(len(shape)):
                if cnp.PyArray_DIM(array, axis + 1) != <Py_ssize_t>shape[axis]:
                    return False
                row *= cnp.PyArray_DIM(array, axis + 1)
            self.place(slot, array, start * row, rows * row)
        return True

    cdef int place(self, Py_ssize_t number, cnp.ndarray array, Py_ssize_t start, Py_ssize_t step) except -1:
        if not 0 <= number < self.slot_count:
            raise IndexError(f"there is no slot {number}")
        cdef Slot* slot = self.slots + number
        if not (cnp.PyArray_ISCARRAY(array) if slot.written else cnp.PyArray_ISCARRAY_RO(array)):
            raise ValueError("an array must be C-contiguous and aligned, and writeable if it is written to")
        if min(start, step) < 0 or start + slot.needed > cnp.PyArray_NBYTES(array):
            raise ValueError("an array is smaller than the instructions need")
        self.arrays[number] = array
        cdef char* data = <char*>cnp.PyArray_DATA(array) + start
        self.moved |= slot.data != data
        slot.data, slot.step = data, step
        slot.room = (cnp.PyArray_NBYTES(array) - start - slot.needed) // step + 1 if step else 1 << 62
        return 0

    cdef int require_bound(self, Py_ssize_t runs) except -1:
        cdef Py_ssize_t slot
        for slot in range(self.slot_count):
            if self.slots[slot].needed and self.slots[slot].room < runs:
                raise ValueError(f"slot {slot} is not bound for {runs} runs")
        return 0

    cdef bint run_once(self, CrewState* crew, Py_ssize_t run, bint timed, Py_ssize_t first=0) noexcept nogil:
        """Runs the instructions from `first` on the rows of this run. Returns whether every check held."""
        cdef Py_ssize_t i
        cdef Slot* slot
        if self.moved or run:
            for i in range(self.link_count):
                slot = self.slots + self.links[i].slot
                self.links[i].pointer[0] = slot.data + run * slot.step + self.links[i].offset
            self.moved = run != 0
        cdef double began = seconds_now() if timed else 0, ended
        cdef double* seconds = <double*>cnp.PyArray_DATA(self.seconds)
        cdef const Fork* fork = self.forks
        i = first
        while i < self.count:
            if i == fork.start and crew != NULL and 2 <= crew.size <= fork.most_threads:
                if self.run_strands(fork, crew, seconds if timed else NULL):
                    return False
                i, began = fork.end, seconds_now() if timed else 0
                fork += 1
                continue
            fork += i == fork.start
            if run_instruction(self.instructions + i, crew):
                return False
            if timed:
                ended = seconds_now()
                seconds[i] += ended - began
                began = ended
            i += 1
        return True

    cdef int run_strands(self, const Fork* fork, CrewState* crew, double* seconds) noexcept nogil:
        cdef Strand strands[2]
        cdef Py_ssize_t s, first
        for s in range(2):
            first = fork.middle if s else fork.start
            strands[s].first = self.instructions + first
            strands[s].count = (fork.end if s else fork.middle) - first
            strands[s].seconds = seconds + first if seconds != NULL else NULL
        return run_fork(strands, crew)


cdef enum:
    MOST_ROUTINES = 4


def run(tuple routines, Py_ssize_t runs=1, Crew crew=None, bint timed=False):
    """Runs the routines one after another, so many times over, without the GIL.

    Args:
        routines: Up to four, whose slots are all bound.
        runs: How many times to run them. Slots that are bound to rows move on each time.
        crew: The threads that share large instructions, if there are any.
        timed: Whether to add each instruction's time to its routine's `seconds`.

    Returns:
        The number of runs that were completed. It is fewer than `runs` if a check failed.
    """
    cdef void* listed[MOST_ROUTINES]
    cdef Py_ssize_t i, done, count = len(routines)
    cdef Routine routine
    if count > MOST_ROUTINES:
        raise ValueError(f"at most {MOST_ROUTINES} routines can be run together")
    for i in range(count):
        routine = <Routine?>routines[i]
        listed[i] = <void*>routine
        routine.require_bound(runs)
    cdef CrewState* state = NULL if crew is None else crew.state
    with nogil:
        for done in range(runs):
            for i in range(count):
                if not (<Routine>listed[i]).run_once(state, done, timed):
                    with gil:
                        return done
    return runs


@cython.final
cdef class RowCall:
    """All that one run of a routine takes, for a caller who makes the same small call at every step.

    Args:
        routine: Its other slots are bound, and a failed check of it must leave nothing to undo.
        guards: What must hold for it to be run.
        rows: The number of rows that it is for.
        inputs: The columns that it reads, as `Routine.bind_rows` wants them.
        results: The same for the columns that it writes.
        crew: As for `run`.
        timed: As for `run`.
        steady: How many of the routine's first instructions depend only on the weights.

    Attributes:
        runs: The number of calls that gave results.
    """

    cdef Routine routine
    cdef list guards
    cdef Py_ssize_t rows, steady, first, parts
    cdef tuple inputs, results
    cdef Crew crew
    cdef bint timed
    cdef public Py_ssize_t runs

    def __cinit__(
        self, Routine routine not None, list guards, Py_ssize_t rows, inputs, results, Crew crew, bint timed,
        size_t steady,
    ):
        self.steady = steady
        self.routine, self.guards, self.rows, self.crew, self.timed = routine, guards, rows, crew, timed
        self.inputs = tuple(inputs)
        self.results = tuple([(slot, name, dtype, (rows, *shape)) for slot, name, dtype, shape in results])

    def __call__(self, dict columns):
        """Returns the results in new arrays, or `None` if the columns differ or a guard or a check fails."""
        for column in columns.values():
            if len(column) != self.rows:
                return None
        if self.guards and first_broken(self.guards) is not None:
            return None
        if not self.routine.bind_rows(self.inputs, columns, 0, self.rows):
            return None
        cdef dict results = {}
        for slot, name, dtype, shape in self.results:
            results[name] = array = empty(shape, dtype)
            self.routine.place(slot, array, 0, 0)
        self.routine.require_bound(1)
        self.first, self.parts = 0, 1
        return results if self.run_bound() else None

    def into(self, dict columns, dict results):
        """Binds these very arrays, and returns a function without arguments that makes a call on them.

        They may have any multiple of its rows. That function returns whether it gave results, and lasts
        until the weights change or the routine is bound in any other way. If the arrays are not of the kind
        that is wanted, there is no function.
        """
        written = tuple([(slot, name, dtype, shape[1:]) for slot, name, dtype, shape in self.results])
        for wanted, arrays in ((self.inputs, columns), (written, results)):
            if not self.routine.bind_rows(wanted, arrays, 0, self.rows):
                return None
        self.first, self.parts = 0, len(next(iter(results.values()))) // self.rows
        self.routine.require_bound(self.parts)
        return self.again

    def again(self):
        """Makes a call on the arrays that were bound last. Returns whether the guards and the checks held."""
        return not (self.guards and first_broken(self.guards) is not None) and self.run_bound()

    cdef bint run_bound(self) except -1:
        cdef CrewState* state = NULL if self.crew is None else self.crew.state
        cdef bint held = True
        cdef Py_ssize_t part
        with nogil:
            for part in range(self.parts):
                held = held and self.routine.run_once(state, part, self.timed, self.first)
                self.first = self.steady * held
        self.runs += held
        return held
