"""Scores the learner's candidates on clients' episodes, since an external run has no others."""

import math
import statistics
from collections.abc import Callable, Hashable

from repertory.actors.protocol.messages import Scored
from repertory.core.playing.evaluation import score
from repertory.core.settings.config import Config


class ClientScores:
    """Gathers one score at a time.

    A score is of the first episodes to *start* after it falls due, however long they take. Taking the first
    to end would favour short ones. An episode that is abandoned makes room for another.
    """

    def __init__(self, config: Config) -> None:
        self._settings = config.evaluator
        self._goal = config.stop.mean_return
        self.cancel()

    def cancel(self) -> None:
        """Forgets the score that is being gathered, if there is one."""
        self._episodes = 0  # that it needs
        self._playing: set[Hashable] = set()
        self._results: list[dict[str, float]] = []

    def begin(self, bar: float, on_scored: Callable[[Scored], None]) -> None:
        """Starts on a candidate, which becomes `best` if it scores at least `bar`."""
        self.cancel()
        self._episodes = self._settings.episodes
        self._confirming = False
        self._bar, self._on_scored = bar, on_scored

    def enlist(self, episode: Hashable) -> bool:
        """Counts an episode that starts now towards the score, if that needs it. Returns whether it does."""
        needed = len(self._playing) + len(self._results) < self._episodes
        if needed:
            self._playing.add(episode)
        return needed

    def counts(self, episode: Hashable) -> bool:
        return episode in self._playing

    def withdraw(self, episode: Hashable) -> None:
        self._playing.discard(episode)

    def finish(self, episode: Hashable, measures: dict[str, float]) -> None:
        """Takes an episode's measures, if it counts. One that lacks the score's measure is withdrawn."""
        if self.counts(episode) and self._settings.metric.removeprefix("-") in measures:
            self._results.append(measures)
            if len(self._results) == self._episodes:
                self._conclude()
        self.withdraw(episode)

    def _conclude(self) -> None:
        names = dict.fromkeys(name for measures in self._results for name in measures)
        means = {
            name: statistics.fmean(each[name] for each in self._results if name in each) for name in names
        }
        value = score(self._settings.metric, means)
        solved = value >= (math.inf if self._goal is None else self._goal)
        self.cancel()
        if solved and not self._confirming:  # The first score to reach the goal is often a lucky one.
            self._confirming = True
            self._episodes = self._settings.confirmation_episodes
        else:
            best = solved or value >= self._bar
            self._on_scored(Scored(value, means, solved, best, bar=max(value, self._bar)))
