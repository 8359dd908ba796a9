"""Scores the learner's candidates on clients' episodes, since an external run has no others."""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable

from repertory.actors.protocol.messages import Scored
from repertory.core.playing.evaluation import score
from repertory.core.settings.config import Config

# After so many episodes on end have given no result, only one in so many is tried. Otherwise every episode
# would be played for a score that never comes, and none would be trained on.
_PATIENCE = 20


class ClientScores:
    """Gathers one score at a time.

    A score is of the first episodes to *start* after it falls due, however long they take. Taking the first
    to end would favour short ones. An episode that is abandoned makes room for another.

    Args:
        notify: Tells the user if episodes keep failing to give a score.
    """

    def __init__(self, config: Config, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._failures = 0  # since the last episode that gave a result
        self._starts = itertools.count()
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
        if needed and self._failures >= _PATIENCE:
            needed = next(self._starts) % _PATIENCE == 0
        if needed:
            self._playing.add(episode)
        return needed

    def withdraw(self, episode: Hashable) -> None:
        """Makes room for another episode in place of this one, if it counts."""
        self._playing.discard(episode)

    def fail(self, episode: Hashable, cause: str) -> None:
        """Withdraws an episode that has been played in vain."""
        if episode in self._playing:
            self.withdraw(episode)
            self._failures += 1
            if self._failures == _PATIENCE:
                self._notify(f"{_PATIENCE} episodes on end gave no score, so few are now tried: {cause}")

    def finish(self, episode: Hashable, measures: dict[str, float]) -> None:
        """Takes an episode's measures, if it counts."""
        metric = self._settings.metric
        if metric.removeprefix("-") not in measures:
            self.fail(episode, f"evaluator.metric is {metric}, but the measures are {', '.join(measures)}")
        elif episode in self._playing:
            self.withdraw(episode)
            self._failures = 0
            self._results.append(measures)
            if len(self._results) == self._episodes:
                self._conclude()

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
