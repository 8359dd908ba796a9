"""Plays a little before a run starts, to find the mistakes that would otherwise show only once it had."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from repertory.core import optional_packages
from repertory.core.algorithms.base import Algorithm
from repertory.core.backends.interface import Backend
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.interface import EnvError
from repertory.core.errors import ConfigError, UsageError
from repertory.core.playing.evaluation import Evaluation, certain_measures, evaluation_env_count, score
from repertory.core.playing.opponents import Mixture, ScriptedPolicy, scripted_policies
from repertory.core.playing.policy import NetworkPolicy
from repertory.core.playing.video import frame_of
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config

_TRIAL_TICKS = 3
# The trial looks for `evaluator.metric` within so many episodes and seconds.
_METRIC_EPISODES = 8
_METRIC_SECONDS = 5


def play_trial_episodes(
    config: Config,
    agent_mapping: AgentMapping,
    algorithms: Mapping[str, Algorithm],
    opponents: Sequence[Mixture],
    *,
    thoroughly: bool,
) -> None:
    """Plays untrained policies in the environments of the collectors and of the evaluator.

    A simulator may be slow to start, so unless `thoroughly` is set, one is built only to settle a doubt:
    that it takes arguments which the probe has not tried, or that it gives `evaluator.metric`.
    """
    env = config.env
    trial = _Trial(config, agent_mapping, algorithms)
    tried_kwargs = set(env.kwargs)
    if env.variants:
        tried_kwargs.update(env.variants[0])

    if thoroughly or any(variant.keys() - tried_kwargs for variant in env.variants):
        trial.play("collector", episodes=max(len(env.variants), 2), opponents=())
    for stage in range(env.stage + 1, len(env.curriculum)):
        _try_stage(config, agent_mapping, algorithms, stage)

    if not config.evaluator.episodes:
        return
    if config.evaluator.video_steps:
        trial.render()
    metric = config.evaluator.metric.removeprefix("-")
    if metric not in certain_measures(agent_mapping, matches=bool(opponents)):
        episodes = min(config.evaluator.episodes, _METRIC_EPISODES)
        trial.play("evaluator", episodes=episodes, opponents=opponents, for_metric=True)
    elif thoroughly or env.evaluation_kwargs.keys() - tried_kwargs:
        trial.play("evaluator", episodes=1, opponents=opponents)


def _try_stage(
    config: Config, agent_mapping: AgentMapping, algorithms: Mapping[str, Algorithm], stage: int
) -> None:
    """Refuses a later stage of the curriculum that could not be built or played, hours from now."""
    in_stage = config.model_copy(update={"env": config.env.at_stage(stage)})
    try:
        _Trial(in_stage, agent_mapping, algorithms).play("collector", episodes=1, opponents=())
    except ConfigError as error:
        raise ConfigError(f"in stage {stage} of env.curriculum, {error}", "env.curriculum") from None


class _Trial:
    """Plays with untrained policies, from seeds that the run itself does not use."""

    def __init__(
        self, config: Config, agent_mapping: AgentMapping, algorithms: Mapping[str, Algorithm]
    ) -> None:
        self._config = config
        self._agent_mapping = agent_mapping
        self._algorithms = algorithms
        self._seeds = Seeds(config.seed).child("rehearsal")
        self._rng = self._seeds.generator()

    def _untrained_policies(self) -> Mixture:
        policy_by_agent: dict[str, NetworkPolicy | ScriptedPolicy] = {
            **scripted_policies(self._config, self._agent_mapping, self._rng)
        }
        for name, algorithm in self._algorithms.items():
            backend = Backend(
                algorithm.wiring.programs.acts_natively(self._config.learner.native), threads=None
            )
            policy = NetworkPolicy.of(algorithm, backend, None, self._rng, sample=True)
            policy.explorer.env_steps = 0
            policy.explorer.updates = 0
            policy_by_agent |= dict.fromkeys(self._agent_mapping.agents[name], policy)
        return [(1, policy_by_agent)]

    def play(
        self, role: str, episodes: int, opponents: Sequence[Mixture], *, for_metric: bool = False
    ) -> None:
        """Builds the environments of a `role`, and plays a few ticks in them.

        With `for_metric` it plays whole episodes, as time allows, and refuses a metric that they lack.
        """
        from repertory.core.envs.build import build
        from repertory.core.envs.factory import EnvFactory

        config = self._config
        paired = bool(opponents)
        count = episodes if role == "collector" else evaluation_env_count(config, episodes, paired=paired)
        factory = EnvFactory(config.env, role, self._seeds, count, paired=paired)
        with contextlib.closing(build(factory, self._agent_mapping)) as envs:
            deadline = time.monotonic() + _METRIC_SECONDS
            evaluation = Evaluation(
                envs,
                self._agent_mapping,
                self._untrained_policies(),
                episodes=episodes,
                max_steps=config.evaluator.max_steps,
                rng=self._rng,
                opponents=opponents,
            )
            evaluation.tick()
            with contextlib.suppress(EnvError):  # Once a step has worked, a run survives such an error.
                ticks = 1
                while not evaluation.done:
                    enough = time.monotonic() >= deadline if for_metric else ticks >= _TRIAL_TICKS
                    if enough:
                        break
                    evaluation.tick()
                    ticks += 1
            if for_metric:
                self._require_metric(evaluation, has_judge=envs.attribute_of_first("judge") is not None)

    def render(self) -> None:
        """Refuses `evaluator.video_steps` unless the environment can draw a frame, and a video be written."""
        from repertory.core.envs.build import build
        from repertory.core.envs.factory import EnvFactory

        factory = EnvFactory(self._config.env, "evaluator", self._seeds, rendering=True)
        try:
            optional_packages.require("imageio_ffmpeg", "a video", "video")
            with contextlib.closing(build(factory, self._agent_mapping)) as envs:
                envs.reset()
                frame_of(envs)
        except UsageError as error:
            raise ConfigError(f"evaluator.video_steps: {error}", "evaluator.video_steps") from None

    def _require_metric(self, evaluation: Evaluation, *, has_judge: bool) -> None:
        """Refuses an `evaluator.metric` that the episodes have shown not to exist.

        Only the end of an episode shows its `info`, and only the environment's `judge` can add other names.
        """
        evaluator = self._config.evaluator
        if evaluator.metric.removeprefix("-").startswith("info/"):
            saw_an_end = evaluation.done and min(evaluation.lengths) < evaluator.max_steps
            if not saw_an_end:
                return
        elif has_judge:
            evaluation.add_env_measures()
        measures = dict.fromkeys(evaluation.measure_names(), 0.0)
        score(evaluator.metric, measures)  # This raises if the metric is not among them.
