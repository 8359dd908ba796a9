"""The learner trains every policy on the batches that replay sends, and publishes the weights."""

import dataclasses
import logging
import math
from collections.abc import Mapping

from repertory.actors.learning.checkpointer import Checkpointer
from repertory.actors.learning.evaluation_scheduler import EvaluationScheduler
from repertory.actors.learning.group.leader import Leader
from repertory.actors.learning.hooks import Hooks, Learning
from repertory.actors.learning.jobs import Job, Jobs
from repertory.actors.learning.league_updater import LeagueUpdater
from repertory.actors.learning.pacer import HEAD
from repertory.actors.learning.policy_learner import PolicyLearner, make_policy_learners
from repertory.actors.learning.starting_state import load_starting_state
from repertory.actors.monitoring.profile import write_timings
from repertory.actors.planning.planned_actor import PlannedActor
from repertory.actors.protocol.link import Dismiss
from repertory.actors.protocol.messages import (
    BudgetReached,
    Conclude,
    LoadWeights,
    Paused,
    PlayedOff,
    Ranked,
    Routed,
    SaveCheckpoint,
    Scored,
    SetBudget,
)
from repertory.actors.protocol.training import Batch, Entries
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.core.backends.all_reduce import AllReduce
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.data.fragments import first_version

log = logging.getLogger(__name__)


class Learner(PlannedActor):
    """The actor that trains the policies, one batch after another in the order of their arrival.

    With several learners this is the first, which leads the others through its `Leader`. It alone writes
    checkpoints, has the weights scored, keeps the league and calls hooks.
    """

    watches: tuple[str, ...] = ("replay", "evaluator", "learner", "gateway")
    activity = "updates"

    def prepare(self) -> None:
        plan = self.plan
        if plan.config.env.external:  # Its collector does the scoring.
            self.watches += ("collector",)
        incarnation = self.port.address.incarnation
        self._batches_counted = 0  # of the job that is begun, as the env steps of an offline run
        self._halted = False  # it will train no more
        self._budget = SetBudget(number=0, env_steps=0, updates=0 if plan.controlled else math.inf)
        self._paused = True  # no `Paused` is owed for this budget

        self._all_reduce = AllReduce(0, plan.config.learner.count)
        self._policy_learners = make_policy_learners(plan, self.shared, self._all_reduce, self.notify)
        self.seed_globals()
        # At the first start, the launcher has already named any checkpoint that is damaged.
        warn = self.notify if incarnation else log.warning
        restored = load_starting_state(
            self._policy_learners, plan, self.shared, restarted=incarnation > 0, warn=warn
        )
        for policy_learner in self._policy_learners:
            policy_learner.first_version = first_version(incarnation)
        self._jobs = Jobs(
            self.port, self.peers, self.shared, self._policy_learners, plan.config.learner.count
        )
        self._leader = self._make_leader() if plan.config.learner.in_group else None
        self._apply_changes()
        self._jobs.start(generation=0, shards=[HEAD])
        if self._leader:
            self._jobs.stop()  # until its group has formed
        self.counters.updates = self._updates

        self._league_updater = self._make_league_updater(restored) if plan.config.league.opponents else None
        self._checkpointer = self._make_checkpointer()
        self._evaluation_scheduler = self._make_evaluation_scheduler()
        if not restored:
            self._checkpointer.save()

        in_training = [learner for learner in self._policy_learners if not learner.plan.frozen]
        self._hooks = [self._make_hooks(learner) for learner in in_training]
        for hooks in self._hooks:
            hooks.call("before_run")
        self._check_budget()

    def _make_leader(self) -> Leader:
        return Leader(
            self.port,
            self.plan,
            self.live,
            peers=self.peers,
            all_reduce=self._all_reduce,
            policy_learners=self._policy_learners,
            jobs=self._jobs,
            notify=self.notify,
        )

    def _make_league_updater(self, restored: Checkpoint | None) -> LeagueUpdater:
        slots = range(self.plan.config.league.pool)
        return LeagueUpdater(
            self.port,
            self.plan,
            self.counters,
            restored.league if restored else None,
            snapshot_buffers=[self.shared.buffer("snapshot", str(slot)) for slot in slots],
            shares_buffer=self.shared.buffer("shares"),
            peers=self.peers,
            capture=self._capture_policies,
            notify=self.notify,
        )

    def _make_checkpointer(self) -> Checkpointer:
        return Checkpointer(
            self.port,
            self.plan,
            self.live,
            self.counters,
            peers=self.peers,
            capture=self._capture,
            notify=self.notify,
            on_removed=lambda: self._evaluation_scheduler.forget_bar(),  # the scheduler is made after this
        )

    def _make_evaluation_scheduler(self) -> EvaluationScheduler:
        return EvaluationScheduler(
            self.port,
            self.plan,
            self.live,
            self.counters,
            self._checkpointer,
            buffers=[self.shared.buffer("candidate", policy.name) for policy in self.plan.policies],
            peers=self.peers,
            capture=self._capture,
            mixture=lambda: self._league_updater.mixture if self._league_updater else [],
        )

    def _make_hooks(self, policy_learner: PolicyLearner) -> Hooks:
        learning = Learning(
            policy_learner.plan.name,
            policy_learner.trainer,
            run_dir=self.plan.current_run_dir,
            env_steps=lambda: self.counters.env_steps,
            stop=lambda: self.port.send(SUPERVISOR, BudgetReached()),
        )
        return Hooks(self.plan.config.learner.hooks, learning, policy_learner.trainer)

    # Peers.

    def joined(self, peer: Address) -> None:
        if self._leader:
            self._leader.review()
        self._jobs.greet_new_replay()
        self._do_what_is_due()

    def left(self, peer: Address) -> None:
        if peer.name == self.plan.scorer:
            if self._league_updater:
                self._league_updater.evaluator_left()
            self._evaluation_scheduler.evaluator_left()
        elif peer.role == "replay":
            self._jobs.replay_left()
        elif peer.role == "gateway" and self._leader:
            self._leader.gateway_left()

    @handles(Routed)
    def _on_routed(self, gateway: Address, routed: Routed) -> None:
        assert self._leader
        self._leader.hear(routed.shard, routed.message)

    @handles(Dismiss)
    def _on_run_ending(self, supervisor: Address, message: Dismiss) -> None:
        assert self._leader
        self._leader.end()

    @handles(Entries)
    def _on_entries(self, replica: Address, message: Entries) -> None:
        assert self._leader
        self._leader.hear(HEAD, message)

    # Changes to the live run.

    def _follow_changes(self) -> None:
        if self.live.refresh():
            self._apply_changes()

    def _apply_changes(self) -> None:
        for policy_learner in self._policy_learners:
            policy_learner.follow(self.live.config)
        if self._leader:
            self._leader.tell_changes()

    @handles(LoadWeights)
    def _on_load_weights(self, supervisor: Address, message: LoadWeights) -> None:
        if self._leader:
            self._leader.regroup()  # The others take the weights as they join the next group.
        for index, policy_learner in enumerate(self._policy_learners):
            if weights := message.weights.get(policy_learner.plan.name):
                policy_learner.load(weights)
                self._jobs.reloaded(index)
        if not self._jobs.begun:
            self._batches_counted = 0
        self._evaluation_scheduler.forget_last_score()
        self._checkpointer.save_on_request(silently=message.silently)

    # Training.

    @property
    def _updates(self) -> int:
        """The updates of all policies together."""
        return sum(learner.trainer.updates for learner in self._policy_learners)

    @handles(Batch)
    def _on_batch(self, replay: Address, message: Batch) -> None:
        self._jobs.add(replay, message)

    @property
    def runnable(self) -> bool:
        return bool(self._jobs.queue) and not self._halted and self._updates < self._budget.updates

    @property
    def waiting_on(self) -> str | None:
        if self._halted:
            return "evaluator for the last score"
        if self._leader and not self._leader.formed:
            return self._leader.waiting_on
        return None if self._jobs.queue else "replay for a batch"

    def work(self) -> None:
        self._follow_changes()
        job = self._jobs.begun = self._jobs.queue[0]
        limit = min(self.plan.config.stop.updates or math.inf, self._budget.updates)
        if self._leader and self._all_reduce.connection:
            done = self._leader.advance(job, limit - self._updates)
        else:
            turn = self.port.turn()
            done = any(self._advance(job, allowed) for _ in turn if (allowed := limit - self._updates) > 0)
        if self.plan.config.data.offline:
            self._count_recorded_steps(job, math.inf if done else self._updates - self.counters.updates)
        self.counters.updates = self._updates
        if done or not self._jobs.begun:
            self._batches_counted = 0
        if done:
            self._jobs.complete(job)
            self.has_worked = True
            self.counters.note_update()
            self._do_what_is_due()
            if self._leader:
                self._leader.finished_batch()
        self._check_budget()

    def _count_recorded_steps(self, job: Job, updates: float) -> None:
        """Counts the steps of a batch as env steps for each of these updates, as far as the job has any."""
        batches = int(min(updates, job.message.batches - self._batches_counted))
        self._batches_counted += batches
        wants = self.plan.policies[job.message.policy].table.wants
        self.counters.env_steps += batches * wants.steps * wants.span
        self.counters.agent_steps += batches * wants.steps * wants.span

    def _advance(self, job: Job, allowed: float) -> bool:
        """Takes at most so many of the job's next steps, alone. Returns whether it is done."""
        trainer = self._policy_learners[job.message.policy].trainer
        # A serial run goes a step at a time, so that its actors take turns in one order on any backend.
        trainer.most_steps = 1 if self.plan.config.cluster.mode == "serial" else allowed
        with trainer.computing():
            return bool(next(job.updates, True))

    def _check_budget(self) -> None:
        """Tells the supervisor, once, if the updates have reached `stop.updates` or the present budget."""
        if not self._halted and self._updates >= (self.plan.config.stop.updates or math.inf):
            self._halted = True
            self.port.send(SUPERVISOR, BudgetReached())
        elif not self._paused and self._updates >= self._budget.updates:
            self._paused = True
            self.port.send(SUPERVISOR, Paused(self._budget.number))

    @handles(SetBudget)
    def _on_set_budget(self, supervisor: Address, message: SetBudget) -> None:
        self._budget = message
        self._paused = False
        self._check_budget()

    def gauges(self) -> Mapping[str, float]:
        gauges: dict[str, float] = {}
        if self._leader and self.plan.config.learner.hosts > 1:
            gauges["gateway/shards"] = self._leader.shards
        for learner in self._policy_learners:
            by_role = {
                "learner": learner.trainer.metrics(),
                "schedule": learner.scheduled_values(self.live.config),
            }
            for role, values in by_role.items():
                gauges |= {
                    self.plan.metric(role, learner.plan, name): value for name, value in values.items()
                }
        return gauges

    # Checkpoints, scores and the league.

    def _capture_policies(self) -> Checkpoint:
        """Returns a checkpoint of the policies and the counts as they stand, without the league."""
        self._follow_changes()
        return Checkpoint(
            config=self.live.resolved,
            policies={learner.plan.name: learner.state() for learner in self._policy_learners},
            env_steps=self.counters.env_steps,
            agent_steps=self.counters.agent_steps,
            seconds=self.plan.seconds(),
        )

    def _capture(self) -> Checkpoint:
        """Returns a checkpoint of the whole run as it stands."""
        league = self._league_updater.league if self._league_updater else None
        return dataclasses.replace(self._capture_policies(), league=league)

    def _do_what_is_due(self) -> None:
        """Starts any checkpoint, score or snapshot that is due. At the run's end, it goes on concluding."""
        scheduler = self._evaluation_scheduler
        if scheduler.concluding:
            scheduler.conclude()
            return
        self._checkpointer.save_if_due()
        scheduler.offer_if_due()
        if self._league_updater and not scheduler.candidate:
            self._league_updater.rank_if_due()

    @handles(SaveCheckpoint)
    def _on_save_checkpoint(self, supervisor: Address, message: SaveCheckpoint) -> None:
        self._checkpointer.save_on_request(silently=message.silently)

    @handles(Scored)
    def _on_scored(self, evaluator: Address, result: Scored) -> None:
        self._evaluation_scheduler.scored(result)

    @handles(PlayedOff)
    def _on_played_off(self, evaluator: Address, result: PlayedOff) -> None:
        self._evaluation_scheduler.played_off(result)

    @handles(Ranked)
    def _on_ranked(self, evaluator: Address, result: Ranked) -> None:
        assert self._league_updater
        member = self._league_updater.ranked(result)
        self.measure("league/elo", member.elo)
        if self._league_updater.mixture:  # it is what is scored, and it has just changed
            self._evaluation_scheduler.make_due()

    @handles(Conclude)
    def _on_conclude(self, supervisor: Address, message: Conclude) -> None:
        self._halted = True
        self._follow_changes()
        self._evaluation_scheduler.conclude()

    def finish(self) -> None:
        if self._leader:
            self._leader.end()
        if self.plan.profiled:
            timings = {learner.plan.name: learner.trainer.timings() for learner in self._policy_learners}
            write_timings(self.plan.current_run_dir() / "profile", timings)
        # The checkpoint comes first, so that a hook finds it, and a hook that fails cannot cost it.
        if self._checkpointer.save_final():
            for hooks in self._hooks:
                hooks.call("after_run")
