"""Every random stream in a run follows from the run's seed and a path that names the stream."""

import random
import sys
import zlib
from dataclasses import dataclass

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

    def seed_globals(self) -> None:
        """For users' code that draws from the process-wide generators."""
        random.seed(self.integer())
        np.random.seed(self.integer())
        if torch := sys.modules.get("torch"):
            torch.manual_seed(self.integer())
