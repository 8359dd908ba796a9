"""The fork server forks a run's workers, logs their output, reaps them, and clears up after the launcher.

It has imported what workers share, so a start or a restart takes milliseconds. It runs no users'
code and no thread, so forking it is safe. It learns of the launcher's death, by any signal, as the
end of its connection.

The launcher's `ForkClient` and the server exchange tuples:

    request                                          news
    ("ping",)                                        ("alive",)
    ("spawn", name, task, marks, log, open_files)    ("started", name, pid) or ("refused", name, reason)
    ("signal", name, number)
                                                     ("exited", name, status, the tail of its output)
"""

import collections
import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from repertory.actors.runtime.output.logs import Log
from repertory.actors.runtime.processes import worker_main
from repertory.actors.runtime.system import descendants, descriptors

# Only the launcher acts on these, so that it can stop the run in order.
LAUNCHER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_PROCESS_NAME = b"keeper"  # This name has been released, and users' scripts may look for it in `ps`.
_PIPE_BYTES = 1 << 16
_TAIL_BYTES = 1 << 15
# After a short read, output is left to gather, so that an environment's every print does not cost a wake-up.
_SHORT_READ_BYTES = _PIPE_BYTES // 8
_GATHER_SECONDS = 0.01
_PARENT_POLL_SECONDS = 0.25

# These are options of Linux's `prctl`.
_SET_PARENT_DEATH_SIGNAL = 1
_SET_NAME = 15
_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int | bytes) -> bool:
    """Sets an option of this process, and returns whether the system could. Only Linux can."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return prctl is not None and prctl(option, value, 0, 0, 0) == 0


def die_with_parent(parent: int) -> None:
    """Ends this process when `parent` ends: at once on Linux, and elsewhere when a thread notices."""
    if not _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL):
        threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()
    elif os.getppid() != parent:  # The parent died before the option took hold.
        os._exit(1)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def signal_group(pid: int, number: int) -> None:
    """Sends a signal to the process group that `pid` leads, if any of it is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _leave_signals_to_the_launcher() -> None:
    """Makes this process and its workers do nothing on the launcher's signals.

    They get an empty handler, since an ignored signal would stay ignored in an environment's own children.
    """
    for number in LAUNCHER_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHER_SIGNALS)


def _restore_signals() -> None:
    for number in LAUNCHER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


@dataclass
class _WorkerProcess:
    """This is what the server knows of a process that it has forked.

    Attributes:
        marks: The marks by which its descendants can be found.
        output: The read end of the pipe that it prints to. With a pipe, no state of the disk can make a
            print fail.
        tail: The end of its output, which says how it ended.
    """

    name: str
    marks: range
    log: Log | None
    output: int
    tail: bytes = b""

    def copy_output(self) -> int | None:
        """Copies waiting output to the log. Returns how many bytes, or None once there can be no more."""
        try:
            data = os.read(self.output, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        if not data:
            return None
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        if self.log:
            self.log.write(data)
        return len(data)


class ForkServer:
    """Serves the launcher's requests, and sends it news of the processes that it has asked for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._workers_by_pid: dict[int, _WorkerProcess] = {}
        self._workers_by_output: dict[int, _WorkerProcess] = {}  # A worker is here until its output ends.
        self._news: collections.deque[tuple[object, ...]] = collections.deque()
        self._gathering_until = 0.0
        # A signal that has a handler writes to this pipe, so the exit of a child ends the wait in `serve`.
        self._wakeup_read_end, self._wakeup_write_end = os.pipe()
        os.set_blocking(self._wakeup_write_end, False)
        signal.set_wakeup_fd(self._wakeup_write_end)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Handles requests, output and exits, until the launcher closes the connection or dies."""
        launcher = self._connection.fileno()
        handlers: dict[str, Callable[..., None]] = {
            "ping": self._ping,
            "spawn": self._spawn,
            "signal": self._signal,
        }
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready = self._wait(launcher)
                ready_outputs = ready.keys() & self._workers_by_output.keys()
                self._copy_outputs([self._workers_by_output[output] for output in ready_outputs])
                if self._wakeup_read_end in ready:
                    os.read(self._wakeup_read_end, 256)
                    self._reap()
                launcher_events = ready.get(launcher, 0)
                if launcher_events & select.POLLOUT:
                    self._connection.send(self._news.popleft())
                if launcher_events & ~select.POLLOUT:  # There is a request, or the connection has ended.
                    verb, *arguments = self._connection.recv()
                    handlers[verb](*arguments)

    def _wait(self, launcher: int) -> dict[int, int]:
        """Waits until there is something to do, and returns the events of each descriptor that is ready."""
        poller = select.poll()
        poller.register(self._wakeup_read_end, select.POLLIN)

        gather_seconds = self._gathering_until - time.monotonic()
        if gather_seconds > 0:
            timeout_ms = 1000 * gather_seconds
        else:
            timeout_ms = None
            for output in self._workers_by_output:
                poller.register(output, select.POLLIN)

        # News is sent only when there is room for it, or each side could be stuck sending to the other.
        launcher_events = select.POLLIN
        if self._news:
            launcher_events |= select.POLLOUT
        poller.register(launcher, launcher_events)
        return dict(poller.poll(timeout_ms))

    def _copy_outputs(self, workers: list[_WorkerProcess]) -> None:
        longest_read = 0
        for worker in workers:
            count = worker.copy_output()
            if count is None:
                del self._workers_by_output[worker.output]
            else:
                longest_read = max(longest_read, count)
        if 0 < longest_read < _SHORT_READ_BYTES:
            self._gathering_until = time.monotonic() + _GATHER_SECONDS

    def _ping(self) -> None:
        self._news.append(("alive",))

    def _spawn(
        self, name: str, task: bytes, marks: range, log: Log | None, open_files: int, with_descriptor: bool
    ) -> None:
        """Forks a process that runs the pickled `task`, with the launcher's limit on `open_files`."""
        descriptors.set_soft_limit(open_files)
        given = [reduction.recv_handle(self._connection)] if with_descriptor else []
        server_pid = os.getpid()
        pipe: tuple[int, ...] = ()
        try:
            pipe = os.pipe()
            pid = os.fork()
        except OSError as error:
            for end in (*pipe, *given):
                os.close(end)
            self._news.append(("refused", name, error.strerror))
            return
        read_end, write_end = pipe
        # The child records itself too, so that it closes its own read end along with those of the others.
        worker = _WorkerProcess(name=name, marks=marks, log=log, output=read_end)
        self._workers_by_output[read_end] = worker
        self._workers_by_pid[pid] = worker
        if pid == 0:
            self._run_as_worker(worker, task, given, write_end, server_pid)
        for end in (write_end, *given):
            os.close(end)
        os.set_blocking(read_end, False)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Both sides do this, so that it holds whichever runs first.
        self._news.append(("started", name, pid))

    def _run_as_worker(
        self, worker: _WorkerProcess, task: bytes, given: list[int], output: int, server_pid: int
    ) -> NoReturn:
        """Turns a new fork into a worker, which prints to `output`, runs the task and exits."""
        status = worker_main.RAISED
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.setpgid(0, 0)
            die_with_parent(server_pid)
            descendants.mark_this_process(worker.marks)
            _prctl(_SET_NAME, worker.name.encode())

            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.register_at_fork(after_in_child=_restore_signals)

            self._connection.close()
            os.close(self._wakeup_read_end)
            os.close(self._wakeup_write_end)
            os.close(output)
            for other in self._workers_by_pid.values():
                os.close(other.output)

            run_task = pickle.loads(task)
            status = run_task(*given)
        except BaseException as error:
            worker_main.log_fatal_error(error)
        finally:
            os._exit(status)

    def _signal(self, name: str, number: int) -> None:
        for pid, worker in self._workers_by_pid.items():
            if worker.name == name:
                os.kill(pid, number)  # This is safe, since the id is not free until it has been reaped.

    def _reap(self) -> None:
        """Reaps every child that has ended, and reports those that were workers."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                worker = self._workers_by_pid.pop(pid, None)
                if worker is None:  # It was an orphan that had been handed to this process.
                    continue
                signal_group(pid, signal.SIGKILL)  # This ends whatever its environments had started.
                descendants.kill(worker.marks)
                worker.copy_output()
                self._workers_by_output.pop(worker.output, None)
                os.close(worker.output)
                status = os.waitstatus_to_exitcode(wait_status)
                self._news.append(("exited", worker.name, status, worker.tail))

    def kill_descendants(self) -> None:
        """Kills every worker and all that it has started, and waits until they have gone."""
        for pid, worker in self._workers_by_pid.items():
            signal_group(pid, signal.SIGKILL)
            descendants.kill(worker.marks)
            worker.copy_output()
        # On Linux, even one that has lost its mark is found, since orphans are handed to this process.
        while remaining := psutil.Process().children(recursive=True):
            for descendant in remaining:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()


def main(descriptor: int, directory: str, preload: list[str]) -> None:
    """Runs the fork server in this process until the launcher goes, and then clears up and exits.

    Args:
        descriptor: This end of the connection to the launcher.
        directory: The directory of the run's sockets, which is removed at the end.
        preload: The modules to import before the first fork.
    """
    _leave_signals_to_the_launcher()
    _prctl(_SET_CHILD_SUBREAPER, 1)
    _prctl(_SET_NAME, _PROCESS_NAME)
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)  # A fork server that is paused must still clear up.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.set_inheritable(descriptor, False)
    fork_server = ForkServer(Connection(descriptor))
    try:
        for module in preload:
            importlib.import_module(module)
        gc.freeze()  # Otherwise each child's first garbage collection would copy every page.
        gc.enable()
        fork_server.serve()
    finally:
        fork_server.kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)
