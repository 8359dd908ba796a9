"""Loops over a collector's environments, so that a step runs no Python but the environment's own."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport int8_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy

cimport _arrays
from _arrays cimport LOST, TERMINATED, TRUNCATED, floats, plain, row_bytes, start, vector

cnp.import_array()

OUTSIDE, STEPPING, RESETTING = _arrays.OUTSIDE, _arrays.STEPPING, _arrays.RESETTING

ONE_REWARD = (
    "not one number. Add up the rewards of several objectives in a wrapper;"
    " for a reward for each agent, use PettingZoo's interface, or have Tuple spaces and n_agents"
)


cdef inline cnp.ndarray as_array(value, int dtype):
    """Converts a value to a C-contiguous array of `dtype`, even if the cast loses something."""
    return cnp.PyArray_FROM_OTF(value, dtype, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


@cython.final
cdef class Writer:
    """Copies one leaf of an observation into a column, and refuses a value that does not belong there.

    If the attribute `read` is set to a function, that is called with the observation and `info`, and the path
    starts at its result.

    Args:
        name: What errors call the leaf.
        path: The keys and indices that lead to the leaf.
        column: The array to write to, with a row for each lane.
        low: int64, with an entry for each element of the leaf. If it is given, the leaf holds integers in
            [low, high).
        high: The upper limits that go with `low`.
        from_info: Whether the path starts at `info`, and not at the observation.
        missing: What stands in for a leaf that is not there. If it is None, a missing leaf is an error.
    """

    cdef public tuple unexpected  # keys that `info` must not have, since it had none at launch
    cdef public object read
    cdef str name
    cdef tuple path
    cdef cnp.ndarray column, low, high
    cdef Py_ssize_t size, count  # the bytes and the elements in a row
    cdef bint from_info
    cdef object missing

    def __cinit__(self, str name, tuple path, column, low=None, high=None, from_info=False, missing=None):
        self.from_info, self.missing, self.unexpected = from_info, missing, ()
        self.name, self.path, self.column = name, path, plain(column, "column", True)
        self.size = row_bytes(self.column)
        self.count = self.size // cnp.PyArray_ITEMSIZE(self.column)
        if low is not None:
            vector(low, "low", cnp.NPY_INT64, self.count)
            vector(high, "high", cnp.NPY_INT64, self.count)
            self.low, self.high = low, high

    cdef inline bint fits(self, cnp.ndarray leaf) noexcept:
        """Returns whether `leaf` has the shape of a row of the column."""
        cdef int axes = cnp.PyArray_NDIM(leaf)
        return axes == cnp.PyArray_NDIM(self.column) - 1 and (axes == 0 or not memcmp(
            cnp.PyArray_DIMS(leaf), cnp.PyArray_DIMS(self.column) + 1, axes * sizeof(cnp.npy_intp)
        ))

    cdef int check_integers(self, observation, cnp.ndarray leaf) except -1:
        """Raises if a value lies outside its space, or was changed by the cast that made `leaf`.

        That cast would silently round 0.7, or wrap 300.
        """
        cdef cnp.ndarray given = as_array(observation, cnp.NPY_FLOAT64)
        cdef cnp.ndarray kept = as_array(leaf, cnp.NPY_FLOAT64)
        cdef Py_ssize_t i
        cdef double value
        for i in range(min(self.count, cnp.PyArray_SIZE(given))):
            value = (<double*>start(given))[i]
            if value != (<double*>start(kept))[i]:
                raise ValueError(f"{self.name} holds {value:.15g}, which does not fit {leaf.dtype}")
            if self.low is not None and not (
                (<int64_t*>start(self.low))[i] <= value < (<int64_t*>start(self.high))[i]
            ):
                raise ValueError(f"{self.name} holds {value:.15g}, which is outside its space")
        return 0

    cpdef write(self, observation, Py_ssize_t row, info=None):
        """Checks the leaf of `observation` or `info`, and copies it to a row of the column."""
        for key in self.unexpected:
            if isinstance(info, dict) and info.get(key) is not None:
                raise ValueError(
                    f"info has {key} only after a step, or only here; every reset() must return it too"
                )
        if self.read is not None:
            observation = self.read(observation, info)
        elif self.from_info:
            observation = info
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            if self.missing is None:
                raise ValueError(f"{self.name} is missing") from None
            observation = self.missing
        if self.from_info and type(observation) is tuple:
            observation = np.hstack(observation)
        self.write_leaf(observation, row)

    cdef int write_leaf(self, observation, Py_ssize_t row) except -1:
        if not 0 <= row < cnp.PyArray_DIM(self.column, 0):
            raise IndexError(f"no row {row}")
        cdef cnp.ndarray leaf = as_array(observation, cnp.PyArray_TYPE(self.column))
        # A bare number is a common way to give a Box of shape (1,).
        if not (self.fits(leaf) or self.count == cnp.PyArray_SIZE(leaf) == 1):
            wanted = (<object>self.column).shape[1:]
            raise ValueError(f"{self.name} has shape {(<object>leaf).shape}, but its space says {wanted}")
        self.check_values(observation, leaf)
        memcpy(<char*>start(self.column) + row * self.size, start(leaf), self.size)
        return 0

    def write_rows(self, observations, rows):
        """Writes these rows from a vector environment's `final_obs`.

        That has an observation for each environment, or else is laid out like a batch of observations.
        """
        leaf = observations
        for key in self.path:
            is_part = isinstance(leaf, dict) or (isinstance(leaf, tuple) and key in range(len(leaf)))
            leaf = leaf[key] if is_part else None
        cdef bint batched = cnp.PyArray_Check(leaf) and leaf.shape == (<object>self.column).shape
        for row in rows:
            if batched:
                self.write_leaf(leaf[row], row)
            else:
                self.write(observations[row], row)

    def check(self):
        """Checks the column's first row, which has been written in place."""
        self.check_values(self.column, self.column)

    cdef int check_values(self, observation, cnp.ndarray leaf) except -1:
        cdef int dtype = cnp.PyArray_TYPE(self.column)
        cdef Py_ssize_t i
        cdef bint finite = True
        if dtype == cnp.NPY_FLOAT32:
            for i in range(self.count):
                finite &= isfinite((<float*>start(leaf))[i]) != 0
        elif dtype == cnp.NPY_FLOAT64:
            for i in range(self.count):
                finite &= isfinite(<float>(<double*>start(leaf))[i]) != 0
        elif cnp.PyArray_ISFLOAT(leaf):
            finite = np.isfinite(leaf).all()
        elif self.low is not None or not (
            cnp.PyArray_Check(observation) and cnp.PyArray_TYPE(observation) == dtype
        ):
            self.check_integers(observation, leaf)
        if not finite:
            raise ValueError(f"{self.name} holds NaN or infinity")
        return 0


cpdef double checked_reward(reward) except? -1:
    """Returns a reward as a float, having checked that it is one number and is finite as a float32."""
    cdef double value
    try:
        value = reward.item() if cnp.PyArray_Check(reward) else reward
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the reward is {reward!r:.60}, {ONE_REWARD}") from None
    if not isfinite(<float>value):
        raise ValueError(f"the reward is {value}")
    return value


cdef inline bint checked_flag(flag, str name) except -1:
    """Returns the truth of one flag. It refuses a list of flags, which is true whatever it holds."""
    if flag is False:
        return False
    if isinstance(flag, (list, tuple, dict)) or (cnp.PyArray_Check(flag) and flag.size != 1):
        raise ValueError(
            f"{name} is {flag!r:.60}, not one flag; for several agents, use PettingZoo's interface"
        )
    return flag


cpdef dict numbers_in(info):
    """Returns the finite numbers at the top of an `info`, as {"info/name": value}."""
    if not isinstance(info, dict):
        return {}
    return {
        f"info/{name}": float(value)
        for name, value in info.items()
        if isinstance(value, (int, float, np.integer, np.floating, np.bool_))
        and abs(float(value) if isinstance(value, np.floating) else value) < 1e300  # too much for a float32
    }


@cython.final
cdef class Stepper:
    """Steps each Gymnasium environment whose lane is `acting`, and resets it when its episode ends.

    Args:
        envs: The environments, one for each lane.
        observation: The `Writer`s of what a lane must act on next.
        final: The `Writer`s of an episode's last observation.
        reward: float32 [lanes], to which each step's reward is written.
        end: int8 [lanes], to which 0, TERMINATED or TRUNCATED is written at each step.
        acting: bool [lanes], which environments to step.
        totals: float64 [lanes], which is kept at the return of each running episode.
        activity: int64 [3], which is kept at (calls made, what is being called, which environment), for a
            watchdog.
        finished: A list that gets (environment, return, length, numbers in `info`) when an episode ends.
        on_error: It is called with the index and the exception of an environment that fails in `step`.
    """

    cdef object on_error
    cdef list envs, observation, final, finished
    cdef tuple kept  # the arrays that the pointers lead into
    cdef Py_ssize_t count
    cdef float* reward
    cdef int8_t* end
    cdef const uint8_t* acting
    cdef int64_t* activity
    cdef double* total
    cdef int64_t* length

    def __cinit__(
        self, list envs, list observation, list final, reward, end, acting, totals, activity, list finished,
        on_error,
    ):
        self.on_error = on_error
        self.envs, self.finished, self.count = envs, finished, len(envs)
        self.observation, self.final = [<Writer?>w for w in observation], [<Writer?>w for w in final]
        self.reward = floats(reward, "reward", self.count, True)
        self.end = <int8_t*>vector(end, "end", cnp.NPY_INT8, self.count, True)
        self.acting = <uint8_t*>vector(acting, "acting", cnp.NPY_BOOL, self.count)
        self.activity = <int64_t*>vector(activity, "activity", cnp.NPY_INT64, 3, True)
        self.total = <double*>vector(totals, "totals", cnp.NPY_FLOAT64, self.count, True)
        self.kept = (np.zeros(self.count, np.int64), reward, end, acting, totals, activity)
        self.length = <int64_t*>start(self.kept[0])

    cdef inline void announce(self, int64_t what, Py_ssize_t index) noexcept:
        """Shows the watchdog that a call of an environment is starting."""
        self.activity[0] += 1
        self.activity[1], self.activity[2] = what, index

    cdef inline int write(self, list writers, observation, Py_ssize_t index, info) except -1:
        for writer in writers:
            (<Writer>writer).write(observation, index, info)
        return 0

    @cython.boundscheck(True)
    cpdef reset(self, Py_ssize_t index, seed):
        """Resets one environment, with `seed` unless that is None, and writes its first observation."""
        if not 0 <= index < self.count:
            raise IndexError(f"no environment {index}")
        self.total[index], self.length[index] = 0, 0
        self.announce(_arrays.RESETTING, index)
        try:
            result = self.envs[index].reset() if seed is None else self.envs[index].reset(seed=seed)
        finally:
            self.activity[1] = _arrays.OUTSIDE
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError("reset() must return (observation, info)")
        self.write(self.observation, result[0], index, result[1])

    def step(self, each, chosen):
        """Steps the environments by the actions that `each(chosen)` lists, and returns the env steps.

        It appends each episode that ends to `finished`. The step of an environment that fails is LOST.
        """
        cdef Py_ssize_t i, steps = 0
        actions = each(chosen)
        for i in range(self.count):
            self.end[i] = 0
            if not self.acting[i]:
                continue
            try:
                self.step_one(i, actions)
            except Exception as error:
                self.on_error(i, error)
                if not self.end[i]:  # Otherwise the step was whole, and the reset after it failed.
                    self.end[i] = LOST
                    continue
            steps += 1
        return steps

    @cython.boundscheck(True)
    cdef int step_one(self, Py_ssize_t i, actions) except -1:
        cdef double value
        self.announce(_arrays.STEPPING, i)
        try:
            result = self.envs[i].step(actions[i])
        finally:
            self.activity[1] = _arrays.OUTSIDE
        if len(result) != 5:
            raise ValueError("step() must return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        self.reward[i] = value = checked_reward(reward)
        self.total[i] += value
        self.length[i] += 1
        if checked_flag(terminated, "terminated") | checked_flag(truncated, "truncated"):
            self.write(self.final, observation, i, info)
            self.end[i] = TERMINATED if terminated else TRUNCATED
            self.finished.append((i, self.total[i], self.length[i], numbers_in(info)))
            self.reset(i, None)
        else:
            self.write(self.observation, observation, i, info)
        return 0
