"""Inference runs the networks for many collectors at once, on a thread of the learner."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from repertory.actors.planning.shared_layout import InferenceSlot, Subscription
from repertory.actors.protocol.channel import Infer, Outputs
from repertory.actors.runtime.actor import Port, handles
from repertory.actors.runtime.messages import Address
from repertory.actors.runtime.worker import Worker


class ServedPolicy(NamedTuple):
    """One policy that inference runs."""

    model: Subscription
    function: Hashable  # which of the network's functions to run
    inference_slots: InferenceSlot  # those of all channels, end to end
    lanes: int  # the rows of each channel


class Inference(Worker):
    """The actor that gathers collectors' observations into batches, and runs the networks on them.

    A batch runs once every collector that is at work has asked, or `wait` seconds after the first did.
    Nothing of a request outlives its answer, so after a restart a collector simply asks again.

    Args:
        load: Builds the policies that are to be served. It is called when the actor starts.
        wait: The most seconds that a request waits for others. If it is None, nothing is batched.
    """

    watches = ("collector", "gateway")
    activity = "inference"

    def __init__(self, port: Port, load: Callable[[], Sequence[ServedPolicy]], wait: float | None) -> None:
        super().__init__(port)
        self._load = load
        self._wait = wait
        self._requests: dict[int, Address] = {}  # who has asked in this batch, by channel
        self._expected: dict[int, Address] = {}  # who will ask again, by channel
        self._missing: set[Address] = set()  # those of the expected who have yet to ask in this batch
        self._deadline = 0.0  # of this batch
        self._timer_set = False

    def prepare(self) -> None:
        self._served = self._load()

    def left(self, peer: Address) -> None:
        self._missing.discard(peer)
        self._requests = {channel: owner for channel, owner in self._requests.items() if owner != peer}
        self._expected = {channel: owner for channel, owner in self._expected.items() if owner != peer}

    @handles(Infer)
    def _on_infer(self, sender: Address, request: Infer) -> None:
        if not self._requests:
            self._deadline = self.port.timers.clock() + (self._wait or 0)
        self._requests[request.channel] = sender
        self._missing.discard(sender)
        if request.last:
            self._expected.pop(request.channel, None)
        else:
            self._expected[request.channel] = sender
        if self._wait is None:
            self.work()
        elif self._missing and not self._timer_set:
            self._wake_at_deadline()

    def _wake_at_deadline(self) -> None:
        """Sets a timer that wakes the driver at the deadline of the batch that is waiting, if there is one.

        Only one timer is set at a time, however many batches fill before it fires.
        """
        seconds_left = self._deadline - self.port.timers.clock()
        self._timer_set = bool(self._requests) and seconds_left > 0
        if self._timer_set:
            self.port.timers.after(seconds_left, self._wake_at_deadline)

    @property
    def runnable(self) -> bool:
        if not self._requests:
            return False
        return not self._missing or self.port.timers.clock() >= self._deadline

    @property
    def waiting_on(self) -> str | None:
        return None if self.runnable else "collectors for observations"

    def work(self) -> None:
        requests = self._requests
        self._requests = {}
        self._missing = set(self._expected.values())
        channels = sorted(requests)
        versions = [self._run(served, channels) for served in self._served]
        for channel, owner in requests.items():
            self.port.send(owner, Outputs(channel, versions))
        self.measure("inference/batch", len(channels) * sum(served.lanes for served in self._served))
        self.has_worked = True

    def _run(self, served: ServedPolicy, channels: list[int]) -> int:
        """Runs one policy's network for these channels, which are sorted. Returns the weights' version."""
        model, function, slots, lanes = served
        rows: slice | np.ndarray
        if channels[-1] - channels[0] < len(channels):  # they are neighbours, so a slice saves a copy
            rows = slice(channels[0] * lanes, (channels[-1] + 1) * lanes)
        else:
            first_rows = np.multiply(channels, lanes)
            rows = np.add.outer(first_rows, np.arange(lanes)).ravel()
        version = model.refresh()
        inputs = {name: column[rows] for name, column in slots.observation.items()}
        for name, output in model.network(function, inputs).items():
            slots.outputs[name][rows] = output
        return version
