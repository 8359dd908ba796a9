"""Defines what runs on a Ray node: the head, a shard, or a Ray group of collectors.

A job is an ordinary process that knows nothing of Ray. It has a connection to the `JobActor` that started it,
on which it sends `Begun` and `Ended` for the launcher, and receives the numbers of signals.
"""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from repertory.actors.planning.plan import Plan
from repertory.actors.session.attachment import Attachment, request_offer
from repertory.actors.session.head_context import HeadContext
from repertory.actors.session.session import Result, Session
from repertory.core.config.load import LoadedConfig
from repertory.core.errors import RunError, UsageError
from repertory.core.settings.endpoint import Endpoint

_FIRST_ANSWER_SECONDS = 120  # A Ray group is started while the head's actors are still starting.
_PATIENCE_SECONDS = 600  # how long a Ray group waits for a head that it has lost


@dataclass(frozen=True)
class Begun:
    """The head tells the launcher that its Ray groups may be started.

    Attributes:
        run_dir: The run directory.
        address: Where other nodes reach the head, or None if it does not listen.
        key: The contents of the key file, which are empty if it does not listen.
        max_attached: For how many attached collectors the head has room.
    """

    run_dir: Path
    address: Endpoint | None
    key: bytes
    max_attached: int


@dataclass(frozen=True)
class Ended:
    """A job tells the launcher how it has ended.

    A job that was killed, or was stopped before it had anything to say, sends none.

    Attributes:
        result: The run's result, if the job is a head that ran one.
        error: What made the job fail, if anything did.
        signalled: Whether a signal stopped the run.
    """

    result: Result | None = None
    error: UsageError | RunError | None = None
    signalled: bool = False


@dataclass(frozen=True)
class JobContext:
    """What a job is given on its node.

    Attributes:
        host: The node's address within the cluster.
        scratch: A folder of the job's own, which is removed when it ends.
        import_paths: The node's copies of the user's folders.
        send: Sends a message to the launcher.
    """

    host: str
    scratch: Path
    import_paths: list[str]
    send: Callable[[Begun], None]


@dataclass(frozen=True)
class HeadJob:
    """The job that runs the session, as its head.

    Attributes:
        loaded: The config, as the launcher loaded it.
        resume: The run directory to resume, if any.
        cpus: How many CPUs the head's plan may count on.
        quiet: Whether to show no progress.
        check: Whether to print the plan and not run it.
        profile: Whether to profile the run.
    """

    loaded: LoadedConfig
    resume: Path | None
    cpus: float
    quiet: bool
    check: bool
    profile: bool

    def __call__(self, context: JobContext) -> Ended | None:
        def send_begun(plan: Plan) -> None:
            address = plan.listen
            if address and address.is_wildcard:
                address = address._replace(host=context.host)
            key = plan.key_file.read_bytes() if address else b""
            context.send(Begun(plan.run_dir, address, key, plan.max_attached))

        head_context = HeadContext(self.loaded, context.host, self.cpus, send_begun)
        session = Session(
            source=self.resume or {},  # A new run needs no source, since `head_context` has its config.
            overrides={},
            resume=bool(self.resume),
            quiet=self.quiet,
            head_context=head_context,
        )
        if self.check:
            session.check()
            return Ended()
        result = session.run(self.profile)
        return Ended(result, signalled=session.signals.received is not None)


@dataclass(frozen=True)
class HostJob:
    """The job of a Ray group or of a shard, which attaches so many `collectors` to the head at `address`.

    A shard has a `learner` too, and plans its threads within its `cpus`.
    """

    address: Endpoint
    key: bytes
    collectors: int | None
    learner: bool
    cpus: float

    def __call__(self, context: JobContext) -> Ended | None:
        key_file = context.scratch / "cluster.key"
        key_file.write_bytes(self.key)
        attachment = Attachment(
            address=self.address,
            key_file=key_file,
            collectors=self.collectors,
            overrides={"import_paths": context.import_paths},
            wait=False,
            patience=_PATIENCE_SECONDS,
            logs=None,
            learner=self.learner,
            cpus=self.cpus,
        )
        with attachment.signals.installed():
            self._wait_for_head(attachment, context.host)
            attachment.run()
        # Without an `Ended`, a Ray group that a signal has stopped counts as lost, and is replaced.
        return None if attachment.signals.received else Ended()

    def _wait_for_head(self, attachment: Attachment, host: str) -> None:
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    request_offer(self.address, attachment.key_file, attachment.signals, stack)
                return
            except RunError:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{host} cannot reach the head at {self.address}; set cluster.listen to a port"
                        " that is open between the nodes"
                    ) from None


def _raise_signals(connection: Connection) -> None:
    """Raises in this process each signal that the `JobActor` sends, and SIGTERM when that has gone."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            os.kill(os.getpid(), connection.recv())
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Runs a job, in the process that a `JobActor` has started for it.

    Its arguments are the descriptor of the connection to that actor, the node's address, and the scratch
    folder, which holds the payload.
    """
    connection = Connection(int(sys.argv[1]))
    host = sys.argv[2]
    scratch = Path(sys.argv[3])
    os.set_inheritable(connection.fileno(), False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block SIGINT, and children inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):  # These hold until the job has handlers of its own.
        signal.signal(number, signal.default_int_handler)

    def send(message: Begun | Ended | None) -> None:
        with contextlib.suppress(OSError):
            connection.send(message)

    try:
        bundle, working_dir, pickled_job = pickle.loads((scratch / "payload").read_bytes())
        threading.Thread(target=_raise_signals, args=(connection,), daemon=True).start()
        import_paths = bundle.unpack(scratch / "modules")
        with contextlib.suppress(OSError):  # On a node that has this folder, relative paths mean the same.
            os.chdir(working_dir)
        job = pickle.loads(pickled_job)  # It may name the user's modules, so they had to be unpacked first.
        ended = job(JobContext(host, scratch, import_paths, send))
        send(ended)
    except (UsageError, RunError) as error:
        send(Ended(error=error))
    except KeyboardInterrupt:
        pass
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
