"""Gathers what actors report into the run's status, its curves and the display."""

import contextlib
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from actors.commander import Commander
from actors.protocol import Evaluated, HostReport
from actors.run import listening
from actors.run.curves import Curves
from actors.run.directory import RunDirectory, write_json
from actors.run.display import Display
from actors.run.plan import Plan
from actors.run.shared import Tally
from actors.run.usage import Load
from actors.runtime.messages import Address, Means, Report
from actors.runtime.supervisor import Child

_STATUS_SECONDS = 0.5
_NOT_IN_SUMMARY = ("actors", "mean_return", "last_return", "listen", "hosts", "league", "stages")


def _remote_actors(host: HostReport) -> list[dict[str, Any]]:
    common = {"role": "collector", "host": host.host, "waiting_on": None}
    return [
        msgspec.structs.asdict(member) | common | {"name": f"{member.name}@{host.host}"}
        for member in host.members
    ]


class Monitor:
    commander: Commander

    def __init__(self, plan: Plan, directory: RunDirectory, tally: Tally, display: Display) -> None:
        self._plan, self.directory, self.tally, self._display = plan, directory, tally, display
        self._curves = Curves(directory.path, tally.env_steps)
        self._restarts_before = directory.read_status()["restarts"]
        self._best = directory.checkpoints.best_score(plan.resolved)
        self.metrics: dict[str, float] = {}
        self._means = Means()
        self._league: dict[str, Any] | None = None
        self._hosts: list[HostReport] = []
        self._waiting: dict[str, str | None] = {}
        self._pids: dict[str, int | None] = {}
        self._recent, self._shown, self.whole = Load(), Load(), Load()  # `whole` is from the first update on
        self._logged = time.monotonic(), tally.env_steps
        self._disk_failed = False

    def watch(self, commander: Commander) -> None:
        self.commander = commander
        commander.port.every(_STATUS_SECONDS, self.show)
        commander.port.every(self._plan.config.metrics.every_seconds, self._log)
        self.show()

    def reported(self, name: str, report: Report) -> None:
        self._waiting[name] = report.waiting_on
        self._recent.add(name, report)
        if self.tally.training:
            self.whole.add(name, report)
        self._means.update(report.metrics)

    def attached(self, hosts: list[HostReport]) -> None:
        self._hosts = hosts

    def ranked(self, league: dict[str, Any]) -> None:
        self._league = league

    def evaluated(self, result: Evaluated) -> None:
        self._best = result.score.score if result.best else self._best
        values = {f"evaluator/{name}": value for name, value in result.score.measures.items()}
        values["evaluator/score"] = result.score.score
        self._write(values | {"evaluator/env_steps": result.env_steps})

    def announce(self, text: str) -> None:
        self._display.announce(text)
        with contextlib.suppress(OSError), (self.directory.logs / "commander.log").open("a") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=file)

    @contextlib.contextmanager
    def _despite_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._disk_failed:
                self._disk_failed = True
                self.announce(f"cannot write metrics or status ({error}); training goes on")

    def _write(self, values: dict[str, float]) -> None:
        self.metrics |= values
        counts = {"agent_steps": self.tally.agent_steps, "updates": self.tally.updates}
        with self._despite_the_disk():
            self._curves.write(
                self.tally.env_steps, counts | {"seconds": round(self._plan.seconds(), 3)} | values
            )

    def _log(self) -> None:
        if not self._recent:
            return
        (then, steps_then), now, steps = self._logged, time.monotonic(), self.tally.env_steps
        values = {name: mean for name, (mean, _) in self._means.take().items()}
        values |= {f"busy/{name}": round(usage.share(), 4) for name, usage in self._recent.items()}
        self._write(values | {"env_steps_per_second": (steps - steps_then) / (now - then)})
        self._shown, self._recent, self._logged = self._recent, Load(), (now, steps)

    def _actor(self, child: Child) -> dict[str, Any]:
        name = child.unit.name
        waiting = self._waiting.get(name) if child.admitted else None
        if not self.commander.stopping:
            self._pids[name] = self.commander.host.pid(name)
        return {
            "name": name,
            "role": Address(name, 0).role,
            "pid": self._pids.get(name),
            "host": socket.gethostname(),
            "state": self.commander.state(child, waiting),
            "restarts": child.restarts,
            "waiting_on": waiting,
            "busy": round(self._shown[name].share(), 3) if name in self._shown else 0.0,
        }

    def _status(self, word: str, load: Load) -> dict[str, Any]:
        tally, children = self.tally, self.commander.children.values()
        hosts = self._hosts if word == "running" and self.commander.address_of("gateway") else []
        stage, advice = load.bottleneck(self._plan) if load and tally.training else (None, None)
        return {
            "status": word,
            "env_steps": tally.env_steps,
            "agent_steps": tally.agent_steps,
            "updates": tally.updates,
            "seconds": round(self._plan.seconds(), 3),
            "env_steps_per_second": round(tally.env_steps_per_second, 1),
            "best_return": self._best,
            "restarts": self._restarts_before + sum(child.restarts for child in children),
            "bottleneck": stage,
            "advice": advice,
            "mean_return": self.metrics.get("collector/return"),
            "last_return": self.metrics.get("evaluator/score"),
            "actors": [*map(self._actor, children), *(a for host in hosts for a in _remote_actors(host))],
            "league": self._league,
            "stages": load.stages() if word != "running" else None,
            "listen": listening.address(self._plan),
            "hosts": [{k: v for k, v in msgspec.structs.asdict(h).items() if k != "members"} for h in hosts],
        }

    def latest(self) -> dict[str, Any]:
        """The counters, and the newest value of every metric."""
        self._log()
        status = self._status("running", self._shown)
        return self.metrics | {key: value for key, value in status.items() if key not in _NOT_IN_SUMMARY}

    def show(self) -> None:
        status = self._status("running", self._shown)
        self._display.show(status)
        with self._despite_the_disk():
            write_json(self.directory.status, status)

    def finish(self, word: str, failure: str | None) -> dict[str, Any]:
        """Writes the last metrics and status, and the summary, which it returns."""
        self._log()
        self._curves.close()
        self._best = self.directory.checkpoints.best_score(self._plan.resolved)
        status: dict[str, Any] = self._status(word, self.whole) | {"error": failure}
        status["actors"] = [actor | {"state": "stopped", "waiting_on": None} for actor in status["actors"]]
        summary = {key: value for key, value in status.items() if key not in _NOT_IN_SUMMARY}
        with self._despite_the_disk():
            write_json(self.directory.summary, summary, durable=True)
            write_json(self.directory.status, status)
        return summary
