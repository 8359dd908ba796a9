"""Keeps clients' episodes in order: a repeated request counts once, and an abandoned episode is let go."""

import collections
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from repertory.actors.serving.calls import Answer, Call
from repertory.actors.serving.encodings import Refusal

_REMEMBERED = 16384  # ended episodes, whose last request may yet be repeated


@dataclass(eq=False)
class Episode:
    """One episode of a client's.

    Attributes:
        heard: When its client was last heard from, or answered.
        sequence: The number of its last request that counted. That of its start is 0.
        fingerprint: That request's fingerprint.
        answer: That request's answer.
        returns: The return so far of each agent that has taken part.
        length: How often it has asked for actions.
    """

    name: str
    heard: float
    sequence: int = 0
    fingerprint: int = 0
    answer: dict[str, Any] = field(default_factory=dict)
    returns: dict[str, float] = field(default_factory=dict)
    length: int = 0

    @property
    def mean_return(self) -> float:
        return sum(self.returns.values()) / max(len(self.returns), 1)


Turn = tuple[Call, Episode | None]


class Desk:
    """Takes calls in their order of arrival, and answers all of them that need no network.

    A subclass chooses the actions for what `take` returns, and passes those to `answer`.

    Args:
        most_episodes: How many episodes may be in progress.
        timeout: The seconds of silence after which an episode counts as abandoned.

    Attributes:
        waiting: The calls that have not been taken. Append to it.
        episodes: The episodes in progress, by name.
    """

    def __init__(self, most_episodes: int, timeout: float) -> None:
        self.waiting: list[Call] = []
        self.episodes: dict[str, Episode] = {}
        self._most_episodes = most_episodes
        self._timeout = timeout
        self._ended: collections.OrderedDict[str, Episode] = collections.OrderedDict()
        self._answers: list[tuple[Call, Answer]] = []

    # What a subclass decides.

    def begin(self, episode: Episode, call: Call) -> bool:
        """Readies a new episode. Returns whether it is played for a score."""
        return False

    def admits(self, call: Call, episode: Episode | None) -> bool:
        """Says whether a call to act or to end may be taken now. It may raise a `Refusal`."""
        return True

    def rewarded(self, episode: Episode, rewards: dict[str, float]) -> None:
        """Takes note of rewards, before their call is returned by `take`."""

    # What a subclass calls.

    def take(self) -> list[Turn]:
        """Returns the calls to act or to end that are due, at most one for each episode.

        Each must be answered before the next `take`.
        """
        turns: list[Turn] = []
        calls, self.waiting = self.waiting, []
        busy: set[str] = set()  # the episodes with an earlier call that is not answered yet
        freeing = False  # whether one of the turns will make room for another episode
        now = time.monotonic()
        for call in calls:
            name = call.body.episode
            full = len(self.episodes) >= self._most_episodes
            try:
                if name in busy or (call.kind == "start" and full and freeing):
                    self.waiting.append(call)
                elif call.kind == "start":
                    self._start(call, now)
                    continue
                elif (episode := self._episode_of(call, now)) and self._answered_here(call, episode):
                    continue
                elif self.admits(call, episode):
                    self._count(call, episode)
                    turns.append((call, episode))
                    freeing |= call.kind == "end"
                else:
                    self.waiting.append(call)
            except Refusal as refusal:
                self._answers.append((call, refusal))
                continue
            if name:
                busy.add(name)
        return turns

    def answer(self, call: Call, episode: Episode | None, answer: dict[str, Any]) -> None:
        """Answers a call, and keeps the answer for a repeat of it."""
        self._answers.append((call, answer))
        if episode:
            episode.answer, episode.heard = answer, time.monotonic()

    def end(self, call: Call, episode: Episode) -> None:
        """Answers a call to end an episode."""
        self.answer(call, episode, {"return": episode.mean_return, "length": episode.length})
        self._ended[episode.name] = self.episodes.pop(episode.name)
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def fail(self, call: Call, episode: Episode | None, refusal: Refusal) -> None:
        """Refuses a call that was taken. It has counted already, so its episode cannot go on."""
        self._answers.append((call, refusal))
        if episode:
            del self.episodes[episode.name]

    def abandoned(self) -> list[Episode]:
        """Forgets and returns the episodes whose clients have been silent for too long."""
        before = time.monotonic() - self._timeout
        held = {call.body.episode for call in self.waiting}
        silent = [
            name for name, episode in self.episodes.items() if episode.heard < before and name not in held
        ]
        return [self.episodes.pop(name) for name in silent]

    def answers(self) -> list[tuple[Call, Answer]]:
        """Returns the answers that have been given since this was last called."""
        answers, self._answers = self._answers, []
        return answers

    # The rules of the protocol.

    def _start(self, call: Call, now: float) -> None:
        name = call.body.episode or uuid.uuid4().hex
        if known := self.episodes.get(name):
            if known.sequence or known.fingerprint != call.fingerprint:
                raise Refusal(
                    409, "episode", f"{name} is in progress already; give each episode its own name"
                )
            self.answer(call, known, known.answer)
            return
        if len(self.episodes) >= self._most_episodes:
            raise Refusal(
                429, "episode", f"{len(self.episodes)} are in progress, which is the limit; try again"
            )
        self._ended.pop(name, None)
        episode = self.episodes[name] = Episode(name, now, fingerprint=call.fingerprint)
        self.answer(call, episode, {"episode": name, "scoring": self.begin(episode, call)})

    def _episode_of(self, call: Call, now: float) -> Episode | None:
        name = call.body.episode
        if name is None:
            return None
        episode = self.episodes.get(name) or self._ended.get(name)
        if not episode:
            problem = f"{name} is unknown: it was never started, or timed out, or the server has restarted"
            raise Refusal(404, "episode", problem)
        episode.heard = now
        return episode

    def _answered_here(self, call: Call, episode: Episode) -> bool:
        """Answers a repeat or a reward, or refuses a call that is out of order. Says if it answered."""
        sequence = call.body.sequence
        if sequence == episode.sequence and call.fingerprint == episode.fingerprint:
            self.answer(call, episode, episode.answer)
            return True
        if episode.name in self._ended:
            raise Refusal(409, "episode", f"{episode.name} has ended")
        if sequence != episode.sequence + 1:
            problem = f"it is {sequence}, but the episode's next request is number {episode.sequence + 1}"
            raise Refusal(409, "sequence", problem)
        if call.kind == "reward":
            self._count(call, episode)
            self.answer(call, episode, {})
        return call.kind == "reward"

    def _count(self, call: Call, episode: Episode | None) -> None:
        if not episode:
            return
        episode.sequence, episode.fingerprint = call.body.sequence, call.fingerprint
        episode.length += call.kind == "act"
        for agent in {**call.seen, **call.rewards}:
            episode.returns[agent] = episode.returns.get(agent, 0.0) + call.rewards.get(agent, 0.0)
        self.rewarded(episode, call.rewards)
