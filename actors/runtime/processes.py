"""The launcher's side of the keeper: starts processes, signals them, and says how each one ended."""

import contextlib
import faulthandler
import functools
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from actors.runtime import process
from actors.runtime.host import Exit
from actors.runtime.keeper import signal_group
from actors.runtime.memory import Arena
from actors.runtime.transport import socket_directory

_Result = TypeVar("_Result")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from actors.runtime.keeper import main; main(*json.loads(sys.argv[2]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Or glibc would map each large activation afresh at every update, and its page faults would cost a tenth.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}
_LOG_TAIL = 8000


class ChildError(RuntimeError):
    """A function given to `Processes.call` raised, crashed or took too long. The message says how."""


@dataclass
class _Child:
    log: Path
    log_start: int
    pid: int | None = None
    cause: str | None = None  # if it was killed on purpose


class Processes:
    on_exit: Callable[[Exit], None]

    def __init__(self, arena: Arena, preload: Sequence[str]) -> None:
        self.sockets = socket_directory()
        self.arena, self._preload = arena, list(preload)
        self._children: dict[str, _Child] = {}
        self._start_keeper()

    def _start_keeper(self) -> None:
        ours, theirs = socket.socketpair()
        arguments = [theirs.fileno(), str(self.sockets), self._preload]
        # Blocked until the keeper has handlers: a scheduler may signal every process of the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            self._keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-c",
                    _BOOT,
                    json.dumps(list(map(str, sys.path))),
                    json.dumps(arguments),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), self.arena.descriptor),
                env={**_KEEP_MEMORY, **os.environ, **_ONE_THREAD},
                start_new_session=True,
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._connection = Connection(ours.detach())

    def _request(self, *request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # a dead keeper is noticed on reading
            self._connection.send(request)

    def start(self, name: str, task: Callable[[], int], log: Path) -> None:
        self._children[name] = _Child(log, log.stat().st_size if log.exists() else 0)
        self._request("spawn", name, cloudpickle.dumps(task), str(log))

    def pid(self, unit: str) -> int | None:
        return self._children[unit].pid if unit in self._children else None

    def interrupt(self, unit: str) -> None:
        self._request("signal", unit, process.INTERRUPT)

    def kill(self, unit: str, cause: str) -> None:
        if (child := self._children.get(unit)) and not child.cause:
            child.cause = cause
            self._request("signal", unit, signal.SIGKILL)

    def fileno(self) -> int:
        return self._connection.fileno()

    def on_readable(self) -> None:
        try:
            event, name, number = self._connection.recv()
        except (EOFError, ConnectionError):
            self._replace_keeper()
            return
        if event == "started":
            self._children[name].pid = number
        else:
            self.on_exit(_exit(name, self._children.pop(name), number))

    def _replace_keeper(self) -> None:
        orphans, self._children = self._children, {}
        self._connection.close()
        self._keeper.wait()
        _kill_and_wait([child.pid for child in orphans.values() if child.pid])
        self.sockets.mkdir(mode=0o700, exist_ok=True)
        self._start_keeper()
        for name in orphans:
            self.on_exit(Exit(name, "The process that had started it died."))

    def call(self, function: Callable[[], _Result], seconds: float, passes: type[Exception]) -> _Result:
        """Runs users' code where it cannot harm this process. What it `passes` is raised again here."""
        exits: list[Exit] = []
        self.on_exit, answer, deadline = exits.append, self.sockets / "answer", time.monotonic() + seconds
        self.start("probe", functools.partial(_answer, function, answer, passes), self.sockets / "probe.log")
        while not exits:
            if self._connection.poll(0.5):
                self.on_readable()
            elif time.monotonic() > deadline:
                self.kill("probe", f"It hung for more than {seconds:g} s.")
        if exits[0].cause:
            raise ChildError(exits[0].cause)
        result: _Result | Exception = pickle.loads(answer.read_bytes())
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Ends every process at once, and removes the sockets."""
        self._connection.close()
        try:
            self._keeper.wait(5)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()
        if self._keeper.returncode:
            _kill_and_wait([child.pid for child in self._children.values() if child.pid])
        shutil.rmtree(self.sockets, ignore_errors=True)


def _answer(function: Callable[[], object], path: Path, passes: type[Exception]) -> int:
    faulthandler.enable()
    try:
        result = function()
    except passes as error:
        result = error
    except BaseException:
        process.log_last_words()
        return process.RAISED
    path.write_bytes(cloudpickle.dumps(result))
    return 0


def _kill_and_wait(pids: list[int]) -> None:
    deadline = time.monotonic() + 5
    for pid in pids:
        signal_group(pid, signal.SIGKILL)
    for pid in pids:  # they are not ours to reap, but a zombie can write nothing
        with contextlib.suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _exit(name: str, child: _Child, status: int) -> Exit:
    if status == 0 and not child.cause:
        return Exit(name, None)
    try:
        with child.log.open("rb") as file:
            file.seek(max(child.log_start, child.log.stat().st_size - _LOG_TAIL))
            tail = file.read().decode(errors="replace")
    except OSError:
        tail = ""
    if status in (process.RAISED, process.RAISED_UNPROVEN):
        traceback = tail.rpartition(process.LAST_WORDS)[2].strip()
        return Exit(name, f"It raised:\n{traceback}", status == process.RAISED_UNPROVEN)
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
    # faulthandler writes the stacks on a fatal signal, and on the interrupt that comes before a kill.
    heading = "Current thread" if child.cause else "Fatal Python error"
    stacks = (
        heading + tail.rpartition(heading)[2].partition("\nExtension modules")[0] if heading in tail else ""
    )
    return Exit(name, f"{child.cause or f'It {how}.'}\n{stacks}".strip())


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
