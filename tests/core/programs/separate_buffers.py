"""A pytest plugin for `make sanitize`. It gives every temporary an allocation of exactly its own size."""

import numpy as np
import pytest

from repertory.core.programs import schedule


@pytest.fixture(autouse=True)
def _separate_buffers(request, monkeypatch):
    def plan_memory(buffers, lasting, main, forks):
        for number, buffer in enumerate(buffers):
            if buffer.temporary:
                buffers[number] = buffer._replace(data=np.full(buffer.nbytes, 0xFF, np.uint8))
            elif buffer.constant:
                buffers[number] = buffer._replace(data=buffer.data.copy())
        return {}, 0

    if "memory" not in request.node.name:  # Those tests are of the arena itself.
        monkeypatch.setattr(schedule, "plan_memory", plan_memory)
