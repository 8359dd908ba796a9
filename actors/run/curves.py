"""Metrics on disk: `metrics.jsonl` and TensorBoard events, both indexed by env steps."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core import files


class Curves:
    def __init__(self, run_dir: Path, env_steps: int) -> None:
        """What an earlier launch logged past `env_steps` was lost with it, so it leaves the curves."""
        self._path, self._run_dir = run_dir / "metrics.jsonl", run_dir
        self._events: Any = None
        self._purge_from = env_steps + 1 if self._path.exists() else None
        if self._path.exists():
            self._set_aside(env_steps)

    def _set_aside(self, env_steps: int) -> None:
        lost = []
        with self._path.open("rb") as old, files.replacing(self._path) as new:
            for line in old:
                try:
                    kept = line.endswith(b"\n") and json.loads(line)["env_steps"] <= env_steps
                except (ValueError, LookupError, TypeError):  # cut short by a kill or a full disk
                    kept = False
                if kept:
                    new.write(line)
                else:
                    lost.append(line.rstrip(b"\n") + b"\n")
            if lost:
                with (self._run_dir / "metrics.abandoned.jsonl").open("ab") as file:
                    file.writelines(lost)

    def write(self, env_steps: int, values: Mapping[str, float]) -> None:
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"env_steps": env_steps, **values}) + "\n")
        self._write_events(env_steps, values)

    def _write_events(self, step: int, values: Mapping[str, float]) -> None:
        # TensorBoard's own writer, which needs no PyTorch. Imported late, to keep it out of start-up.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._events is None:
            self._events = EventFileWriter(str(self._run_dir / "tensorboard"), flush_secs=5)
            start = SessionLog(status=SessionLog.START)
            self._events.add_event(
                Event(wall_time=time.time(), step=self._purge_from or 0, session_log=start)
            )
        summary = Summary(
            value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        )
        try:
            self._events.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        except OSError:
            # its thread has died; the next write starts a new file
            self._events = None
            self._purge_from = step
            raise

    def close(self) -> None:
        if self._events is not None:
            with contextlib.suppress(OSError):
                self._events.close()
