import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repertory.core.data import columns, fragments
from repertory.core.data.columns import Field
from repertory.core.errors import CheckpointError, ConfigError
from repertory.core.replay.batches import Rounds, Transitions
from repertory.core.replay.round_table import RoundTable
from repertory.core.replay.spec import table_spec
from repertory.core.replay.store import no_tails
from repertory.core.replay.table import Table
from repertory.core.settings.replay import ReplaySettings
from repertory.native import CUT, STEP, TERMINATED, TRUNCATED
from tests.support.tables import PacedTable

FIELDS = fragments.step_fields({"observation": Field("int64")}, {"action": Field("int64")})


def make(wants=None, lanes=1, fragment=1, **settings):
    settings = ReplaySettings.model_validate(
        {"warmup": 0, "samples_per_insert": None, "capacity": 64} | settings
    )
    spec = table_spec(
        FIELDS, wants or Transitions(1, 1, 0.9), settings, lanes=lanes, fragment=fragment, senders=1
    )
    return PacedTable(spec)


class Sender:
    """Lane i plays episodes of lengths[i] steps. Observations count up, and each reward equals one."""

    def __init__(self, table, lengths=(10**5,)):
        self.table, self.lengths, self.tails = table, lengths, no_tails(len(lengths))
        self.seen, self.time = [lane * 10**6 for lane in range(len(lengths))], [0] * len(lengths)
        self.future = {}  # observation -> (steps left in its episode, whether that terminates)

    def send(self, steps, version=0):
        rows = []
        for lane, length in enumerate(self.lengths):
            for _ in range(steps):
                self.future[self.seen[lane]] = length - self.time[lane], lane % 2 == 0
                rows.append((self.seen[lane], STEP, lane))
                self.seen[lane] += 1
                self.time[lane] = (self.time[lane] + 1) % length
                if not self.time[lane]:
                    rows.append((self.seen[lane], TRUNCATED if lane % 2 else TERMINATED, lane))
                    self.seen[lane] += 1
            if self.time[lane]:
                rows.append((self.seen[lane], CUT, lane))
        seen, mark, lane = np.array(rows).T.copy()
        fragment = {"observation": seen, "action": -seen, "reward": np.float32(seen % 100), "lane": lane}
        fragment |= {"mark": np.int8(mark), "version": np.full(len(seen), version)}
        self.table.insert(fragment, self.tails)
        return fragment


def sample(table, batches=1, env_steps=0):
    wants = table.spec.wants
    out = columns.allocate(wants.fields(FIELDS), wants.rows(batches))
    draw = table.sample(batches, env_steps, out)
    return draw, columns.first(out, draw.rows)


def drain(table):
    seen = []
    while table.servable():
        draw, batch = sample(table)
        table.trained(draw, None)
        seen += batch["observation"].tolist()
    return seen


def check_windows(sender, batch, n):
    names = ("observation", "action", "reward", "discount", "next_observation")
    for seen, action, reward, discount, ahead in zip(*(batch[name] for name in names), strict=True):
        left, terminates = sender.future[seen]
        k = min(n, left)
        assert (action, ahead) == (-seen, seen + k)
        assert reward == pytest.approx(sum(0.9**i * ((seen + i) % 100) for i in range(k)), 1e-5)
        assert discount == pytest.approx(0 if terminates and k == left else 0.9**k, 1e-5)


def test_three_steps_capacity_eight_two_lanes_and_fragments_of_four():
    table = make(Transitions(1, 3, 0.9), lanes=2, fragment=4, capacity=8)
    sender = Sender(table, (2, 5))
    for _ in range(20):
        sender.send(4)
        check_windows(sender, sample(table, 50)[1], 3)


@given(
    st.integers(1, 5),
    st.integers(1, 70),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(1, 6),
)
def test_no_window_crosses_an_episode_a_lane_or_the_write_head(n, capacity, lengths, fragment):
    table = make(Transitions(1, n, 0.9), fragment=n, capacity=max(capacity, n))
    sender = Sender(table, lengths)
    for _ in range(15):
        sender.send(fragment)
        if table.servable():
            check_windows(sender, sample(table, 40)[1], n)


@given(st.integers(1, 4), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 6))
def test_a_queue_gives_every_step_once_and_in_order(n, lengths, fragment):
    table = make(Transitions(1, n, 0.9), len(lengths), fragment, sampler="fifo", capacity=64)
    sender, seen = Sender(table, lengths), []
    for _ in range(100):  # several times round the ring
        sender.send(fragment)
        seen += drain(table)
    table.close(sender.tails)
    seen += drain(table)
    assert sorted(seen, key=lambda observation: observation // 10**6) == sorted(sender.future)


def test_an_observation_is_stored_once_across_fragments():
    table = make(capacity=1000)
    sender = Sender(table)
    for _ in range(10):
        sender.send(4)
    assert (table.size, table.store.ring.head) == (40, 41)


def test_a_dead_lanes_tail_counts_as_truncated():
    table = make(Transitions(1, 3, 0.9), fragment=4, sampler="fifo")
    sender = Sender(table)
    sender.send(4)
    assert drain(table) == [0, 1]
    table.close(sender.tails)
    rest = columns.first(sample(table, 2)[1], 2)
    assert dict(zip(rest["observation"], rest["discount"], strict=True)) == pytest.approx({2: 0.81, 3: 0.9})
    assert rest["next_observation"].tolist() == [4, 4]


class RoundsInARing(Rounds):
    """A user's subclass may read the store, so its rounds go through the ring."""


@given(
    st.integers(1, 12),
    st.integers(0, 2),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(0, 9999),
)
def test_rounds_are_the_same_with_and_without_the_ring(steps, lag, lengths, seed):
    def history(layout):
        table, rng, seen = make(layout(steps, lag, 1), lanes=3, fragment=3), np.random.default_rng(seed), []
        senders, sent = [Sender(table, lengths), Sender(table, lengths[::-1])], []
        versions = [0, 0]
        for _ in range(40):
            who = rng.integers(2)
            versions[who] = table.version if rng.random() < 0.7 else versions[who]
            if table.admits(0, 1):
                sent.append(senders[who].send(rng.integers(1, 4), versions[who]))
            if rng.random() < 0.5:  # The senders write their slots again.
                table.let_go()
                while sent:
                    sent.pop()["observation"][:] = -1
            if rng.random() < 0.5 and table.servable():
                draw, batch = sample(table)
                table.trained(draw, None)
                is_step = batch["mark"] == STEP
                seen += [batch[name].tolist() for name in ("mark", "observation")]
                seen += [batch[name][is_step].tolist() for name in ("action", "reward")]
            seen.append((table.size, table.dropped["stale"]))
        return type(table.table), seen

    (ringless, ours), (ring, theirs) = history(Rounds), history(RoundsInARing)
    assert (ringless, ring) == (RoundTable, Table) and ours == theirs


@pytest.mark.parametrize("layout", [Rounds, RoundsInARing])
def test_a_round_is_joined_into_the_longest_segments(layout):
    table = make(layout(8, 0, 1), lanes=2, fragment=2)
    sender = Sender(table, (3, 9))
    sender.send(2)
    assert not table.servable()
    sender.send(2)
    batch = sample(table)[1]
    assert (batch["observation"] % 100).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4, 4, 5]
    assert batch["mark"].tolist() == [STEP] * 3 + [TERMINATED] + [STEP] * 4 + [CUT, STEP, CUT]


@pytest.mark.parametrize("lag", [0, 2])
def test_collecting_runs_at_most_lag_rounds_ahead(lag):
    table = make(Rounds(8, lag, 1), fragment=4)
    sender = Sender(table)
    while room := table.admits(0, 4):
        sender.send(room)
    assert table.size == 8 * (lag + 1)
    draw, _ = sample(table)
    assert not table.admits(0, 4)
    table.trained(draw, None)
    assert (table.admits(0, 100), table.admits(6, 100)) == (8, 2)


def test_a_round_never_mixes_in_a_dead_learners_steps():
    table = make(Rounds(4, 2, 1), fragment=4)
    Sender(table).send(4, version=0)
    table.switch_learner(fragments.first_version(1))
    assert (table.servable(), table.dropped["stale"]) == (0, 4)


def test_priorities_set_frequencies_and_weights_as_beta_anneals():
    table = make(Transitions(2, 1, 0.9), alpha=0.5, beta={"start": 0.5, "end": 1, "steps": 100})
    Sender(table).send(2)
    draw, batch = sample(table)
    table.trained(draw, np.float32(np.where(batch["observation"] == 0, 1, 9)))
    for env_steps, weight in [(0, 3**-0.5), (50, 3**-0.75), (500, 1 / 3)]:
        batch = sample(table, 2000, env_steps)[1]
        assert (batch["observation"] == 0).mean() == pytest.approx(0.25, abs=0.02)
        assert batch["weight"].min() == pytest.approx(weight, 1e-4)


def test_a_late_priority_is_ignored_and_counted():
    table = make(capacity=4, alpha=1)
    sender = Sender(table)
    sender.send(1)
    draw, _ = sample(table)
    for _ in range(4):
        sender.send(1)
    table.trained(draw, np.float32([1e6]))
    assert table.dropped["late_priorities"] == 1
    assert table.bookkeeping()["priorities"].max() == 1


def test_new_steps_get_todays_maximum():
    table = make(Transitions(3, 1, 0.9), capacity=4, alpha=1)
    sender = Sender(table)
    sender.send(3)
    draw, batch = sample(table)
    table.trained(draw, np.float32([1e6, 2, 3])[batch["observation"]])
    sender.send(1)
    assert sorted(table.bookkeeping()["priorities"]) == pytest.approx([0, 2, 3, 3], abs=1e-4)


@pytest.mark.parametrize("sampler", ["prioritized", "uniform", "fifo"])
def test_a_step_is_used_at_most_max_reuse_times_even_within_a_batch(sampler):
    table = make(Transitions(8, 1, 0.9), sampler=sampler, max_reuse=3, capacity=100)
    Sender(table).send(40)
    uses = collections.Counter()
    while table.servable():
        draw, batch = sample(table)
        table.trained(draw, np.float32(np.where(batch["observation"] % 10 == 0, 1e4, 1)))
        uses.update(batch["observation"].tolist())
    assert max(uses.values()) == 3
    assert sum(count == 3 for count in uses.values()) == 40 - table.size > 32


def test_no_step_is_older_than_max_staleness_when_it_is_trained_on():
    table = make(Transitions(4, 1, 0.9), max_staleness=9, capacity=3000)
    sender, born = Sender(table), {}
    for late in np.random.default_rng(0).integers(5, size=600):
        version = max(table.version - late, 0)
        born |= dict.fromkeys(range(sender.seen[0], sender.seen[0] + 7), version)
        sender.send(7, version)
        draws = [sample(table, batches) for _ in range(2) if (batches := table.servable())]
        for draw, batch in draws:
            for index, rows in enumerate(batch["observation"].reshape(-1, 4)):
                assert table.version + index - min(born[seen] for seen in rows) <= 9
            table.trained(draw, None)
    assert table.dropped["stale"] + table.size == 4200 and table.version > 1000


@given(st.sampled_from([0.3, 1, 16]), st.integers(0, 999))
def test_samples_per_insert_is_held_within_its_tolerance(ratio, seed):
    table = make(Transitions(8, 1, 0.9), fragment=4, samples_per_insert=ratio, warmup=20, tolerance=40)
    sender, rng, counts = Sender(table), np.random.default_rng(seed), table.counts
    eagerness = rng.random()
    for _ in range(200):
        assert table.admits(0, 4) or table.servable()
        if table.admits(0, 4) and (rng.random() < eagerness or not table.servable()):
            sender.send(4)
        else:
            table.trained(sample(table, table.servable())[0], None)
        assert -1e-6 <= max(counts.inserted - 20, 0) - counts.sampled / ratio <= 40 + 1e-6


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"warmup": 1001}, "replay.warmup"),
        ({"capacity": 100}, "replay.capacity"),
        ({"samples_per_insert": 4, "max_reuse": 3}, "replay.samples_per_insert"),
        ({"samples_per_insert": 16, "max_staleness": 10}, "replay.max_staleness"),
        ({"samples_per_insert": 16, "tolerance": 100}, "replay.tolerance"),
    ],
)
def test_what_can_never_be_met_is_refused(settings, key):
    with pytest.raises(ConfigError, match=key):
        make(Transitions(64, 3, 0.9), lanes=8, fragment=32, **{"capacity": 1000} | settings)


def snapshot_table(**settings):
    return make(Transitions(4, 3, 0.9), 2, 4, **{"max_reuse": 99} | settings)


def test_a_snapshot_gives_the_same_next_batch(tmp_path):
    table, again, rng = snapshot_table(), snapshot_table(), np.random.default_rng(0)
    sender = Sender(table, (2, 5))
    for _ in range(10):
        sender.send(4)
        table.trained(sample(table)[0], rng.random(4, np.float32))
    table.close(sender.tails)
    table.prepare_saving(tmp_path / "replay")()
    again.restore_from(tmp_path / "replay")
    np.testing.assert_equal(sample(again, 5)[1], sample(table, 5)[1])
    assert (again.counts.inserted, again.size) == (table.counts.inserted, table.size)


@pytest.mark.parametrize("sampler", ["prioritized", "fifo"])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_snapshot_costs_what_it_holds_and_the_table_fills_on_from_it(tmp_path, steps, sampler):
    table, again = (snapshot_table(capacity=20_000, sampler=sampler) for _ in range(2))
    sender = Sender(table, (2, 5))
    if steps:
        sender.send(steps)
    table.close(sender.tails)
    table.prepare_saving(tmp_path / "replay")()
    assert (tmp_path / "replay").stat().st_size < 10_000
    again.restore_from(tmp_path / "replay")
    for each in (table, again):
        Sender(each, (3, 4)).send(4)
    np.testing.assert_equal(sample(again, 2)[1], sample(table, 2)[1])


@pytest.mark.parametrize("meanwhile", [1, 3, 30])
def test_steps_overwritten_while_a_snapshot_is_written_are_left_out(tmp_path, meanwhile):
    table, again = snapshot_table(), snapshot_table()
    sender = Sender(table, (2, 4))
    for _ in range(10):
        sender.send(4)
    write = table.prepare_saving(tmp_path / "replay")
    for _ in range(meanwhile):
        sender.send(4)
    write()
    again.restore_from(tmp_path / "replay")
    assert bool(again.size) == (meanwhile < 30)
    if again.size:
        check_windows(sender, sample(again, 30)[1], 3)


def test_a_damaged_or_mismatched_snapshot_is_named(tmp_path):
    table, path = snapshot_table(), tmp_path / "replay"
    Sender(table).send(50)
    table.prepare_saving(path)()
    with pytest.raises(CheckpointError, match="another capacity"):
        snapshot_table(capacity=65).restore_from(path)
    path.write_bytes(path.read_bytes().replace(np.arange(30, 32).tobytes(), bytes(16)))
    with pytest.raises(CheckpointError, match="damaged"):
        snapshot_table().restore_from(path)
