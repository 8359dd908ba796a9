"""Replay of sequences, and of stacked frames that are kept once."""

import numpy as np
import pytest

from repertory.core.data import columns, fragments, frame_stacks
from repertory.core.data.columns import Field
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.build import build, probe
from repertory.core.envs.factory import EnvFactory
from repertory.core.replay.batches import Rounds, Sequences, Transitions
from repertory.core.replay.spec import table_spec
from repertory.core.replay.store import no_tails
from repertory.core.seeds import Seeds
from repertory.core.settings.env import EnvSettings
from repertory.core.settings.replay import ReplaySettings
from repertory.native import STEP, TERMINATED
from repertory.native.steps.recorder import Recorder
from tests.support.envs import EPISODE, LENGTH, TERMINATES, TIME, require_whole_stacks
from tests.support.tables import PacedTable


class Feed:
    """Two real environments, recorded into a table five ticks at a time."""

    def __init__(self, env, wants, capacity, **kwargs):
        settings = EnvSettings(factory=f"tests.support.envs:{env}", kwargs=kwargs)
        facts = probe(settings, Seeds(0))
        spaces, self.choice = facts.agents["agent"], {"action": np.zeros(2, np.int64)}
        self.envs = build(
            EnvFactory(settings, "collector", Seeds(0), 2), AgentMapping({"p": ("agent",)}, {"p": spaces})
        )
        self.envs.reset()
        lanes = self.envs.lanes["p"]
        self.stacked = facts.stacked(spaces)
        self.recorder = Recorder(lanes.observation, lanes.final, self.choice, lanes.reward, lanes.end, lanes.acting, 200, self.stacked)  # fmt: skip
        self.recorder.record(0)
        self.step = fragments.step_fields(spaces.seen, {"action": Field("int64")})
        replay = ReplaySettings(capacity=capacity, warmup=0, samples_per_insert=None)
        spec = table_spec(self.step, wants, replay, lanes=2, fragment=5, senders=1, stacked=self.stacked)
        self.table, self.tails = (
            PacedTable(spec),
            no_tails(2),
        )

    def collect(self, hold=0):
        for _ in range(5):
            self.envs.step({"p": self.choice["action"]})
            self.recorder.record(0)
        out = columns.allocate(fragments.fragment_fields(self.step, self.stacked), 200)
        fragment = columns.first(out, self.recorder.flush(out, hold))
        self.table.insert(fragment, self.tails)
        return fragment

    def sample(self, table=None):
        table = table or self.table
        out = columns.allocate(table.spec.wants.fields(self.step), table.spec.wants.rows(1))
        table.sample(1, 0, out)
        return out


@pytest.mark.parametrize("capacity", [64, 5000])
def test_a_sequence_is_its_episodes_own_rows_with_exact_targets(capacity):
    wants = Sequences(steps=8, span=4, burn_in=3, n_step=2, gamma=0.5)
    feed = Feed("Trace", wants, capacity)
    for _ in range(40):
        feed.collect()
        if not feed.table.size:
            continue
        batch = feed.sample()
        assert (batch["weight"] > 0).any() and batch["weight"].mean() == pytest.approx(1)
        for start in range(0, 8 * 9, 9):
            one = {name: column[start : start + 9] for name, column in batch.items()}
            first = one["observation"][3]
            episode, time, length = first[EPISODE], first[TIME], first[LENGTH]
            earliest = max(time - 3, 0) if capacity > 64 else one["observation"][0, TIME]
            times = np.clip(time + np.arange(-3, 6), earliest, length)
            assert (one["observation"][:, EPISODE] == episode).all()
            assert one["observation"][:, TIME].tolist() == times.tolist()
            assert one["restart"].tolist() == (times == earliest).tolist()
            assert (one["weight"] > 0).tolist() == [3 <= row < 7 and times[row] < length for row in range(9)]
            for row in np.flatnonzero(one["weight"]):
                taken = int(min(2, length - times[row]))
                ends = times[row] + taken == length and first[TERMINATES]
                reward = sum(0.5**k * (times[row] + k + 1 + episode) for k in range(taken))
                assert (one["ahead"][row], one["discount"][row]) == (taken, 0 if ends else 0.5**taken)
                assert one["reward"][row] == pytest.approx(reward)


def test_a_sequences_priority_mixes_its_worst_and_mean_errors():
    mark = np.int8([STEP, STEP, STEP, TERMINATED, TERMINATED])
    batch = {"mark": mark, "priority": np.float32([99, 1, 3, 99, 99])}
    assert Sequences(1, 3, 1, 1, 1).priorities(batch).tolist() == [pytest.approx(0.9 * 3 + 0.1 * 2)]


@pytest.mark.parametrize("wants", [Transitions(8, 3, 1), Sequences(2, 2, 4, 1, 1)])
@pytest.mark.parametrize("lengths", [(1, 2, 7, 30), (1,), (200,)])
def test_stacks_are_whole_however_often_either_ring_turns(wants, lengths, tmp_path):
    def check(batch):
        for name in batch.keys() & {"observation", "next_observation"}:
            require_whole_stacks(batch[name])

    feed = Feed("stacked_film", wants, 600, lengths=lengths)
    for turn in range(200):
        feed.collect()
        if turn % 5 == 4:
            check(feed.sample())
    write = feed.table.prepare_saving(tmp_path / "replay.npz")
    for _ in range(5):  # while it is being written
        feed.collect()
    write()
    again = PacedTable(feed.table.spec)
    again.restore_from(tmp_path / "replay.npz")
    assert 0 < again.size < feed.table.size
    for _ in range(40):
        check(feed.sample(again))


def test_each_frame_is_kept_once_in_under_8_kb_a_step():
    feed = Feed("stacked_film", Transitions(8, 3, 1), 10_000, side=84, lengths=[100])
    for _ in range(30):
        feed.collect()
    # 300 steps, and eight frames' worth of first stacks in the four episodes that have any.
    assert feed.table.store.frame_rings["observation"].head == 300 + 4 * 4
    assert feed.table.spec.nbytes / 10_000 < 8000


@pytest.mark.parametrize("hold", [17, 6])
def test_whole_episodes_are_sent_unless_longer_than_the_limit(hold):
    feed, steps = Feed("Trace", Transitions(1, 1, 1), 1000), 0
    for _ in range(60):
        fragment = feed.collect(hold)
        for segment in np.split(fragment["observation"], np.flatnonzero(fragment["mark"] != STEP) + 1)[:-1]:
            assert segment[0, LENGTH] > hold or segment[:, TIME].tolist() == list(
                range(int(segment[0, LENGTH]) + 1)
            )
        steps += (fragment["mark"] == STEP).sum()
    assert steps + feed.recorder.steps == 600 and feed.recorder.steps <= 2 * hold


@pytest.mark.parametrize("hold", [0, 3, 40])
def test_a_fragment_carries_each_frame_of_a_segment_once(hold):
    feed = Feed("stacked_film", Rounds(10, 99, 1), 600)
    for number in range(30):
        fragment = feed.collect(hold)
        frames = frame_stacks.packed_frames(fragment["observation"], fragment["moved:observation"])
        steps = np.count_nonzero(fragment["mark"] == STEP)
        assert len(frames) == steps + 4 * (len(fragment["mark"]) - steps)
        require_whole_stacks(frame_stacks.unpacked(fragment)["observation"])
        if number % 2:
            feed.table.let_go()
        while number % 3 and feed.table.servable():
            batch = feed.sample()
            rows = np.flatnonzero(np.cumsum(batch["mark"] == STEP) == 10)[0] + 2
            require_whole_stacks(batch["observation"][:rows])
    assert feed.table.counts.sampled > 200
