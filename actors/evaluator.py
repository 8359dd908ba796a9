"""Scores the learner's candidates on environments of its own. Training never waits for it."""

from actors.protocol import Evaluate, Scored
from actors.run.role import Role
from actors.run.shared import Subscription
from actors.runtime.actor import handles
from actors.runtime.messages import Address
from core.algorithms.base import Explorer
from core.envs.build import build
from core.envs.lanes import Envs
from core.envs.source import EnvSource
from core.evaluation import Evaluation
from core.models.backends import make_network
from core.policy import Agent


class Evaluator(Role):
    watches = ("learner",)
    activity = "evaluation"
    _envs: Envs | None = None

    def prepare(self) -> None:
        plan, settings = self.plan, self.plan.config.evaluator
        explorer = Explorer(self.seeds.generator())
        self._agents = agents = {
            policy.name: Agent(
                algorithm := policy.algorithm(), make_network(algorithm.model, policy.acting), explorer
            )
            for policy in plan.policies
        }
        self._models = [
            Subscription(agents[name].network, self.shared.board("candidate", name)) for name in agents
        ]
        self._evaluation: Evaluation | None = None
        self._confirming = False
        self.seed_globals()
        source = EnvSource(plan.config.env, "evaluator", self.seeds, min(settings.envs, settings.episodes))
        # Here a failing environment is a crash: a score must not come from part of an episode.
        self._envs = build(source, plan.agents, plan.spaces, self.pulse.activity)

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def left(self, peer: Address) -> None:
        self._evaluation = None

    @handles(Evaluate)
    def _on_evaluate(self, learner: Address, message: Evaluate) -> None:
        for model in self._models:
            model.refresh()
        self._begin(self.plan.config.evaluator.episodes, confirming=False)

    def _begin(self, episodes: int, *, confirming: bool) -> None:
        assert self._envs
        self._evaluation = Evaluation(
            self._envs, self._agents, episodes, self.plan.config.evaluator.max_steps
        )
        self._confirming = confirming

    @property
    def runnable(self) -> bool:
        return self._evaluation is not None

    @property
    def waiting_on(self) -> str | None:
        return None if self._evaluation else "learner for weights to score"

    def work(self) -> None:
        evaluation = self._evaluation
        assert evaluation
        for _ in self.port.turn():
            evaluation.tick()
            self.proven = True
            if evaluation.done:
                self._conclude(evaluation)
                return

    def _conclude(self, evaluation: Evaluation) -> None:
        goal, settings = self.plan.config.stop.mean_return, self.plan.config.evaluator
        reached = goal is not None and evaluation.mean_return >= goal
        if reached and not self._confirming:
            # Of many scores, the first to pass is often a lucky one. The second score is the one reported.
            self._begin(settings.confirm_episodes or 3 * settings.episodes, confirming=True)
            return
        self._evaluation = None
        length = sum(evaluation.lengths) / len(evaluation.lengths)
        self.port.send(self.peers["learner"], Scored(evaluation.mean_return, length, reached))
