"""Runs a session on a thread of its own, so that the caller's thread is free to control it."""

import atexit
import threading
from concurrent import futures
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.session.controlled_supervisor import Control, Request
from repertory.actors.session.session import Result, Session
from repertory.core.errors import RunError


class BackgroundSession:
    """Starts a session that `control` steers, and returns once its actors are ready.

    The run's global state is in place only while the caller waits here, so the caller never meets it.
    """

    def __init__(self, session: Session, control: Control, caller: CallerState) -> None:
        self._session = session
        self._control = control
        self._caller = caller
        self._serial = session.config.cluster.mode == "serial"
        self._ended: futures.Future[Result] = futures.Future()
        with caller.protected(computing=self._serial):
            threading.Thread(target=self._run, name="repertory", daemon=True).start()
            atexit.register(self.end)
            self._send_and_wait(Request("start"))

    def _run(self) -> None:
        try:
            self._ended.set_result(self._session.run())
        except BaseException as error:
            self._ended.set_exception(error)

    def ask(self, request: Request) -> Any:
        """Has the supervisor serve a request. Returns its answer, or None if the run ends first."""
        with self._caller.protected(computing=self._serial):
            return self._send_and_wait(request)

    def _send_and_wait(self, request: Request) -> Any:
        self._control.requests.put(request)
        try:
            futures.wait([request.answer, self._ended], return_when=futures.FIRST_COMPLETED)
        except KeyboardInterrupt:
            if request.verb in ("train", "wait"):  # Training pauses, so that the caller can go on from here.
                request.interrupted.set()
                futures.wait([request.answer, self._ended], return_when=futures.FIRST_COMPLETED)
            raise
        if request.answer.done():
            return request.answer.result()
        self.result()  # This raises if the run has failed.
        return None

    def end(self) -> None:
        """Asks the run to stop, and waits until it has."""
        with self._caller.protected(computing=self._serial):
            self._session.stop_requested = True
            futures.wait([self._ended])
        atexit.unregister(self.end)

    def result(self) -> Result:
        """Waits for the run's end, and returns how it ended. Raises `RunError` if it failed."""
        result = self._ended.result()
        if result.error:
            raise RunError(result.error)
        return result
