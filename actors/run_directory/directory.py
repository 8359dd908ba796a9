"""Defines the files of a run directory, and the lock that says whether its run is alive."""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from repertory.actors.run_directory.claim import Claim
from repertory.core import files
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.errors import CheckpointError, ConfigError, UsageError

_RUN_OUTPUTS = ("checkpoints", "metrics.jsonl", "summary.json", "status.json")
_RUN_FILES = ("config.yaml", *_RUN_OUTPUTS)
# These keys of an earlier launch's status are still true when the run has just been resumed.
_CARRIED_OVER = ("env_steps", "agent_steps", "updates", "seconds", "best_return", "restarts")
_RECORD_BYTES = 1 << 20  # This much of the end of a file is read to find its last record.
_LOCK_RETRY_SECONDS = 0.02


def default_path(name: str) -> str:
    """Returns the directory for a run that starts now without a `run_dir`, from the name of its config."""
    return f"runs/{name[:50]}-{time.strftime('%Y%m%d-%H%M%S')}"


class RunDirectory:
    """Knows where a run keeps each of its files, and whether the run is alive.

    Making one touches nothing on disk. The `require` methods write nothing either: they raise an error for
    the user if the directory is not fit for a launch.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self.path = files.absolute(path)
        except ValueError as error:
            raise ConfigError(f"the run directory {os.fspath(path)!r:.80} {error}", "run_dir") from None
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.status = self.path / "status.json"
        self.metrics = self.path / "metrics.jsonl"
        self.key = self.path / "cluster.key"
        self.logs = self.path / "logs"
        self.videos = self.path / "videos"
        self.profile = self.path / "profile"
        # The request to stop is a file, so that it works from any host that sees the directory.
        self.stop_request = self.path / "stop"
        self.checkpoints = CheckpointFolder(self.path)
        self._lock = self.path / "run.lock"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        """Returns the directory at `path`, and raises `UsageError` if it holds no run."""
        directory = cls(path)
        if not directory.holds_run:
            raise UsageError(f"{path} is not a run directory")
        return directory

    @classmethod
    def fresh(cls, name: str) -> "RunDirectory":
        """Creates a directory at the default path, with a number added if another run has taken that."""
        stem = default_path(name)
        for attempt in itertools.count(1):
            directory = cls(stem if attempt == 1 else f"{stem}-{attempt}")
            with contextlib.suppress(FileExistsError), directory._explaining_write_errors():
                directory.path.parent.mkdir(exist_ok=True)
                directory.path.mkdir()
                break
        return directory

    @property
    def holds_run(self) -> bool:
        """Whether it has a config, and something else that a run writes."""
        return self.config.is_file() and any((self.path / name).exists() for name in _RUN_OUTPUTS)

    # Checks before a launch.

    def require_writable(self) -> None:
        """Requires that the directory can be written to, once it has been made."""
        with self._explaining_write_errors():
            files.require_writable(self.path)

    def require_idle(self) -> None:
        """Requires that the directory is writable, and that no live run is using it."""
        self.require_writable()
        if self.alive:
            raise ConfigError(f"{self.path} is in use by a run that is still going", "run_dir")

    def require_empty(self) -> None:
        """Requires that the directory holds none of a run's files. It may hold others."""
        for name in _RUN_FILES:
            if (self.path / name).exists():
                raise ConfigError(
                    f"{self.path} already holds {name}; choose another run_dir, or --resume that run",
                    "run_dir",
                )

    def require_unused(self) -> None:
        """Requires that a new run can start here."""
        self.require_idle()
        self.require_empty()

    def require_resumable(self) -> None:
        """Requires that the run here can be resumed.

        A run without a checkpoint may start over, but only if that loses no training.
        """
        self.require_idle()
        if self.checkpoints.resumable():
            return
        reached = self.reached()
        if reached["updates"]:
            raise CheckpointError(
                f"{self.checkpoints.path} holds no checkpoint, though the run had trained for"
                f" {reached['env_steps']:,} env steps; put one back as {self.checkpoints.latest}, or launch"
                f" {self.config} to start a new run"
            )

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        """Turns an `OSError` into a `ConfigError`, unless it only says that the directory exists."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                raise
            raise ConfigError(f"cannot write to {self.path}: {error.strerror}", "run_dir") from None

    # The lock.

    @contextlib.contextmanager
    def locked(self) -> Iterator[Claim]:
        """Makes the directory if need be, and holds its lock for the length of a launch.

        The system drops the lock when its holder dies, however it dies.

        Raises:
            UsageError: A live run holds the lock.
        """
        with self._explaining_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.open("ab")
        with file:
            self._acquire_lock(file)
            os.utime(self._lock)  # A status that was written before this moment is an earlier launch's.
            yield Claim.of(self._lock, file.fileno())

    def _acquire_lock(self, file: BinaryIO) -> None:
        for tries in itertools.count():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                # Whoever asks `alive` holds the lock for an instant, so it is worth waiting for those.
                most_tries = 10 if self.alive else 500
                if tries >= most_tries:
                    raise UsageError(f"{self.path} is in use by a run that is still going") from None
                time.sleep(_LOCK_RETRY_SECONDS)

    @property
    def alive(self) -> bool:
        """Whether a launcher holds the lock."""
        try:
            with self._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    # Writing and reading.

    def begin(self, config_text: str, *, profile: bool = False, url: str | None = None) -> None:
        """Makes a launch's folders, removes the marks of an earlier launch's end, and writes the config.

        An external run also gets a file with the `url` at which its clients reach it.
        """
        with self._explaining_write_errors():
            if profile:
                self.profile.mkdir(exist_ok=True)
            self.logs.mkdir(exist_ok=True)
            self.checkpoints.path.mkdir(exist_ok=True)
            self.stop_request.unlink(missing_ok=True)
            self.summary.unlink(missing_ok=True)
            self.write_config(config_text)
            if url:
                with files.replacing(self.path / "url") as file:
                    file.write(url.encode())

    def write_config(self, text: str) -> None:
        """Replaces `config.yaml` in one step."""
        with files.replacing(self.config) as file:
            file.write(text.encode())

    def read_config(self) -> dict[str, Any]:
        """Returns `config.yaml` as plain values, without checking them as settings."""
        from repertory.core.config import yaml_text

        config: dict[str, Any] = yaml_text.read(self.config, str(self.config))[0]
        return config

    def read_status(self) -> dict[str, Any]:
        """Returns the last status written, corrected if its writer has since been killed or replaced."""
        alive = self.alive  # This is asked first, since a run that ends in between writes its last status.
        status = _initial_status()
        with contextlib.suppress(OSError, ValueError):
            from_earlier_launch = alive and self.status.stat().st_mtime_ns < self._lock.stat().st_mtime_ns
            written = json.loads(self.status.read_bytes())
            if from_earlier_launch:
                written = {key: written[key] for key in _CARRIED_OVER if key in written}
            status |= written
        if status["status"] == "running" and not alive:
            status["status"] = "crashed"
            status["hosts"] = []
            status["actors"] = as_stopped(status["actors"])
        return status

    def reached(self) -> dict[str, int]:
        """Returns the highest `env_steps` and `updates` that the last launch left any record of."""
        status = files.tail(self.status, _RECORD_BYTES)
        summary = files.tail(self.summary, _RECORD_BYTES)
        # Two rows are read, since the very last may have been cut short.
        last_rows = files.tail(self.metrics, _RECORD_BYTES).splitlines()[-2:]
        reached = {"env_steps": 0, "updates": 0}
        for text in (status, summary, *last_rows):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(text)
                reached = {name: max(count, int(record[name])) for name, count in reached.items()}
        return reached


def _initial_status() -> dict[str, Any]:
    """Returns the status of a run that has not yet written one."""
    return {
        "status": "running",
        "env_steps": 0,
        "agent_steps": 0,
        "updates": 0,
        "seconds": 0.0,
        "env_steps_per_second": 0.0,
        "best_return": None,
        "restarts": 0,
        "actors": [],
        "listen": None,
        "hosts": [],
        "league": None,
    }


def as_stopped(actors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the actors of a status as they are shown once the run has ended."""
    return [actor | {"state": "stopped", "waiting_on": None} for actor in actors]


def write_json(path: Path, data: Mapping[str, Any], *, durable: bool = False) -> None:
    """Replaces a JSON file in one step, so that no reader sees half of it. `durable` syncs it to disk."""
    with files.replacing(path, durable=durable) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")
