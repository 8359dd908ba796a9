"""The machine's checks at the door, and its threads. `tests/core/programs` holds its kernels to PyTorch."""

import gc
import time

import numpy as np
import psutil
import pytest

from repertory.native.machine.runner import Crew, Routine, run


def doubling(size, parts=1):
    operands = [(slot, "float32", 0, [1], 0, slot == 0) for slot in (0, 1, 1)]
    return Routine([("add", "float32", [size], operands, (), 0, parts)], 2)


def test_each_run_moves_on_by_its_rows_and_never_past_the_last():
    routine, columns = doubling(6), {"x": np.ones((10, 3), np.float32), "y": np.zeros((10, 3), np.float32)}
    assert routine.bind_rows(
        ((0, "y", np.dtype("float32"), (3,)), (1, "x", np.dtype("float32"), (3,))), columns, 3, 2
    )
    with pytest.raises(ValueError, match="not bound for 4 runs"):
        run((routine,), 4)
    assert run((routine,), 3) == 3
    assert columns["y"][:, 0].tolist() == [0, 0, 0, 2, 2, 2, 2, 2, 2, 0]


@pytest.mark.parametrize("column", [np.zeros((4, 3)), np.zeros((4, 2), np.float32), np.zeros(12, np.float32)])
def test_a_column_of_another_kind_is_not_bound(column):
    assert not doubling(6).bind_rows(((0, "y", np.dtype("float32"), (3,)),), {"y": column}, 0, 2)


@pytest.mark.parametrize(
    "array", [np.zeros(5, np.float32), np.zeros(12, np.float32)[::2], np.frombuffer(bytes(24), np.float32)]
)
def test_an_array_that_is_short_or_strided_or_read_only_is_refused(array):
    with pytest.raises(ValueError, match="an array"):
        doubling(6).bind(0, array)


def test_a_slot_that_is_not_bound_is_refused():
    with pytest.raises(ValueError, match="not bound"):
        run((doubling(6),))


@pytest.mark.parametrize(("index", "completed"), [(3, 1), (4, 0), (-1, 0), (2**62, 0)])
def test_an_index_outside_its_table_stops_the_run(index, completed):
    operands = [
        (0, "float32", 0, [1], 0, True),
        (1, "int64", 0, [1], 0, False),
        (2, "float32", 0, [0], 3, False),
    ]
    routine = Routine([("take", "float32", [1], operands, (4, 1), 0, 1)], 3)
    for slot, array in enumerate([np.zeros(1, np.float32), np.array([index]), np.zeros(4, np.float32)]):
        routine.bind(slot, array)
    assert run((routine,)) == completed


def test_a_crew_computes_every_part_and_its_threads_end_with_it():
    gc.collect()
    before = {thread.id for thread in psutil.Process().threads()}
    crew, routine = Crew(5), doubling(1001, parts=4)
    helpers = {thread.id for thread in psutil.Process().threads()} - before
    x, y = np.zeros((2, 1001), np.float32)
    routine.bind(0, y), routine.bind(1, x)
    for number in range(2000):
        x[:] = number
        run((routine,), 1, crew)
        assert (y == 2 * number).all()
    del crew
    assert len(helpers) == 4
    deadline = time.monotonic() + 10
    while helpers & {thread.id for thread in psutil.Process().threads()}:
        assert time.monotonic() < deadline
