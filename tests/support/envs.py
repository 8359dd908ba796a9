import ctypes
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

EPISODE, TIME, LENGTH, TERMINATES, HISTORY = range(5)


class Trace(gymnasium.Env):
    """Each observation says enough to check the transition that leads to it.

    It is [a random episode id, the step number, the episode's length, whether the episode will
    terminate, the last 8 actions as bits], in one array that is changed in place.
    """

    observation_space = spaces.Box(0, 256, (5,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(1, 2, 3, 5, 9, 17), pause=0.0):
        self.lengths, self.pause, self.state = lengths, pause, np.zeros(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.state[:] = rng.random(), 0, self.lengths[rng.integers(len(self.lengths))], rng.integers(2), 0
        return self.state, {}

    def step(self, action):
        assert action in (0, 1) and self.state[TIME] < self.state[LENGTH]
        if self.pause:
            time.sleep(self.pause)
        self.state[TIME] += 1
        self.state[HISTORY] = (2 * self.state[HISTORY] + action) % 256
        over = self.state[TIME] == self.state[LENGTH]
        # A termination sets both flags, as a time limit on the same step would.
        return (
            self.state,
            self.state[TIME] + self.state[EPISODE],
            over and bool(self.state[TERMINATES]),
            over,
            {},
        )


def vector_trace(num_envs, mode, lengths=(2, 3)):
    def make():  # Gymnasium itself keeps `final_obs` by reference across the reset
        return gymnasium.wrappers.TransformObservation(Trace(lengths), np.copy, None)

    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode, copy=False)


class Faulty(Trace):
    """Fails at its step number `at`. With `once`, only the environment that first creates that file does."""

    def __init__(self, how, at=10, once=None, **kwargs):
        super().__init__(**kwargs)
        assert how != "unborn"
        self.how, self.at, self.once, self.steps = how, at, once, 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps == self.at and self._my_turn():
            return self.misbehave(observation, reward, rest)
        return observation, reward, *rest

    def _my_turn(self):
        try:
            return self.once is None or Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False

    def misbehave(self, observation, reward, rest):
        match self.how:
            case "raise":
                raise RuntimeError("the simulator fell over \x1b[31m[bold]")
            case "exit":
                sys.exit(3)
            case "abort":
                os.write(2, b"ERROR: the licence has run out\n")
                os._exit(9)
            case "segfault":
                ctypes.string_at(0)
            case "sleep":
                time.sleep(1e6)
            case "stuck":  # in C, holding the GIL, where no Python handler can run
                while True:
                    sum(range(10**12))
            case "nan_reward":
                return observation, np.nan, *rest
            case "nan_observation":
                return observation * np.nan, reward, *rest
        raise AssertionError(self.how)


class Seeded(Trace):
    """Writes down each seed that it is given."""

    def __init__(self, log):
        super().__init__(pause=0.0002)
        self.log = Path(log)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with self.log.open("a") as file:
                print(seed, file=file)
        return super().reset(seed=seed)


class Counted(Trace):
    """Adds a byte to `log` at every step, and is slow while `gate` exists."""

    def __init__(self, log, gate, pause):
        super().__init__()
        self.log, self.gate = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), Path(gate)

    def step(self, action):
        os.write(self.log, b".")
        self.pause = 0.004 if self.gate.exists() else 0
        return super().step(action)


class Film(gymnasium.Env):
    """Frames that give their episode and step number, and then noise that follows from those two."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=8, lengths=(1, 2, 7, 30)):
        self.observation_space, self.lengths = spaces.Box(0, 255, (side, side), np.uint8), lengths

    @staticmethod
    def frame(episode, time, shape):
        frame = np.random.default_rng([episode, time]).integers(0, 256, shape, np.uint8)
        frame[0, :2] = episode, time
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.np_random.integers(256), 0
        self.length = self.np_random.choice(self.lengths)
        return self.frame(self.episode, 0, self.observation_space.shape), {}

    def step(self, action):
        self.time += 1
        frame = self.frame(self.episode, self.time, self.observation_space.shape)
        return frame, 1.0, False, self.time == self.length, {}


def stacked_film(**kwargs):
    return gymnasium.wrappers.FrameStackObservation(Film(**kwargs), 4)


def require_whole_stacks(stacks):
    """Each is the last four frames of a `Film`, the first repeated where there were not yet four."""
    for stack in stacks:
        episode, time = stack[-1, 0, :2].tolist()
        frames = [Film.frame(episode, max(time - back, 0), stack.shape[1:]) for back in (3, 2, 1, 0)]
        np.testing.assert_array_equal(stack, frames)


class Parent(Trace):
    """Owns two child processes, one of which leaves its process group."""

    def __init__(self):
        super().__init__(pause=0.001)
        self.children = [subprocess.Popen(["sleep", "600"], start_new_session=away) for away in (False, True)]


class Constant(gymnasium.Env):
    """One state, reward 1, and an ending every 3 steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminates=False, length=3):
        self.terminates, self.length = terminates, length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return np.ones(1, np.float32), 1.0, over and self.terminates, over, {}


def short_or_long(context):
    return Constant(length=100 if context.index % 2 else 1)


SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float64),
    "bytes": spaces.Box(0, 255, (3,), np.uint8),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[5, -1], [0, 0]]),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    "nested": spaces.Dict(z=spaces.Dict(b=spaces.Discrete(4), a=spaces.Box(0, 255, (2,), np.uint8)), y=spaces.Box(0, 1, ())),
    "image": spaces.Box(0, 255, (2, 36, 40), np.uint8),
    "image_last": spaces.Box(0, 255, (36, 40, 3), np.uint8),
    "huge": spaces.Box(0, 255, (1024, 1024), np.uint8),
    "bounded": spaces.Box(np.array([0, -0.1]), np.array([5, 0.3]), dtype=np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "board": spaces.Box(0, 1, (6, 7, 2), np.int8),
    "mixed": spaces.Dict(board=spaces.Box(0, 1, (3, 3, 2)), view=spaces.Box(0, 255, (36, 36, 1), np.uint8), speed=spaces.Box(-1, 1, (2,))),
    "masked": spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(-5, 9, (3,))),
    "hybrid": spaces.Dict(move=spaces.Box(0, 1, (2, 1)), gear=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2)])),
    "pair": spaces.MultiDiscrete([6, 7]),
    "alike": spaces.Dict({"pos.x": spaces.Box(0, 1), "pos_x": spaces.Box(0, 1), "位置": spaces.Box(0, 1), "action_mask": spaces.Tuple([spaces.MultiBinary(6), spaces.MultiBinary(7)])}),
    "text": spaces.Text(5),
}  # fmt: skip


class Spaced(gymnasium.Env):
    def __init__(self, observation="box", action="discrete"):
        self.observation_space, self.action_space = SPACES[observation], SPACES[action]
        self.seen = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.seen, 1.0, False, self.time == 4, {}


class Cue(gymnasium.Env):
    """One step. It shows one of three cues, and pays 1 for answering with the same one."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3, start=-1), noise=spaces.Box(-1, 1, (2,)))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"cue": self.np_random.integers(-1, 2), "noise": self.np_random.uniform(-1, 1, 2)}
        return self.seen, {}

    def step(self, action):
        return self.seen, 1 - float(np.abs(action - self.seen["cue"]).sum()), True, False, {}


class Recall(gymnasium.Env):
    """Shows one of two cues at the first step only, and pays 1 for naming it at the last."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            np.float32([0, self.time == self.length - 1]),
            float(over and action == self.cue),
            over,
            False,
            {},
        )


class Doors(gymnasium.Env):
    """Two steps. Action k pays k, but at each step some are forbidden, and at the end all are."""

    action_space = spaces.Discrete(4)

    def __init__(self, where="info"):
        self.where, self.observation_space = where, spaces.Box(0, 2, (1,))
        if where == "observation":
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=spaces.MultiBinary(4))

    def _show(self):
        self.mask, x = np.int8([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]][self.time]), np.float32([self.time])
        return (
            (x, {"action_mask": self.mask})
            if self.where == "info"
            else ({"x": x, "action_mask": self.mask}, {})
        )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.mask[action], "a forbidden action"
        self.time += 1
        observation, info = self._show()
        return observation, float(action), self.time == 2, False, info


def vector_doors(num_envs, mode):
    return SyncVectorEnv([Doors] * num_envs, autoreset_mode=mode)


class Dials(gymnasium.Env):
    """One step, which pays 1 less the distance of the action from a fixed one. It sees only noise."""

    observation_space = spaces.Box(-9, 2000, (1,))

    def __init__(self, action, level):
        self.level = level
        self.action_space = SPACES[action]
        self.action_space.seed(0)
        self.goal = spaces.flatten(self.action_space, self.action_space.sample())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.level + self.np_random.normal()]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.abs(spaces.flatten(self.action_space, action) - self.goal).sum()
        return np.float32([self.level + self.np_random.normal()]), 1 - float(miss), True, False, {}


class Told(Constant):
    """Writes down what it was made with."""

    def __init__(self, context, log, level=None):
        super().__init__()
        with socket.create_server(("127.0.0.1", context.port)), Path(log).open("a") as file:
            print(context.role, context.index, level, file=file)


class Gated(gymnasium.Wrapper):
    """CartPole, slowed down while a file exists, so that a test has time to interfere."""

    def __init__(self, gate):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.gate = Path(gate)

    def step(self, action):
        if self.gate and self.gate.exists():
            time.sleep(0.001)
        else:
            self.gate = None
        return super().step(action)


class Shifts:
    """PettingZoo's parallel interface. Each agent plays a `Trace` for its own part of the episode."""

    def __init__(self, shifts=None):
        self.shifts = shifts or {"fast_a": (0, 9), "fast_b": (0, 4), "slow": (5, 7)}
        self.possible_agents = list(self.shifts)
        self.traces = {agent: Trace((end - start,)) for agent, (start, end) in self.shifts.items()}

    def observation_space(self, agent):
        return Trace.observation_space

    def action_space(self, agent):
        return Trace.action_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, []
        self.first = {
            agent: trace.reset(seed=seed and seed + index)[0]
            for index, (agent, trace) in enumerate(self.traces.items())
        }
        return self._arrivals(), {}

    def _arrivals(self):
        self.agents = [agent for agent, (start, end) in self.shifts.items() if start <= self.time < end]
        return {agent: self.first[agent] for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        results = {agent: self.traces[agent].step(action) for agent, action in actions.items()}
        observations, *rest = (
            {agent: result[part] for agent, result in results.items()} for part in range(5)
        )
        self.time += 1
        return self._arrivals() | observations, *rest
