"""A shard's replay, with the test in the parts of its relay, its learner and its collector."""

import dataclasses
import time

import numpy as np

from repertory.actors.learning.shard_replay import ShardReplay
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.shared_layout import SharedViews, regions
from repertory.actors.protocol.channel import ChannelOpened, Fragment, Grant
from repertory.actors.protocol.link import Admit
from repertory.actors.protocol.training import Batch, CatchUp, DrawBatch, Holding, Ready, Trained
from repertory.actors.runtime.actor import Port, Timers
from repertory.actors.runtime.messages import SUPERVISOR, Address, Joined, Left
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.config.load import load_config
from repertory.native import CUT, STEP

RELAY, LEARNER, COLLECTOR = Address("relay", 0), Address("learner", 0), Address("collector-0", 0)
CONFIG = {
    "env": {"id": "CartPole-v1"},
    "policy": {"algorithm": "dqn", "batch_size": 4, "n_step": 1},
    "collector": {"count": 1, "envs": 1, "fragment": 4},
}


class Shard(Port):
    forget = offload = wait_for_jobs = lambda *_: None

    def __init__(self, closing):
        super().__init__(Address("replay", 0), Timers(time.monotonic), Timers(time.monotonic))
        config = load_config(CONFIG).config
        plan = dataclasses.replace(
            make_plan(config, probe(config), Machine(2, 2**40)), attached=True, shard=True
        )
        (arena := closing(Arena())).reserve(regions(plan).size)
        self.shared, self.sent = SharedViews(plan, arena), []
        self.replay = ShardReplay(self, plan, self.shared)
        self.replay.start()
        for peer in (RELAY, LEARNER, COLLECTOR):
            self.hear(SUPERVISOR, Joined(peer))
        self.hear(LEARNER, Ready([0], 1, []))
        assert self.hear(RELAY, Admit()) == [ChannelOpened, Holding]

    def send(self, to, message):
        self.sent.append(message)

    def hear(self, sender, message):
        """Returns the kinds of the messages that follow from it."""
        self.sent.clear()
        self.replay.receive(sender, message)
        while self.replay.runnable:
            self.replay.work()
        return [type(each) for each in self.sent]

    def grant(self):
        return self.hear(RELAY, Grant(0, 0, 4, 0, 0, 1, 0))

    def fill(self, sequence):
        self.shared.fragments(0)[0][0]["mark"][:5] = [STEP] * 4 + [CUT]
        return self.hear(COLLECTOR, Fragment(0, 0, sequence, [5], 4, 4))


def test_a_grant_waits_until_the_learner_here_has_caught_up_with_the_heads(closing):
    shard = Shard(closing)
    assert shard.grant() == [Grant] and shard.fill(0) == [Holding]
    assert (
        shard.hear(RELAY, DrawBatch(1, 0, 0, 1, 0, [3, 1], 1)) == [Batch, Holding] and shard.sent[0].rows == 1
    )
    assert shard.hear(RELAY, CatchUp(1, 0, 0)) == shard.grant() == []
    assert Grant in shard.hear(LEARNER, Trained(0, 0))


def test_a_new_step_gets_the_highest_priority_of_any_shard(closing):
    shard = Shard(closing)
    shard.hear(RELAY, DrawBatch(1, 0, 0, 1, 0, [4, 0], 1, peak=7))
    shard.grant()
    shard.fill(0)
    np.testing.assert_allclose(shard.sent[0].stocks, [(4, 28, 7)])


def test_after_a_broken_link_a_channel_is_offered_only_once_its_old_grants_are_answered(closing):
    shard, relay = Shard(closing), Address("relay", 1)
    shard.grant()
    shard.hear(SUPERVISOR, Left(RELAY))
    shard.hear(SUPERVISOR, Joined(relay))
    assert shard.hear(relay, Admit()) == [Holding]
    assert shard.fill(0) == [ChannelOpened, Holding]
    assert not shard.sent[1].stored and shard.sent[1].stocks[0][0] == 4
