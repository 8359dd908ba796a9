"""Keeps attached hosts' copies of the weights, a league's buffers and the config's changes up to date."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import zmq

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews, collector_buffers, collector_parts
from repertory.actors.protocol import wire
from repertory.actors.protocol.link import Weights
from repertory.actors.remote.head.attached_hosts import AttachedHost
from repertory.actors.runtime.system.versioned_buffer import VersionedBuffer

# A version is sent in pieces of this size. Each connection holds an encrypted copy of the frame that it is
# sending, and its host hears nothing until that has come, so whole weights would not do for many hosts.
PIECE_BYTES = 1 << 16
# While weights are on their way to many hosts, every version that has been queued is kept. So a newer one is
# not read before the last could have gone to them all at this rate, which is several times any real one.
_BYTES_PER_SECOND = 8e9
_NO_VERSION = -1


@dataclass
class _Copy:
    """The version of one buffer that was last read, in the frames that carry it to every host."""

    buffer: VersionedBuffer
    size: int
    parts: tuple[slice, ...]
    is_weights: bool
    version: int = _NO_VERSION
    read_at: float = -math.inf
    sent_bytes: int = 0
    frames: list[zmq.Frame] = field(default_factory=list)


class BufferCopies:
    """Copies of the versioned buffers that collectors follow, each encoded once for all hosts.

    Attributes:
        most_frames: A bound on the frames that bring one host up to date.
    """

    def __init__(self, plan: Plan, shared: SharedViews) -> None:
        pairs = zip(collector_buffers(plan).items(), collector_parts(plan), strict=True)
        self._copies = [
            _Copy(shared.buffer(kind, name), size, parts, kind == "weights")
            for ((kind, name), size), parts in pairs
        ]
        self._scratch = np.zeros(max(copy.size for copy in self._copies), np.uint8)
        self._limits_age = any(policy.table.settings.max_staleness is not None for policy in plan.policies)
        self.most_frames = sum(copy.size // PIECE_BYTES + 1 for copy in self._copies)

    def updates_for(self, host: AttachedHost, hosts: int) -> list[zmq.Frame]:
        """Returns the frames that bring one of so many hosts up to date, and counts them as sent.

        Call it for each grant. If the age of steps is limited or the config has changed, a host is brought up
        to date at once. Otherwise that happens once in as many grants as it has groups, which is once for
        each fragment of a group.
        """
        host.grants_since_weights += 1
        changes = len(self._copies) - 1
        config_changed = self._copies[changes].buffer.version > host.sent_versions.get(changes, _NO_VERSION)
        may_wait = host.sent_versions and not (self._limits_age or config_changed)
        if may_wait and host.grants_since_weights < len(host.channels):
            return []
        host.grants_since_weights = 0
        frames: list[zmq.Frame] = []
        # The buffers are read backwards and sent forwards, so that a league's shares never name a snapshot
        # that the host lacks.
        for index, copy in reversed(list(enumerate(self._copies))):
            if copy.is_weights and host.shard:  # Its own learner publishes them.
                continue
            rest = (
                hosts * copy.sent_bytes / _BYTES_PER_SECOND if copy.is_weights and not self._limits_age else 0
            )
            if copy.buffer.version > copy.version and time.monotonic() >= copy.read_at + rest:
                self._read(index, copy)
            if copy.version > host.sent_versions.get(index, _NO_VERSION):
                host.sent_versions[index] = copy.version
                frames = copy.frames + frames
        return frames

    def _read(self, index: int, copy: _Copy) -> None:
        contents = self._scratch[: copy.size]
        copy.version, copy.read_at = copy.buffer.read(contents, parts=copy.parts), time.monotonic()
        data = b"".join(contents[part].data for part in copy.parts)
        copy.sent_bytes = len(data)
        pieces = (
            Weights(index, copy.version, data[start : start + PIECE_BYTES], start + PIECE_BYTES >= len(data))
            for start in range(0, max(len(data), 1), PIECE_BYTES)
        )
        copy.frames = [zmq.Frame(wire.encode(piece), copy=True) for piece in pieces]
