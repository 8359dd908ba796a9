"""Gathers what actors report into the run's status, its metrics and the display."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from repertory.actors.monitoring.bottleneck import Load
from repertory.actors.monitoring.console import Display
from repertory.actors.monitoring.events import Event
from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import Counters
from repertory.actors.protocol.messages import Evaluated, HostReport, Written
from repertory.actors.run_directory.claim import GoneError
from repertory.actors.run_directory.directory import RunDirectory, as_stopped, write_json
from repertory.actors.run_directory.metrics_writer import MOST_NAMES, MetricsWriter, named_by_user
from repertory.actors.runtime.messages import Address, Means, Report
from repertory.actors.runtime.output.logs import Log
from repertory.actors.runtime.output.text import encodable, shortened
from repertory.actors.runtime.supervisor import Child, Supervisor
from repertory.core.config import yaml_text
from repertory.core.config.changes import Changes

# The supervisor's log is logs/commander.log. That name has been released, and users' scripts may read it.
_SUPERVISOR_LOG = "commander"
_STATUS_SECONDS = 0.5
_LONGEST_NAME = 200
_NOT_IN_SUMMARY = ("actors", "mean_return", "last_return", "listen", "hosts", "league", "stages")


class Monitor:
    """A monitor hears a run's news from its supervisor, and keeps the user and the run directory informed.

    It writes `status.json`, the metrics and the supervisor's log while the run goes on, and `summary.json`
    at the end. It runs on the supervisor's thread. A disk that fails does not stop the run.

    Attributes:
        supervisor: The run's supervisor, once `watch` has been called.
        directory: The run directory, where it was last found.
        live: The live config, whose changes are published through `change`.
        subscribers: These are told of each event, and must return at once.
        metrics: The newest value of every metric.
        whole: The actors' load from the first update on.
    """

    supervisor: Supervisor

    def __init__(self, plan: Plan, live: LiveConfig, counters: Counters, display: Display) -> None:
        self._plan = plan
        self.live = live
        self.subscribers: list[Callable[[Event], None]] = []
        self.counters = counters
        self._display = display

        self.directory = RunDirectory(plan.run_dir)
        self._supervisor_log = Log(lambda: self._find_directory().logs, _SUPERVISOR_LOG)
        self._metrics_writer = MetricsWriter(plan.current_run_dir)
        self._disk_failed = False

        # The status is made from these.
        self._restarts_before = self.directory.read_status()["restarts"]
        self._best_score = self.directory.checkpoints.best_score(live.resolved)
        self._league: dict[str, Any] | None = None
        self._hosts: list[HostReport] = []
        self._waiting_on: dict[str, str | None] = {}
        self._pids: dict[str, int | None] = {}
        self.metrics: dict[str, float] = {}
        self.whole = Load()
        self._last_interval_load = Load()

        # These belong to the interval that the next row of metrics will cover.
        self._interval_load = Load()
        self._interval_means = Means()
        self._interval_start = time.monotonic()
        self._interval_start_steps = counters.env_steps

        self._user_names = _UserNames(self.announce)
        with self._tolerating_disk_errors():
            self._metrics_writer.set_aside(counters.env_steps)

    def watch(self, supervisor: Supervisor) -> None:
        """Begins to show the status and to write metrics, on the supervisor's timers."""
        self.supervisor = supervisor
        supervisor.port.every(_STATUS_SECONDS, self.show)
        supervisor.port.every(self._plan.config.metrics.every_seconds, self._end_interval)
        self.show()

    # What the supervisor tells.

    def reported(self, name: str, report: Report) -> None:
        """Takes in a report from the actor with that name."""
        self._waiting_on[name] = report.waiting_on
        self._interval_load.add(name, report)
        if self.counters.training:
            self.whole.add(name, report)
        self._interval_means.update(report.metrics)

    def attached(self, hosts: list[HostReport]) -> None:
        """Takes in the gateway's list of the hosts that are attached."""
        self._hosts = hosts

    def ranked(self, league: dict[str, Any]) -> None:
        """Takes in the league's standings."""
        self._league = league

    def evaluated(self, result: Evaluated) -> None:
        """Writes the result of an evaluation as a row of metrics of its own."""
        if result.best and result.stage == self.live.config.env.stage:
            self._best_score = result.score.score
        values = {f"evaluator/{name}": value for name, value in result.score.measures.items()}
        values["evaluator/score"] = result.score.score
        values["evaluator/env_steps"] = result.env_steps
        values |= {f"baseline/{name}": value for name, value in result.score.baselines.items()}
        row = self._write_metrics(values, result.stage)
        video = result.score.video
        path = self.directory.videos / f"{video}.mp4" if video else None
        self._tell(Event("evaluation", result.env_steps, row, path))

    def written(self, checkpoint: Written) -> None:
        """Passes on the news of a checkpoint."""
        path = self.directory.checkpoints.path / checkpoint.name
        self._tell(Event("checkpoint", checkpoint.env_steps, {"env_steps": checkpoint.env_steps}, path))

    def change(self, changes: Changes) -> None:
        """Publishes changes to the live config, and records them in `config.yaml` and the log."""
        self.live.publish(changes)
        with self._tolerating_disk_errors():
            self._find_directory().write_config(yaml_text.dump(self.live.resolved))
        when = f"at {self.counters.env_steps:,} env steps"
        for key, value in changes.items():
            if key == "env.stage":
                self._best_score = None
                text = f"{when}, the curriculum moves on to stage {value}"
                self._display.say(text)
                self._log(text)
            elif key == "env.calls":
                self._log(f"{when}, the environments are called: {json.dumps(value[-1]):.200}")
            else:
                self._log(f"{when}, {key} is set to {json.dumps(value):.200}")

    def _tell(self, event: Event) -> None:
        for subscriber in self.subscribers:
            subscriber(event)

    def announce(self, text: str) -> None:
        """Tells the user of an event, and records it in the supervisor's log."""
        self._display.announce(text)
        self._log(text)

    def _log(self, text: str) -> None:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S")
        self._supervisor_log.write(f"{timestamp} {encodable(text)}\n".encode())

    # The run directory.

    def must_stop(self) -> bool:
        """Returns whether the run directory calls for the run to stop.

        It does if the `stop` command has asked, or if it has gone and there is a learner to save elsewhere.
        """
        try:
            return self._find_directory().stop_request.exists()
        except GoneError:
            return self.supervisor.address_of("learner") is not None
        except OSError:
            return False

    def _find_directory(self) -> RunDirectory:
        """Returns the run directory, wherever it is now. Raises `OSError` if it has gone."""
        path = self._plan.current_run_dir()
        if path != self.directory.path:
            self.directory = RunDirectory(path)
            self.announce(f"the run directory has been moved; now writing to {path}")
        return self.directory

    @contextlib.contextmanager
    def _tolerating_disk_errors(self) -> Iterator[None]:
        """Swallows an `OSError`, and announces the first. A directory that has gone is for `must_stop`."""
        try:
            yield
        except GoneError:
            pass
        except OSError as error:
            if not self._disk_failed:
                self._disk_failed = True
                self.announce(f"cannot write metrics or status ({error}); training goes on")

    # Metrics.

    def _end_interval(self) -> None:
        """Writes a row of metrics for the time since the last row, unless no actor has reported in it."""
        if not self._interval_load:
            return
        now = time.monotonic()
        steps = self.counters.env_steps
        values = {name: mean for name, (mean, _) in self._interval_means.take().items()}
        for name, usage in self._interval_load.items():
            values[f"busy/{name}"] = round(usage.share(), 4)
        values["env_steps_per_second"] = (steps - self._interval_start_steps) / (now - self._interval_start)
        row = self._write_metrics(values, self.live.config.env.stage)
        self._tell(Event("metrics", row["env_steps"], row))

        self._last_interval_load = self._interval_load
        self._interval_load = Load()
        self._interval_start = now
        self._interval_start_steps = steps

    def _write_metrics(self, values: dict[str, float], stage: int) -> dict[str, Any]:
        """Writes a row of values that were measured in this stage of the curriculum, and returns the row."""
        if self.live.config.env.curriculum:
            values = values | {"curriculum/stage": stage}
        values = {shortened(name, _LONGEST_NAME): value for name, value in values.items()}
        values = {name: value for name, value in values.items() if self._user_names.admit(name)}
        self.metrics |= values
        progress = {
            "agent_steps": self.counters.agent_steps,
            "updates": self.counters.updates,
            "seconds": round(self._plan.seconds(), 3),
        }
        env_steps = self.counters.env_steps
        finite = {name: value for name, value in (progress | values).items() if math.isfinite(value)}
        with self._tolerating_disk_errors():
            self._metrics_writer.write(env_steps, finite)
        return {"env_steps": env_steps, **finite}

    def latest(self) -> dict[str, Any]:
        """Ends the current interval, and returns the counters with the newest value of every metric."""
        self._end_interval()
        status = self._status("running", self._last_interval_load)
        return self.metrics | _summary_of(status)

    # The status.

    def show(self) -> None:
        """Gives the current status to the display, and writes it to `status.json`."""
        status = self._status("running", self._last_interval_load)
        self._display.show(status)
        with self._tolerating_disk_errors():
            self._write_status(self._find_directory(), status)

    def _status(self, state: str, load: Load) -> dict[str, Any]:
        """Returns the contents of `status.json`, with `state` as its `status` and a verdict from `load`."""
        counters = self.counters
        children = self.supervisor.children.values()
        running = state == "running"
        hosts = self._hosts if running and self.supervisor.address_of("gateway") else []

        bottleneck = None
        advice = None
        if load and counters.training:
            bottleneck, advice = load.bottleneck(self._plan)

        actors = [self._actor_status(child) for child in children]
        for host in hosts:
            actors.extend(_attached_actor_statuses(host))

        return {
            "status": state,
            "env_steps": counters.env_steps,
            "agent_steps": counters.agent_steps,
            "updates": counters.updates,
            "seconds": round(self._plan.seconds(), 3),
            "env_steps_per_second": round(counters.env_steps_per_second, 1),
            "best_return": self._best_score,
            "restarts": self._restarts_before + sum(child.restarts for child in children),
            "bottleneck": bottleneck,
            "advice": advice,
            "mean_return": self.metrics.get("collector/return"),
            "last_return": self.metrics.get("evaluator/score"),
            "actors": actors,
            "league": self._league,
            "stages": load.stages(),
            "listen": self._plan.public_address,
            "hosts": [_host_status(host) for host in hosts],
        }

    def _actor_status(self, child: Child) -> dict[str, Any]:
        name = child.unit.name
        waiting_on = self._waiting_on.get(name) if child.admitted else None
        if not self.supervisor.stopping:  # The final status keeps the ids that the processes had.
            self._pids[name] = self.supervisor.runner.pid(name)
        usage = self._last_interval_load.get(name)
        return {
            "name": name,
            "role": Address(name, 0).role,
            "pid": self._pids.get(name),
            "host": socket.gethostname(),
            "state": self.supervisor.state(child, waiting_on),
            "restarts": child.restarts,
            "waiting_on": waiting_on,
            "busy": round(usage.share(), 3) if usage else 0.0,
        }

    def _write_status(self, directory: RunDirectory, status: dict[str, Any]) -> None:
        write_json(directory.status, status)
        if not directory.config.exists():  # Without its config, the run could not be resumed.
            directory.write_config(yaml_text.dump(self.live.resolved))

    def finish(self, word: str, failure: str | None, rescued: Path | None) -> dict[str, Any]:
        """Writes the last metrics, the last status and the summary, and returns the summary.

        Args:
            word: How the run ended, such as `solved`, for the key `status`.
            failure: Why it failed, if it did.
            rescued: The directory that was made for the final checkpoint, if the run's own could not take
                it. The files go there as well, and it becomes `directory`.
        """
        self._end_interval()
        directories = [RunDirectory(rescued)] if rescued else []
        with contextlib.suppress(OSError):
            directories.append(self._find_directory())
        if directories:
            self._best_score = directories[-1].checkpoints.best_score(self.live.resolved)
        else:
            self._best_score = None

        status = self._status(word, self.whole)
        status["error"] = failure
        status["actors"] = as_stopped(status["actors"])
        summary = _summary_of(status)
        for directory in directories:
            with self._tolerating_disk_errors():
                directory.stop_request.unlink(missing_ok=True)
                write_json(directory.summary, summary, durable=True)
                self._write_status(directory, status)
        if directories:
            self.directory = directories[0]
        self._tell(Event("end", summary["env_steps"], dict(summary), self.directory.path))
        return summary


class _UserNames:
    """Bounds the number of metrics that users' code may name, and warns once when there are too many."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._names: set[str] = set()
        self._warned = False

    def admit(self, name: str) -> bool:
        """Returns whether a metric is kept. The run's own always are."""
        if not named_by_user(name) or name in self._names:
            return True
        if len(self._names) < MOST_NAMES:
            self._names.add(name)
            return True
        if not self._warned:
            self._warned = True
            self._warn(
                f"{name} and further new metrics are left out: a run keeps {MOST_NAMES:,} names from"
                " log_scalar and `info`, so put nothing that varies in a name"
            )
        return False


def _summary_of(status: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in status.items() if key not in _NOT_IN_SUMMARY}


def _host_status(host: HostReport) -> dict[str, Any]:
    """Returns an attached host's entry in the status. Its members are listed with the actors instead."""
    status = msgspec.structs.asdict(host)
    del status["members"]
    return status


def _attached_actor_statuses(host: HostReport) -> list[dict[str, Any]]:
    """Returns the entries in the status for the actors of an attached host."""
    common = {"host": host.host, "waiting_on": None}
    return [
        msgspec.structs.asdict(member)
        | common
        | {"role": Address(member.name, 0).role, "name": f"{member.name}@{host.host}"}
        for member in host.members
    ]
