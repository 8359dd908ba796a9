"""The supervisor's end of a tracker, whose client runs in a process of its own and so cannot harm the run."""

import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable

from repertory.actors.monitoring.events import Event
from repertory.actors.monitoring.monitor import Monitor
from repertory.core import optional_packages
from repertory.core.errors import ConfigError

_MOST_WAITING = 100_000  # events, beyond which a tracker that has hung misses new ones
_LAST_UPLOAD_SECONDS = 120


def require_trackers(names: Iterable[str]) -> None:
    """Raises `ConfigError` unless the package of each tracker is installed."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise ConfigError(optional_packages.missing(f"metrics.loggers: {name}", name), "metrics.loggers")


class TrackerProcess:
    """Starts one tracker's client, and passes it the monitor's events as lines of JSON, without waiting."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        self._name = name
        self._monitor = monitor
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._failed = False
        self._log = monitor.directory.logs / f"{name}.log"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "repertory.actors.tracking.client",
                    name,
                    monitor.directory.path,
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must not end it before the run's last events.
            )
        threading.Thread(target=self._write_lines, name=name, daemon=True).start()
        monitor.subscribers.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if self._process.poll() is not None:
            self._report_failure("has failed, and gets no more of this launch")
        elif self._lines.qsize() < _MOST_WAITING:
            path = event.path and str(event.path)
            self._lines.put(json.dumps([event.kind, event.env_steps, event.metrics, path]) + "\n")

    def _write_lines(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._lines.get, None):
                pipe.write(line.encode())
                pipe.flush()

    def _report_failure(self, what: str) -> None:
        if not self._failed:
            self._failed = True
            self._monitor.announce(f"warning: the {self._name} logger {what}; see {self._log}")

    def close(self) -> None:
        """Waits for a while for the last uploads, and then ends the client and all that it started."""
        self._lines.put(None)
        try:
            if self._process.wait(_LAST_UPLOAD_SECONDS):
                self._report_failure("has failed")
        except subprocess.TimeoutExpired:
            self._report_failure(f"had not finished after {_LAST_UPLOAD_SECONDS} s, and was ended")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
