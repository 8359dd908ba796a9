"""Packets keep their encoding, and the decoder and its checks either refuse bytes or give sound data."""

import contextlib
import itertools
import random

import hypothesis.extra.numpy as arrays
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repertory.actors.protocol import wire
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

PACKETS = [
    wire.RequestOffer(),
    wire.Join("abc", "def", "node-1.example", 8, 2**40, True),
    wire.OpenChannel(3),
    wire.CloseChannel(3),
    wire.Steps(1, 2, 256, 256, [Block(2, 5, b"12345")]),
    wire.Ask(1, [Block(1, 1, b"1")]),
    wire.Beat(
        [wire.CollectorState("collector-0", 7, "running", 0, 0.5)], {"collector/return": (1.5, 2.0)}, ["é"], 3
    ),
    wire.Leave(),
]
BLOCKS = [Block(rows=2, size=5, data=b"12345")]
MEMBERS = [wire.CollectorState(name="collector-0", pid=7, state="running", restarts=1, busy=0.5)]
# Each packet, and the frame that the first release made of it. Fields are given by name, and no two in a packet
# are equal, so that a change in their order shows.
FIRST_RELEASE = [
    (wire.RequestOffer(), b"\x00\x01\x91\xa5Knock"),
    (
        wire.Offer(launch="abc", config={"seed": 1}, spaces={"agent": [{"n": 2}]}, source="src", layout="lay", stream=[3, 4]),
        b"\x00\x01\x97\xa5Offer\xa3abc\x81\xa4seed\x01\x81\xa5agent\x91\x81\xa1n\x02\xa3src\xa3lay\x92\x03\x04",
    ),
    (
        wire.Join(launch="abc", id="def", host="node", collectors=8, env_steps=2**40, same_source=True),
        b"\x00\x01\x97\xa4Join\xa3abc\xa3def\xa4node\x08\xcf\x00\x00\x01\x00\x00\x00\x00\x00\xc3",
    ),
    (wire.Admit(), b"\x00\x01\x91\xa5Admit"),
    (wire.OpenChannel(ticket=3), b"\x00\x01\x92\xa3Sit\x03"),
    (wire.Weights(buffer=1, version=2, data=b"345"), b"\x00\x01\x94\xa7Weights\x01\x02\xc4\x03345"),
    (
        wire.Work(ticket=1, slot=2, ticks=3, env_steps=4, collector=5, collectors=6, updates=7),
        b"\x00\x01\x98\xa4Work\x01\x02\x03\x04\x05\x06\x07",
    ),
    (
        wire.Steps(ticket=1, sequence=2, env_steps=3, agent_steps=4, blocks=BLOCKS),
        b"\x00\x01\x96\xa5Steps\x01\x02\x03\x04\x91\x93\x02\x05\xc4\x0512345",
    ),
    (wire.Ask(ticket=1, blocks=BLOCKS), b"\x00\x01\x93\xa3Ask\x01\x91\x93\x02\x05\xc4\x0512345"),
    (
        wire.Answer(ticket=1, versions=[7], blocks=BLOCKS),
        b"\x00\x01\x94\xa6Answer\x01\x91\x07\x91\x93\x02\x05\xc4\x0512345",
    ),
    (
        wire.Beat(members=MEMBERS, metrics={"user/x": (1.5, 2.0)}, notices=["é"], noticed=3),
        b"\x00\x01\x95\xa4Beat\x91\x95\xabcollector-0\x07\xa7running\x01\xcb?\xe0\x00\x00\x00\x00\x00\x00"
        b"\x81\xa6user/x\x92\xcb?\xf8\x00\x00\x00\x00\x00\x00\xcb@\x00\x00\x00\x00\x00\x00\x00\x91\xa2\xc3\xa9\x03",
    ),
    (wire.CloseChannel(ticket=3), b"\x00\x01\x92\xa5Stand\x03"),
    (wire.Leave(), b"\x00\x01\x91\xa5Leave"),
    (wire.Dismiss(why="rejoin", text="silent"), b"\x00\x01\x93\xa7Dismiss\xa6rejoin\xa6silent"),
]  # fmt: skip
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


@pytest.mark.parametrize(
    ("packet", "frame"), FIRST_RELEASE, ids=[type(packet).__name__ for packet, _ in FIRST_RELEASE]
)
def test_a_packet_is_encoded_as_the_first_release_encoded_it(packet, frame):
    assert wire.encode(packet) == frame
    sent_by_hosts = type(packet) in map(type, PACKETS)
    decoder = wire.FROM_HOST if sent_by_hosts else wire.FROM_HEAD
    assert decoder.decode(frame) == packet


def test_every_kind_of_packet_has_its_encoding_held():
    assert {type(packet) for packet, _ in FIRST_RELEASE} == set(wire.Packet.__subclasses__())


@pytest.mark.parametrize("packet", PACKETS, ids=lambda packet: type(packet).__name__)
def test_a_packet_comes_back_and_its_mutations_are_refused_or_well_formed(packet):
    frame = wire.encode(packet)
    assert wire.FROM_HOST.decode(frame) == packet
    for changed in mutations(frame, random.Random(0), 5000):
        with contextlib.suppress(WireError):
            decoded = wire.FROM_HOST.decode(changed)
            assert wire.FROM_HOST.decode(wire.encode(decoded)) == decoded


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.sampled_from(PACKETS[1:-1]), st.integers(0), values)
def test_any_value_in_any_field_is_refused_or_kept(packet, place, value):
    fields = msgspec.msgpack.decode(wire.encode(packet)[2:])
    fields[1 + place % (len(fields) - 1)] = value
    with contextlib.suppress(WireError):
        decoded = wire.FROM_HOST.decode(b"\0\1" + msgspec.msgpack.encode(fields))
        assert msgspec.msgpack.decode(wire.encode(decoded)[2:]) == fields


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"\0\1" + b"\x91" * 100_000,
        b"\0\1\xdd\xff\xff\xff\xff",
        wire.encode(wire.Admit()),
        wire.encode(wire.OpenChannel(-1)),
        wire.encode(wire.Join("a", "b", "\x1b[31m", 1, 0, True)),
        wire.encode(wire.Join("a", "b", "name\n", 1, 0, True)),
        wire.encode(wire.Beat(metrics={"evaluator/return": (1.0, 1.0)})),
        wire.encode(wire.Beat(metrics={"collector/return": (float("nan"), 1.0)})),
        wire.encode(wire.Beat(metrics={"collector/return": (1.0, 0.0)})),
    ],
    ids=range(10),
)
def test_these_are_refused(frame):
    with pytest.raises(WireError):
        wire.FROM_HOST.decode(frame)


def test_another_version_is_named():
    with pytest.raises(WireError, match="version 7 of the protocol, and this side version 1"):
        wire.FROM_HEAD.decode(b"\0\7whatever")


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
