"""One launch, from a loaded config to a summary."""

import contextlib
import dataclasses
import functools
import os
import queue
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from actors.commander import Commander
from actors.on_ray.berth import Berth
from actors.run import display, listening, provenance, resuming
from actors.run.describe import describe
from actors.run.directory import RunDirectory, default_path
from actors.run.footprint import LEAST_FILES, open_files, provided_for
from actors.run.idle import first_update
from actors.run.modes import Mode, open_mode
from actors.run.monitor import Monitor
from actors.run.plan import Plan
from actors.run.planner import make_plan
from actors.run.probe import probe
from actors.run.profile import write_profile
from actors.run.shared import Shared
from actors.run.signals import Interrupted, Signals
from actors.run.steering import Order, Steered
from actors.runtime.actor import Port
from actors.runtime.host import Host
from actors.runtime.machine import Machine
from actors.runtime.memory import Arena
from actors.runtime.output import streams
from core import files
from core.checkpoints import Checkpoint
from core.config import document
from core.config.explain import located
from core.config.load import Loaded, load_config
from core.errors import ConfigError, RunError, UsageError


@dataclass(frozen=True)
class Result:
    """How a run ended: the fields of `summary.json`, and its directory."""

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
    """Nothing is written until the plan has been accepted."""

    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any],
        *,
        resume: bool = False,
        quiet: bool = False,
        berth: Berth | None = None,  # given to the head that Ray has placed
        orders: "queue.SimpleQueue[Order] | None" = None,  # from `actors.Run`
    ) -> None:
        self.signals, self._resume, self._began = Signals(), resume, time.monotonic()
        self._directory: RunDirectory | None = None
        try:
            Path.cwd()
        except OSError:
            raise UsageError("the working directory has been deleted; change to one that exists") from None
        if resume:
            assert not isinstance(source, Mapping)
            self._directory = RunDirectory.existing(source)
            source = self._directory.config
        try:
            self._loaded: Loaded = berth.loaded if berth else load_config(source, overrides)
        except ConfigError as error:
            if self._directory:
                resuming.require_same_algorithm(self._directory.config, overrides, error)
            raise
        self.config = config = self._loaded.config
        if config.run_dir and resume:
            raise ConfigError("run_dir cannot be changed on --resume; copy the directory instead")
        if config.run_dir:
            self._directory = RunDirectory(config.run_dir)
        # A live panel would paint over a debugger's prompt.
        live = config.cluster.mode == "processes" and not orders
        self._display = display.Display() if quiet else display.for_stdout(config, live)
        self._berth, self._ray, self._orders, self._quiet = berth, None, orders, quiet
        self.monitor: Monitor | None = None
        if self._loaded.translation and not berth:
            self._display.say("\n".join(["a nerveX config, taken so:", *self._loaded.translation, ""]))
        if config.cluster.mode == "ray" and not berth:
            from actors.on_ray.launcher import Launcher

            self._ray = Launcher(self._loaded, self._directory, self.signals, resume=resume, quiet=quiet)

    @contextlib.contextmanager
    def _planned(
        self, checkpoint: Checkpoint | None, *, checking: bool = False
    ) -> Iterator[tuple[Plan, Mode, Arena]]:
        config = self.config.at_revisions(checkpoint.revisions) if checkpoint else self.config
        try:
            with contextlib.closing(Arena()) as arena, open_mode(self.config, arena) as mode:
                registered = _registered()
                findings = mode.probe(
                    functools.partial(probe, config, registered, checkpoint is not None, checking=checking)
                )
                machine = self._berth.machine() if self._berth else Machine.detect()
                plan = make_plan(config, findings, machine)
                plan = dataclasses.replace(
                    plan, started=self._began, registered=registered, steered=bool(self._orders)
                )
                plan = listening.settled(
                    plan, self._directory.key if self._directory and self._resume else None
                )
                plan = self._berth.settled(plan) if self._berth else plan
                plan = resuming.continued(plan, checkpoint) if checkpoint else plan
                plan = dataclasses.replace(plan, warnings=(*plan.warnings, *self._losses(checkpoint)))
                with provided_for(plan, arena):
                    yield plan, mode, arena
        except ConfigError as error:
            raise located(error, self._loaded.origins) from None

    def _checkpoint(self) -> Checkpoint | None:
        if self._directory and self._resume:
            return self._directory.checkpoints.newest(self._display.announce)
        return None

    def _losses(self, checkpoint: Checkpoint | None) -> Iterator[str]:
        if not (self._directory and self._resume):
            return
        if not checkpoint:
            yield "the run has no checkpoint and had made no update, so it starts over"
        elif (reached := self._directory.reached())["updates"] > checkpoint.updates:
            yield (
                f"the run had reached {reached['env_steps']:,} env steps, but its newest checkpoint is from"
                f" {checkpoint.env_steps:,}; the training between them is lost"
            )

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        """Refuses a directory that will not do, and leaves this process as it was."""
        try:
            with open_files(LEAST_FILES):
                if self._directory and self._resume:
                    self._directory.require_resumable()
                elif self._directory:
                    self._directory.require_unused()
                else:
                    RunDirectory(Path(default_path(self._loaded.name)).parent).require_writable()
                yield
        finally:
            streams.drain()

    def check(self) -> None:
        with self._admitted():
            if self._ray:
                self._ray.check()
                return
            with self.signals.installed(), self._planned(self._checkpoint(), checking=True) as (plan, _, _):
                document.dump(plan.resolved)  # which refuses what could not be read back
        streams.say(describe(plan))

    def run(self, profile: bool = False) -> Result:
        with self._admitted():
            return self._ray.run(profile) if self._ray else self._run_here(profile)

    def _run_here(self, profile: bool) -> Result:
        with self.signals.installed(), contextlib.ExitStack() as stack:
            directory = self._directory
            claim = stack.enter_context(directory.locked()) if directory and self._resume else None
            checkpoint = self._checkpoint()
            # The processes go before the lock does, so that nothing is writing when a new launch takes it.
            lock = stack.enter_context(contextlib.ExitStack())
            plan, mode, arena = stack.enter_context(self._planned(checkpoint))
            config_text = document.dump(plan.resolved)
            self.signals.patient = True
            directory = directory or RunDirectory.fresh(self._loaded.name)
            if not claim:
                claim = lock.enter_context(directory.locked())
                directory.require_empty()
            directory = RunDirectory(claim.find())
            plan = dataclasses.replace(plan, run_dir=directory.path, claim=claim, key_file=directory.key)
            earlier = directory.config.read_bytes() if self._resume else None
            listening.provide_key(plan)
            directory.begin(config_text, profile=profile)
            self._display.say(f"{describe(plan)}\n\nwriting to {directory.path}{listening.invitation(plan)}")
            for warning in plan.warnings if self._quiet else ():
                self._display.announce(f"warning: {warning}")
            if self._berth:
                self._berth.begun(plan)
            tally = Shared(plan, arena).tally()
            if checkpoint:
                tally.env_steps, tally.agent_steps = checkpoint.env_steps, checkpoint.agent_steps
                tally.updates = checkpoint.updates
            provenance.record(plan, self._loaded.home)
            result = self._supervise(plan, mode, Monitor(plan, config_text, tally, self._display), profile)
            if earlier and result.error and result.env_steps == plan.env_steps_before:
                with contextlib.suppress(OSError), files.replacing(claim.find(directory.config.name)) as file:
                    file.write(earlier)  # overrides that never worked are not kept
            return result

    def _supervise(self, plan: Plan, mode: Mode, monitor: Monitor, profile: bool) -> Result:
        def stop_requested() -> bool:
            return self.signals.received is not None or monitor.must_stop()

        def make(port: Port, host: Host) -> Commander:
            parts = port, host, plan, monitor, stop_requested
            monitor.watch(commander := Steered(*parts, self._orders) if self._orders else Commander(*parts))
            self.monitor = monitor
            return commander

        try:
            mode.run(plan, make, profile)
        except Interrupted:
            if self.monitor:
                monitor.finish("stopped", None)
            raise
        except Exception as error:
            if self.monitor:
                monitor.finish("failed", f"the launcher raised {error!r}")
            if isinstance(error, OSError):  # the machine's doing, not a bug
                raise RunError(f"the run cannot go on: {error}. Continue it with --resume") from error
            raise
        finally:
            self._display.close()
        summary = monitor.finish(monitor.commander.status, monitor.commander.failure)
        if summary["env_steps"] and not (summary["updates"] or summary["error"]):
            steps, key = min(first_update(policy) for policy in plan.policies if not policy.frozen)
            monitor.announce(
                f"the run made no update, so nothing was learned: it took {summary['agent_steps']:,} agent"
                f" steps, and the first update comes after at least {steps:,} ({key})"
            )
        self._display.say(display.outcome(summary))
        if profile:
            with contextlib.suppress(OSError):
                self._display.say(f"profile: {write_profile(plan.home() / 'profile', monitor.whole)}")
        return Result(monitor.directory.path, **summary)


def _registered() -> dict[str, bytes]:
    """The environments that the caller has registered, which a new process would not know."""
    specs = {}
    for spec in getattr(sys.modules.get("gymnasium"), "registry", {}).values():
        with contextlib.suppress(Exception):  # one that cannot travel need not be the one in use
            specs[spec.id] = cloudpickle.dumps(spec)
    return specs
