"""A model's weights as named views of one buffer, so that they are published with one copy."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from repertory.core.data.columns import Array, Columns, Fields, aligned_zeros
from repertory.core.errors import CheckpointError


class Weights:
    """Arrays with the given fields, which start as zeros.

    Args:
        zeros: Makes the buffer, given its size in bytes.

    Attributes:
        fields: The dtype and shape of each.
        starts: The byte at which each starts.
        bytes: The whole buffer, as uint8.
        arrays: A view of it for each field, under the names of the model's state dict.
    """

    def __init__(self, fields: Fields, zeros: Callable[[int], Array] = aligned_zeros) -> None:
        starts, size = _layout(fields)
        self.fields = fields
        self.starts = dict(zip(fields, starts, strict=True))
        self.bytes = zeros(size)
        self.arrays: Columns = {
            name: self.bytes[start : start + field.nbytes].view(field.dtype).reshape(field.shape)
            for (name, field), start in zip(fields.items(), starts, strict=True)
        }

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Copies `arrays` into the buffer.

        Raises:
            CheckpointError: Their names or shapes are not exactly these weights'. Nothing is then changed.
        """
        for name in dict.fromkeys([*self.arrays, *arrays]):
            expected = self.arrays[name].shape if name in self.arrays else "absent"
            given = arrays[name].shape if name in arrays else "absent"
            if given != expected:
                raise CheckpointError(f"the weights do not fit the model: {name} is {given}, not {expected}")
        for name, array in self.arrays.items():
            array[...] = arrays[name]

    def spans(self, names: Iterable[str]) -> list[tuple[int, int]]:
        """Returns where these float32 arrays lie, as a first float and a count for each run of neighbours."""
        spans: list[tuple[int, int]] = []
        for first, count in sorted((self.starts[name] // 4, self.arrays[name].size) for name in names):
            if spans and sum(spans[-1]) == first:
                spans[-1] = (spans[-1][0], spans[-1][1] + count)
            else:
                spans.append((first, count))
        return spans

    def copy(self) -> Columns:
        """Returns a copy of each array, which shares no memory with the buffer."""
        return {name: array.copy() for name, array in self.arrays.items()}


def weights_nbytes(fields: Fields) -> int:
    """Returns the size of the buffer that holds weights with these fields."""
    _, size = _layout(fields)
    return size


def byte_spans(fields: Fields, names: Collection[str]) -> tuple[slice, ...]:
    """Returns where the named weights lie in the buffer of all `fields`, with neighbours joined."""
    starts, size = _layout(fields)
    spans: list[slice] = []
    for name, start, stop in zip(fields, starts, [*starts[1:], size], strict=False):
        if name in names:
            spans.append(slice(spans.pop().start if spans and spans[-1].stop == start else start, stop))
    return tuple(spans)


def _layout(fields: Fields) -> tuple[list[int], int]:
    """Returns the byte at which each field starts, and the size of the whole buffer."""
    starts = []
    size = 0
    for field in fields.values():
        # Each field is aligned to its dtype. Weights that are all float32 have no gaps, so are one vector.
        size += -size % np.dtype(field.dtype).itemsize
        starts.append(size)
        size += field.nbytes
    return starts, size
