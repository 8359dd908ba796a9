"""The league's snapshots, as collectors and the evaluator read them from shared memory."""

import numpy as np

from actors.run.plan import Plan
from actors.run.shared import Shared, league_boards
from core.models.weights import weights_nbytes
from core.policy import Agent, draw
from core.seating import Troupe, scripted


class Pool:
    """A troupe is a copy, so it stays as it is however long it plays."""

    def __init__(self, plan: Plan, shared: Shared, rng: np.random.Generator) -> None:
        self._plan, self._rng, league = plan, rng, plan.config.league
        self._boards = [shared.board("snapshot", str(slot)) for slot in range(league.pool)]
        self._bytes = np.zeros(league_boards(plan)["snapshot", "0"], np.uint8)
        self._algorithms = [policy.algorithm() for policy in plan.policies]
        self._scripts = scripted(plan.config, plan.lineup, rng)
        self._held: dict[int, tuple[int, Troupe]] = {}
        self._shares_board, self._shares_version = shared.board("shares"), -1
        self._shares = np.zeros(league.pool, np.float32)

    def troupe(self, slot: int) -> Troupe:
        held, troupe = self._held.get(slot, (-1, {}))
        if (version := self._boards[slot].read(self._bytes, held)) == held:
            return troupe
        fresh, start = dict[str, Agent](), 0
        for policy, algorithm in zip(self._plan.policies, self._algorithms, strict=True):
            own = self._bytes[start : (start := start + weights_nbytes(policy.weights))]
            agent = Agent.of(algorithm, policy.acting, own, self._rng, self._plan.config.league.sampled)
            fresh |= dict.fromkeys(policy.agents, agent)
        self._held[slot] = version, {**fresh, **self._scripts}
        return self._held[slot][1]

    def draw(self) -> tuple[Troupe, Troupe]:
        """The two sides of an episode. The learning side's is only its scripts."""
        self._shares_version = self._shares_board.read(self._shares.view(np.uint8), self._shares_version)
        if self._rng.random() < self._plan.config.league.mirror:
            return self._scripts, self._scripts
        opponent = self.troupe(draw(self._shares.tolist(), self._rng))
        return (self._scripts, opponent) if self._rng.random() < 0.5 else (opponent, self._scripts)
