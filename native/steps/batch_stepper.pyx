"""Steps a batch of environments that write in place, and does all that follows from their endings."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport int8_t, int64_t, uint8_t
from libc.string cimport memcmp, memset

from _arrays cimport (
    OUTSIDE, RESETTING, STEPPING, TERMINATED, TRUNCATED, copy_row, floats, plain, row_bytes, same_rows, start,
    vector
)

cnp.import_array()

cdef enum:
    LEADING = 3  # The columns of an episode's row begin with its environment, its return and its length.


cdef inline uint8_t* flags(array, str name, Py_ssize_t n) except NULL:
    return <uint8_t*>vector(array.reshape(-1), name, cnp.NPY_BOOL, n, True)


@cython.final
cdef class BatchStepper:
    """Calls a batch's `step` and `reset`, and between them keeps the final observations and the returns.

    Args:
        arrays: The `BatchArrays` that the environments read and write.
        lanes: The `Lanes` of all agents. Its observations and its `acting` are those of `arrays`.
        columns: The names of the columns of `lanes.observation` that the environments write.
        checks: Functions that raise if those hold something that they must not.
        send_actions: Functions that are given the chosen actions, and write `arrays.action`.
        before_reset: Functions to call after each step, while all environments are still as it left them.
        teams: float64 [teams, agents + 1]. Each row flags the agents whose mean return is a measure, and
            ends with its value if none of them took part. The first team's is the episode's return.
        info: float64 [numbers, envs], the other measures, which are read when an episode ends.
        activity: As for `Stepper`.
        finished: A list that gets the episodes that end at a tick, as float64 rows. A row has the
            environment, the return, the length, the other teams' returns and the numbers of `info`.
        on_error: It is called with any exception of `step`, which then returns 0.

    Attributes:
        present: bool [lanes], the agents that have joined their episode and have not ended.
        call_step: The environments' step, as a function without arguments.
        call_reset: Their reset.
    """

    cdef public object call_step, call_reset
    cdef readonly object present
    cdef object on_error
    cdef tuple checks, send_actions, before_reset, kept
    cdef list observations, finals, finished
    cdef Py_ssize_t envs, agents, teams, numbers
    cdef int doubts  # how many more resets of some environments are checked
    cdef const double* team
    cdef const double* info
    cdef int64_t* activity
    # [lanes]. The environments write these four, the next two are the lanes', and the rest are kept here.
    cdef double* reward
    cdef uint8_t* terminated
    cdef uint8_t* truncated
    cdef uint8_t* acting
    cdef float* lane_reward
    cdef int8_t* end
    cdef uint8_t* playing
    cdef uint8_t* took_part
    cdef double* pending  # the rewards since the agent last acted
    cdef double* total
    # [envs]
    cdef uint8_t* resetting
    cdef int64_t* length

    def __cinit__(
        self, arrays, lanes, columns, checks, send_actions, before_reset, teams, info, activity,
        list finished, on_error,
    ):
        cdef Py_ssize_t count = lanes.count
        self.envs, self.doubts = len(arrays.resetting), 4
        self.agents = count // self.envs
        self.checks, self.send_actions = tuple(checks), tuple(send_actions)
        self.before_reset, self.finished, self.on_error = tuple(before_reset), finished, on_error
        self.observations = [plain(lanes.observation[name], name, False) for name in columns]
        self.finals = [plain(lanes.final[name], name, True) for name in columns]
        for observation, final in zip(self.observations, self.finals):
            same_rows(observation, final)
            if not len(observation) == len(final) == count == self.envs * self.agents:
                raise ValueError(f"each column must have {self.envs} times {self.agents} rows")
        self.teams, self.numbers = len(teams), len(info)
        teams, info = teams.reshape(-1), info.reshape(-1)
        self.team = <double*>vector(teams, "teams", cnp.NPY_FLOAT64, max(self.teams, 1) * (self.agents + 1))
        self.info = <double*>vector(info, "info", cnp.NPY_FLOAT64, self.numbers * self.envs)
        self.activity = <int64_t*>vector(activity, "activity", cnp.NPY_INT64, 3, True)
        self.reward = <double*>vector(arrays.reward.reshape(-1), "reward", cnp.NPY_FLOAT64, count, True)
        self.terminated = flags(arrays.terminated, "terminated", count)
        self.truncated = flags(arrays.truncated, "truncated", count)
        self.resetting = flags(arrays.resetting, "resetting", self.envs)
        self.acting = flags(lanes.acting, "acting", count)
        self.lane_reward = floats(lanes.reward, "reward", count, True)
        self.end = <int8_t*>vector(lanes.end, "end", cnp.NPY_INT8, count, True)
        self.present = np.zeros(count, np.bool_)
        took_part, sums = np.zeros(count, np.bool_), np.zeros(2 * count)
        lengths = np.zeros(self.envs, np.int64)
        self.playing, self.took_part = <uint8_t*>start(self.present), <uint8_t*>start(took_part)
        self.pending, self.length = <double*>start(sums), <int64_t*>start(lengths)
        self.total = self.pending + count
        self.kept = (arrays, lanes, teams, info, activity, took_part, sums, lengths)

    cdef int call(self, function, int64_t what) except -1:
        """Calls the environments where a watchdog can see it, and checks the observations that they wrote."""
        self.activity[0] += 1
        self.activity[1], self.activity[2] = what, 0
        try:
            result = function()
        finally:
            self.activity[1] = OUTSIDE
        if isinstance(result, (tuple, cnp.ndarray)):
            raise TypeError("a BatchEnv must write into its arrays, and not return its results")
        for check in self.checks:
            check()
        return 0

    def reset(self):
        """Starts a new episode in every environment."""
        memset(self.resetting, True, self.envs)
        self.restart()

    cdef int restart(self) except -1:
        """Starts a new episode in the environments that are `resetting`."""
        cdef Py_ssize_t env, lane
        cdef bint begun
        for env in range(self.envs):
            if self.resetting[env]:
                memset(self.acting + env * self.agents, True, self.agents)
        self.call(self.call_reset, RESETTING)
        for env in range(self.envs):
            if not self.resetting[env]:
                continue
            self.length[env], begun = 0, False
            for lane in range(env * self.agents, (env + 1) * self.agents):
                self.playing[lane] = self.took_part[lane] = self.acting[lane] = self.acting[lane] != 0
                self.pending[lane] = self.total[lane] = 0
                begun |= self.acting[lane]
            if not begun:
                raise ValueError(f"no agent is acting after the reset of environment {env}")
        return 0

    cdef int restart_some(self) except -1:
        """Does what `restart` does, and checks that the other environments' observations stay as they are."""
        cdef Py_ssize_t i, env, size
        cdef const char* was
        cdef const char* now
        self.doubts -= 1
        before = [column.copy() for column in self.observations]
        self.restart()
        for i in range(len(before)):
            size = self.agents * row_bytes(<cnp.ndarray>before[i])
            for env in range(self.envs):
                was, now = <char*>start(before[i]), <char*>start(self.observations[i])
                if not self.resetting[env] and memcmp(was + env * size, now + env * size, size):
                    raise ValueError(f"the reset changed environment {env}, which `resetting` does not flag")
        return 0

    def step(self, chosen):
        """Takes one tick, given a row of chosen actions for each lane. Returns the env steps."""
        cdef Py_ssize_t over, count = self.envs * self.agents
        try:
            for function in self.send_actions:
                function(chosen)
            memset(self.reward, 0, count * sizeof(double))
            memset(self.terminated, False, count)
            memset(self.truncated, False, count)
            self.call(self.call_step, STEPPING)
            over = self.settle()
            for function in self.before_reset:
                function()
            if over:
                self.report(over)
                if self.doubts and over < self.envs:
                    self.restart_some()
                else:
                    self.restart()
        except Exception as error:
            self.on_error(error)
            return 0
        return self.envs

    cdef Py_ssize_t settle(self) except -1:
        """Writes a step's rewards and endings to the lanes. Returns how many episodes it has ended."""
        cdef Py_ssize_t env, lane, count = 0
        cdef bint over, ended
        for env in range(self.envs):
            over = True
            for lane in range(env * self.agents, (env + 1) * self.agents):
                ended = self.terminated[lane] or self.truncated[lane]
                self.acting[lane] = self.acting[lane] and not ended
                over &= not self.acting[lane]
            for lane in range(env * self.agents, (env + 1) * self.agents):
                self.end[lane] = 0
                if not self.playing[lane]:
                    self.playing[lane] = self.acting[lane]
                    self.took_part[lane] |= self.acting[lane]
                    continue
                self.pending[lane] += self.reward[lane]
                self.total[lane] += self.reward[lane]
                if not isfinite(<float>self.pending[lane]):
                    raise ValueError(f"a reward of environment {env} is {self.reward[lane]}")
                if over or self.terminated[lane] or self.truncated[lane]:
                    self.end[lane] = TERMINATED if self.terminated[lane] else TRUNCATED
                    self.playing[lane] = False
                    self.keep_final(lane)
                if self.end[lane] or self.acting[lane]:
                    self.lane_reward[lane], self.pending[lane] = <float>self.pending[lane], 0
            self.length[env] += 1
            self.resetting[env] = over
            count += over
        return count

    cdef inline void keep_final(self, Py_ssize_t lane) noexcept:
        cdef Py_ssize_t i, size, first
        for i in range(len(self.finals)):
            size = row_bytes(<cnp.ndarray>self.finals[i])
            first = lane * size
            copy_row(<char*>start(self.finals[i]) + first, <char*>start(self.observations[i]) + first, size)

    cdef int report(self, Py_ssize_t count) except -1:
        """Adds the episodes of the `count` environments that are `resetting` to `finished`."""
        cdef cnp.npy_intp[2] shape = [count, LEADING + self.teams - 1 + self.numbers]
        rows = cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT64, 0)
        cdef double* row = <double*>start(rows)
        cdef Py_ssize_t env, i
        for env in range(self.envs):
            if self.resetting[env]:
                self.describe(env, row)
                for i in range(self.numbers):
                    row[shape[1] - self.numbers + i] = self.info[i * self.envs + env]
                row += shape[1]
        self.finished.append(rows)
        return 0

    def running(self, Py_ssize_t env):
        """Returns the row of an episode that is still going, without the numbers of `info`."""
        if not 0 <= env < self.envs:
            raise IndexError(f"no environment {env}")
        row = np.empty(LEADING + self.teams - 1)
        self.describe(env, <double*>start(row))
        return row

    cdef void describe(self, Py_ssize_t env, double* row) noexcept:
        cdef Py_ssize_t number, agent, members
        cdef const double* team
        cdef double total
        row[0], row[2] = env, self.length[env]
        for number in range(self.teams):
            team, total, members = self.team + number * (self.agents + 1), 0, 0
            for agent in range(self.agents):
                if team[agent] and self.took_part[env * self.agents + agent]:
                    total += self.total[env * self.agents + agent]
                    members += 1
            row[LEADING + number - 1 if number else 1] = total / members if members else team[self.agents]
