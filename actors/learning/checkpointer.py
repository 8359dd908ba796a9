"""Decides when the learner's checkpoints are written, and writes them without holding up training."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import Counters
from repertory.actors.protocol.messages import CheckpointSaved, Rescued, SaveReplay, Written
from repertory.actors.run_directory.claim import GoneError, rescue
from repertory.actors.run_directory.directory import RunDirectory
from repertory.actors.runtime.actor import JobDone, Port
from repertory.actors.runtime.messages import SUPERVISOR, Address
from repertory.core.checkpoints.file_format import Checkpoint, CheckpointFolder
from repertory.core.config import yaml_text

_REMOVAL_CHECK_SECONDS = 0.5


def next_multiple(count: int, every: int | None) -> float:
    """Returns the first multiple of `every` above `count`, or infinity if `every` is not set."""
    return (count // every + 1) * every if every else math.inf


class Checkpointer:
    """Writes a run's checkpoints: the periodic ones, those that are asked for, `best`, and the final one.

    All but the final one are written off the learner's thread. Which weights deserve to be `best` is
    for `EvaluationScheduler` to say.

    Args:
        peers: The learner's peers by name, which the learner keeps up to date.
        capture: Returns a checkpoint of the run as it stands.
        notify: Tells the user something.
        on_removed: Is called when `latest` is found to have been removed, since `best` may have gone too.

    Attributes:
        best_score: The score of `best`, or None if there is no `best` for this task.
    """

    def __init__(
        self,
        port: Port,
        plan: Plan,
        live: LiveConfig,
        counters: Counters,
        *,
        peers: Mapping[str, Address],
        capture: Callable[[], Checkpoint],
        notify: Callable[[str], None],
        on_removed: Callable[[], None],
    ) -> None:
        self._port = port
        self._plan = plan
        self._live = live
        self._settings = plan.config.checkpoint
        self._counters = counters
        self._peers = peers
        self._capture = capture
        self._notify = notify
        self._on_removed = on_removed
        self._writes_under_way = 0
        self._unsaved_best: Checkpoint | None = None  # to be tried again at the end
        self._has_latest = False  # `latest` is on disk, as far as is known
        self.best_score: float | None = None
        with contextlib.suppress(OSError):
            self._folder.remove_partial()
            self.best_score = self._folder.best_score(live.resolved)
            self._has_latest = self._folder.latest.exists()
        port.every(_REMOVAL_CHECK_SECONDS, self._replace_if_removed)
        self._schedule()

    @property
    def _folder(self) -> CheckpointFolder:
        """The run's checkpoints, which are found anew each time because the run directory may be moved."""
        return CheckpointFolder(self._plan.current_run_dir())

    def _schedule(self) -> None:
        """Sets the time and the counts at which the next periodic checkpoint is due."""
        self._due_time = time.monotonic() + (self._settings.every_seconds or math.inf)
        self._due_env_steps = next_multiple(self._counters.env_steps, self._settings.every_steps)
        self._due_updates = next_multiple(self._counters.updates, self._settings.every_updates)

    def save_if_due(self) -> None:
        """Saves a checkpoint and has replay saved too, if one is due and no other is being written."""
        due = (
            time.monotonic() >= self._due_time
            or self._counters.env_steps >= self._due_env_steps
            or self._counters.updates >= self._due_updates
        )
        if due and not self._writes_under_way:
            self.save()
            self._ask_replay_to_save()

    def save(self) -> None:
        """Saves a checkpoint, and counts the time until the next from here. The user is told of a failure."""

        def done(error: BaseException | None) -> None:
            # If the run directory has gone, the run is about to stop and say so.
            if error and not isinstance(error, GoneError):
                fallback = ", and the one before it stands" if self._has_latest else ""
                self._notify(f"a checkpoint could not be saved{fallback}: {error}")

        self._schedule()
        self._add(done)

    def save_on_request(self, *, silently: bool) -> None:
        """Saves a checkpoint for the supervisor, tells it the outcome, and has replay saved too."""

        def done(error: BaseException | None) -> None:
            self._port.send(SUPERVISOR, CheckpointSaved(str(error) if error else None))

        self._add(done, silently=silently)
        self._ask_replay_to_save()

    def save_best(self, checkpoint: Checkpoint, then: Callable[[bool], None]) -> None:
        """Makes a scored checkpoint `best`, and then tells `then` whether it could be saved."""

        def replace() -> Path:
            self._folder.replace_best(checkpoint, beaten=self.best_score is not None)
            return self._folder.best

        def done(error: BaseException | None) -> None:
            if error:
                self._notify(f"the best checkpoint could not be saved: {error}")
                self._unsaved_best = checkpoint
            else:
                self.best_score = checkpoint.score
                self._unsaved_best = None
            then(not error)

        self._write(checkpoint, replace, done)

    def start_afresh(self) -> None:
        """Forgets the score of `best`, since later scores are of another task."""
        self.best_score = None
        self._unsaved_best = None

    def save_final(self) -> bool:
        """Saves the last checkpoint, and waits until it is written.

        Returns:
            Whether the run directory took it. If not, it has been saved in a new run directory.
        """
        plan = self._plan
        checkpoint = self._capture()

        def save_in(folder: CheckpointFolder) -> Path:
            path = folder.add(checkpoint, self._settings.keep)
            if self._unsaved_best:
                folder.replace_best(self._unsaved_best, beaten=self.best_score is not None)
            return path

        def fill_new_run_dir(run_dir: Path) -> None:
            RunDirectory(run_dir).write_config(yaml_text.dump(checkpoint.config))
            save_in(CheckpointFolder(run_dir))

        self._port.wait_for_jobs()
        try:
            saved = save_in(self._folder)
        except OSError as error:
            gone = isinstance(error, GoneError)
            cause = str(error) if gone else f"cannot write to {plan.run_dir} ({error})"
            new_run_dir = rescue(plan.run_dir, fill_new_run_dir)
            self._port.send(SUPERVISOR, Rescued(cause, os.fsencode(new_run_dir)))
            return False
        self._port.send(SUPERVISOR, Written(saved.name, checkpoint.env_steps))
        return True

    def _replace_if_removed(self) -> None:
        """Saves a new checkpoint at once if someone has removed `latest`."""
        with contextlib.suppress(OSError):
            if self._has_latest and not self._writes_under_way and not self._folder.latest.exists():
                self._notify(f"{self._folder.latest} was removed; a new checkpoint is being saved")
                self.best_score = self._folder.best_score(self._live.resolved)
                self._has_latest = False
                self._on_removed()
                self.save()
                self._ask_replay_to_save()

    def _ask_replay_to_save(self) -> None:
        if replay := self._peers.get("replay"):
            self._port.send(replay, SaveReplay())

    def _add(self, then: JobDone, *, silently: bool = False) -> None:
        """Writes the run as it stands as a numbered checkpoint, which becomes `latest`."""
        checkpoint = self._capture()

        def add() -> Path | None:
            path = self._folder.add(checkpoint, self._settings.keep)
            self._has_latest = True
            return None if silently else path

        self._write(checkpoint, add, then)

    def _write(self, checkpoint: Checkpoint, job: Callable[[], Path | None], then: JobDone) -> None:
        """Runs the job that writes a checkpoint off the learner's thread, and gives `then` any error.

        The supervisor is told of the path that the job returns.
        """
        written: list[Path | None] = []

        def done(error: BaseException | None) -> None:
            self._writes_under_way -= 1
            for path in filter(None, written):
                self._port.send(SUPERVISOR, Written(path.name, checkpoint.env_steps))
            then(error)

        self._writes_under_way += 1
        self._port.offload(lambda: written.append(job()), done)
