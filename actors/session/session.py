"""One launch of a run: it loads the config, makes the plan, supervises the actors and gives the result."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from repertory.actors.monitoring import console
from repertory.actors.monitoring.choose_display import for_stdout
from repertory.actors.monitoring.monitor import Monitor
from repertory.actors.monitoring.profile import write_profile
from repertory.actors.monitoring.status_text import outcome
from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.plan_text import describe
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.resource_needs import LEAST_FILES, open_files, provided_for
from repertory.actors.planning.resume import continued, require_same_algorithm
from repertory.actors.planning.shared_layout import Counters, SharedViews
from repertory.actors.planning.unused_settings import first_update
from repertory.actors.run_directory import provenance
from repertory.actors.run_directory.claim import Claim
from repertory.actors.run_directory.directory import RunDirectory, default_path
from repertory.actors.runtime.actor import Port
from repertory.actors.runtime.output import streams
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.runtime.unit_runner import UnitRunner
from repertory.actors.session import listen_address
from repertory.actors.session.controlled_supervisor import Control, ControlledSupervisor
from repertory.actors.session.head_context import HeadContext
from repertory.actors.session.modes import Mode, open_mode
from repertory.actors.session.signals import Interrupted, Signals
from repertory.actors.session.supervisor import RunSupervisor
from repertory.actors.tracking.process import TrackerProcess, require_trackers
from repertory.core import files
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.config import yaml_text
from repertory.core.config.error_messages import located
from repertory.core.config.load import LoadedConfig, load_config
from repertory.core.errors import ConfigError, RunError, UsageError
from repertory.core.settings.config import Config


@dataclass(frozen=True)
class Result:
    """How a run ended, as `train` and `Run.stop` return it.

    Every field but `run_dir` is also a key of the run's `summary.json`. The totals carry on across resumes.

    Attributes:
        run_dir: The run directory, which `load_policy` and a resume take.
        status: Why the run ended. It is `"solved"` if the score reached `stop.mean_return` and fresh
            episodes confirmed it, `"finished"` if a budget ran out, and `"stopped"` if the run was asked to
            stop. A run that has `"failed"` raises `RunError` in place of returning.
        env_steps: The total number of calls of an environment's `step`.
        agent_steps: The total number of actions that agents took. With several agents, one env step can
            be several agent steps.
        updates: The total number of gradient steps.
        seconds: The total time for which the run has been running.
        env_steps_per_second: The rate from this launch's first update to its last, or 0 if there was no
            such span.
        best_return: The score of `checkpoints/best`, by `evaluator.metric`, or `None` if there is none.
        restarts: How many times a process or a single environment was restarted.
        bottleneck: The stage that limited the run's speed, such as `"collector"` or `"learner"`. It is
            `None` if too little was trained to tell.
        advice: What to change to relieve the bottleneck, or `None` if no bottleneck is known.
        error: Why the run failed, or `None` if it did not.

    Example:
        ```python
        result = repertory.train("ppo.yaml", {"stop.env_steps": 10_000})
        print(result.status, result.best_return, result.run_dir)
        ```
    """

    run_dir: Path
    status: str
    env_steps: int
    agent_steps: int
    updates: int
    seconds: float
    env_steps_per_second: float
    best_return: float | None
    restarts: int
    bottleneck: str | None
    advice: str | None
    error: str | None


class Session:
    """One launch of a new or resumed run, with this process as its supervisor.

    Making a session only loads the config. Nothing is written until the plan has been accepted.

    Args:
        source: A config's path or name, or the config itself. With `resume`, it is a run directory.
        overrides: Values that replace the config's, by dotted key.
        resume: Whether to continue the run in `source`.
        quiet: Whether to hide the plan and the progress. Warnings are still shown.
        head_context: Is given when this is a head that Ray has placed.
        control: Is given when `repertory.Run` controls the run, and carries its calls.

    Attributes:
        directory: The run directory that the user named, if any.
        stop_requested: Another thread sets this to have the run stop cleanly.
        plan: The run's plan, once it has been accepted.
        monitor: The run's monitor, once its supervisor exists.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any],
        *,
        resume: bool = False,
        quiet: bool = False,
        head_context: HeadContext | None = None,
        control: Control | None = None,
    ) -> None:
        self._started = time.monotonic()
        self._head_context = head_context
        self._control = control
        self.stop_requested = False
        self.resume = resume
        self.quiet = quiet
        self.signals = Signals()
        self.directory: RunDirectory | None = None
        self.plan: Plan | None = None
        self.monitor: Monitor | None = None

        _require_working_directory()
        if resume:
            assert not isinstance(source, Mapping)
            self.directory = RunDirectory.existing(source)
            source = self.directory.config
        self.loaded = head_context.loaded if head_context else self._load(source, overrides)
        self.config = self.loaded.config
        if self.config.run_dir and resume:
            raise ConfigError("run_dir cannot be changed on --resume; copy the directory instead")
        if self.config.run_dir:
            self.directory = RunDirectory(self.config.run_dir)

        # A live panel would paint over a debugger's prompt.
        live = self.config.cluster.mode == "processes" and not control
        self._display = console.Display() if quiet else for_stdout(self.config, live)
        if self.loaded.translation and not head_context:
            self._display.say("\n".join(["a nerveX config, taken so:", *self.loaded.translation, ""]))

    def check(self) -> None:
        """Validates the run and prints its plan, without training."""
        with (
            self.preflight(),
            self.signals.installed(),
            self._planned(self._newest_checkpoint(), checking=True) as (plan, _, _),
        ):
            yaml_text.dump(plan.config.resolved())  # This refuses a config that could not be read back.
        streams.say(describe(plan))

    def run(self, profile: bool = False) -> Result:
        """Trains until the run ends. With `profile`, each actor's time is written to the run directory."""
        with self.preflight():
            return self._run_here(profile)

    @contextlib.contextmanager
    def preflight(self) -> Iterator[None]:
        """Surrounds a launch: refuses an unusable run directory, and makes room for open files.

        Afterwards the limit on open files is as it was, and pending output has been written.
        """
        try:
            with open_files(LEAST_FILES):
                if self._resumed_directory:
                    self._resumed_directory.require_resumable()
                elif self.directory:
                    self.directory.require_unused()
                else:
                    RunDirectory(Path(default_path(self.loaded.name)).parent).require_writable()
                yield
        finally:
            streams.drain()

    @property
    def _resumed_directory(self) -> RunDirectory | None:
        return self.directory if self.resume else None

    def _load(
        self, source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> LoadedConfig:
        try:
            return load_config(source, overrides, saved=self.resume)
        except ConfigError as error:
            if self._resumed_directory:
                require_same_algorithm(self._resumed_directory.config, overrides, error)
            raise

    def _run_here(self, profile: bool) -> Result:
        """Plans the run, prepares its directory, and supervises it to its end."""
        with self.signals.installed(), contextlib.ExitStack() as stack:
            resumed = self._resumed_directory
            claim = stack.enter_context(resumed.locked()) if resumed else None
            checkpoint = self._newest_checkpoint()
            # A new run takes its lock after planning, but must release it after its processes have gone,
            # so that nothing is writing when another launch takes it. This keeps its place in the stack.
            lock_stack = stack.enter_context(contextlib.ExitStack())
            plan, mode, arena = stack.enter_context(self._planned(checkpoint))
            config_text = yaml_text.dump(plan.config.resolved())

            self.signals.graceful = True
            if not claim:
                claim = self._claim_new_directory(lock_stack)
            directory = RunDirectory(claim.find())
            plan = dataclasses.replace(plan, run_dir=directory.path, claim=claim, key_file=directory.key)
            previous_config = directory.config.read_bytes() if self.resume else None
            listen_address.provide_key(plan)
            directory.begin(config_text, profile=profile, url=plan.url)
            self._announce_start(plan)

            counters = _starting_counters(plan, arena, checkpoint)
            provenance.record(plan.current_run_dir, plan.env_steps_before, self.loaded.home)
            monitor = Monitor(plan, LiveConfig(plan, SharedViews(plan, arena)), counters, self._display)
            for name in dict.fromkeys(plan.config.metrics.loggers):
                stack.enter_context(contextlib.closing(TrackerProcess(name, monitor)))
            self.plan = plan
            result = self._supervise(plan, mode, monitor, profile)

            if previous_config and result.error and result.env_steps == plan.env_steps_before:
                # The overrides of this resume never worked, so they are not kept.
                with contextlib.suppress(OSError), files.replacing(claim.find(directory.config.name)) as file:
                    file.write(previous_config)
            return result

    def _newest_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint to resume from, if this is a resume and the run has one."""
        if self._resumed_directory:
            return self._resumed_directory.checkpoints.newest(self._display.announce)
        return None

    @contextlib.contextmanager
    def _planned(
        self, checkpoint: Checkpoint | None, *, checking: bool = False
    ) -> Iterator[tuple[Plan, Mode, Arena]]:
        """Makes the plan, and holds the processes, shared memory and open files that it needs."""
        config = self.config.at_revisions(checkpoint.revisions) if checkpoint else self.config
        try:
            with contextlib.closing(Arena()) as arena, open_mode(self.config, arena) as mode:
                plan = self._make_plan(config, mode, checkpoint, checking=checking)
                resumed = self._resumed_directory
                host = self._head_context.host if self._head_context else None
                with (
                    listen_address.listening(plan, resumed.key if resumed else None, host) as plan,
                    provided_for(plan, arena),
                ):
                    yield plan, mode, arena
        except ConfigError as error:
            raise located(error, self.loaded.origins) from None

    def _make_plan(
        self, config: Config, mode: Mode, checkpoint: Checkpoint | None, *, checking: bool
    ) -> Plan:
        """Probes the user's code, decides the sizes, and adds what is particular to this launch."""
        require_trackers(config.metrics.loggers)
        registered = _registered_envs()
        probed = mode.probe(
            functools.partial(probe, config, registered, resuming=checkpoint is not None, checking=checking)
        )
        machine = self._head_context.machine() if self._head_context else Machine.detect()
        plan = make_plan(config, probed, machine)
        plan = dataclasses.replace(
            plan, started=self._started, registered=registered, controlled=bool(self._control)
        )

        resumed = self._resumed_directory
        if checkpoint:
            plan = continued(plan, checkpoint)
        if config.env.stage and not resumed:  # A saved config.yaml has the stage that its run reached.
            skipped = f"the run starts in stage {config.env.stage}; for the whole curriculum, set env.stage=0"
            plan = dataclasses.replace(plan, warnings=(*plan.warnings, skipped))
        if resumed and (warning := _lost_training(resumed, checkpoint)):
            plan = dataclasses.replace(plan, warnings=(*plan.warnings, warning))
        return plan

    def _claim_new_directory(self, lock_stack: contextlib.ExitStack) -> Claim:
        """Locks a new run's directory until `lock_stack` closes, and refuses one that holds a run."""
        directory = self.directory or RunDirectory.fresh(self.loaded.name)
        claim = lock_stack.enter_context(directory.locked())
        directory.require_empty()
        return claim

    def _announce_start(self, plan: Plan) -> None:
        self._display.say(f"{describe(plan)}\n\nwriting to {plan.run_dir}{listen_address.invitation(plan)}")
        if self.quiet:  # The plan holds the warnings, and a quiet display has not shown it.
            for warning in plan.warnings:
                self._display.announce(f"warning: {warning}")
        if self._head_context:
            self._head_context.on_started(plan)

    def _supervise(self, plan: Plan, mode: Mode, monitor: Monitor, profile: bool) -> Result:
        """Runs the actors until the run ends, and writes its summary however it ends."""
        supervisor: RunSupervisor | None = None

        def stop_requested() -> bool:
            return self.stop_requested or self.signals.received is not None or monitor.must_stop()

        def make_supervisor(port: Port, runner: UnitRunner) -> RunSupervisor:
            nonlocal supervisor
            if self._control:
                supervisor = ControlledSupervisor(port, runner, plan, monitor, stop_requested, self._control)
            else:
                supervisor = RunSupervisor(port, runner, plan, monitor, stop_requested)
            monitor.watch(supervisor)
            self.monitor = monitor
            return supervisor

        try:
            mode.run(dataclasses.replace(plan, profiled=profile), make_supervisor)
        except Interrupted:
            if supervisor and self.monitor:
                monitor.finish("stopped", None, supervisor.rescued)
            raise
        except Exception as error:
            if supervisor and self.monitor:
                monitor.finish("failed", f"the launcher raised {error!r}", supervisor.rescued)
            if isinstance(error, OSError):  # This is the machine's doing, not a bug.
                raise RunError(f"the run cannot go on: {error}. Continue it with --resume") from error
            raise
        finally:
            self._display.close()
        assert supervisor
        summary = monitor.finish(supervisor.status, supervisor.failure, supervisor.rescued)
        self._announce_end(plan, monitor, summary, profile)
        return Result(monitor.directory.path, **summary)

    def _announce_end(self, plan: Plan, monitor: Monitor, summary: dict[str, Any], profile: bool) -> None:
        if summary["env_steps"] and not summary["updates"] and not summary["error"]:
            steps, key = min(first_update(policy) for policy in plan.policies if not policy.frozen)
            monitor.announce(
                f"the run made no update, so nothing was learned: it took {summary['agent_steps']:,} agent"
                f" steps, and the first update comes after at least {steps:,} ({key})"
            )
        self._display.say(outcome(summary))
        if profile:
            with contextlib.suppress(OSError):
                report = write_profile(plan.current_run_dir() / "profile", monitor.whole)
                self._display.say(f"profile: {report}")


def _require_working_directory() -> None:
    try:
        Path.cwd()
    except OSError:
        raise UsageError("the working directory has been deleted; change to one that exists") from None


def _registered_envs() -> dict[str, bytes]:
    """Pickles the Gymnasium specs that this process has registered, which a new process would not know."""
    gymnasium = sys.modules.get("gymnasium")
    specs = {}
    for spec in getattr(gymnasium, "registry", {}).values():
        with contextlib.suppress(Exception):  # A spec that cannot be pickled need not be the one in use.
            specs[spec.id] = cloudpickle.dumps(spec)
    return specs


def _lost_training(directory: RunDirectory, checkpoint: Checkpoint | None) -> str | None:
    """Returns a warning if a resume would not start from where the run had got to."""
    if not checkpoint:
        return "the run has no checkpoint and had made no update, so it starts over"
    reached = directory.reached()
    if reached["updates"] > checkpoint.updates:
        return (
            f"the run had reached {reached['env_steps']:,} env steps, but its newest checkpoint is from"
            f" {checkpoint.env_steps:,}; the training between them is lost"
        )
    return None


def _starting_counters(plan: Plan, arena: Arena, checkpoint: Checkpoint | None) -> Counters:
    """Returns the run's counters, which start from those of the checkpoint if there is one."""
    counters = SharedViews(plan, arena).counters()
    if checkpoint:
        counters.env_steps = checkpoint.env_steps
        counters.agent_steps = checkpoint.agent_steps
        counters.updates = checkpoint.updates
    return counters
