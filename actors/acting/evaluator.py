"""The evaluator scores the learner's candidates, and ranks a league's snapshots, on environments of its own.

Training never waits for it.
"""

import collections
import contextlib
import functools
import itertools
import logging
import math
import statistics
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from repertory.actors.acting.opponent_pool import OpponentPool
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.planning.shared_layout import Subscription
from repertory.actors.protocol.messages import Evaluate, PlayedOff, PlayOff, Rank, Ranked, Scored
from repertory.actors.run_directory.directory import RunDirectory
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.core.algorithms.context import Explorer
from repertory.core.backends.select import make_network
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.checkpoints.loading import LoadedCheckpoint, load_opponents
from repertory.core.checkpoints.scoring import mixture_of, named
from repertory.core.envs.build import build
from repertory.core.envs.factory import EnvFactory
from repertory.core.envs.interface import Envs
from repertory.core.errors import UsageError
from repertory.core.playing.evaluation import Evaluation, Watch, evaluation_env_count, score
from repertory.core.playing.opponents import Mixture, ScriptedPolicy, scripted_policies
from repertory.core.playing.policy import NetworkPolicy
from repertory.core.playing.video import VideoWriter
from repertory.core.seeds import IsolatedGenerators, Seeds

log = logging.getLogger(__name__)


class Evaluator(PlannedActor):
    """The actor that plays the episodes that the learner asks for, and answers with their results.

    Each request becomes a job: a generator that yields after every tick, so that the actor still reads
    its messages while it plays.
    """

    watches = ("learner",)
    activity = "evaluation"
    _envs: Envs | None = None  # set here, since `close` runs even if `prepare` fails

    def prepare(self) -> None:
        plan = self.plan
        config = plan.config
        self._rng = self.seeds.generator()
        self._make_candidate_policies()
        self._opponents = load_opponents(config.evaluation_opponents, plan.agent_mapping, self._rng)
        self._pool = OpponentPool(plan, self.shared, self._rng) if config.league.opponents else None
        self._jobs: collections.deque[Iterator[None]] = collections.deque()
        self._fresh_numbers = itertools.count()  # one for each set of fresh episodes
        # In serial mode the actors share a process, so this one keeps its global generators apart.
        self._generators = IsolatedGenerators()

        self._recording = True  # until a video fails
        with self._generators:
            self.seed_globals()
            self._enter_stage(self.live.config.env.stage)

    def _enter_stage(self, stage: int) -> None:
        """Builds the environments of a stage of the curriculum, in place of any earlier ones."""
        config = self.plan.config
        self.close()
        self._env_settings = config.env.at_stage(stage)
        self._baseline_scores: dict[str, float] = {}
        most_episodes = max(config.evaluator.episodes, config.league.games if self._pool else 0)
        self._envs = self._build(evaluation_env_count(config, most_episodes, paired=bool(self._opponents)))

    def _build(self, count: int, *, rendering: bool = False) -> Envs:
        factory = EnvFactory(
            self._env_settings,
            "evaluator",
            self.seeds,
            count,
            rendering=rendering,
            paired=bool(self._opponents),
        )
        # Here a failing environment is a crash: a score must not come from part of an episode.
        return build(factory, self.plan.agent_mapping, self.heartbeat.activity)

    def _make_candidate_policies(self) -> None:
        """Gives each agent its script, or a network that follows its policy's candidate weights."""
        plan = self.plan
        self._models: list[Subscription] = []
        self._policy_by_agent: dict[str, NetworkPolicy | ScriptedPolicy] = {}
        self._policy_by_agent.update(scripted_policies(plan.config, plan.agent_mapping, self._rng))
        for policy in plan.policies:
            algorithm = policy.algorithm()
            network = make_network(algorithm.wiring.acting(), policy.acting)
            network_policy = NetworkPolicy(algorithm, network, Explorer(self._rng))
            self._models.append(Subscription(network, self.shared.buffer("candidate", policy.name)))
            self._policy_by_agent |= dict.fromkeys(policy.agents, network_policy)

    def close(self) -> None:
        if self._envs:
            self._envs.close()
            self._envs = None

    def left(self, peer: Address) -> None:
        self._jobs.clear()

    @handles(Evaluate)
    def _on_evaluate(self, learner: Address, message: Evaluate) -> None:
        candidate = self._load_candidate(message.mixture)
        self._jobs.append(self._score(learner, candidate, message))

    @handles(PlayOff)
    def _on_play_off(self, learner: Address, message: PlayOff) -> None:
        candidate = self._load_candidate(message.mixture)
        self._jobs.append(self._play_off(learner, candidate))

    @handles(Rank)
    def _on_rank(self, learner: Address, message: Rank) -> None:
        self._jobs.append(self._rank(learner, message))

    @property
    def runnable(self) -> bool:
        return bool(self._jobs)

    @property
    def waiting_on(self) -> str | None:
        return None if self._jobs else "learner for weights to score"

    def work(self) -> None:
        job = self._jobs[0]
        serial = self.plan.config.cluster.mode == "serial"
        with self._generators if serial else contextlib.nullcontext():
            for _ in self.port.turn():
                done = next(job, True)
                if done:
                    self._jobs.popleft()
                    return

    # The jobs.

    def _score(self, learner: Address, candidate: Mixture, request: Evaluate) -> Iterator[None]:
        """Scores a candidate on fresh episodes, compares it with `best`, and sends `Scored`."""
        if request.stage != self._env_settings.stage:
            self._enter_stage(request.stage)
        in_last_stage = request.stage == self._env_settings.last_stage
        goal = (
            self.plan.config.stop if in_last_stage else self._env_settings.present_stage.until
        ).mean_return
        settings = self.plan.config.evaluator
        # Of many scores, the first to reach the goal is often a lucky one. So it is played again on more
        # episodes, and the second score is the one reported.
        for episodes in (settings.episodes, settings.confirmation_episodes):
            evaluation = yield from self._play(candidate, episodes, self._opponents)
            evaluation.add_env_measures()
            measures = evaluation.measures()
            value = score(settings.metric, measures)
            solved = goal is not None and value >= goal
            if not solved:
                break
        self.has_worked = True
        yield from self._score_baselines()
        last_video = f"step-{self.counters.env_steps}" if solved and settings.video_steps else None
        video = yield from self._record(candidate, request.video or last_video)
        scored = functools.partial(Scored, value, measures, baselines=self._baseline_scores, video=video)
        if solved:
            self.port.send(learner, scored(solved=True, best=True, bar=None))
            return
        # Other episodes choose `best`, since the highest of many scores would flatter it.
        common = yield from self._score_on("common", candidate, settings.episodes)
        bar = request.bar
        if bar is None:
            bar = yield from self._score_on("common", self._load_best(), settings.episodes)
        self.port.send(learner, scored(solved=False, best=common >= bar, bar=max(common, bar)))

    def _score_baselines(self) -> Iterator[None]:
        """Scores each baseline that has no score in this stage yet, all on the same episodes."""
        config = self.plan.config
        for name, player in named(config.evaluator.baselines).items():
            if name not in self._baseline_scores:
                baseline = mixture_of(player, config, self.plan.agent_mapping, self._rng)
                episodes = config.evaluator.confirmation_episodes
                self._baseline_scores[name] = yield from self._score_on("baselines", baseline, episodes)

    def _record(self, candidate: Mixture, name: str | None) -> Generator[None, None, str | None]:
        """Records one episode, which is the same all through a run.

        Returns the video's name if that worked.
        """
        if not (name and self._recording):
            return None
        try:
            path = RunDirectory(self.plan.current_run_dir()).videos / f"{name}.mp4"
            partial = path.with_name(f".{path.name}")
            with (
                contextlib.closing(self._build(1, rendering=True)) as envs,
                contextlib.closing(VideoWriter(lambda _: partial)) as writer,
            ):
                yield from self._play(
                    candidate, 1, self._opponents, self.plan.seeds.child("video"), (envs, writer)
                )
            partial.replace(path)
        except Exception as error:  # A video is not worth a run.
            self._recording = False
            self.notify(f"no more videos are recorded, since this one failed: {error}")
            return None
        return name

    def _play_off(self, learner: Address, candidate: Mixture) -> Iterator[None]:
        """Compares the last weights with `best` on a larger set of episodes, and sends `PlayedOff`.

        `best` has won among many on few episodes, which may have been luck.
        """
        episodes = self.plan.config.evaluator.confirmation_episodes
        of_candidate = yield from self._score_on("play-off", candidate, episodes)
        of_best = yield from self._score_on("play-off", self._load_best(), episodes)
        self.port.send(learner, PlayedOff(won=of_candidate >= of_best))

    def _rank(self, learner: Address, message: Rank) -> Iterator[None]:
        """Plays a new snapshot against each member of the league, and sends `Ranked`."""
        assert self._pool
        games = self.plan.config.league.games
        games += games % 2  # they are played in pairs, once from each side
        payoff = []
        wins = []
        for slot in message.others:
            newcomer: Mixture = [(1, self._pool.snapshot(message.slot))]
            member: Mixture = [(1, self._pool.snapshot(slot))]
            evaluation = yield from self._play(newcomer, games, opponents=[member])
            payoff.append(statistics.fmean(evaluation.margins) / 2)
            wins.append(float(np.sign(evaluation.margins).mean() + 1) / 2)
        self.port.send(learner, Ranked(payoff, wins))

    # What the jobs are made of.

    def _load_candidate(self, shares: Sequence[tuple[int, float]]) -> Mixture:
        """Returns what is to be scored: these slots of the pool if there are any, else the candidate."""
        for model in self._models:
            model.refresh()
        if self._pool and shares:
            return [(share, self._pool.snapshot(slot)) for slot, share in shares]
        return [(1, self._policy_by_agent)]

    def _load_best(self) -> Mixture | None:
        """Returns the policies of the `best` checkpoint, or None if that cannot be read."""
        try:
            path = CheckpointFolder(self.plan.current_run_dir()).best
            best = LoadedCheckpoint(path, {}, trust=True, with_env=True, config=self.plan.config)
            return best.mixture(self.plan.agent_mapping, self._rng)
        except (OSError, UsageError) as error:
            log.warning("the best checkpoint cannot defend its place: %s", error)
            return None

    def _score_on(self, name: str, ours: Mixture | None, episodes: int) -> Generator[None, None, float]:
        """Returns the score on the set of episodes that has this name, which is the same throughout a run."""
        if ours is None:
            return -math.inf
        evaluation = yield from self._play(ours, episodes, self._opponents, self.plan.seeds.child(name))
        evaluation.add_env_measures()
        return score(self.plan.config.evaluator.metric, evaluation.measures())

    def _play(
        self,
        ours: Mixture,
        episodes: int,
        opponents: Sequence[Mixture],
        fixed_seeds: Seeds | None = None,
        watched: tuple[Envs, Watch] | None = None,
    ) -> Generator[None, None, Evaluation]:
        """Plays episodes, yielding after each tick, and returns the finished evaluation.

        With `fixed_seeds` they are the same episodes every time, down to what opponents draw. Without,
        they are fresh ones. `watched` has other environments to play in, and their watcher.
        """
        assert self._envs
        envs, watch = watched or (self._envs, None)
        seeds = fixed_seeds or self.seeds.child("fresh", next(self._fresh_numbers))
        self._rng.bit_generator.state = seeds.generator().bit_generator.state
        seeds.child("globals").seed_globals(gpus=False)
        evaluation = Evaluation(
            envs,
            self.plan.agent_mapping,
            ours,
            episodes=episodes,
            max_steps=self.plan.config.evaluator.max_steps,
            rng=self._rng,
            opponents=opponents,
            repeatable=fixed_seeds is not None,
        )
        while not evaluation.done:
            evaluation.tick(watch)
            yield
        return evaluation
