"""Users' code that prints, leaks and raises in ways that must not cost a run."""

import os
import shutil
import subprocess

import actors
from tests.parts.envs import Faulty, Trace

LATIN = os.fsdecode(b"caf\xe9")  # a file's name, as Python reads it


class Noisy(Trace):
    """Prints at every step, and raises a huge error at its step number `at`. None of its text is UTF-8."""

    def __init__(self, at=None):
        super().__init__(pause=0.002)
        self.at, self.steps = at, 0

    def step(self, action):
        self.steps += 1
        print(LATIN)
        if self.steps == self.at:
            raise ValueError(f"{LATIN} {'x' * 10**6} the end")
        actors.log_scalar(LATIN, 1)
        return *super().step(action)[:4], {LATIN: 2.0}


class Leaky(Faulty):
    """At its first step, starts a process that leaves its parent, its session and its variables."""

    def __init__(self, pids, **kwargs):
        super().__init__(**kwargs)
        self.pids = pids

    def step(self, action):
        if not self.steps:
            script = f"{shutil.which('sleep')} 600 & echo $! >>{self.pids}"
            subprocess.run(["/bin/sh", "-c", script], start_new_session=True, env={}, check=True)
        return super().step(action)


def name_many_metrics(learning):
    for number in range(1500):
        actors.log_scalar(f"episode-{number}", 1)


def block_checkpoints(learning):
    """Root can write anywhere, but not in a folder that has become a file."""
    if (folder := learning.run_dir / "checkpoints").is_dir():
        shutil.rmtree(folder)
        folder.touch()
