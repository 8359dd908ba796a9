"""Records episodes as videos, a file for each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core import optional_packages
from repertory.core.data.columns import Array
from repertory.core.envs.interface import Envs
from repertory.core.errors import UsageError

_DEFAULT_FPS = 15


def _rendered(envs: Envs) -> Array | None:
    """Returns what the first environment renders, or None if that is not a colour image."""
    render = envs.attribute_of_first("render")
    try:
        drawn = render() if render else None
    except NotImplementedError:
        return None
    if isinstance(drawn, tuple | list) and drawn:  # a vector environment renders each of its own
        drawn = drawn[0]
    frame = np.asarray(drawn)
    if frame.ndim == 4:  # or gives them as one array
        frame = frame[0]
    if frame.ndim == 3 and frame.shape[2] in (3, 4):
        return np.ascontiguousarray(frame[:, :, :3], np.uint8)
    return None


def _observed(envs: Envs) -> Array | None:
    """Returns the newest frame of the first lane's observation, or None if that is not an image."""
    lanes = next(iter(envs.lanes.values()))
    observation = lanes.observation.get("observation", np.zeros(1))[0]
    if observation.ndim != 3 or observation.dtype != np.uint8:
        return None
    if observation.shape[2] == 3:
        return np.ascontiguousarray(observation)
    return np.repeat(observation[-1, :, :, None], 3, axis=2)  # the last of a stack of grey frames


def frame_of(envs: Envs) -> Array:
    """Returns the next frame of the video, as uint8 of shape `[height, width, 3]`."""
    frame = _rendered(envs)
    if frame is None:
        frame = _observed(envs)
    if frame is None:
        raise UsageError(
            'a video needs an environment whose render() gives images, as with render_mode="rgb_array"'
        )
    return frame


class VideoWriter:
    """Writes each episode to the MP4 file that `path_of` names.

    Call it before each step, and `close` it after.
    """

    def __init__(self, path_of: Callable[[int], Path]) -> None:
        self._ffmpeg = optional_packages.require("imageio_ffmpeg", "a video", "video")
        self._path_of = path_of
        self._episode = -1
        self._encoder: Any = None  # the generator that takes the frames of the open file

    def __call__(self, envs: Envs, episode: int) -> None:
        """Adds a frame to that episode's video."""
        frame = frame_of(envs)
        if episode != self._episode:
            self._open(envs, episode, frame)
        self._encoder.send(frame)

    def _open(self, envs: Envs, episode: int, frame: Array) -> None:
        """Finishes the last episode's file, and begins this one's, at the size of `frame`."""
        self.close()
        path = self._path_of(episode).absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise UsageError(f"cannot write to {path.parent}: {error.strerror}") from None
        metadata = envs.attribute_of_first("metadata") or {}
        fps = metadata.get("render_fps") or _DEFAULT_FPS
        height, width = frame.shape[:2]
        self._encoder = self._ffmpeg.write_frames(str(path), (width, height), fps=fps, macro_block_size=2)
        self._encoder.send(None)  # starts the generator
        self._episode = episode

    def close(self) -> None:
        """Finishes the file that is being written, if there is one."""
        encoder = self._encoder
        self._encoder = None
        if encoder is not None:
            encoder.close()
