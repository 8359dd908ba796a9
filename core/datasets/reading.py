"""Opens a Minari data set, and reads its episodes as fragments."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from repertory.core import optional_packages
from repertory.core.algorithms.base import Algorithm
from repertory.core.data import masks
from repertory.core.data.columns import Columns, Fields
from repertory.core.data.policy_spaces import Spaces
from repertory.core.data.spaces import Space
from repertory.core.datasets.episodes import EpisodeConverter
from repertory.core.errors import ConfigError

_KEY = "data.source"


class DataSet:
    """The episodes that `data.source` names. Nothing is downloaded, and no code that it names is run.

    Attributes:
        episodes: The number of its episodes.
        steps: The number of steps in them all.

    Raises:
        ConfigError: There is no such data set, or it is damaged or empty.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        optional_packages.require("minari", _KEY, "data")
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage

        folder = _find(source)
        with self._reading("its metadata"):
            # Without these, Minari would build the environment that the file names.
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise ValueError("it does not state its spaces")
            self._data = MinariDataset(folder)
            self.episodes, self.steps = int(self._data.total_episodes), int(self._data.total_steps)
        if not self.steps:
            raise ConfigError(f"{_KEY}: {source} has no steps", _KEY)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Damage can surface as almost anything, from JSON, HDF5 or an assertion.
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"{_KEY}: cannot read {what} in {self._source} ({cause})", _KEY) from None

    def spaces(self) -> Spaces:
        """Returns the spaces that it declares, with a mask if its first episode's `infos` have one."""
        from repertory.core.envs.mask_detection import with_declared_mask

        declared = (
            Space.of(self._data.observation_space, f"in {_KEY}, the observation"),
            Space.of(self._data.action_space, f"in {_KEY}, the action"),
        )
        spaces = with_declared_mask(Spaces(*declared))
        with self._reading("episode 0"):
            in_info = masks.given_in(self._data[0].infos)
        return spaces.with_flags() if in_info and spaces.action.groups and not spaces.info else spaces

    def fragments(
        self, numbers: Iterable[int], algorithm: Algorithm, step: Fields, reward_clip: float | None
    ) -> Iterator[Columns]:
        """Yields these episodes as an algorithm's collectors would have sent them, one in each fragment.

        Raises:
            ConfigError: An episode is damaged, does not fit the algorithm's spaces, or holds NaN.
        """
        converter = EpisodeConverter(algorithm, step, reward_clip)
        numbers = list(numbers)
        episodes: Iterator[Any] = self._data.iterate_episodes(numbers)
        for number in numbers:
            with self._reading(f"episode {number}"):
                episode = next(episodes)
            try:
                fragment = converter(episode)
            except ValueError as error:
                raise ConfigError(f"{_KEY}: in episode {number} of {self._source}, {error}", _KEY) from None
            yield fragment


def _find(source: str) -> Path:
    """Returns the folder that has a data set's `metadata.json`. A source that is not absolute is an id."""
    from minari.storage.datasets_root_dir import get_dataset_path

    is_id = not Path(source).is_absolute()
    root = Path(get_dataset_path(source) if is_id else source)
    for folder in (root / "data", root):
        if (folder / "metadata.json").is_file():
            return folder
    if is_id:
        message = (
            f"{source} is neither a folder nor among Minari's local data sets; to fetch a published one,"
        )
        raise ConfigError(f"{_KEY}: {message} run: minari download {shlex.quote(source)}", _KEY)
    problem = "is not a Minari data set, which has data/metadata.json" if root.exists() else "does not exist"
    raise ConfigError(f"{_KEY}: {source} {problem}", _KEY)
