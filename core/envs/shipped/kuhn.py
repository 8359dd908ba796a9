"""Kuhn poker (Kuhn, 1950), and the exact exploitability of any mixture of policies in it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

AGENTS = ("player_0", "player_1")
_HISTORIES = ("", "p", "b", "pb")  # at which someone acts: p passes or folds, and b bets or calls
_DEALS = list(itertools.permutations(range(3), 2))
_STAKES = {"pp": 1, "bb": 2, "pbb": 2}  # at a showdown
_FOLDS = {"bp": 1, "pbp": -1}  # what the first player wins

# A share, and the chance that this policy bets, given an agent and its observation.
Mixture = Sequence[tuple[float, Callable[[str, int], Any]]]


def _observation(card: int, history: str) -> int:
    return 3 * _HISTORIES.index(history) + card


def _winnings(deal: tuple[int, ...], history: str) -> int | None:
    """The first player's, if the hand is over."""
    if history in _STAKES:
        return _STAKES[history] if deal[0] > deal[1] else -_STAKES[history]
    return _FOLDS.get(history)


def best_response_value(mixture: Mixture, seat: int) -> float:
    """What `seat` can win, at best, from an opponent who draws one policy of the mixture for the hand."""
    other, shares = AGENTS[1 - seat], np.array([share for share, _ in mixture])
    bets = np.array([[float(policy(other, seen)) for seen in range(12)] for _, policy in mixture])

    def value(card: int, history: str, reach: dict[int, Any]) -> float:
        """`reach` is the chance of each of their cards, with each of their policies, and this history."""
        if history not in _HISTORIES:
            deals = {theirs: (theirs, card) if seat else (card, theirs) for theirs in reach}
            won = sum(reach[theirs].sum() * (_winnings(deal, history) or 0) for theirs, deal in deals.items())
            return float(-won if seat else won)
        if len(history) % 2 == seat:
            return max(value(card, history + move, reach) for move in "pb")
        chances = {theirs: bets[:, _observation(theirs, history)] for theirs in reach}
        betting = {theirs: reach[theirs] * chances[theirs] for theirs in reach}
        passing = {theirs: reach[theirs] - betting[theirs] for theirs in reach}
        return value(card, history + "b", betting) + value(card, history + "p", passing)

    return sum(
        value(card, "", {theirs: shares / 6 for theirs in range(3) if theirs != card}) for card in range(3)
    )


def exploitability(mixture: Mixture) -> float:
    """The mean over the seats of what a best response wins: 0 at an equilibrium."""
    return (best_response_value(mixture, 0) + best_response_value(mixture, 1)) / 2


class Kuhn:
    """Each antes 1 and gets one of three cards. The observation numbers its card and the moves so far."""

    possible_agents = AGENTS
    observation_space, action_space = spaces.Discrete(12), spaces.Discrete(2)

    def __init__(self) -> None:
        self._rng = np.random.default_rng()
        self._deal, self._history = _DEALS[0], ""

    def _turn(self) -> dict[str, int]:
        seat = len(self._history) % 2
        return {AGENTS[seat]: _observation(self._deal[seat], self._history)}

    def reset(self, *, seed: int | None = None) -> tuple[dict[str, int], dict[str, Any]]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._deal, self._history = _DEALS[int(self._rng.random() * len(_DEALS))], ""
        return self._turn(), {}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        self._history += "pb"[actions[AGENTS[len(self._history) % 2]]]
        if (won := _winnings(self._deal, self._history)) is None:
            return self._turn(), {}, {"__all__": False}, {}, {}
        return {}, dict(zip(AGENTS, (won, -won), strict=True)), {"__all__": True}, {}, {}

    def describe(self, agent: str) -> str:
        moves = ", ".join("pass" if move == "p" else "bet" for move in self._history) or "nothing"
        card = "JQK"[self._deal[AGENTS.index(agent)]]
        return f"You hold the {card}. So far: {moves}. 0 passes or folds, 1 bets or calls."

    def judge(self, mixture: Mixture) -> dict[str, float]:
        return {"exploitability": exploitability(mixture)}
