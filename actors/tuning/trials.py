"""Runs the trials of a search side by side, each as a launch of its own on its own share of the cores."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from repertory.actors.run_directory.directory import RunDirectory
from repertory.actors.runtime.processes.fork_server import die_with_parent
from repertory.actors.session.signals import Signals
from repertory.core import files

_POLL_SECONDS = 0.1
_ERROR_BYTES = 2000


@dataclass
class Trial:
    """One run of the config, with some overrides.

    Attributes:
        on_score: Is given the env steps and the score of each evaluation in the curriculum's last stage, and
            returns whether to prune the run.
        on_end: Is given the trial once its run has ended.
    """

    directory: RunDirectory
    overrides: Mapping[str, Any]
    on_end: Callable[["Trial"], None]
    on_score: Callable[[int, float], bool] = lambda env_steps, score: False

    def __post_init__(self) -> None:
        self.scores: list[float] = []
        self.pruned = False
        self.error: str | None = None
        self.output = self.directory.path / "launch.log"
        self._read_bytes = 0

    def read_scores(self, last_stage: int) -> None:
        """Takes the scores that the run has written since the last call."""
        with contextlib.suppress(FileNotFoundError), self.directory.metrics.open("rb") as file:
            file.seek(self._read_bytes)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_bytes += len(line)
                row = json.loads(line)
                if "evaluator/score" in row and row.get("curriculum/stage", 0) == last_stage:
                    self.scores.append(row["evaluator/score"])
                    self.pruned = self.pruned or self.on_score(row["evaluator/env_steps"], self.scores[-1])


class TrialRunner:
    """Keeps `jobs` trials going, and never gives two of them the same core.

    Args:
        source: The config's path or name.
        jobs: How many trials run at once.
        cores: How many cores they have between them. A trial that gets just one runs in serial mode.
        last_stage: The last stage of the config's curriculum.
        signals: A signal that it has received ends the trials.
    """

    def __init__(self, source: str, jobs: int, cores: int, last_stage: int, signals: Signals) -> None:
        self._signals = signals
        self._source = source
        self._last_stage = last_stage
        self._serial = cores // jobs == 1
        self._jobs = jobs
        self._cores_each = cores // jobs

    def run(self, trials: Iterable[Trial]) -> None:
        """Runs the trials to their ends. The next is taken only when there is room for it."""
        waiting = iter(trials)
        running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}  # by job
        try:
            while True:
                self._signals.raise_if_received()
                for job in range(self._jobs):
                    if job not in running and (trial := next(waiting, None)):
                        running[job] = trial, self._launch(trial, job)
                if not running:
                    return
                time.sleep(_POLL_SECONDS)
                for job, (trial, process) in list(running.items()):
                    if self._has_ended(trial, process):
                        del running[job]
                        trial.on_end(trial)
        finally:
            for _, process in running.values():
                process.terminate()
            for _, process in running.values():
                process.wait()

    def _launch(self, trial: Trial, job: int) -> "subprocess.Popen[bytes]":
        path = trial.directory.path
        shutil.rmtree(path, ignore_errors=True)  # An interrupted search may have left part of it.
        path.mkdir(parents=True)
        settings = {**trial.overrides, "run_dir": str(path)} | (
            {"cluster.mode": "serial"} if self._serial else {}
        )
        arguments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
        with trial.output.open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "repertory", "launch", "--", self._source, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is the search's to act on.
                preexec_fn=functools.partial(self._confine, job, os.getpid()),
            )

    def _confine(self, job: int, parent: int) -> None:
        """Ties a new process to this one's life, and to its job's cores."""
        die_with_parent(parent)
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores[job * self._cores_each :][: self._cores_each])

    def _has_ended(self, trial: Trial, process: "subprocess.Popen[bytes]") -> bool:
        status = process.poll()
        trial.read_scores(self._last_stage)
        if status is None and trial.pruned:
            trial.directory.stop_request.touch()
        if status:
            output = files.tail(trial.output, _ERROR_BYTES).decode(errors="replace").strip()
            trial.error = output.rpartition("\n")[2] if status > 0 else f"it was killed by signal {-status}"
        return status is not None
