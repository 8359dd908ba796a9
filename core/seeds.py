"""Every random stream in a run follows from the run's seed and a path that names the stream."""

import random
import sys
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Seeds:
    seed: int
    path: tuple[int, ...] = ()

    def child(self, *names: str | int) -> "Seeds":
        numbers = (zlib.crc32(name.encode()) if isinstance(name, str) else name for name in names)
        return Seeds(self.seed, (*self.path, *numbers))

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=self.path))

    def integer(self) -> int:
        """A Python int that fits int32 even after a vector environment adds its offsets."""
        return int(self.generator().integers(2**31 - 2**20))

    def seed_globals(self, *, gpus: bool = True) -> None:
        """For users' code that draws from the process-wide generators."""
        random.seed(self.integer())
        np.random.seed(self.integer())
        if torch := sys.modules.get("torch"):
            (torch if gpus else torch.default_generator).manual_seed(self.integer())


class OwnGenerators:
    """Within `with`, the process-wide generators go on from where they stood the last time.

    Outside it, they are as if nothing had been drawn or seeded.
    """

    def __init__(self) -> None:
        self._ours: _States | None = None

    def __enter__(self) -> None:
        self._theirs = _States.now()
        if self._ours:
            self._ours.restore()

    def __exit__(self, *_: object) -> None:
        self._ours = _States.now()
        self._theirs.restore()
        if self._theirs.torch is None and self._ours.torch is not None:  # imported since, and perhaps seeded
            sys.modules["torch"].default_generator.seed()


class _States(NamedTuple):
    python: Any
    numpy: Any
    torch: Any

    @classmethod
    def now(cls) -> "_States":
        torch = sys.modules.get("torch")
        return cls(random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        if self.torch is not None:
            sys.modules["torch"].set_rng_state(self.torch)
