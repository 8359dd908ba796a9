"""A batch of berth planners. `core/envs/shipped/berth.py` states the rules, and this follows them exactly."""

import numpy as np

cimport cython
from libc.math cimport INFINITY, M_PI, fabs, sin
from libc.stdint cimport uint8_t
from numpy.random cimport bitgen_t
from numpy.random.c_distributions cimport random_standard_exponential

from _generators cimport generator_of, uniform

INFO_NAMES = ("waiting", "idle", "haulage", "overlap", "emissions", "cost", "fcfs_cost", "saving")

cdef enum:
    KINDS = 5  # of cost, which come first in INFO_NAMES
    FEATURES = 17
    MOST_MOORED = 16  # More of the shortest vessels than this do not fit the quay.

cdef double QUAY = 2000, SOCKETS = 900, MEAN_METRE_HOURS = 270 * 21.7, LONGEST_WAIT = 24
cdef double ENGINE_COST = 330, OVERLAP_FEE = 5, IDLE_FEE = 3000, UNIT = 10000

ctypedef struct Vessel:
    double length, stay, arrival, rate, yard, haulage, equipped, tariff, crowd
    double position, start, overlap, powered, cost  # in the standing plan
    double baseline_start, baseline_cost, paid

ctypedef struct Mooring:
    double stern, bow, leaves

ctypedef struct Quay:
    double now
    int count
    Mooring moored[MOST_MOORED]  # in order along the quay


cdef double nearest_gap(const Quay* quay, double wanted, double length) noexcept:
    """Returns the free position nearest to `wanted` for a vessel of this length, or infinity."""
    cdef double stern, place, best = INFINITY, free_from = 0
    cdef int i
    for i in range(quay.count + 1):
        stern = quay.moored[i].stern if i < quay.count else QUAY
        if stern - free_from >= length:
            place = min(max(wanted, free_from), stern - length)
            if fabs(place - wanted) < fabs(best - wanted):
                best = place
        free_from = quay.moored[i].bow
    return best


cdef double clear(Quay* quay) noexcept:
    """Takes away the vessels that have left. Returns when the next one does."""
    cdef int i, count = quay.count
    cdef double soonest = INFINITY
    quay.count = 0
    for i in range(count):
        if quay.moored[i].leaves > quay.now:
            soonest = min(soonest, quay.moored[i].leaves)
            quay.moored[quay.count] = quay.moored[i]
            quay.count += 1
    return soonest


cdef void grant(
    Quay* quay, Vessel* vessel, double wanted, double wait, double power, double overlap_fee, double* sums
) noexcept:
    """Grants the next vessel's request and prices it. Adds each kind of its costs to `sums`."""
    cdef double place, next_leaving, ready = vessel.arrival + wait, idle = 0
    cdef int i
    quay.now = max(quay.now, vessel.arrival)
    while True:
        next_leaving = clear(quay)
        place = nearest_gap(quay, wanted, vessel.length)
        if place == INFINITY:
            quay.now = next_leaving
        elif quay.now < ready:
            idle, quay.now = ready - quay.now, ready
        else:
            break
    vessel.position, vessel.start, vessel.overlap = place, quay.now, 0
    for i in range(quay.count if place != wanted else 0):
        vessel.overlap += max(
            min(quay.moored[i].bow, wanted + vessel.length) - max(quay.moored[i].stern, wanted), 0
        )
    i = quay.count
    while i and quay.moored[i - 1].stern > place:
        quay.moored[i] = quay.moored[i - 1]
        i -= 1
    quay.moored[i] = Mooring(place, place + vessel.length, quay.now + vessel.stay)
    quay.count += 1

    vessel.powered = power * vessel.equipped * (place + vessel.length / 2 <= SOCKETS)
    cdef double engine_hours = vessel.start - ready + vessel.stay * (1 - vessel.powered)
    cdef double[KINDS] costs = [
        (vessel.start - vessel.arrival) * vessel.rate,
        idle * IDLE_FEE,
        fabs(place - vessel.yard) * vessel.haulage,
        vessel.overlap * overlap_fee,
        vessel.length / 130 * (engine_hours * ENGINE_COST + vessel.stay * vessel.powered * vessel.tariff),
    ]
    vessel.cost = 0
    for i in range(KINDS):
        vessel.cost += costs[i]
        sums[i] += costs[i]


cdef void draw(Vessel* vessels, Py_ssize_t count, double load, bitgen_t* generator) noexcept:
    """Draws a set of vessels, one property after another."""
    cdef Py_ssize_t i, first = 0, end = 0
    cdef double phase, arrival = 0
    for i in range(count):
        vessels[i].length = uniform(generator, 170, 370)
    for i in range(count):
        vessels[i].stay = vessels[i].length / 13 * uniform(generator, 0.7, 1.3)
    for i in range(count):
        arrival += MEAN_METRE_HOURS / (QUAY * load) * random_standard_exponential(generator)
        vessels[i].arrival = arrival
    for i in range(count):
        vessels[i].rate = vessels[i].length * uniform(generator, 1.5, 4.5)
    for i in range(count):
        vessels[i].yard = uniform(generator, 0, 1) * (QUAY - vessels[i].length)
    for i in range(count):
        vessels[i].haulage = uniform(generator, 3, 12)
    for i in range(count):
        vessels[i].equipped = uniform(generator, 0, 1) < 0.7
    phase = uniform(generator, 0, 2 * M_PI)
    for i in range(count):
        arrival = vessels[i].arrival
        vessels[i].tariff = 240 + 130 * sin(2 * M_PI * arrival / 168 + phase)
        while vessels[first].arrival < arrival - 12:
            first += 1
        while end < count and vessels[end].arrival < arrival + 12:
            end += 1
        vessels[i].crowd = end - first


cdef void observe(const Vessel* vessel, double progress, float* out) noexcept:
    cdef double room = QUAY - vessel.length
    cdef double[FEATURES] features = [
        vessel.length / 100 - 2.7,
        vessel.stay / 10 - 2,
        vessel.rate / 400 - 2,
        2 * vessel.yard / room - 1,
        vessel.haulage / 4 - 2,
        2 * vessel.equipped - 1,
        (vessel.tariff - ENGINE_COST) / 100,
        2 * (SOCKETS - vessel.length / 2) / room - 1,
        vessel.crowd / 4 - 1.5,
        2 * vessel.position / room - 1,
        (vessel.start - vessel.arrival) / LONGEST_WAIT,
        vessel.overlap / vessel.length,
        vessel.powered,
        (vessel.baseline_start - vessel.arrival) / LONGEST_WAIT,
        vessel.paid / UNIT,
        vessel.cost / UNIT - 2,
        progress,
    ]
    cdef int i
    for i in range(FEATURES):
        out[i] = <float>features[i]


@cython.final
cdef class Ports:
    """A port for each environment.

    Args:
        arrays: The `BatchArrays` to work on.
        generators: By the time of a reset, it has a NumPy bit generator for each environment.
        rounds: The rounds of planning in an episode.
        load: The share of the quay's metre-hours that the arrivals ask for.
    """

    cdef list generators, info
    cdef Py_ssize_t ports, count, rounds
    cdef double load
    cdef uint8_t[:, ::1] memory  # of each port's vessels
    cdef Py_ssize_t[::1] round
    cdef float[:, :, ::1] observation, action
    cdef double[:, ::1] reward
    cdef uint8_t[:, ::1] terminated
    cdef uint8_t[::1] resetting

    def __init__(self, arrays, list generators, Py_ssize_t rounds, double load):
        self.ports, self.count = shape = arrays.reward.shape
        if arrays.observation.shape != (*shape, FEATURES) or arrays.action.shape != (*shape, 3):
            raise ValueError("these arrays are for other spaces")
        self.generators, self.rounds, self.load = generators, rounds, load
        self.memory = np.zeros((self.ports, self.count * sizeof(Vessel)), np.uint8)
        self.round = np.zeros(self.ports, np.intp)
        self.observation, self.action, self.reward = arrays.observation, arrays.action, arrays.reward
        self.terminated, self.resetting = arrays.terminated, arrays.resetting
        self.info = [arrays.info[name] for name in INFO_NAMES]

    def reset(self):
        cdef Py_ssize_t port, i
        cdef Vessel* vessel
        cdef Quay quay
        cdef double[KINDS] sums = [0, 0, 0, 0, 0]
        for port in range(self.ports):
            if not self.resetting[port]:
                continue
            vessel = <Vessel*>&self.memory[port, 0]
            draw(vessel, self.count, self.load, generator_of(self.generators, port))
            self.round[port] = quay.count = 0
            quay.now = 0
            for i in range(self.count):
                grant(&quay, vessel, vessel.yard, 0, vessel.tariff < ENGINE_COST, 0, sums)
                vessel.baseline_start, vessel.baseline_cost, vessel.paid = vessel.start, vessel.cost, 0
                observe(vessel, 0, &self.observation[port, i, 0])
                vessel += 1

    def step(self):
        cdef Py_ssize_t port
        for port in range(self.ports):
            self.plan(port)

    cdef int plan(self, Py_ssize_t port) except -1:
        cdef Vessel* vessel = <Vessel*>&self.memory[port, 0]
        cdef Quay quay
        cdef double[KINDS + 3] sums = [0, 0, 0, 0, 0, 0, 0, 0]
        cdef const float* action
        cdef double wanted, wait
        cdef Py_ssize_t i
        quay.now, quay.count = 0, 0
        self.round[port] += 1
        for i in range(self.count):
            action = &self.action[port, i, 0]
            if action[0] != action[0] or action[1] != action[1]:  # No gap is nearest to NaN.
                raise ValueError("an action holds NaN")
            wanted = (<double>action[0] + 1) / 2 * (QUAY - vessel.length)
            wait = max(action[1], 0) * LONGEST_WAIT
            grant(&quay, vessel, wanted, wait, max(action[2], 0), OVERLAP_FEE, sums)
            self.reward[port, i], vessel.paid = (vessel.paid - vessel.cost) / UNIT, vessel.cost
            self.terminated[port, i] = self.round[port] == self.rounds
            observe(vessel, <double>self.round[port] / self.rounds, &self.observation[port, i, 0])
            sums[KINDS] += vessel.cost
            sums[KINDS + 1] += vessel.baseline_cost
            vessel += 1
        if self.round[port] == self.rounds:
            for i in range(KINDS + 2):
                self.info[i][port] = sums[i] / self.count
            self.info[KINDS + 2][port] = 1 - sums[KINDS] / sums[KINDS + 1]
        return 0
