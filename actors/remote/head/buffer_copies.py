"""Keeps attached hosts' copies of the weights, a league's buffers and the config's changes up to date."""

import numpy as np

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews, collector_buffers, collector_parts
from repertory.actors.protocol import wire
from repertory.actors.protocol.link import Weights
from repertory.actors.remote.head.attached_hosts import AttachedHost

_NO_VERSION = -1


class BufferCopies:
    """Copies of the versioned buffers that collectors follow, each encoded once for all hosts."""

    def __init__(self, plan: Plan, shared: SharedViews) -> None:
        sizes = collector_buffers(plan)
        self._buffers = [shared.buffer(kind, name) for kind, name in sizes]
        self._sizes = list(sizes.values())
        self._parts = collector_parts(plan)
        # A shard's own learner publishes its weights, whose buffers are the first.
        self._first_for_shards = sum(kind == "weights" for kind, _ in sizes)
        self._scratch = np.zeros(max(self._sizes, default=0), np.uint8)
        # For each buffer, the version that was last read, and the frame that carries it.
        self._versions = [_NO_VERSION] * len(sizes)
        self._frames = [b""] * len(sizes)
        self._limits_age = any(policy.table.settings.max_staleness is not None for policy in plan.policies)

    def updates_for(self, host: AttachedHost) -> list[bytes]:
        """Returns the frames that bring a host up to date, and counts them as sent. Call it for each grant.

        If the age of steps is limited or the config has changed, a host is brought up to date at once.
        Otherwise that happens once in as many grants as it has groups, which is once for each fragment of a
        group.
        """
        host.grants_since_weights += 1
        changes = len(self._buffers) - 1
        config_changed = self._buffers[changes].version > host.sent_versions.get(changes, _NO_VERSION)
        may_wait = host.sent_versions and not (self._limits_age or config_changed)
        if may_wait and host.grants_since_weights < len(host.channels):
            return []
        host.grants_since_weights = 0
        frames = []
        # The buffers are read backwards and sent forwards, so that a league's shares never name a snapshot
        # that the host lacks.
        for index in reversed(range(self._first_for_shards if host.shard else 0, len(self._buffers))):
            if self._buffers[index].version > self._versions[index]:
                data = self._scratch[: self._sizes[index]]
                version = self._buffers[index].read(data, parts=self._parts[index])
                sent = b"".join(data[part].data for part in self._parts[index])
                self._versions[index] = version
                self._frames[index] = wire.encode(Weights(index, version, sent))
            if self._versions[index] > host.sent_versions.get(index, _NO_VERSION):
                host.sent_versions[index] = self._versions[index]
                frames.append(self._frames[index])
        return frames[::-1]
