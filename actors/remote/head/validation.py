"""Checks the values that a host sends, so that none can make another actor fail."""

import numpy as np

from repertory.actors.protocol.wire import WireError
from repertory.core.data import frame_stacks
from repertory.core.data.columns import Columns, Limits
from repertory.native import CUT, STEP

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def check_values(columns: Columns, limits: Limits) -> None:
    """Raises `WireError` unless all floats are finite, all flags are 0 or 1, and all are within `limits`."""
    unlimited = [name for name, column in columns.items() if column.dtype.kind in "iu" and name not in limits]
    for name, column in frame_stacks.unpacked(columns, but=unlimited).items():
        if not column.size:
            continue
        kind = column.dtype.kind
        if kind == "f" and not float(np.abs(column).max()) <= _LARGEST_FLOAT32:  # NaN fails this too.
            raise WireError(f"{name} holds NaN or infinity")
        if kind == "b" and column.view(np.uint8).max() > 1:
            raise WireError(f"{name} holds a flag that is neither true nor false")
        if name in limits:
            low, high = limits[name]
            if ((column < low) | (column > high)).any():
                raise WireError(f"{name} holds a value outside its space")


def check_segments(fragment: Columns, lanes: int, newest: int) -> int:
    """Checks that a fragment's rows make closed segments, lane by lane, and returns its number of steps.

    Args:
        fragment: The rows that were sent.
        lanes: How many lanes the policy has in one group.
        newest: The latest version of the weights that the host can know.

    Raises:
        WireError: A mark, a lane or a version is not one that a collector could have written.
    """
    mark, lane, version = fragment["mark"], fragment["lane"], fragment["version"]
    if not len(mark):
        return 0
    if mark.min() < STEP or mark.max() > CUT:
        raise WireError("a row has an unknown mark")
    if lane.min() < 0 or lane.max() >= lanes or (lane[1:] < lane[:-1]).any():
        raise WireError("the lanes are out of range, or out of order")
    is_step = mark == STEP
    is_last_of_lane = np.append(lane[1:] != lane[:-1], True)
    if (is_step & is_last_of_lane).any() or ((mark == CUT) & ~is_last_of_lane).any():
        raise WireError("a segment is not closed, or goes on after it was cut")
    is_unknown_version = (version < 0) | (version > newest)
    if is_unknown_version[is_step].any():
        raise WireError("a step names weights that were never sent")
    return int(np.count_nonzero(is_step))
