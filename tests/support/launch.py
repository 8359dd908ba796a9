"""Runs the commands as a user does, and watches what they leave behind."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.settings.endpoint import Endpoint

ROOT = Path(__file__).parents[2]
# The least of a run that collects, updates and scores. It lacks only an environment.
QUICK = {
    "policy": {"algorithm": "ppo", "rollout_steps": 16, "batch_size": 16, "epochs": 1},
    "collector": {"count": 1, "envs": 2},
    "evaluator": {"episodes": 2},
    "supervision": {"max_restarts": 0},
    "cluster": {"mode": "serial"},
    "stop": {"updates": 2},
}
_MARK = "REPERTORY_TEST_RUN"


def command(verb, *arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", f"actors.{verb}", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=150,
        check=False,
    )


def overrides(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


class Command:
    """One that runs in the background."""

    def __init__(self, cwd, verb, *arguments, prefix=()):
        self._mark = uuid.uuid4().hex
        self.temp = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", f"actors.{verb}", *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.temp), _MARK: self._mark},
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), size, 0).decode()

    def until(self, condition, seconds=60, *, alive=True):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert not alive or self.process.poll() is None or condition(), f"it ended:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out at {self}\n{self.output}"
            time.sleep(0.02)
        return result

    def until_said(self, text, times=1):
        self.until(lambda: self.output.count(text) >= times)

    def processes(self):
        """All that descend from this command, wherever they have moved."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def listening(self):
        """The network addresses at which its processes listen."""
        pids, own = {process.pid for process in self.processes()}, Path("/proc/self/ns/net").readlink()
        enter = (
            []
            if Path(f"/proc/{self.process.pid}/ns/net").readlink() == own
            else ["nsenter", "-n", "-t", str(self.process.pid)]
        )
        lines = subprocess.run(
            [*enter, "ss", "-Hltnp"], capture_output=True, text=True, check=True
        ).stdout.splitlines()
        ours = [line.split()[3] for line in lines if pids & set(map(int, re.findall(r"pid=(\d+)", line)))]
        return [Endpoint.parse(each) for each in ours]

    def named(self, name):
        def find():
            with contextlib.suppress(psutil.NoSuchProcess):
                return next((process for process in self.processes() if process.name() == name), None)

        return self.until(find)

    def wait(self, status=0, seconds=120):
        """Checks that nothing outlives it."""
        assert self.process.wait(seconds) == status, self.output
        assert not self.processes() and not self.sockets()

    def sockets(self):
        return list(self.temp.glob("repertory-*"))

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._output.close()
        shutil.rmtree(self.temp, ignore_errors=True)


class Launch(Command):
    def __init__(self, run_dir, *arguments, prefix=()):
        self.run_dir = Path(run_dir)
        place = [] if "--resume" in arguments else [f"run_dir={run_dir}"]
        super().__init__(self.run_dir.parent, "launch", *arguments, *place, prefix=prefix)

    def __str__(self):
        return str(self.status())

    def address(self):
        """Once its gateway is listening."""
        self.until(lambda: self.actor("gateway").get("state") in ("running", "waiting"))
        return self.status()["listen"]

    def attach(self, *arguments, key=None, prefix=()):
        """The caller closes what it returns."""
        address, key = self.address(), key or self.run_dir / "cluster.key"
        return Command(self.run_dir.parent, "attach", address, "--key", key, *arguments, prefix=prefix)

    def status(self):
        return RunDirectory(self.run_dir).read_status()

    def metrics(self):
        lines = (self.run_dir / "metrics.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def actor(self, name):
        return next((actor for actor in self.status()["actors"] if actor["name"] == name), {})

    def until_more(self, counter="updates", by=1):
        goal = self.status()[counter] + by
        self.until(lambda: self.status()[counter] >= goal)

    def signal_actor(self, name, number):
        self.until(lambda: self.actor(name).get("state") in ("running", "waiting"))
        actor = self.actor(name)
        os.kill(actor["pid"], number)
        return actor

    def until_restarted(self, actor):
        def back():
            now = self.actor(actor["name"])
            return now["pid"] != actor["pid"] and now["state"] in ("running", "waiting")

        self.until(back)

    def wait(self, status=0, seconds=120):
        """Returns the summary."""
        super().wait(status, seconds)
        summary = self.run_dir / "summary.json"
        return json.loads(summary.read_text()) if summary.exists() else None
