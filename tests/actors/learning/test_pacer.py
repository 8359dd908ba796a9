"""Which group of environments the pacer lets step next, and how far."""

import collections

import numpy as np
import pytest

from repertory.actors.learning.pacer import HEAD, Pacer
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.shared_layout import Counters
from repertory.actors.protocol.channel import ChannelOpened, Grant
from repertory.actors.protocol.training import Holding, Stored
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.config.load import load_config
from repertory.core.replay.pace import Pace, Stock

FIRST, SECOND = 0, 1  # channels
FAR = 7  # a shard
CONFIG = {
    "env": {"factory": "tests.support.envs:Trace"},
    "policy": {"algorithm": "dqn"},
    "collector": {"count": 2, "envs": 2, "fragment": 4, "inference": "collector"},
}
ROUNDS = {"policy": {"algorithm": "ppo", "rollout_steps": 12, "batch_size": 4}}


def make_pacer(changes):
    """Returns a pacer with two groups of two environments each, its one pace, and its counters."""
    config = load_config(CONFIG | changes).config
    plan = make_plan(config, probe(config), Machine(2, 2**40))
    pace, counters = Pace(plan.policies[0].table), Counters(np.zeros(Counters.NBYTES, np.uint8))
    pacer = Pacer(plan, [pace], counters, np.random.default_rng(0))
    for channel in (FIRST, SECOND):
        pacer.add(HEAD, ChannelOpened(channel, channel))
    return pacer, pace, counters


def granted(pacer):
    return [(grant.channel, grant.slot, grant.ticks) for _, grant in pacer.grants()]


def stored(channel, slot, steps=8):
    return Stored(channel, slot, steps, steps, [(steps, 0)])


def test_the_group_with_the_fewest_grants_goes_first_and_then_the_one_that_has_waited_longest():
    pacer, _, _ = make_pacer({})
    assert granted(pacer) == [(FIRST, 0, 4), (SECOND, 0, 4), (FIRST, 1, 4), (SECOND, 1, 4)]
    assert granted(pacer) == []
    for channel, slot in ((FIRST, 0), (SECOND, 0), (SECOND, 1)):
        pacer.stored(HEAD, stored(channel, slot))
    assert granted(pacer) == [(SECOND, 0, 4), (FIRST, 0, 4), (SECOND, 1, 4)]


def test_grants_stop_at_the_nearer_of_the_two_budgets():
    pacer, _, _ = make_pacer({"stop": {"env_steps": 20}})
    pacer.allow(10)
    assert granted(pacer) == [(FIRST, 0, 4), (SECOND, 0, 1)]
    pacer.allow(1000)
    assert granted(pacer) == [(FIRST, 1, 4), (SECOND, 1, 1)]
    assert (pacer.promised, pacer.budget()) == (10, 0)


def test_a_table_limits_the_grants_and_those_of_a_group_that_has_gone_go_to_others():
    pacer, _, _ = make_pacer(ROUNDS)
    assert granted(pacer) == [(FIRST, 0, 4), (SECOND, 0, 2)]  # one round of 12 steps
    pacer.remove(HEAD, FIRST)
    assert granted(pacer) == [(SECOND, 1, 4)]


def test_an_automatic_fragment_gives_every_group_a_share_of_the_round():
    pacer, _, _ = make_pacer(ROUNDS | {"collector": CONFIG["collector"] | {"fragment": "auto"}})
    assert granted(pacer) == [(FIRST, 0, 3), (SECOND, 0, 3)]


def test_a_grant_has_the_runs_counts_and_a_collector_keeps_its_place_while_another_restarts():
    pacer, _, counters = make_pacer({})
    counters.env_steps, counters.updates = 40, 7
    pacer.remove(HEAD, FIRST)
    expected = Grant(SECOND, slot=0, ticks=4, env_steps=40, collector=1, collectors=2, updates=7)
    assert next(pacer.grants()) == (HEAD, expected)


@pytest.mark.parametrize("shard_first", [False, True])
def test_one_round_is_counted_over_the_shards_whichever_is_ready_first(shard_first):
    pacer, pace, counters = make_pacer(ROUNDS | {"collector": CONFIG["collector"] | {"fragment": "auto"}})
    pacer.add(FAR, ChannelOpened(0, 0))
    ready = Holding(5, [], [(0, 0, 0)], [0], 0)
    if shard_first:
        pacer.hear(FAR, ready)
    pacer.serve(5, [HEAD, FAR])
    if not shard_first:
        assert not list(pacer.grants())
        pacer.hear(FAR, ready)
    grants = [(shard, grant.ticks, grant.collector, grant.collectors) for shard, grant in pacer.grants()]
    assert grants == [(HEAD, 2, 0, 3), (HEAD, 2, 1, 3), (FAR, 2, 2, 3)]

    for channel in (FIRST, SECOND):
        pacer.stored(HEAD, stored(channel, 0, 4))
    pace.stocks[0] = Stock(8, 8)
    assert not pacer.next_draw(0)
    pacer.hear(FAR, Holding(5, [stored(0, 0, 4)], [(4, 4, 0)], [0], 0))
    assert [(order.parts, order.place) for order in pacer.next_draw(0)] == [([8, 4], 0), ([8, 4], 1)]
    assert counters.env_steps == 12 and not pacer.next_draw(0) and not list(pacer.grants())


def test_all_waits_when_a_shard_is_lost_and_then_its_grants_go_to_those_that_are_left():
    pacer, _, _ = make_pacer(ROUNDS | {"collector": CONFIG["collector"] | {"fragment": "auto"}})
    pacer.add(FAR, ChannelOpened(0, 0))
    pacer.serve(5, [HEAD, FAR])
    pacer.hear(FAR, Holding(5, [], [(0, 0, 0)], [0], 0))
    assert len(granted(pacer)) == 3
    pacer.lose(FAR)
    assert granted(pacer) == []
    pacer.serve(6, [HEAD])
    assert granted(pacer) == [(FIRST, 1, 2)]


@pytest.mark.parametrize("masses", [(1, 1), (3.7, 0.2, 9), (0, 5, 0), (1e-3, 1e3)])
def test_each_shard_draws_in_proportion_to_its_priorities_in_a_few_sizes_of_part(masses):
    _, pace, _ = make_pacer({"policy": {"algorithm": "dqn", "batch_size": 50}})
    pace.stocks, rng = [Stock(int(mass > 0), mass) for mass in masses], np.random.default_rng(0)
    parts = np.array([pace.parts(1, rng) for _ in range(4000)])
    assert (parts.sum(1) == 50).all() and not parts[:, np.equal(masses, 0)].any()
    np.testing.assert_allclose(parts.mean(0), 50 * np.divide(masses, sum(masses)), atol=0.15)
    assert len(collections.Counter(map(tuple, parts))) <= len(masses)


def test_no_table_is_asked_for_more_than_it_has_when_steps_are_used_up():
    _, pace, _ = make_pacer({"policy": {"algorithm": "dqn", "batch_size": 10}, "replay": {"sampler": "fifo"}})
    rng = np.random.default_rng(0)
    for sizes in rng.integers(0, 40, (300, 3)):
        pace.stocks = [Stock(size, size) for size in sizes]
        batches = pace.servable()
        assert bool(batches) == (sizes.sum() >= 10)
        if batches:
            parts = np.array(pace.parts(batches, rng))
            assert parts.sum() == 10 and (batches * parts <= sizes).all()


def test_scarce_grants_favour_the_emptiest_shard_but_starve_none():
    pacer, pace, _ = make_pacer({"collector": CONFIG["collector"] | {"count": 8}})
    for channel in range(8):
        pacer.add(FAR, ChannelOpened(channel, channel))
    pacer.serve(5, [HEAD, FAR])
    pacer.hear(FAR, Holding(5, [], [(100, 100, 0)], [0], 0))
    pace.stocks[0] = Stock(900, 900)
    pacer.allow(4 * 8)
    assert [shard for shard, _ in pacer.grants()] == [FAR, HEAD, FAR, HEAD]


def test_the_grants_of_a_shard_that_is_left_out_go_to_others_and_its_late_steps_still_count():
    pacer, _, counters = make_pacer(ROUNDS | {"collector": CONFIG["collector"] | {"fragment": "auto"}})
    pacer.add(FAR, ChannelOpened(0, 0))
    pacer.serve(5, [HEAD, FAR])
    pacer.hear(FAR, Holding(5, [], [(0, 0, 0)], [0], 0))
    assert len(granted(pacer)) == 3
    pacer.serve(6, [HEAD])
    assert granted(pacer) == [(FIRST, 1, 2)]
    pacer.hear(FAR, Holding(5, [stored(0, 0, 4)], [(4, 4, 0)], [0], 0))
    assert (pacer.promised, counters.env_steps) == (6, 4)


def test_each_shard_is_told_the_highest_priority_of_the_others_and_must_answer_before_the_next_draw():
    pacer, pace, _ = make_pacer({"replay": {"warmup": 0, "samples_per_insert": None}})
    pacer.serve(5, [HEAD, FAR])
    pacer.hear(FAR, Holding(5, [], [(100, 100, 9)], [0], 0))
    pace.stocks[0] = Stock(100, 100, 2)
    assert [order.peak for order in pacer.next_draw(0)] == [9, 2] and not pacer.next_draw(0)
    pacer.hear(FAR, Holding(5, [], [(100, 100, 9)], [1], 0))
    assert [order.slot for order in pacer.next_draw(0)] == [1, 1]
