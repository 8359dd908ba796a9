"""Measures a smaller policy against the one that it came from."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repertory.core.checkpoints.scoring import Episodes, Player
from repertory.core.data.columns import Array
from repertory.core.envs.interface import Lanes
from repertory.core.playing.confidence import paired_difference
from repertory.core.playing.opponents import LanePlayer, LanePolicy

_TIMED_CALLS = 300
_TIMED_SECONDS = 1
_TOLERATED_FALL = 0.05  # of the score, unless the episodes show that a smaller one is real
_NEGLIGIBLE_FALL = 0.001


def latencies(*calls: Callable[[], object]) -> list[float]:
    """Returns the median seconds of each call. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _TIMED_SECONDS
    while len(times[0]) < 5 or (len(times[0]) < _TIMED_CALLS and time.perf_counter() < deadline):
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]


def paired_scores(episodes: Episodes, before: Player, after: Player) -> dict[str, Any]:
    """Plays both on the same episodes. Returns their `score`, and its change with any `warning` of a fall."""
    old, new = (episodes.play(player).returns for player in (before, after))
    assert episodes.seeds
    difference, interval = paired_difference(new, old, episodes.seeds)
    scores = [statistics.fmean(old), statistics.fmean(new)]
    share = -difference / abs(scores[0]) if scores[0] else -np.sign(difference)
    is_real = interval is not None and interval[1] < 0
    warning = None
    if share > (_NEGLIGIBLE_FALL if is_real else _TOLERATED_FALL):
        doubt = "" if is_real else ", though more episodes would be needed to be sure"
        warning = f"the score fell from {scores[0]:,.4g} to {scores[1]:,.4g}{doubt}"
    return {"score": scores, "difference": difference, "difference_interval": interval, "warning": warning}


@dataclass(eq=False)
class Agreement:
    """Plays lanes with two players at once, and counts how often they act alike.

    Choices must be equal, and reals must lie within a twentieth of their range, or within 0.1 if unbounded.
    """

    first: LanePlayer
    second: LanePlayer
    alike: list[bool] = field(default_factory=list)

    def bind(self, lanes: Lanes) -> LanePolicy:
        self._layout = lanes.actions
        self._bound = self.first.bind(lanes), self.second.bind(lanes)
        return self

    def act(self, rows: Array) -> Array:
        layout = self._layout
        actions = [each.act(rows) for each in self._bound]
        first, second = (layout.unscaled(layout.clipped(each).reshape(len(rows), -1)) for each in actions)
        self.alike += (np.abs(first - second) <= 0.1).all(1).tolist()
        return actions[0]

    def stepped(self) -> None:
        for each in self._bound:
            each.stepped()

    def result(self) -> Mapping[str, Any]:
        """Returns the share of alike actions as `agreement`, with any `warning`."""
        share = statistics.fmean(self.alike)
        warning = f"only {share:.0%} of the actions are as before, so the score may have fallen"
        return {"agreement": share, "warning": warning if share < 1 - _TOLERATED_FALL else None}
