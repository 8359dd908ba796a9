"""Saves replay to disk while the run goes on, and restores it.

Saved replay is an uncompressed .npz. That is a zip, so each array has a CRC. Its members are:

- `tables.json`: the format and each table's shape, which the tables that restore it must match.
- `random.json`: the state of the samplers' generator.
- `<policy>/state/<name>`: the table's bookkeeping.
- `<policy>/columns/<index>`: the store's columns, as far as they have been filled.
- `<policy>/frames/<index>` and `<policy>/frames/<index>/head`: the frames of each stacked column.
- `<policy>/overwritten`: the number of rows that were inserted while the table was being saved.
"""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from repertory.core import files
from repertory.core.data.columns import Array, Columns, unprefixed
from repertory.core.errors import CheckpointError
from repertory.core.replay.pace import Pace
from repertory.core.replay.store import Store
from repertory.core.replay.table import Table
from repertory.core.user_code import name_of

FORMAT = 2  # Format 1 holds every row of the capacity, written or not. Both can be read.
_CHUNK = 1 << 20  # bytes that are read or written at a time


def prepare(
    tables: Mapping[str, Table], paces: Mapping[str, Pace], rng: np.random.Generator, path: Path
) -> Callable[[], None]:
    """Copies the tables' bookkeeping now, and returns a function that writes the file, for another thread.

    The columns are not copied. Inserts overwrite the oldest rows while they are being written, so
    the file ends by saying how many, and `restore` leaves those out.
    """
    bookkeeping = {name: table.bookkeeping(paces[name]) for name, table in tables.items()}
    filled = {name: table.filled for name, table in tables.items()}
    random_state = json.dumps(rng.bit_generator.state)

    def write() -> None:
        with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("tables.json", _describe(tables))
            archive.writestr("random.json", random_state)
            for name, table in tables.items():
                _write_table(archive, name, table.store, bookkeeping[name], filled[name])

    return write


def restore(
    tables: Mapping[str, Table], paces: Mapping[str, Pace], rng: np.random.Generator, path: Path
) -> None:
    """Fills empty tables, and sets their paces and their generator, from saved replay.

    Raises:
        CheckpointError: The file is damaged, or is of other tables. The tables must then be thrown away.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.read("tables.json").decode() not in (_describe(tables), _describe(tables, version=1)):
                raise CheckpointError(
                    f"{path} was saved with another capacity, sampler, n_step, spaces or learner.hosts"
                )
            for name, table in tables.items():
                _read_table(archive, name, table, paces[name])
            rng.bit_generator.state = json.loads(archive.read("random.json"))
    except CheckpointError:
        raise
    except Exception as error:  # Damage can surface as almost anything, from zipfile, NumPy or the ring.
        raise CheckpointError(f"{path} is damaged ({error})") from None


def _describe(tables: Mapping[str, Table], version: int = FORMAT) -> str:
    """Returns the text of `tables.json`."""
    shapes = {
        name: [
            {column: (field.dtype, field.shape) for column, field in table.spec.step.items()},
            table.spec.rows,
            table.spec.wants.window,
            name_of(table.spec.settings.sampler),
            *table.spec.stacked,
        ]
        for name, table in tables.items()
    }
    return json.dumps({"format": version, "tables": shapes})


def _write_table(
    archive: zipfile.ZipFile, name: str, store: Store, bookkeeping: Columns, filled: int
) -> None:
    for key, array in bookkeeping.items():
        _write_array(archive, f"{name}/state/{key}", array)
    for index, column in enumerate(store.columns.values()):
        _write_array(archive, f"{name}/columns/{index}", column[:filled])
    for index, frame_ring in enumerate(store.frame_rings.values()):
        _write_array(archive, f"{name}/frames/{index}", frame_ring.ring[: frame_ring.head])
        _write_array(archive, f"{name}/frames/{index}/head", np.array([frame_ring.head]))
    _write_array(archive, f"{name}/overwritten", store.ring.head - bookkeeping["ring/head"])


def _read_table(archive: zipfile.ZipFile, name: str, table: Table, pace: Pace) -> None:
    for index, column in enumerate(table.store.columns.values()):
        _read_into(archive, f"{name}/columns/{index}", column)
    for index, frame_ring in enumerate(table.store.frame_rings.values()):
        head = np.zeros(1, np.int64)
        _read_into(archive, f"{name}/frames/{index}", frame_ring.ring)
        _read_into(archive, f"{name}/frames/{index}/head", head)
        frame_ring.head = int(head[0])
    arrays = {
        member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
        for member in archive.namelist()
        if member.startswith((f"{name}/state/", f"{name}/overwritten"))
    }
    overwritten = int(arrays[f"{name}/overwritten"][0])
    table.restore(unprefixed(f"{name}/state/", arrays), overwritten, pace)


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    raw = array.reshape(-1).view(np.uint8)
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
        for start in range(0, len(raw), _CHUNK):
            # The array may change meanwhile, so each chunk is copied for its CRC to be of what is written.
            member.write(raw[start : start + _CHUNK].tobytes())


def _read_into(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Reads a saved array into the first rows of `array`."""
    with archive.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, _ = np.lib.format.read_array_header_1_0(member)
        raw = array[: shape[0]].reshape(-1).view(np.uint8)
        for start in range(0, len(raw), _CHUNK):
            raw[start : start + _CHUNK] = np.frombuffer(member.read(_CHUNK), np.uint8)
