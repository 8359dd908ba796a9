"""The adapter for a Gymnasium vector environment, in any of its three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from repertory.core.data import masks
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import Spaces
from repertory.core.envs.atari import LifeCounter
from repertory.core.envs.envpool import ANSWERED, RAW_REWARD
from repertory.core.envs.interface import Envs, Lanes, Source, calling
from repertory.native import LOST, TERMINATED, TRUNCATED
from repertory.native.steps.stepper import ONE_REWARD, RESETTING, STEPPING, numbers_in


def declared_mode(env: Any) -> Any:
    """Returns the autoreset mode that a vector environment says it has, or None."""
    # The attribute comes first, since some environments share one `metadata` between all instances.
    return getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")


class VectorEnvs(Envs):
    """Steps one vector environment, with a lane for each environment in it.

    The autoreset modes differ in what follows an episode's last step:

    - `NEXT_STEP`: the next step only resets that environment, so its lane does not act at that tick.
    - `SAME_STEP`: the environment has already been reset, and its last observation is in `info`.
    - `DISABLED`: this class resets it.

    In an asynchronous EnvPool, only the lanes whose environment has answered act.
    """

    def __init__(self, source: Source, env: Any, policy: str, spaces: Spaces, activity: Array) -> None:
        super().__init__(source, [env], env.num_envs, activity)
        self._policy = policy
        self._lanes = lanes = Lanes(spaces, env.num_envs)
        self.lanes = {policy: lanes}
        self._observation_writers = spaces.writers(lanes.observation, batched=True)
        self._final_writers = spaces.observation.writers(lanes.final)
        self._final_info_writers = spaces.writers(lanes.final, final=True)[len(self._final_writers) :]
        self._in_episode = np.zeros(env.num_envs, np.bool_)  # whose next answer is a step, and not a reset
        self._needs_mask = spaces.mask_in_info
        self._life_counter = LifeCounter(lanes) if source.by_lives else None
        self._lengths = np.zeros(env.num_envs, np.int64)
        self._mode = AutoresetMode(declared_mode(env) or AutoresetMode.NEXT_STEP)

    def _observe(self, observations: Any, info: Mapping[str, Any], to_act: Array | bool) -> None:
        """Writes a batch of observations into the lanes. The rows `to_act` must have their masks."""
        if self._needs_mask:
            masks.require_given(info, to_act, self.count)
        for writer in self._observation_writers:
            writer.write(observations, 0, info)

    def _reset(self, member: int, seed: int | None) -> None:
        with calling(self._activity, RESETTING, 0):
            observations, info = self._members[0].reset(seed=seed)
        self._observe(observations, info, to_act=True)
        self._lanes.acting[:] = self._in_episode[:] = info.get(ANSWERED, True)
        self.totals[:] = self._lengths[:] = 0

    def rest(self, index: int) -> None:
        """Does nothing, since a vector environment always steps all its environments."""

    def step(self, chosen: Mapping[str, Array]) -> int:
        try:
            steps = self._step(self._lanes.actions.batched(chosen[self._policy]))
        except Exception as error:
            self._recover(0, error)
            self._lanes.end[:] = LOST
            return 0
        self.has_worked = True
        return steps

    def _step(self, actions: Any) -> int:
        """Steps the vector environment, writes the outcome into the lanes, and returns the env steps."""
        lanes = self._lanes
        env = self._members[0]
        with calling(self._activity, STEPPING, 0):
            observations, rewards, terminated, truncated, info = env.step(actions)
        if np.ndim(rewards) > 1:
            raise ValueError(f"each environment's reward has shape {np.shape(rewards)[1:]}, {ONE_REWARD}")
        answered = info.get(ANSWERED, True)
        stepped = self._in_episode & answered  # Under NEXT_STEP, the others were only reset.
        ended = np.logical_or(terminated, truncated) & stepped
        to_act = True if self._mode is AutoresetMode.SAME_STEP else ~ended
        self._observe(observations, info, to_act)
        lanes.reward[:] = rewards
        if not np.isfinite(lanes.reward).all():
            raise ValueError("a reward is NaN or infinite")
        self.totals += np.where(stepped, info.get(RAW_REWARD, rewards), 0)
        self._lengths += stepped
        lanes.end[:] = 0
        lanes.acting[:] = ~ended & answered if self._mode is AutoresetMode.NEXT_STEP else True
        np.copyto(self._in_episode, lanes.acting, where=answered)
        if ended.any():
            lanes.end[ended] = np.where(terminated, TERMINATED, TRUNCATED)[ended]
            self._end_episodes(ended, info)
        if self._life_counter:
            self._life_counter.update(info["lives"])
        return int(np.count_nonzero(stepped))

    def _end_episodes(self, ended: Array, info: Mapping[str, Any]) -> None:
        """Writes the last observations of the episodes that `ended`, and adds those to `finished`."""
        lanes = self._lanes
        indices = np.flatnonzero(ended)
        final_info = info.get("final_info", {key: info[key] for key in info if key != "final_obs"})
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise ValueError("with the autoreset mode SAME_STEP, info must have an episode's final_obs")
            for writer in self._final_writers:
                writer.write_rows(info["final_obs"], indices.tolist())
            for writer in self._final_info_writers:
                for index in indices.tolist():
                    seen = masks.row_of(lanes.spaces.observation.tree(lanes.final.__getitem__), index)
                    writer.write(seen, index, masks.row_of(final_info, index))
        else:
            for name, column in lanes.observation.items():
                lanes.final[name][ended] = column[ended]
        if self._mode is AutoresetMode.DISABLED:
            with calling(self._activity, RESETTING, 0):
                observations, reset_info = self._members[0].reset(options={"reset_mask": ended})
            # That `info` covers only the environments that were reset, so the other rows are put back.
            continuing = {name: column[~ended] for name, column in lanes.observation.items()}
            self._observe(observations, reset_info, to_act=ended)
            for name, rows in continuing.items():
                lanes.observation[name][~ended] = rows
        self._report(indices, final_info)
        self.totals[ended] = self._lengths[ended] = 0

    def _report(self, indices: Array, info: Any) -> None:
        """Adds these environments' episodes to `finished`, with the numbers at the top of their `info`."""
        if not isinstance(info, Mapping) or any(map(_holds_objects, info.values())):
            for index in indices.tolist():
                numbers = numbers_in(masks.row_of(info, index))
                self.finished.singles.append(
                    (index, float(self.totals[index]), int(self._lengths[index]), numbers)
                )
            return
        columns = {
            f"info/{key}": np.where(info.get(f"_{key}", True), column, np.nan)[indices]
            for key, column in info.items()
            if isinstance(column, np.ndarray)
            and column.shape == (self.count,)
            and column.dtype.kind in "biuf"
            if not str(key).startswith("_")
        }
        table = np.stack([indices, self.totals[indices], self._lengths[indices], *columns.values()], 1)
        self.finished.tables(list(columns)).append(table)


def _holds_objects(column: Any) -> bool:
    """Whether an entry of `info` has a Python object for each environment, which only a loop can look at."""
    return isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype == object)
