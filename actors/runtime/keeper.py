"""The process that forks a run's workers, reaps them, and clears up when the launcher is gone.

It has imported what workers share, so a start or a restart takes milliseconds. It runs no users'
code and no thread, so forking it is safe. It learns of the launcher's death, by any signal, as the
end of its connection.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_LAUNCHERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _prctl(option: int, value: int | bytes) -> None:
    if call := getattr(ctypes.CDLL(None), "prctl", None):  # only Linux has it
        call(option, value, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took hold
        os._exit(1)


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _leave_signals_to_the_launcher() -> None:
    """With a handler, since an ignored signal would stay ignored in an environment's own children."""
    for number in _LAUNCHERS_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _LAUNCHERS_SIGNALS)


def _restore_signals() -> None:
    for number in _LAUNCHERS_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class _Keeper:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._children: dict[int, str] = {}
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready, _, _ = select.select([self._connection.fileno(), self._wake], [], [])
                if self._wake in ready:
                    os.read(self._wake, 256)
                    self._reap()
                if self._connection.fileno() in ready:
                    verb, name, *arguments = self._connection.recv()
                    (self._spawn if verb == "spawn" else self._signal)(name, *arguments)

    def _spawn(self, name: str, task: bytes, log: str) -> None:
        keeper = os.getpid()
        if (pid := os.fork()) == 0:
            self._become(name, task, log, keeper)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
        self._children[pid] = name
        self._connection.send(("started", name, pid))

    def _become(self, name: str, task: bytes, log: str, keeper: int) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            die_with_parent(keeper)
            _prctl(_SET_NAME, name.encode())
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.register_at_fork(after_in_child=_restore_signals)
            self._connection.close()
            os.close(self._wake)
            os.close(self._waker)
            with contextlib.suppress(OSError), open(log, "ab") as file:  # noqa: PTH123
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            status = pickle.loads(task)()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _signal(self, name: str, number: int) -> None:
        for pid, child in self._children.items():
            if child == name:
                os.kill(pid, number)  # safe: the id is not free until it has been reaped

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if name := self._children.pop(ended[0], None):
                    signal_group(ended[0], signal.SIGKILL)  # whatever its environments had started
                    self._connection.send(("exited", name, os.waitstatus_to_exitcode(ended[1])))

    def kill_descendants(self) -> None:
        for pid in self._children:
            signal_group(pid, signal.SIGKILL)
        # Those that left their group are still found, since orphans are handed to this process.
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()


def main(descriptor: int, directory: str, preload: list[str]) -> None:
    _leave_signals_to_the_launcher()
    _prctl(_SET_CHILD_SUBREAPER, 1)
    _prctl(_SET_NAME, b"keeper")
    keeper = _Keeper(Connection(descriptor))
    try:
        for module in preload:
            importlib.import_module(module)
        gc.freeze()  # or each child's first collection would copy every page
        keeper.serve()
    finally:
        keeper.kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)
