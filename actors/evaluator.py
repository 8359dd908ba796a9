"""Scores the learner's candidates, and ranks a league's snapshots, on environments of its own.

Training never waits for it.
"""

import collections
import statistics
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from actors.protocol import Evaluate, Rank, Ranked, Scored
from actors.run.pool import Pool
from actors.run.role import Role
from actors.run.shared import Subscription
from actors.runtime.actor import handles
from actors.runtime.messages import Address
from core.algorithms.base import Explorer
from core.envs.build import build
from core.envs.lanes import Envs
from core.envs.source import EnvSource
from core.evaluation import Evaluation, score
from core.models.backends import make_network
from core.policy import Agent
from core.saved import rivals
from core.seating import Mixture, Script, scripted


class Evaluator(Role):
    watches = ("learner",)
    activity = "evaluation"
    _envs: Envs | None = None

    def prepare(self) -> None:
        plan, config, self._rng = self.plan, self.plan.config, self.seeds.generator()
        self._models: list[Subscription] = []
        self._troupe: dict[str, Agent | Script] = {**scripted(config, plan.lineup, self._rng)}
        for policy in plan.policies:
            algorithm = policy.algorithm()
            agent = Agent(algorithm, make_network(algorithm.model, policy.acting), Explorer(self._rng))
            self._models.append(Subscription(agent.network, self.shared.board("candidate", policy.name)))
            self._troupe |= dict.fromkeys(policy.agents, agent)
        self._rivals = rivals(config.judges, plan.lineup, self._rng)
        self._pool = Pool(plan, self.shared, self._rng) if config.league.opponents else None
        self._jobs: collections.deque[Iterator[None]] = collections.deque()
        self.seed_globals()
        most = max(config.evaluator.episodes, config.league.games if self._pool else 0)
        source = EnvSource(config.env, "evaluator", self.seeds, min(config.evaluator.envs, most))
        source.paired = bool(self._rivals)
        # Here a failing environment is a crash: a score must not come from part of an episode.
        self._envs = build(source, plan.lineup, self.pulse.activity)

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def left(self, peer: Address) -> None:
        self._jobs.clear()

    @handles(Evaluate)
    def _on_evaluate(self, learner: Address, message: Evaluate) -> None:
        for model in self._models:
            model.refresh()
        pool = self._pool
        mixture: Mixture = [(share, pool.troupe(slot)) for slot, share in message.mixture] if pool else []
        self._jobs.append(self._score(learner, mixture or [(1, self._troupe)]))

    @handles(Rank)
    def _on_rank(self, learner: Address, message: Rank) -> None:
        self._jobs.append(self._rank(learner, message))

    def _play(
        self, ours: Mixture, episodes: int, against: Sequence[Mixture]
    ) -> Generator[None, None, Evaluation]:
        assert self._envs
        most = self.plan.config.evaluator.max_steps
        evaluation = Evaluation(self._envs, self.plan.lineup, ours, episodes, most, self._rng, against)
        while not evaluation.done:
            evaluation.tick()
            yield
        return evaluation

    def _score(self, learner: Address, ours: Mixture) -> Iterator[None]:
        goal, settings = self.plan.config.stop.mean_return, self.plan.config.evaluator
        # Of many scores, the first to pass is often a lucky one. The second is then the one reported.
        for episodes in (settings.episodes, settings.confirm_episodes or 3 * settings.episodes):
            evaluation = yield from self._play(ours, episodes, self._rivals)
            evaluation.judge()
            value = score(settings.metric, measures := evaluation.measures())
            if not (reached := goal is not None and value >= goal):
                break
        self.proven = True
        self.port.send(learner, Scored(value, measures, reached))

    def _rank(self, learner: Address, message: Rank) -> Iterator[None]:
        assert self._pool
        payoff, wins, games = [], [], self.plan.config.league.games
        for slot in message.others:
            ours, theirs = self._pool.troupe(message.slot), self._pool.troupe(slot)
            evaluation = yield from self._play([(1, ours)], games + games % 2, [[(1, theirs)]])
            payoff.append(statistics.fmean(evaluation.margins) / 2)
            wins.append(float(np.sign(evaluation.margins).mean() + 1) / 2)
        self.port.send(learner, Ranked(payoff, wins))

    @property
    def runnable(self) -> bool:
        return bool(self._jobs)

    @property
    def waiting_on(self) -> str | None:
        return None if self._jobs else "learner for weights to score"

    def work(self) -> None:
        if any(next(self._jobs[0], True) for _ in self.port.turn()):
            self._jobs.popleft()
