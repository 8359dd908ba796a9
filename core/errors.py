"""Errors whose message is all that a user needs, so commands print them without a traceback."""

from typing import NamedTuple


class Concern(NamedTuple):
    """Something about a config that the plan warns of. A `grave` one refuses a new run, but not a resume."""

    key: str  # the dotted setting that it is about
    text: str
    grave: bool = False

    def __str__(self) -> str:
        return self.text if self.text.startswith(self.key) else f"{self.key}: {self.text}"


class UsageError(ValueError):
    """Something that the user gave cannot be used. Exit status 2."""


class ConfigError(UsageError):
    """A bad config. `key` is the dotted setting at fault, by which its file and line are found."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class CheckpointError(UsageError):
    """A checkpoint is missing, damaged, or not one that may be loaded."""


class RunError(RuntimeError):
    """A run failed. Exit status 1."""
