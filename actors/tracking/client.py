"""A tracker's process: it reads a run's events from its standard input, and gives them to the tracker."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

from repertory.actors.run_directory.directory import RunDirectory
from repertory.actors.tracking.trackers import TRACKERS, Tracker

_ORPHAN_SECONDS = 5  # for which it may go on after the launcher has been killed


def track(tracker: Tracker, lines: Iterable[str]) -> bool:
    """Gives the tracker each event, and then ends its record. Returns whether it took them all.

    An event that it cannot take, as when a server is down for a while, does not hold up later ones.
    """
    whole = True
    status = "crashed"
    for line in lines:
        try:
            kind, env_steps, metrics, path = json.loads(line)
            if kind in ("metrics", "evaluation"):
                tracker.row(env_steps, metrics)
            if kind == "evaluation" and path:
                tracker.video(env_steps, Path(path))
            if kind == "end":
                status = metrics["status"]
                directory = RunDirectory(path)
                tracker.summary(metrics, directory)
                if directory.checkpoints.best.exists():
                    tracker.best(directory.checkpoints.best)
        except Exception:
            traceback.print_exc()
            whole = False
    tracker.finish(status)
    return whole


def _end_when_orphaned(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.2)
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_when_orphaned, args=(os.getppid(),), daemon=True).start()
    name, run_dir = sys.argv[1:]
    sys.exit(0 if track(TRACKERS[name](RunDirectory(run_dir)), sys.stdin) else 1)
