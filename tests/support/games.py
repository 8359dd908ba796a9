"""Environments of several agents, in each interface, whose every step is known."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

SPANS = {"a": (0, 4), "b": (0, 9), "c": (5, 9)}  # A dies at step 4, B lives to 9, and C joins at 5
NUMBER = spaces.Box(0, 99, (1,))


class Lives:
    """RLlib's style, with agents named only by a reset. Each sees the time, and is paid the time."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def __init__(self):
        self._agent_ids = set()

    def _alive(self):
        return [agent for agent, (start, end) in SPANS.items() if start <= self.time < end]

    def state(self):
        return np.array([100 + self.time])

    def reset(self, *, seed=None, options=None):
        self.time, self._agent_ids = 0, set(SPANS)
        return dict.fromkeys(self._alive(), np.zeros(1)), {}

    def step(self, actions):
        assert list(actions) == self._alive(), "an action for the dead"
        self.time += 1
        seen = dict.fromkeys([*actions, *self._alive()], np.float32([self.time]))
        flags = {"a": self.time == 4, "__all__": False}, {"__all__": self.time == 9}
        return seen, dict.fromkeys(actions, self.time), *flags, {"b": {"time": self.time}}


class ArrayLives(Lives):
    agent_names = tuple(SPANS)

    def _show(self):
        return np.full((3, 1), self.time), {"acting": [a in self._alive() for a in SPANS], "time": self.time}

    def reset(self, *, seed=None):
        self.time = 0
        return self._show()

    def step(self, actions):
        assert actions.shape == (3,)
        self.time += 1
        seen, info = self._show()
        return seen, np.full(3, self.time), [self.time == 4, False, False], self.time == 9, info


class ParallelLives(Lives):
    possible_agents = tuple(SPANS)
    agents = property(Lives._alive)

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return spaces.Discrete(2)

    def step(self, actions):
        seen, rewards, terminated, _, infos = super().step(actions)
        return seen, rewards, {"a": terminated["a"]}, dict.fromkeys(actions, self.time == 9), infos


class Uneven:
    """One agent terminates at step 1 and one is truncated at step 2, so neither `__all__` is ever set."""

    possible_agents, observation_space, action_space = ("dies", "lasts"), NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return dict.fromkeys(self.possible_agents, 0), {}

    def step(self, actions):
        self.time += 1
        flags = {"dies": True, "__all__": False}, {"lasts": self.time == 2, "__all__": False}
        return dict.fromkeys(actions, self.time), {}, *flags, {}


class Paid:
    agents: ClassVar = {"hand": (NUMBER, spaces.Discrete(2))}

    def features(self, agent, observation, outputs):
        return observation

    def action(self, observation, outputs):
        return outputs["hand"]

    def reward(self, agent, reward, observation, outputs):
        return 1


class Relay:
    """`first` acts once, then `second` for `length` steps. Only then is `first` paid, 1 for action 1."""

    possible_agents = ("first", "second")
    observation_spaces: ClassVar = {"first": spaces.Discrete(2), "second": spaces.Discrete(2)}

    def __init__(self, masked=None, length=1):
        self.masked, self.length = masked, length
        self.action_spaces = {"first": spaces.Discrete(2), "second": spaces.Discrete(3 if masked else 2)}

    def _infos(self, agent):
        return {agent: {"action_mask": np.ones(self.action_spaces[agent].n)}} if agent == self.masked else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"first": 0}, self._infos("first")

    def step(self, actions):
        self.time += 1
        self.bid = actions.get("first", getattr(self, "bid", 0))
        over = self.time > self.length
        return {"second": 1}, {"first": self.bid * over}, {"__all__": over}, {}, self._infos("second")


class Signals:
    """One step. Each agent has spaces of its own, and is paid 1 for naming the cue that it sees."""

    possible_agents = ("red_0", "red_1", "blue")
    observation_spaces: ClassVar = {
        "red_0": spaces.Discrete(2),
        "red_1": spaces.Discrete(2),
        "blue": spaces.Discrete(3),
    }

    def __init__(self, continuous=False):
        self.action_spaces = self.observation_spaces | (
            {"blue": spaces.Box(-1, 3, (1,))} if continuous else {}
        )
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.cues = {agent: self.rng.integers(space.n) for agent, space in self.observation_spaces.items()}
        return self.cues, {}

    def step(self, actions):
        rewards = {agent: 1 - float(np.abs(actions[agent] - cue).sum()) for agent, cue in self.cues.items()}
        return self.cues, rewards, {"__all__": True}, {}, {}


class Secret(Signals):
    """Each agent is paid the other's cue, which only a centralised critic can know."""

    possible_agents = ("red_0", "red_1")
    observation_spaces: ClassVar = dict.fromkeys(possible_agents, spaces.Discrete(2))

    def state(self):
        return np.array(list(self.cues.values()))

    def step(self, actions):
        return (
            self.cues,
            dict(zip(self.cues, reversed(self.cues.values()), strict=True)),
            {"__all__": True},
            {},
            {},
        )


def echo(observation):
    return int(observation)


def by_colour(agent):
    return agent.partition("_")[0]


class Duel:
    """Six simultaneous moves; the higher total wins. It writes down each side's moves."""

    possible_agents = ("left", "right")
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(50)

    def __init__(self, log=None):
        self.log = log

    def reset(self, *, seed=None, options=None):
        self.moves = []
        return dict.fromkeys(self.possible_agents, 0), {}

    def step(self, actions):
        self.moves.append([actions[agent] for agent in self.possible_agents])
        over, won = len(self.moves) == 6, np.sign(np.subtract(*np.sum(self.moves, 0)))
        if over and self.log is not None:
            with open(self.log, "a") as file:  # noqa: PTH123
                print(*np.transpose(self.moves).ravel(), file=file)
        return (
            dict.fromkeys(self.possible_agents, 0),
            {"left": over * won, "right": -won * over},
            {"__all__": over},
            {},
            {},
        )


class Pair:
    """A player of two agents, who each choose one digit of the seat's action. It counts its turns."""

    agents: ClassVar = {"tens": (NUMBER, spaces.Discrete(5)), "ones": (NUMBER, spaces.Discrete(10))}

    def __init__(self, training):
        self.training = training

    def reset(self):
        self.turn = 0

    def features(self, agent, observation, outputs):
        return [self.turn + 50 * self.training]

    def action(self, observation, outputs):
        self.turn += 1
        return 10 * outputs["tens"] + outputs["ones"]


def left_pair(seat, training):
    return Pair(training) if seat == "left" else None


class Echoes(Signals):
    """Two agents with the same spaces."""

    possible_agents = ("red_0", "red_1")
    observation_spaces: ClassVar = dict.fromkeys(possible_agents, spaces.Discrete(2))


class Squad(gymnasium.Env):
    """In lbforaging's style. Agent k may only take action k, is paid 10 ** k, and dies at step 2 + k."""

    n_agents = 2
    observation_space, action_space = spaces.Tuple([NUMBER] * 2), spaces.Tuple([spaces.Discrete(2)] * 2)

    def state(self):
        return np.float32([7 * self.time])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (np.zeros(1),) * 2, {"action_mask": np.eye(2)}

    def step(self, actions):
        assert list(actions)[self.time >= 2 :] == [0, 1][self.time >= 2 :], "a forbidden action"
        self.time += 1
        return (
            (np.float32([self.time]),) * 2,
            [1, 10],
            [self.time >= 2, self.time == 3],
            False,
            {"action_mask": np.eye(2)},
        )


class Battle:
    """SMAC's interface. It lasts its 3 steps, and unit 0 dies at the second."""

    def __init__(self, wins=False):
        self.wins = wins

    def get_env_info(self):
        return {"state_shape": 1, "obs_shape": 2, "n_actions": 3, "n_agents": 2, "episode_limit": 3}

    def get_obs(self):
        return [np.float32([unit, self.time]) for unit in range(2)]

    def get_state(self):
        return np.float32([10 * self.time])

    def get_avail_actions(self):
        return [[0, 1, 0] if self.time < 2 else [1, 0, 0], [0, 1, 1]]

    def reset(self):
        self.time = 0
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert all(mask[action] for mask, action in zip(self.get_avail_actions(), actions, strict=True))
        self.time += 1
        return self.time, self.time == 3, {"battle_won": self.wins and self.time == 3}


class Meeting:
    """The two-step game of Rashid et al. (2018). The first agent chooses between a sure 7 and a matrix."""

    agent_names, observation_space, action_space = ("first", "second"), spaces.Discrete(6), spaces.Discrete(2)

    def state(self):
        return np.eye(3)[self.room]

    def reset(self, *, seed=None):
        self.room = 0
        return np.arange(2), {}

    def step(self, actions):
        over = self.room > 0
        reward = [0, 7, [0, 1, 8][sum(actions)]][self.room]
        self.room = self.room or 1 + actions[0]
        return 2 * self.room + np.arange(2), reward, over, False, {}
