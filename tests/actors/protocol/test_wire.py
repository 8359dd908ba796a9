"""The decoder and its checks either refuse bytes or give sound data."""

import contextlib
import hashlib
import itertools
import random

import hypothesis.extra.numpy as arrays
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repertory.actors.protocol import channel, link, training, wire
from repertory.actors.protocol.messages import CROSSING
from repertory.actors.protocol.wire import Block, WireError
from repertory.actors.remote.head.validation import check_segments, check_values
from repertory.actors.remote.key import Key
from repertory.actors.remote.packing import Packer, unpack
from repertory.core.data import columns, frame_stacks
from repertory.core.data.columns import Field
from repertory.core.errors import UsageError
from repertory.core.replay.store import Store, no_tails
from repertory.core.settings.endpoint import Endpoint
from repertory.native import CUT, STEP, TERMINATED

BLOCKS = [Block(rows=2, size=5, data=b"12345")]
MEMBERS = [link.ActorState(name="collector-0", pid=7, state="running", restarts=1, busy=0.5)]
FROM_HOSTS = [
    link.RequestOffer(),
    link.Join("abc", "def", "node-1.example", 8, 2**40, True),
    link.Beat(MEMBERS, {"collector/return": (1.5, 2.0)}, ["é"], 3),
    channel.ChannelOpened(3, 1),
    channel.ChannelClosed(3),
    channel.Fragment(1, 0, 2, [2], 256, 256),
    channel.Infer(1, True),
    training.Holding(1, [training.Stored(1, 0, 8, 8, [(8, 0)])], [(8, 2.5, 1.0)], [3], 0.5),
    training.Present(1, "node", "10.0.0.2"),
    training.Entries(1, {"gloo/0": b"address"}),
    link.Leave(),
]
# Of the fields of every message that crosses, by the version of the protocol.
DIGESTS = {2: "61c8d0cb8ac84d75"}
FIELDS = {
    "observation": Field("uint8", (4, 3, 50)),
    "odd": Field("uint8"),
    "depth": Field("float32", (4, 2)),
    "action": Field("int64"),
    "version": Field("int64"),
    "mark": Field("int8"),
    "lane": Field("int64"),
}
STACKED = ("observation", "depth")
LIMITS = {"action": (np.array(0), np.array(2))}


def mutations(data, rng, count):
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice((1, 1, 2, 5))):
            at = rng.randrange(len(changed) + 1)
            changed[at : at + rng.choice((0, 1, 1, 1, 4))] = rng.randbytes(rng.choice((0, 1, 1, 1, 4)))
        yield bytes(changed)


def fragment():
    rows = columns.allocate(FIELDS, 9)
    rows["mark"][:] = [STEP, STEP, TERMINATED, STEP, CUT, STEP, STEP, STEP, CUT]
    rows["lane"][5:] = 1
    for name in STACKED:
        rows[name].T[:] = np.add.outer(np.arange(4), np.arange(9))
    return packed(rows, STACKED)


def packed(rows, stacked):
    """Packs whole stacks as the first release did on the wire, without regard to segments."""
    for name in stacked:
        stacks = rows[name].copy()
        moved = np.array(
            [False, *(np.array_equal(new[:-1], old[1:]) for old, new in itertools.pairwise(stacks))]
        )
        frames = np.concatenate(
            [stack[-1:] if flag else stack for stack, flag in zip(stacks, moved, strict=True)]
        )
        rows = rows | {name: np.zeros_like(stacks), f"moved:{name}": moved}
        rows[name].reshape(-1, *stacks.shape[2:])[: len(frames)] = frames
    return rows


def test_no_message_that_crosses_changes_without_a_new_version():
    text = repr([(kind.__name__, kind.up, kind.down, kind.__struct_fields__) for kind in CROSSING])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == DIGESTS[wire.VERSION]
    assert {type(message) for message in FROM_HOSTS} == {kind for kind in CROSSING if kind.up}


@pytest.mark.parametrize("message", FROM_HOSTS, ids=lambda message: type(message).__name__)
def test_a_message_comes_back_and_its_mutations_are_refused_or_well_formed(message):
    frame = wire.encode(message, BLOCKS)
    assert wire.FROM_HOST.decode(frame) == (message, BLOCKS)
    for changed in mutations(frame, random.Random(0), 4000):
        with contextlib.suppress(WireError):
            decoded = wire.FROM_HOST.decode(changed)
            assert wire.FROM_HOST.decode(wire.encode(*decoded)) == decoded


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(
    st.sampled_from([each for each in FROM_HOSTS[:-1] if not isinstance(each, training.Holding)]),
    st.integers(0),
    values,
)
def test_any_value_in_any_field_is_refused_or_kept(message, place, value):
    fields, blocks = msgspec.msgpack.decode(wire.encode(message)[2:])
    fields[1 + place % (len(fields) - 1)] = value
    with contextlib.suppress(WireError):
        decoded = wire.FROM_HOST.decode(b"\0\2" + msgspec.msgpack.encode([fields, blocks]))
        assert msgspec.msgpack.decode(wire.encode(*decoded)[2:])[0] == fields


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"\0\2" + b"\x91" * 100_000,
        b"\0\2\xdd\xff\xff\xff\xff",
        wire.encode(link.Admit()),
        wire.encode(channel.ChannelClosed(-1)),
        wire.encode(link.Join("a", "b", "\x1b[31m", 1, 0, True)),
        wire.encode(link.Join("a", "b", "name\n", 1, 0, True)),
        wire.encode(link.Beat(metrics={"evaluator/return": (1.0, 1.0)})),
        wire.encode(link.Beat(metrics={"collector/return": (float("nan"), 1.0)})),
        wire.encode(link.Beat(metrics={"collector/return": (1.0, 0.0)})),
    ],
    ids=range(10),
)
def test_these_are_refused(frame):
    with pytest.raises(WireError):
        wire.FROM_HOST.decode(frame)


def test_the_first_releases_request_is_told_of_the_version():
    with pytest.raises(WireError, match="version 1 of the protocol, and this side version 2"):
        wire.FROM_HOST.decode(b"\x00\x01\x91\xa5Knock")


@given(st.lists(arrays.arrays(np.uint8, (6, 3, 2), elements=st.integers(0, 1), fill=st.just(0)), max_size=4), st.booleans())  # fmt: skip
def test_any_stacks_come_back_whether_or_not_they_overlap(blocks, in_place):
    stacked, out = ["x"] * in_place, {"x": np.ones((6, 3, 2), np.uint8)}
    packer, out = Packer(stacked), out if in_place else packed(out, ["x"])
    for stacks in blocks:
        unpack(packer.pack({"x": stacks} if in_place else packed({"x": stacks}, ["x"]), 6), out, stacked)
        np.testing.assert_array_equal(frame_stacks.unpacked(out)["x"], stacks)


def test_each_frame_travels_once_and_only_what_compresses_is_compressed():
    frames = np.random.default_rng(0).integers(0, 256, (36, 84, 84), np.uint8)
    stacks = np.stack([frames[start : start + 4] for start in range(33)])
    block = Packer().pack(packed({"x": stacks}, ["x"]), 33)
    assert len(block.data) == block.size == frames.nbytes + 33
    asking = Packer(["x"])
    assert [asking.pack({"x": stack[None]}, 1).size // 84**2 for stack in stacks[:3]] == [4, 1, 1]
    assert len(Packer().pack(packed({"x": stacks // 255}, ["x"]), 33).data) < frames.nbytes / 10


def test_no_segment_is_stored_with_the_frames_of_another():
    rows, store = fragment(), Store({"depth": FIELDS["depth"]}, 64, 1, ["depth"])
    store.append(rows, no_tails(2))
    out = np.zeros_like(rows["depth"])
    store.gather("depth", np.arange(9), out)
    np.testing.assert_array_equal(out, frame_stacks.unpacked(rows)["depth"])
    assert rows["moved:depth"].sum() == 8 and store.frame_rings["depth"].head == 3 * 4 + 6


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mutated_block_is_refused_or_safe_to_store(compressed):
    block, rng, accepted = Packer().pack(fragment(), 9), random.Random(0), 0
    if compressed:
        assert len(block.data) < block.size
    else:
        import lz4.block

        block = Block(9, block.size, lz4.block.decompress(block.data, uncompressed_size=block.size))
    out, store, tails = (
        columns.allocate(FIELDS | frame_stacks.flag_fields(STACKED), 12),
        Store({"action": Field("int64")}, 64, 3),
        no_tails(2),
    )
    for data in mutations(block.data, rng, 4000):
        rows, size = rng.choice((9, 9, 9, 0, 8, 13)), rng.choice((block.size, block.size, len(data), 2**40))
        try:
            unpack(Block(rows, size, data), out)
            check_values(found := columns.first(out, rows), LIMITS)
            check_segments(found, lanes=2, newest=5)
        except WireError:
            continue
        store.append(found, tails)
        assert np.isfinite(frame_stacks.unpacked(found)["depth"]).all() and set(found["action"]) <= {0, 1, 2}
        accepted += 1
    assert 0 < accepted < 4000


@pytest.mark.parametrize(
    ("name", "row", "value", "message"),
    [
        ("depth", 0, np.inf, "depth holds NaN"),
        ("action", 1, 3, "action holds a value outside"),
        ("mark", 8, STEP, "not closed"),
        ("mark", 2, CUT, "goes on after it was cut"),
        ("mark", 0, 4, "unknown mark"),
        ("lane", 8, 2, "out of range"),
        ("lane", 0, 1, "out of order"),
        ("version", 0, 6, "never sent"),
    ],
)
def test_a_bad_value_is_named(name, row, value, message):
    def check():
        check_values(rows, LIMITS)
        return check_segments(rows, lanes=2, newest=5)

    rows = fragment()
    assert check() == 6
    rows[name][row] = value
    with pytest.raises(WireError, match=message):
        check()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_reads_however_it_was_saved(tmp_path, encoding):
    key = Key.read_or_create(path := tmp_path / "key")
    path.write_text(f" {path.read_text().strip().upper()}\r\n\r\n", encoding)
    assert Key.read(path).head == key.head != key.host
    path.write_text(path.read_text(encoding)[3:], encoding)
    with pytest.raises(UsageError, match="is not a key"):
        Key.read(path)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("tcp://*:7000", "tcp://0.0.0.0:7000"),
        (" head:1 ", "tcp://head:1"),
        ("tcp://[::1]:9", "tcp://[::1]:9"),
    ],
)
def test_addresses_read_as_meant(text, meant):
    assert str(Endpoint.parse(text)) == meant
