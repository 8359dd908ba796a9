"""Writes the episodes that are played in an environment as a Minari data set."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core import files, optional_packages
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.data.policy_spaces import ACTING, CENTRAL
from repertory.core.envs.interface import Envs, Lanes
from repertory.core.errors import UsageError
from repertory.native import TERMINATED

_FLUSH_BYTES = 1 << 24  # Finished episodes are written once they take this much memory.


@dataclass
class _Episode:
    """What one lane has seen, done and got so far."""

    seen: list[Columns] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class DataSetWriter:
    """Logs the episodes in the first environment of a group, one for each agent that takes part.

    It is an `Evaluation`'s `Log`. The folder is made when the first episodes are written, and whatever has
    been written is a whole data set. Images are stored without loss.

    Args:
        folder: Where the data set goes. It must be new or empty.
        metadata: Minari's keys that say where the episodes came from.

    Attributes:
        episodes: The number of episodes that have been logged.
        steps: The number of steps in them.
    """

    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        optional_packages.require("minari", "record", "data")
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is not empty; record into a new folder")
        files.require_writable(folder)
        self._folder = folder.absolute()  # Minari cannot write to a relative path.
        self._metadata = metadata
        self._storage: Any = None
        self._running: dict[tuple[str, int], _Episode] = {}  # by policy and lane
        self._finished: list[Any] = []
        self._finished_bytes = 0
        self.episodes = self.steps = 0

    def acting(self, envs: Envs, actions: dict[str, Array]) -> None:
        if not (self.episodes or self._running):
            self._begin(envs)
        for policy, lanes in envs.lanes.items():
            for lane in np.flatnonzero(lanes.acting[: lanes.count // envs.count]).tolist():
                episode = self._running.setdefault((policy, lane), _Episode())
                episode.seen.append(_row(lanes.observation, lane))
                episode.actions.append(actions[policy][lane].copy())

    def _begin(self, envs: Envs) -> None:
        self._spaces, *others = (lanes.spaces for lanes in envs.lanes.values())
        if any(other.difference(self._spaces, exactly=True) for other in others):
            raise UsageError(
                "a data set has one observation space and one action space, but the agents' differ"
            )
        self._env_spec = envs.gymnasium_spec

    def stepped(self, envs: Envs, seed: int | None, *, cut: bool) -> None:
        for (policy, lane), episode in list(self._running.items()):
            lanes = envs.lanes[policy]
            end = int(lanes.end[lane])
            if end or lanes.acting[lane]:
                episode.rewards.append(float(lanes.reward[lane]))
            if end or cut:
                if end or lanes.acting[lane]:
                    episode.seen.append(_row(lanes.final if end else lanes.observation, lane))
                del self._running[policy, lane]
                self._finish(episode, lanes, seed, terminated=end == TERMINATED)
        if self._finished_bytes > _FLUSH_BYTES:
            self.flush()

    def _finish(self, episode: _Episode, lanes: Lanes, seed: int | None, *, terminated: bool) -> None:
        """Keeps an episode for writing, without a last action whose outcome is unknown."""
        from minari.data_collector import EpisodeBuffer

        steps = len(episode.rewards)
        if not steps:
            return
        seen = {name: np.stack([row[name] for row in episode.seen]) for name in episode.seen[0]}
        kept = lanes.spaces.info.leaves("info") if lanes.spaces.info else []
        last = np.arange(steps) == steps - 1
        self._finished.append(
            EpisodeBuffer(
                seed=seed,
                observations=lanes.spaces.observation.tree(seen.__getitem__),
                actions=lanes.actions.batched(np.stack(episode.actions[:steps])),
                rewards=episode.rewards,
                terminations=(last & terminated).tolist(),
                truncations=(last & (not terminated)).tolist(),
                infos={path[0]: seen[name] for name, path, _ in kept if name not in (ACTING, CENTRAL)},
            )
        )
        self._finished_bytes += columns.nbytes(lanes.spaces.seen, steps) + 64 * steps
        self.episodes += 1
        self.steps += steps

    def flush(self) -> None:
        """Writes the episodes that have finished."""
        finished, self._finished, self._finished_bytes = self._finished, [], 0
        if finished:
            self._storage = self._storage or self._create()
            self._storage.update_episodes(finished)

    def _create(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._folder.mkdir(parents=True, exist_ok=True)
        storage = MinariStorage.new(
            self._folder / "data",
            self._spaces.observation.to_gymnasium(),
            self._spaces.action.to_gymnasium(),
            self._env_spec,
            jpeg_encoding=False,
        )
        name = re.sub(r"[^-\w]", "_", self._folder.name)
        name += "" if re.fullmatch(r".+-v\d+", name) else "-v0"
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **self._metadata})
        return storage


def _row(shown: Columns, lane: int) -> Columns:
    return {name: column[lane].copy() for name, column in shown.items()}
