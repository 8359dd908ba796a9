"""Plays a little before a run starts, for the mistakes that would otherwise show only once it had."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from core.algorithms.base import Algorithm
from core.config.sections import Config
from core.envs.lanes import EnvError
from core.envs.lineup import Lineup
from core.evaluation import Evaluation, certain_measures, score, side_by_side
from core.models.interface import Backend
from core.policy import Agent
from core.seating import Mixture, Script, scripted
from core.seeds import Seeds

_TICKS = 3
_EPISODES, _SECONDS = 8, 5  # within which a metric is looked for


def rehearse(
    config: Config,
    lineup: Lineup,
    algorithms: Mapping[str, Algorithm],
    rivals: Sequence[Mixture],
    *,
    thoroughly: bool,
) -> None:
    """A simulator may be slow to start, so unless `thoroughly` one is built only to settle a doubt."""
    env, scoring = config.env, config.evaluator.episodes > 0
    tried = {*env.kwargs, *(env.variants[0] if env.variants else ())}
    metric, stage = config.evaluator.metric.removeprefix("-"), _Stage(config, lineup, algorithms)
    if thoroughly or any(variant.keys() - tried for variant in env.variants):
        stage.play("collector", max(len(env.variants), 2), ())
    if scoring and metric not in certain_measures(lineup, matches=bool(rivals)):
        stage.play("evaluator", min(config.evaluator.episodes, _EPISODES), rivals, for_metric=True)
    elif scoring and (thoroughly or env.evaluation_kwargs.keys() - tried):
        stage.play("evaluator", 1, rivals)


class _Stage:
    def __init__(self, config: Config, lineup: Lineup, algorithms: Mapping[str, Algorithm]) -> None:
        self._config, self._lineup, self._algorithms = config, lineup, algorithms
        self._seeds = Seeds(config.seed).child("rehearsal")
        self._rng = self._seeds.generator()

    def _untrained(self) -> Mixture:
        troupe: dict[str, Agent | Script] = {**scripted(self._config, self._lineup, self._rng)}
        for name, algorithm in self._algorithms.items():
            backend = Backend(algorithm.model.native_obstacle is None, threads=None)
            agent = Agent.of(algorithm, backend, None, self._rng, sample=True)
            agent.explorer.env_steps = agent.explorer.updates = 0
            troupe |= dict.fromkeys(self._lineup.agents[name], agent)
        return [(1, troupe)]

    def play(self, role: str, episodes: int, rivals: Sequence[Mixture], *, for_metric: bool = False) -> None:
        from core.envs.build import build
        from core.envs.source import EnvSource

        config = self._config
        count = episodes if role == "collector" else side_by_side(config, episodes, paired=bool(rivals))
        source = EnvSource(config.env, role, self._seeds, count, paired=bool(rivals))
        with contextlib.closing(build(source, self._lineup)) as envs:
            most, deadline = config.evaluator.max_steps, time.monotonic() + _SECONDS
            game = Evaluation(envs, self._lineup, self._untrained(), episodes, most, self._rng, rivals)
            game.tick()
            with contextlib.suppress(EnvError):  # after a step has worked, a run survives one
                ticks = 1
                while not game.done and (time.monotonic() < deadline if for_metric else ticks < _TICKS):
                    game.tick()
                    ticks += 1
            if for_metric:
                self._require_metric(game, judged=envs.offers("judge") is not None)

    def _require_metric(self, game: Evaluation, *, judged: bool) -> None:
        """Only the end of an episode shows its `info`, and only a `judge` can bring other names."""
        metric = self._config.evaluator.metric
        from_info = metric.removeprefix("-").startswith("info/")
        if from_info and not (game.done and min(game.lengths) < self._config.evaluator.max_steps):
            return
        if judged and not from_info:
            game.judge()
        score(metric, dict.fromkeys(game.measure_names(), 0.0))
