"""A run's config as it stands now, with what `Run` and the curriculum have changed since the launch."""

import json
from typing import Any

import numpy as np

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import CHANGES_BYTES, SharedViews
from repertory.core.config.changes import Changes, with_changes
from repertory.core.errors import ConfigError


class LiveConfig:
    """One actor's view of the live config.

    The supervisor publishes all the changes so far in a versioned buffer, which the gateway passes on like
    weights. So an actor that starts late, restarts or attaches learns them just as a running one does.

    Attributes:
        config: The config with the changes that this view has taken up.
        changes: Those changes.
    """

    def __init__(self, plan: Plan, shared: SharedViews) -> None:
        self._launched = plan.config
        self._buffer = shared.buffer("changes")
        self._version = -1
        self._resolved: dict[str, Any] | None = None
        self.config = plan.config
        self.changes: Changes = {}
        self.refresh()

    @property
    def resolved(self) -> dict[str, Any]:
        """Every setting as plain data, as the run's `config.yaml` holds it."""
        self._resolved = self._resolved or self.config.resolved()
        return self._resolved

    def refresh(self) -> bool:
        """Takes up any new changes, and returns whether there were any."""
        if self._buffer.version <= self._version:
            return False
        text = np.empty(CHANGES_BYTES, np.uint8)
        self._version = self._buffer.read(text)
        self._adopt(json.loads(text.tobytes()))
        return True

    def publish(self, changes: Changes) -> None:
        """Adds some changes, for all actors to take up. Only the supervisor may call it.

        Raises:
            ConfigError: The changes so far would not fit in the buffer.
        """
        changes = self.changes | changes
        text = json.dumps(changes).encode().ljust(CHANGES_BYTES)
        if len(text) > CHANGES_BYTES:
            raise ConfigError(
                f"a run keeps at most {CHANGES_BYTES >> 10} KiB of changed settings and calls, which"
                " it repeats"
                " for environments that start later; pass the path of a file in place of much data"
            )
        self._adopt(changes)
        self._version += 1
        self._buffer.publish(self._version, np.frombuffer(text, np.uint8))

    def _adopt(self, changes: Changes) -> None:
        self.config = with_changes(self._launched, changes)
        self.changes = changes
        self._resolved = None
