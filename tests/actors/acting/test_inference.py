"""When inference runs a batch, and for which collectors."""

import numpy as np
import pytest

from repertory.actors.acting.inference import Inference, ServedPolicy
from repertory.actors.planning.shared_layout import InferenceSlot
from repertory.actors.protocol.channel import Infer, Outputs
from repertory.actors.runtime.actor import Port, Timers
from repertory.actors.runtime.messages import SUPERVISOR, Address, Joined, Left

COLLECTORS = [Address(f"collector-{index}", 0) for index in range(3)]


class Bench(Port):
    """The inference actor's surroundings: a clock to turn by hand, and a network that doubles its input."""

    forget = offload = wait_for_jobs = lambda *_: None

    def __init__(self, wait):
        self.now, self.sent, self.batches = 0, [], []
        super().__init__(Address("inference", 0), Timers(lambda: self.now), Timers(lambda: 0))
        self.inference_slots = InferenceSlot({"x": np.arange(6.0)}, {"y": np.zeros(6)})
        self.actor = Inference(self, lambda: [ServedPolicy(self, "double", self.inference_slots, 2)], wait)
        self.actor.start()
        for collector in COLLECTORS:
            self.tell(SUPERVISOR, Joined(collector))

    def send(self, to, message):
        self.sent.append((to, message))

    def refresh(self):
        return 7

    def network(self, function, observation):
        self.batches.append(observation["x"].tolist())
        return {"y": 2 * observation["x"]}

    def tell(self, sender, message):
        self.actor.receive(sender, message)
        self.wait(0)

    def ask(self, *channels, last=False):
        for channel in channels:
            self.tell(COLLECTORS[channel], Infer(channel, last))

    def wait(self, seconds):
        self.now += seconds
        self.timers.fire()
        if self.actor.runnable:
            self.actor.work()


@pytest.fixture
def bench():
    """All three collectors are at work."""
    bench = Bench(wait=1)
    bench.ask(0, 1, 2)
    bench.wait(1)
    bench.batches.clear()
    bench.sent.clear()
    bench.inference_slots.outputs["y"][:] = 0
    return bench


def test_a_batch_runs_when_every_collector_has_asked(bench):
    bench.ask(2, 0)
    assert not bench.batches
    bench.ask(1)
    assert bench.batches == [[0, 1, 2, 3, 4, 5]]
    assert sorted(bench.sent) == [(COLLECTORS[channel], Outputs(channel, [7])) for channel in range(3)]


def test_a_slow_collector_delays_the_others_only_until_the_deadline(bench):
    bench.ask(0, 2)
    assert bench.timers.next_due == bench.now + 1
    bench.wait(1)
    assert bench.inference_slots.outputs["y"].tolist() == [0, 2, 0, 0, 8, 10]


def test_nobody_waits_for_a_collector_that_has_finished_or_died(bench):
    bench.ask(0, last=True)
    bench.ask(1, 2, 1)
    bench.tell(SUPERVISOR, Left(COLLECTORS[2]))
    assert bench.batches == [[0, 1, 2, 3, 4, 5], [2, 3]]
