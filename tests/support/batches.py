"""Batched environments whose right results are known, and the plain environments that they must equal."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from repertory.parts import BatchEnv
from tests.support.envs import Faulty, Trace
from tests.support.groups import group


class Traces(BatchEnv):
    """A batch of `Trace`, or of `Faulty` if it is told `how` to fail."""

    observation_space, action_space = Trace.observation_space, Trace.action_space

    def __init__(self, num_envs, **kwargs):
        self.num_envs = num_envs
        self.envs = [(Faulty if "how" in kwargs else Trace)(**kwargs) for _ in range(num_envs)]

    def seed(self, seeds):
        for env, seed in zip(self.envs, seeds.tolist(), strict=True):
            env.np_random = np.random.default_rng(seed)

    def reset(self, arrays):
        for index in np.flatnonzero(arrays.resetting):
            arrays.observation[index] = self.envs[index].reset()[0]

    def step(self, arrays):
        outputs = arrays.observation, arrays.reward, arrays.terminated, arrays.truncated
        for index, env in enumerate(self.envs):
            for output, value in zip(outputs, env.step(arrays.action[index]), strict=False):
                output[index] = value


class Drifters:
    """Agents with the array interface that join, wait, and end in either way, all at random."""

    agent_names = ("red_0", "blue_0", "red_1", "blue_1")
    observation_space = spaces.Dict(place=spaces.Box(-9, 9, (2,)), kind=spaces.Discrete(3, start=1))
    action_space = spaces.Dict(turn=spaces.Discrete(3, start=-1), push=spaces.Box(-1, 1, (2,), np.float64))

    rng = np.random.default_rng(0)

    def reset(self, *, seed=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.gone = np.zeros(4, bool)
        seen, info = self._show()
        self.acting[0] = True
        return seen, info

    def _show(self):
        self.place = self.rng.random((4, 2), np.float32)
        self.acting = (self.rng.random(4) < 0.7) & ~self.gone
        info = {
            "acting": self.acting,
            "action_mask": self.rng.random((4, 3)) < 0.7,
            "luck": self.rng.random(),
        }
        return {"place": self.place, "kind": self.rng.integers(1, 4, 4)}, info

    def step(self, actions):
        rewards = self.rng.random(4) + self.acting * (actions["turn"] + actions["push"].sum(1))
        terminated, truncated = self.rng.random((2, 4)) < 0.1
        self.gone |= terminated | truncated
        seen, info = self._show()
        return seen, rewards, terminated, truncated, info

    def state(self):
        return self.place[0]


class BatchOfDrifters(BatchEnv):
    agent_names, info_names, masked, state_size = Drifters.agent_names, ("luck",), True, 2
    observation_space, action_space = Drifters.observation_space, Drifters.action_space

    def __init__(self, num_envs):
        self.num_envs, self.envs = num_envs, [Drifters() for _ in range(num_envs)]

    def seed(self, seeds):
        for env, seed in zip(self.envs, seeds.tolist(), strict=True):
            env.rng = np.random.default_rng(seed)

    def _write(self, arrays, index, seen, info):
        for key, value in seen.items():
            arrays.observation[key][index] = value
        arrays.acting[index], arrays.action_mask[index] = info["acting"], info["action_mask"]
        arrays.info["luck"][index], arrays.state[index] = info["luck"], self.envs[index].state()

    def reset(self, arrays):
        for index in np.flatnonzero(arrays.resetting):
            self._write(arrays, index, *self.envs[index].reset())

    def step(self, arrays):
        for index, env in enumerate(self.envs):
            seen, *outcome, info = env.step({key: part[index] for key, part in arrays.action.items()})
            arrays.reward[index], arrays.terminated[index], arrays.truncated[index] = outcome
            self._write(arrays, index, seen, info)


class Counters(VectorEnv):
    """Environment i counts to i + 2, in the arrays of PyTorch or JAX, and takes no others. It pays the action."""

    single_observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)))
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, library, mode):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode(mode)}
        self.arrays = __import__(library, fromlist=["_"])
        self.count = self.arrays.zeros(num_envs)

    def _seen(self):
        seen = self.count[:, None] * 1
        return {"count": seen.requires_grad_() if hasattr(seen, "requires_grad_") else seen}

    def reset(self, *, seed=None, options=None):
        self.count = self.arrays.where(options["reset_mask"], 0, self.count) if options else self.count * 0
        return self._seen(), {}

    def step(self, actions):
        assert type(actions) is type(self.count)
        self.count = self.count + 1
        over = self.count == self.arrays.arange(self.num_envs) + 2
        info = {"final_obs": self._seen(), "depth": self.count * 10}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            self.count = self.arrays.where(over, 0, self.count)
        return self._seen(), actions * 1.0, over, over & False, info


def play_counters(library, mode):
    envs = group({"factory": Counters, "kwargs": {"library": library, "mode": mode}})
    envs.reset()
    for _ in range(3):
        envs.step({"default": np.array([1, 2])})
    lanes, name = envs.lanes["default"], "observation['count']"
    return (
        list(envs.finished),
        lanes.end.tolist(),
        lanes.observation[name].tolist(),
        lanes.final[name][1].tolist(),
    )
