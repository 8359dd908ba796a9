"""Writes a run's metrics to `metrics.jsonl` and as TensorBoard events, both indexed by env steps."""

import contextlib
import io
import json
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from repertory.core import files

MOST_NAMES = 1000  # A launch keeps at most this many of the metrics that users' code names.


def named_by_user(name: str) -> bool:
    """Returns whether a metric's name comes from `log_scalar` or from an episode's `info`."""
    return name.startswith("user/") or "/info/" in name


class _Row(msgspec.Struct):
    """This is as much of a row of `metrics.jsonl` as `set_aside` needs."""

    env_steps: int


class MetricsWriter:
    """Appends rows of metrics to the files in a run's directory.

    No file is kept open, so that every write goes to where `run_dir` says that the run is now.
    """

    def __init__(self, run_dir: Callable[[], Path]) -> None:
        self._run_dir = run_dir
        self._purge_from = 0  # From this step on, TensorBoard is told to drop earlier launches' events.
        # TensorBoard reads its files in order of name, so the name begins with the time.
        self._events_name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"

    def write(self, env_steps: int, values: Mapping[str, float]) -> None:
        """Writes one row in both formats. Its values must be finite."""
        path = self._run_dir() / "metrics.jsonl"
        row = json.dumps({"env_steps": env_steps, **values})
        files.append(path, f"{row}\n".encode())
        self._write_events(env_steps, values)

    def set_aside(self, env_steps: int) -> None:
        """Moves the rows past `env_steps`, and any damaged ones, to `metrics.abandoned.jsonl`.

        A run resumes from a checkpoint. What an earlier launch logged past that was lost with the launch,
        so it must leave the curves.
        """
        path = self._run_dir() / "metrics.jsonl"
        if not path.exists():
            return
        self._purge_from = env_steps + 1
        decoder = msgspec.json.Decoder(_Row)
        with path.open("rb") as old, files.replacing(path) as new, contextlib.ExitStack() as stack:
            abandoned = None  # This file is made only if it is needed.
            for line in old:
                try:
                    keep = line.endswith(b"\n") and decoder.decode(line).env_steps <= env_steps
                except (msgspec.MsgspecError, ValueError):  # A kill or a full disk has cut the line short.
                    keep = False
                if keep:
                    new.write(line)
                    continue
                if abandoned is None:
                    abandoned = stack.enter_context(path.with_name("metrics.abandoned.jsonl").open("ab"))
                abandoned.write(line.rstrip(b"\n") + b"\n")

    def _write_events(self, step: int, values: Mapping[str, float]) -> None:
        # TensorBoard's own records need no PyTorch. They are imported late, to keep them out of start-up.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        row = Event(wall_time=now, step=step, summary=Summary(value=scalars))

        folder = self._run_dir() / "tensorboard"
        folder.mkdir(exist_ok=True)
        path = folder / self._events_name
        events = []
        if not path.exists():
            session_start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            events.append(Event(wall_time=now, step=self._purge_from, session_log=session_start))
        events.append(row)

        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        files.append(path, records.getvalue())
