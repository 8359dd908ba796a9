"""Starts the fork server, and asks it from the launcher to start and signal processes."""

import contextlib
import faulthandler
import functools
import json
import os
import pickle
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import psutil

from repertory.actors.runtime.output.causes import users_part
from repertory.actors.runtime.output.logs import Log
from repertory.actors.runtime.output.text import shortened
from repertory.actors.runtime.processes import worker_main
from repertory.actors.runtime.processes.fork_server import LAUNCHER_SIGNALS, signal_group
from repertory.actors.runtime.system import descendants, descriptors
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.transport import socket_directory
from repertory.actors.runtime.unit_runner import Exit

_Result = TypeVar("_Result")

# The fork server's program takes the launcher's `sys.path`, and then the arguments of its `main`.
# Collecting garbage would add a fifth to the time of its imports, so that is off until they are done.
_FORK_SERVER_PROGRAM = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1]);"
    "from repertory.actors.runtime.processes.fork_server import main;"
    "main(*json.loads(sys.argv[2]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Without these, glibc would map each large activation afresh at every update, and the page faults would
# cost a tenth of the time.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}

_SILENT_SECONDS = 20  # A fork server that has once answered is replaced if it is silent for this long.
_SEND_SECONDS = 120  # A new fork server reads nothing until it has imported, perhaps from a slow disk.
_EXIT_SECONDS = 5  # This is the longest wait for processes that have been told to end.
_LAST_LINE_CHARACTERS = 300
_CALL_POLL_SECONDS = 0.5
_CALL_PROCESS = "probe"  # This is the name of the process that `ForkClient.call` starts.


class ChildError(RuntimeError):
    """A function given to `ForkClient.call` raised, crashed or took too long. The message says how."""


@dataclass
class _Child:
    """This is what the client knows of a process that it has asked for.

    Attributes:
        marks: The marks by which its descendants can be found.
        pid: Its id, once the fork server has reported it.
        kill_cause: Why it was killed, if that was done on purpose.
    """

    marks: range = field(default_factory=descendants.new_marks)
    pid: int | None = None
    kill_cause: str | None = None


class ForkClient:
    """Starts named processes through a fork server, signals them, and says how each one ended.

    It is a `Readable`, whose input is the fork server's news. If the fork server dies, the client starts
    another, and reports an exit for each of the old one's processes.

    Args:
        arena: The shared memory that every process inherits.
        preload: The modules that the fork server imports before it forks.

    Attributes:
        on_exit: The owner sets this. It is called from `on_readable` when a process has ended.
        sockets: The directory for the processes' mailboxes.
    """

    on_exit: Callable[[Exit], None]

    def __init__(self, arena: Arena, preload: Sequence[str]) -> None:
        self.sockets = socket_directory()
        self.arena = arena
        self._preload = list(preload)
        self._children: dict[str, _Child] = {}
        try:
            self._start_fork_server()
        except OSError:
            shutil.rmtree(self.sockets, ignore_errors=True)
            raise

    def _start_fork_server(self) -> None:
        client_end, server_end = socket.socketpair()
        for end in (client_end, server_end):
            end.setblocking(True)  # The caller may have set a default timeout.
        import_path = json.dumps([str(entry) for entry in sys.path])
        arguments = json.dumps([server_end.fileno(), str(self.sockets), self._preload])
        # A scheduler may signal every process of the job. The fork server inherits this mask, and keeps it
        # until it has handlers.
        mask_before = signal.pthread_sigmask(signal.SIG_BLOCK, LAUNCHER_SIGNALS)
        try:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _FORK_SERVER_PROGRAM, import_path, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(server_end.fileno(), self.arena.descriptor),
                env={**_KEEP_MEMORY, **os.environ, **_ONE_THREAD},
                start_new_session=True,
            )
        except OSError as error:
            client_end.close()
            raise ChildProcessError(
                f"the process that forks the actors {_could_not_start(error.strerror)}"
            ) from None
        finally:
            server_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask_before)
        send_timeout = struct.pack("ll", _SEND_SECONDS, 0)
        client_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, send_timeout)
        self._connection = Connection(client_end.detach())
        self._silent_seconds: float | None = None  # The count begins when it is first heard from.

    def _request(self, *request: Any, descriptor: int | None = None) -> None:
        """Sends the fork server a verb and its arguments, and after them any descriptor."""
        # Somebody may have paused the fork server. Nothing is gained by that, and everything waits for it.
        self._fork_server.send_signal(signal.SIGCONT)
        try:
            self._connection.send(request)
            if descriptor is not None:
                reduction.send_handle(self._connection, descriptor, self._fork_server.pid)
        except OSError:  # It is dead, or stuck for longer than the timeout. `on_readable` will replace it.
            self._fork_server.kill()

    def watch_fork_server(self, seconds: float) -> None:
        """Pings the fork server, and kills it if it has been silent too long, so that it is replaced.

        `seconds` is the time since the last call.
        """
        self._request("ping")
        if self._silent_seconds is not None:
            self._silent_seconds += seconds
            if self._silent_seconds > _SILENT_SECONDS:
                self._fork_server.kill()

    def start(self, name: str, task: Callable[..., int], log: Log | None, given: int | None = None) -> None:
        """Asks for a process that runs `task`, and exits with its result. Its output goes to `log`.

        If a descriptor is `given`, the task is called with the process's own copy of it.
        """
        child = _Child()
        self._children[name] = child
        pickled_task = cloudpickle.dumps(task)
        open_files, _ = descriptors.limits()
        self._request(
            "spawn", name, pickled_task, child.marks, log, open_files, given is not None, descriptor=given
        )

    def pid(self, unit: str) -> int | None:
        """Returns the id of the process with that name, or None if it has not started or has ended."""
        child = self._children.get(unit)
        return child.pid if child else None

    def interrupt(self, unit: str) -> None:
        """Makes a process log its stacks, and break off a call that has a time limit."""
        self._request("signal", unit, worker_main.INTERRUPT)

    def kill(self, unit: str, cause: str) -> None:
        """Kills a process, if it is alive. Its `Exit` will give the first `cause` for which it was killed."""
        child = self._children.get(unit)
        if child and not child.kill_cause:
            child.kill_cause = cause
            self._request("signal", unit, signal.SIGKILL)

    def fileno(self) -> int:
        return self._connection.fileno()

    def on_readable(self) -> None:
        """Handles one piece of news from the fork server, or replaces it if it has died."""
        try:
            news = self._connection.recv()
        except (EOFError, OSError):
            self._replace_fork_server()
            return
        self._silent_seconds = 0
        match news:
            case "started", name, pid:
                self._children[name].pid = pid
            case "exited", name, status, tail:
                child = self._children.pop(name)
                self.on_exit(_explain_exit(name, status, child.kill_cause, tail.decode(errors="replace")))
            case "refused", name, reason:
                del self._children[name]
                self.on_exit(Exit(name, f"It {_could_not_start(reason)}."))

    def _replace_fork_server(self) -> None:
        orphans, self._children = self._children, {}
        self._connection.close()
        self._fork_server.wait()
        _kill_and_wait(list(orphans.values()))
        self._start_fork_server()
        for name in orphans:
            self.on_exit(Exit(name, "The process that had started it died."))

    def call(self, function: Callable[[], _Result], seconds: float, passes: type[Exception]) -> _Result:
        """Runs a function in a process of its own, where users' code cannot harm this one, and waits.

        The result comes back through the arena, which must not yet be in use. This replaces `on_exit`.

        Args:
            function: What to run.
            seconds: How long it may take.
            passes: The kind of error that is raised again here as it is.

        Raises:
            ChildError: The function raised any other error, crashed or took too long.
        """
        exits: list[Exit] = []
        self.on_exit = exits.append
        descriptor = self.arena.descriptor
        deadline = time.monotonic() + seconds
        task = functools.partial(_call_and_write_result, function, descriptor, passes)
        self.start(_CALL_PROCESS, task, log=None)
        while not exits:
            if self._connection.poll(_CALL_POLL_SECONDS):
                self.on_readable()
                continue
            self.watch_fork_server(_CALL_POLL_SECONDS)
            if time.monotonic() > deadline:
                self.kill(_CALL_PROCESS, f"It hung for more than {seconds:g} s.")

        pickled_result = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        os.ftruncate(descriptor, 0)
        cause = exits[0].cause
        if cause or not pickled_result:
            raise ChildError(cause or "It exited.")
        result: _Result | Exception = pickle.loads(pickled_result)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Ends every process at once, and removes the sockets."""
        self._connection.close()  # This tells the fork server to kill its descendants and exit.
        self._fork_server.send_signal(signal.SIGCONT)
        try:
            self._fork_server.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._fork_server.kill()
            self._fork_server.wait()
        if self._fork_server.returncode:  # It did not finish clearing up.
            _kill_and_wait(list(self._children.values()))
        shutil.rmtree(self.sockets, ignore_errors=True)


def _could_not_start(reason: str | None) -> str:
    return f"could not be started ({reason}); look at free memory, `ulimit -u` and the cgroup's pids.max"


def _call_and_write_result(function: Callable[[], object], descriptor: int, passes: type[Exception]) -> int:
    """Does the work of `ForkClient.call`, in the new process."""
    faulthandler.enable()
    try:
        result = function()
    except passes as error:
        result = error
    with os.fdopen(descriptor, "wb") as file:
        file.seek(0)  # The position is shared with the process of any earlier call.
        cloudpickle.dump(result, file)
    return 0


def _kill_and_wait(children: list[_Child]) -> None:
    """Kills the processes of a fork server that has died, and all that they started."""
    deadline = time.monotonic() + _EXIT_SECONDS
    pids = [child.pid for child in children if child.pid]
    for pid in pids:
        signal_group(pid, signal.SIGKILL)
    for child in children:
        descendants.kill(child.marks)
    for pid in pids:  # They are not ours to reap, but a zombie can write nothing.
        with contextlib.suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _explain_exit(name: str, status: int, kill_cause: str | None, tail: str) -> Exit:
    """Works out why a process ended.

    Args:
        name: The name of the process.
        status: Its exit status, or minus the number of the signal that ended it.
        kill_cause: Why it was killed, if that was done on purpose.
        tail: The end of its output.
    """
    if status == 0 and not kill_cause:
        return Exit(name, cause=None)
    if status in (worker_main.RAISED, worker_main.RAISED_BEFORE_WORK):
        _, _, error = tail.rpartition(worker_main.CAUSE_MARKER)
        never_worked = status == worker_main.RAISED_BEFORE_WORK
        return Exit(name, f"It raised:\n{error.strip()}", never_worked)

    if kill_cause:
        cause = kill_cause
    elif status < 0:
        cause = f"It was killed by {_signal_name(-status)}."
    else:
        cause = f"It exited with status {status}."
        if last_line := tail.strip().rpartition("\n")[2]:  # A C library says why, and then calls `exit`.
            cause += f" The last that it printed was: {shortened(last_line, _LAST_LINE_CHARACTERS)}"
    # faulthandler writes the stacks on the interrupt that comes before a kill, and on a fatal signal.
    stacks = _last_stacks(tail, heading="Current thread" if kill_cause else "Fatal Python error")
    return Exit(name, f"{cause}\n{users_part(stacks)}".strip())


def _last_stacks(output: str, heading: str) -> str:
    """Returns what faulthandler wrote from the last `heading` on, or nothing if there is no such heading."""
    if heading not in output:
        return ""
    _, _, after_heading = output.rpartition(heading)
    stacks, _, _ = after_heading.partition("\nExtension modules")
    return heading + stacks


def _signal_name(number: int) -> str:
    if number in set(signal.Signals):
        return signal.Signals(number).name
    return f"signal {number}"
