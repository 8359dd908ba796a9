"""Batches of CartPole (Barto, Sutton and Anderson, 1983) and of Pendulum, with Gymnasium's constants.

Each takes the `BatchArrays` to work on, a list that has a NumPy bit generator for each environment by the
time of a reset, and the most steps of an episode.
"""

import numpy as np

cimport cython
from libc.math cimport M_PI, cos, fabs, floor, sin
from libc.stdint cimport int64_t, uint8_t
from numpy.random cimport bitgen_t

from _generators cimport generator_of, uniform

cdef double POLE_MASS = 0.1, TOTAL_MASS = 1.1, HALF_POLE = 0.5, PUSH = 10, CART_SECONDS = 0.02
cdef double CART_LIMIT = 2.4, POLE_LIMIT = 12 * 2 * M_PI / 360
cdef double PENDULUM_SECONDS = 0.05, MOST_SPEED = 8


cdef class _Batch:
    cdef list generators
    cdef int64_t limit
    cdef Py_ssize_t count
    cdef int64_t[::1] steps
    cdef double[:, ::1] state
    cdef float[:, ::1] observation
    cdef double[::1] reward
    cdef uint8_t[::1] terminated, truncated, resetting

    def __init__(self, arrays, list generators, int64_t limit, Py_ssize_t width):
        self.generators, self.limit, self.count = generators, limit, len(arrays.resetting)
        if arrays.observation.shape != (self.count, width) or arrays.action.size != self.count:
            raise ValueError("these arrays are for other spaces")
        self.steps, self.state = np.zeros(self.count, np.int64), np.zeros((self.count, 4))
        self.observation, self.reward, self.resetting = arrays.observation, arrays.reward, arrays.resetting
        self.terminated, self.truncated = arrays.terminated, arrays.truncated

    cdef void begin(self, Py_ssize_t env, bitgen_t* generator) noexcept:
        pass

    def reset(self):
        cdef Py_ssize_t env
        for env in range(self.count):
            if self.resetting[env]:
                self.steps[env] = 0
                self.begin(env, generator_of(self.generators, env))

    cdef inline void count_step(self, Py_ssize_t env) noexcept:
        self.steps[env] += 1
        self.truncated[env] = self.steps[env] == self.limit


@cython.final
cdef class CartPoles(_Batch):
    """A state is the cart's place and speed, and the pole's angle and turning speed.

    The last two arguments are the rewards of a step that keeps the pole up, and of one that does not.
    """

    cdef int64_t[::1] action
    cdef double standing, falling

    def __init__(self, arrays, list generators, int64_t limit, double standing, double falling):
        super().__init__(arrays, generators, limit, 4)
        self.action, self.standing, self.falling = arrays.action, standing, falling

    cdef void begin(self, Py_ssize_t env, bitgen_t* generator) noexcept:
        cdef Py_ssize_t i
        for i in range(4):
            self.state[env, i] = uniform(generator, -0.05, 0.05)
            self.observation[env, i] = <float>self.state[env, i]

    def step(self):
        cdef Py_ssize_t env, i
        cdef double* state
        cdef double force, sine, cosine, shared, turning, speeding
        for env in range(self.count):
            state = &self.state[env, 0]
            force, sine, cosine = PUSH if self.action[env] else -PUSH, sin(state[2]), cos(state[2])
            shared = (force + POLE_MASS * HALF_POLE * (state[3] * state[3]) * sine) / TOTAL_MASS
            turning = (9.8 * sine - cosine * shared) / (
                HALF_POLE * (4.0 / 3.0 - POLE_MASS * (cosine * cosine) / TOTAL_MASS)
            )
            speeding = shared - POLE_MASS * HALF_POLE * turning * cosine / TOTAL_MASS
            state[0] += CART_SECONDS * state[1]
            state[1] += CART_SECONDS * speeding
            state[2] += CART_SECONDS * state[3]
            state[3] += CART_SECONDS * turning
            for i in range(4):
                self.observation[env, i] = <float>state[i]
            self.terminated[env] = fabs(state[0]) > CART_LIMIT or fabs(state[2]) > POLE_LIMIT
            self.reward[env] = self.falling if self.terminated[env] else self.standing
            self.count_step(env)


@cython.final
cdef class Pendulums(_Batch):
    """A state is the angle from upright, the turning speed, and the angle's sine."""

    cdef float[:, ::1] action
    cdef double gravity

    def __init__(self, arrays, list generators, int64_t limit, double gravity):
        super().__init__(arrays, generators, limit, 3)
        self.action, self.gravity = arrays.action, gravity

    cdef inline void move(self, Py_ssize_t env, double angle, double speed) noexcept:
        self.state[env, 0], self.state[env, 1], self.state[env, 2] = angle, speed, sin(angle)
        self.observation[env, 0] = <float>cos(angle)
        self.observation[env, 1] = <float>self.state[env, 2]
        self.observation[env, 2] = <float>speed

    cdef void begin(self, Py_ssize_t env, bitgen_t* generator) noexcept:
        cdef double angle = uniform(generator, -M_PI, M_PI)
        self.move(env, angle, uniform(generator, -1, 1))

    def step(self):
        cdef Py_ssize_t env
        cdef double angle, speed, tilt
        cdef float torque, effort, push  # Gymnasium computes these in the action's float32.
        for env in range(self.count):
            angle, speed, torque = self.state[env, 0], self.state[env, 1], self.action[env, 0]
            effort, push = <float>0.001 * (torque * torque), <float>3 * torque
            tilt = angle - 2 * M_PI * floor((angle + M_PI) / (2 * M_PI))
            self.reward[env] = -(tilt * tilt + 0.1 * (speed * speed) + effort)
            speed += (3 * self.gravity / 2 * self.state[env, 2] + push) * PENDULUM_SECONDS
            speed = min(max(speed, -MOST_SPEED), MOST_SPEED)
            self.move(env, angle + speed * PENDULUM_SECONDS, speed)
            self.count_step(env)
