"""Checks a recorded episode against a policy's spaces, and turns it into the rows of a fragment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.core.algorithms.base import Algorithm
from repertory.core.data import columns, fragments, masks
from repertory.core.data.columns import Array, Columns, Fields
from repertory.core.data.episode_function import EpisodeFunction
from repertory.core.data.policy_spaces import FLAGS
from repertory.core.data.spaces import MASK, Space
from repertory.native import STEP, TERMINATED, TRUNCATED

_NUMBER = Space("Box", "float32")
_FLAG = Space("MultiBinary", "bool", low=(0,), high=(1,))
_ROUNDING = 1e-6  # An action may lie outside its bounds by this share of their size.


class EpisodeConverter:
    """Makes a fragment of each of Minari's episodes, whose n steps come with n + 1 observations.

    A step with a flag closes a segment, wherever it is, and a termination wins over a truncation. A last step
    without a flag counts as truncated. A recurrent state is stored as zeros.

    Args:
        algorithm: Gives the spaces, the scale of the actions and any `policy.on_episode`.
        step: The fields of a stored step.
        reward_clip: The limit of a reward's size, if it has one.
    """

    def __init__(self, algorithm: Algorithm, step: Fields, reward_clip: float | None) -> None:
        self._algorithm = algorithm
        self._fields = fragments.fragment_fields(step)
        self._reward_clip = reward_clip or np.inf
        self._on_episode = None
        if function := algorithm.settings.on_episode:
            logged = fragments.step_fields(algorithm.spaces.seen, algorithm.recorded)
            self._on_episode = EpisodeFunction(function, logged)

    def __call__(self, episode: Any) -> Columns:
        """Returns the fragment, or raises a `ValueError` that names the field and the step at fault."""
        steps = len(episode.rewards)
        taken = {
            "reward": _checked(episode.rewards, "rewards", _NUMBER, steps).clip(
                -self._reward_clip, self._reward_clip
            ),
            "action": self._actions(episode.actions, steps),
        }
        seen = self._seen(episode, steps + 1)
        if mask := self._algorithm.mask:
            forbidden = self._algorithm.actions.forbidden(taken["action"], seen[mask][:-1])
            _refuse_any(forbidden, "actions", "is one that its mask forbids")
        terminated = _checked(episode.terminations, "terminations", _FLAG, steps)
        closes = terminated | _checked(episode.truncations, "truncations", _FLAG, steps)
        closes[-1:] = True

        step_rows = np.arange(steps) + np.cumsum(closes) - closes
        closing_rows = step_rows[closes] + 1
        fragment = columns.allocate(self._fields, steps + len(closing_rows))
        for name, column in taken.items():
            fragment[name][step_rows] = column
        for name, column in seen.items():
            fragment[name][step_rows] = column[:-1]
            fragment[name][closing_rows] = column[1:][closes]
        fragment["mark"][step_rows] = STEP
        fragment["mark"][closing_rows] = np.where(terminated[closes], TERMINATED, TRUNCATED)
        if self._on_episode:
            self._on_episode.apply(fragment)
        return fragment

    def _actions(self, actions: Any, steps: int) -> Array:
        """Returns the actions in the form that the algorithm would have chosen them in."""
        layout = self._algorithm.actions
        chosen = np.zeros((steps, layout.groups + layout.reals))
        for name, path, leaf in layout.space.leaves("action"):
            field = name.replace("action", "actions", 1)
            values = _checked(_part(actions, path, field), field, leaf, steps).reshape(steps, leaf.size)
            low, high = (bound.ravel().astype(np.float64) for bound in leaf.bounds)
            if leaf.kind == "Box":
                slack = _ROUNDING * np.maximum(np.minimum(abs(low), abs(high)), 1)
                outside = (values < low - slack) | (values > high + slack)
                _refuse_any(outside, field, f"lies outside {leaf.to_gymnasium()}")
            chosen[:, layout.spans[name]] = values.clip(low, high) if leaf.kind == "Box" else values - low
        if self._algorithm.scales_actions:
            chosen = layout.unscaled(chosen)
        return chosen.reshape(steps, *layout.field.shape)

    def _seen(self, episode: Any, rows: int) -> Columns:
        """Returns the columns of the observations, and of what is kept of `infos`."""
        spaces = self._algorithm.spaces
        infos = episode.infos or {}
        seen = {}
        for name, path, leaf in spaces.observation.leaves():
            field = name.replace("observation", "observations", 1)
            seen[name] = _checked(_part(episode.observations, path, field), field, leaf, rows)
        for name, path, leaf in spaces.info.leaves("info") if spaces.info else ():
            field = name.replace("info", "infos", 1)
            if name != FLAGS:
                seen[name] = _checked(_part(infos, path, field), field, leaf, rows)
                continue
            given = masks.given_in(infos)
            if spaces.observation.mask:
                given.append(spaces.observation.tree(seen.__getitem__)[MASK])
            if not given:
                raise ValueError(f"{field} is missing, though the environment has a mask")
            each = [
                _checked(masks.batch_flags(spaces.action, mask, field, np), field, leaf, rows)
                for mask in given
            ]
            seen[name] = np.logical_and.reduce(each)
        return seen


def _part(values: Any, path: tuple[str | int, ...], field: str) -> Any:
    """Returns the leaf that lies at `path` in nested dicts and tuples."""
    for key in path:
        keys = values if isinstance(values, Mapping) else range(len(values) * isinstance(values, tuple))
        if key not in keys:
            raise ValueError(f"{field} is missing")
        values = values[key]
    return values


def _checked(values: Any, field: str, leaf: Space, rows: int) -> Array:
    """Returns so many values of a leaf in its dtype. The bounds of a Box are not checked."""
    given = np.asarray(values)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"{field} does not hold numbers, as {leaf} would")
    if given.shape != (rows, *leaf.shape) and not (leaf.size == 1 and given.shape in ((rows,), (rows, 1))):
        raise ValueError(f"{field} has the shape {list(given.shape)}, not {[rows, *leaf.shape]}")
    given = given.reshape(rows, *leaf.shape)
    with np.errstate(all="ignore"):
        converted = given.astype(leaf.dtype)
    if converted.dtype.kind == "f":
        _refuse_any(~np.isfinite(converted), field, "holds NaN or infinity")
        return converted
    outside = converted != given
    if leaf.kind != "Box":
        outside |= (converted < leaf.bounds[0]) | (converted > leaf.bounds[1])
    _refuse_any(outside, field, "is neither true nor false" if leaf is _FLAG else f"is not in {leaf}")
    return converted


def _refuse_any(wrong: Array, field: str, problem: str) -> None:
    if wrong.any():
        raise ValueError(f"{field} at step {np.argwhere(wrong)[0][0]} {problem}")
