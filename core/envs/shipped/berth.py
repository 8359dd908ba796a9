"""Berth allocation on one continuous quay, through the array interface.

The vessels plan together, in a few rounds. In each, every vessel asks for a position, a time to wait and
a share of shore power. The port grants the requests in order of arrival, each at the nearest free
position, as soon as there is one and the vessel's wait is over. So a plan is always feasible, and its
costs are in dollars:

- waiting: the vessel's hourly rate, from its arrival until it berths;
- idle: a fee for each hour that a berth stands ready for it while it still waits, holding up the queue;
- haulage: for each metre between its berth and its cargo's place in the yard;
- overlap: a fee for each metre of the stretch that it asked for which another vessel holds;
- emissions: the fuel and damage of its engines, at anchor and at the berth. A wait that it asked for
  is spent steaming slowly, at no such cost. Shore power, at the tariff of the hour, replaces the
  engines of an equipped vessel that lies by the sockets.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from repertory.core.data.columns import Array

QUAY = 2000.0  # metres
SOCKETS = 900.0  # metres from the start of the quay that have shore power
STANDING_POSITION = 9  # the feature that has a vessel's place in the standing plan, on the scale of an action
_MEAN_METRE_HOURS = 270 * 21.7  # that one vessel's stay takes up
_LONGEST_WAIT = 24.0  # hours that may be asked for
_ENGINE_COST = 330.0  # dollars for each MWh
_OVERLAP_FEE = 5.0  # dollars for each metre
_IDLE_FEE = 3000.0  # dollars for each hour
_UNIT = 10_000  # dollars for each point of reward

_Mooring: TypeAlias = tuple[float, float, float]  # a vessel's stern, its bow, and when it leaves


class Plan(NamedTuple):
    """Where and when each vessel berths, and what that costs. Each array has an entry for each vessel.

    Attributes:
        position: Where its stern lies, in metres from the start of the quay.
        start: When it berths, in hours.
        overlap: How many metres of the stretch that it asked for were held by other vessels.
        powered: The share of its stay's energy that comes from the shore.
        costs: Each kind of cost, in dollars.
    """

    position: Array
    start: Array
    overlap: Array
    powered: Array
    costs: dict[str, Array]

    @property
    def cost(self) -> Array:
        """Each vessel's total cost, in dollars."""
        return np.asarray(sum(self.costs.values()))


class Berth:
    """Vessels that plan their berths together, each of which is an agent. A step is a round of planning.

    An episode's return is minus the mean cost of a vessel in the last plan, in units of $10,000.

    An action has three numbers. The first is a position, from -1 at the start of the quay to 1 at its end.
    The second is a time to wait, and the third a share of shore power: each is none at 0 or below, and the
    most at 1.

    Args:
        vessels: The number of vessels.
        rounds: The number of rounds of planning in an episode.
        load: The share of the quay's metre-hours that the arrivals ask for.

    Attributes:
        length: Each vessel's length in metres, with its clearance.
        stay: How many hours each vessel stays at its berth.
        arrival: When each vessel arrives, in hours. They are numbered in order of arrival.
        baseline: The plan of first come, first served.
        plan: The standing plan: that of the last round, or the baseline before the first.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (17,))
    action_space = spaces.Box(-1, 1, (3,))

    def __init__(self, vessels: int = 50, rounds: int = 3, load: float = 0.75) -> None:
        if vessels < 1 or rounds < 1 or load <= 0:
            raise ValueError("vessels and rounds must be at least 1, and load above 0")
        self.agent_names = [f"vessel_{number}" for number in range(vessels)]
        self._rounds = rounds
        self._load = load
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None) -> tuple[Array, dict[str, Any]]:
        """Draws a new set of vessels, and returns what each observes of the baseline plan."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        rng = self._rng
        count = len(self.agent_names)
        self.length = rng.uniform(170, 370, count)
        self.stay = self.length / 13 * rng.uniform(0.7, 1.3, count)
        mean_interval = _MEAN_METRE_HOURS / (QUAY * self._load)
        self.arrival = rng.exponential(mean_interval, count).cumsum()
        self._rate = self.length * rng.uniform(1.5, 4.5, count)  # dollars for each hour of waiting
        self._yard = rng.random(count) * (QUAY - self.length)  # the position nearest to its cargo
        self._haulage = rng.uniform(3, 12, count)  # dollars for each metre from there
        self._equipped = rng.random(count) < 0.7  # for shore power
        self._power = self.length / 130  # MW
        weekly_phase = 2 * np.pi * self.arrival / 168 + rng.uniform(0, 2 * np.pi)
        self._tariff = 240 + 130 * np.sin(weekly_phase)  # dollars for each MWh of shore power
        first_nearby = np.searchsorted(self.arrival, self.arrival - 12)
        end_of_nearby = np.searchsorted(self.arrival, self.arrival + 12)
        self._crowd = end_of_nearby - first_nearby  # the arrivals within 12 hours of its own
        self.baseline = self.plan = self.first_come_first_served()
        self._round = 0
        self._paid = np.zeros(count)  # the cost that its rewards have charged so far
        return self._observe(), {}

    def first_come_first_served(self) -> Plan:
        """Makes the baseline plan, in which each vessel berths as soon as it can, nearest to its cargo.

        A vessel takes shore power where that is cheaper. The port makes this plan itself, so there are no
        fees for overlap.
        """
        wait = np.zeros(len(self._yard))
        power = (self._tariff < _ENGINE_COST).astype(np.float64)
        return self._grant(self._yard, wait, power, overlap_fee=0)

    def step(self, actions: Array) -> tuple[Array, Array, bool, bool, dict[str, float]]:
        """Plans one round from every vessel's request.

        A vessel's reward is how much less it pays than in the round before, so its rewards add up to minus
        its last cost. The last round's `info` has the mean costs, and the share of the baseline's saved.
        """
        position, wait, power = np.asarray(actions, np.float64).clip([-1, 0, 0], 1).T
        asked = (position + 1) / 2 * (QUAY - self.length)
        self.plan = self._grant(asked, wait * _LONGEST_WAIT, power, overlap_fee=_OVERLAP_FEE)
        cost = self.plan.cost
        reward = (self._paid - cost) / _UNIT
        self._paid = cost
        self._round += 1
        over = self._round == self._rounds
        info = {}
        if over:
            info = {kind: float(dollars.mean()) for kind, dollars in self.plan.costs.items()}
            info |= {"cost": float(self._paid.mean()), "fcfs_cost": float(self.baseline.cost.mean())}
            info["saving"] = 1 - info["cost"] / info["fcfs_cost"]
        return self._observe(), reward, over, False, info

    def _grant(self, asked: Array, wait: Array, power: Array, overlap_fee: float) -> Plan:
        """Grants the requests in order of arrival, and prices the plan that results.

        Each vessel asks for a position in metres, a wait in hours, and a share of shore power.
        """
        position, start, overlap, idle = np.zeros((4, len(asked)))
        ready = self.arrival + wait
        now = 0.0
        moored: list[_Mooring] = []  # in order along the quay
        requests = np.stack([self.arrival, ready, asked, self.length, self.stay], 1).tolist()
        for vessel, (arrival, ready_at, wanted, length, stay) in enumerate(requests):
            now = max(now, arrival)
            while True:
                moored = [mooring for mooring in moored if mooring[2] > now]  # those that have not left
                place = _nearest_gap(moored, wanted, length)
                if place is None:  # There is no room until the next vessel leaves.
                    now = min(leaves for _, _, leaves in moored)
                elif now < ready_at:  # There is room, but the vessel's own wait is not over.
                    idle[vessel] = ready_at - now
                    now = ready_at
                else:
                    break
            if place != wanted:
                overlap[vessel] = sum(
                    max(min(bow, wanted + length) - max(stern, wanted), 0) for stern, bow, _ in moored
                )
            position[vessel] = place
            start[vessel] = now
            moored = sorted([*moored, (place, place + length, now + stay)])

        by_sockets = position + self.length / 2 <= SOCKETS
        powered = power * self._equipped * by_sockets
        engine_hours = start - ready + self.stay * (1 - powered)
        costs = {
            "waiting": (start - self.arrival) * self._rate,
            "idle": idle * _IDLE_FEE,
            "haulage": np.abs(position - self._yard) * self._haulage,
            "overlap": overlap * overlap_fee,
            "emissions": self._power * (engine_hours * _ENGINE_COST + self.stay * powered * self._tariff),
        }
        return Plan(position, start, overlap, powered, costs)

    def _observe(self) -> Array:
        """Returns each vessel's features, roughly centred and scaled, as float32 of shape [vessels, 17]."""
        plan = self.plan
        room = QUAY - self.length  # its last possible position
        features = (
            self.length / 100 - 2.7,
            self.stay / 10 - 2,
            self._rate / 400 - 2,
            2 * self._yard / room - 1,
            self._haulage / 4 - 2,
            2.0 * self._equipped - 1,
            (self._tariff - _ENGINE_COST) / 100,
            2 * (SOCKETS - self.length / 2) / room - 1,  # the last position with shore power
            self._crowd / 4 - 1.5,
            # The rest say how the planning stands.
            2 * plan.position / room - 1,
            (plan.start - self.arrival) / _LONGEST_WAIT,
            plan.overlap / self.length,
            plan.powered,
            (self.baseline.start - self.arrival) / _LONGEST_WAIT,
            self._paid / _UNIT,
            plan.cost / _UNIT - 2,
            np.full(len(room), self._round / self._rounds),
        )
        return np.stack(features, 1, dtype=np.float32, casting="same_kind")

    def picture(self, plan: Plan | None = None) -> str:
        """Draws a plan as an SVG, with time to the right, the quay upward, and green for shore power.

        Args:
            plan: The plan to draw. By default it is the standing one.
        """
        if plan is None:
            plan = self.plan
        across = 860 / float((plan.start + self.stay).max())  # pixels for each hour
        up = 220 / QUAY  # pixels for each metre
        shapes = [
            f'<rect x="30" y="{245 - SOCKETS * up}" width="860" height="{SOCKETS * up}" fill="#eef6ee"/>'
        ]
        for arrival, start, stay, stern, length, powered in zip(
            self.arrival, plan.start, self.stay, plan.position, self.length, plan.powered, strict=True
        ):
            x = 30 + start * across
            y = 245 - (stern + length) * up
            colour = "#4c9f70" if powered > 0.5 else "#7f9cbd"
            shapes += [
                f'<path d="M{30 + arrival * across:.1f} {y + length * up / 2:.1f}H{x:.1f}" stroke="#c44"/>',
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{stay * across:.1f}" height="{length * up:.1f}"'
                f' fill="{colour}" fill-opacity="0.85" stroke="white"/>',
            ]
        caption = f"${plan.cost.mean():,.0f} a vessel. Green is on shore power, and a red line is a wait."
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 270" font-family="sans-serif"'
            ' font-size="12"><rect width="900" height="270" fill="white"/>'
            f'<text x="30" y="16">{caption}</text>{"".join(shapes)}'
            f'<text x="890" y="262" text-anchor="end">{860 / across:.0f} hours</text>'
            f'<text transform="translate(20 245) rotate(-90)">{QUAY:,.0f} m of quay</text></svg>\n'
        )


def _nearest_gap(moored: list[_Mooring], wanted: float, length: float) -> float | None:
    """Returns the free position nearest to `wanted` for a vessel of this length, or None if there is none.

    `moored` must be in order along the quay.
    """
    best = None
    free_from = 0.0
    end_of_quay = (QUAY, QUAY, 0)
    for stern, bow, _ in (*moored, end_of_quay):
        if stern - free_from >= length:
            place = min(max(wanted, free_from), stern - length)
            if best is None or abs(place - wanted) < abs(best - wanted):
                best = place
        free_from = bow
    return best
