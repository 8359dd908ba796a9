"""Trains through the public interface, and writes down what `tests.textbook` needs to do the same.

`_recording`, `_NAMES` and the limit on a message's batches are all that the textbook tests know of Repertory's insides.
"""

import copy
import dataclasses
from dataclasses import dataclass, field
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

import repertory
from repertory import parts
from repertory.native import STEP
from tests.support import datasets
from tests.textbook.experience import Run, Step, Turn, View

LANES = 2
WIDE = spaces.Box(np.float32([-30, -10]), np.float32([10, 50]))  # so that no sample is clipped
ACTIONS = {
    "discrete": spaces.Discrete(4),
    "branched": spaces.MultiDiscrete([3, 2]),
    "wide": WIDE,
    "bounded": spaces.Box(np.float32([0, -1]), np.float32([5, 3])),
    "hybrid": spaces.Tuple([spaces.Discrete(3), WIDE]),
}
_NAMES = {"encoder.0.layers.": "encoder.", "memory.cell.": "cell."}  # of weights: ours, and the textbook's


@dataclass
class Record:
    run: Run
    updates: list[dict] = field(default_factory=list)  # the weights after each
    published: int = 0  # updates
    algorithm: parts.Algorithm | None = None
    columns: list[dict] = field(default_factory=list)  # for each turn, with a row for each of its steps


def _split(action):
    """Its choices and its reals."""
    leaves = [np.ravel(leaf) for leaf in (action if isinstance(action, tuple) else [action])]
    choices = [int(choice) for leaf in leaves if leaf.dtype.kind == "i" for choice in leaf]
    return choices, np.array([real for leaf in leaves if leaf.dtype.kind == "f" for real in leaf], np.float64)


class Wander(gymnasium.Env):
    """Observations never repeat. An episode of up to 9 steps is terminated, truncated or both."""

    def __init__(self, record, actions, masked):
        self.record, self.masked, self.action_space = record, masked, copy.deepcopy(ACTIONS[actions])
        self.observation_space = spaces.Box(-99, 99, record.run.shape)

    def look(self):
        rng, run = self.np_random, self.record.run
        flags = [rng.permutation([1, *rng.integers(2, size=size - 1)]) for size in run.groups if self.masked]
        observation = rng.normal(0.5, 1.5, run.shape).astype(np.float32)
        return View(observation, np.concatenate(flags).astype(np.int8) if self.masked else None)

    def show(self):
        mask = {"action_mask": self.view.mask.copy()} if self.masked else {}
        return self.view.observation.copy(), {"first": self.view.observation.flat[0], **mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.ending = self.np_random.integers(1, 10), self.np_random.integers(5)
        self.view, self.latest = self.look(), None
        return self.show()

    def step(self, action):
        (choices, reals), before, previous = _split(action), self.view, self.latest
        self.view, self.left = self.look(), self.left - 1
        reward = float(before.observation.flat[0] + np.cos(2 * sum(choices) + reals.sum()))
        last = bool(self.left == 0)
        terminated, truncated = last and self.ending <= 2, last and self.ending >= 2
        self.latest = Step(
            before, choices, reals, reward, self.view, terminated, self.record.published, previous, last=last
        )
        if previous:
            previous.next = self.latest
        self.record.run.steps.append(self.latest)
        observation, info = self.show()
        return observation, reward, terminated, truncated, info


class WanderingPair:
    """Two agents in PettingZoo's parallel interface. Their views hold what that kind of critic should see."""

    possible_agents = agents = ("a", "b")

    def __init__(self, critic, *arguments):
        self.critic, self.envs = critic, {agent: Wander(*arguments) for agent in self.agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def state(self):
        return self.envs["a"].view.observation * self.envs["b"].view.observation

    def _share(self):
        all_reduce = np.concatenate([env.view.observation for env in self.envs.values()])
        for env in self.envs.values():
            env.view.central = self.state() if self.critic == "state" else all_reduce

    def reset(self, *, seed=None, options=None):
        (a, b), self.agents = self.envs.values(), self.possible_agents
        results = a.reset(seed=seed), b.reset(seed=None if seed is None else seed + 1)
        b.left, b.ending = a.left, a.ending
        self._share()
        return tuple(dict(zip(self.envs, each, strict=True)) for each in zip(*results, strict=True))

    def step(self, actions):
        results = [env.step(actions[agent]) for agent, env in self.envs.items()]
        self._share()
        self.agents = self.possible_agents if self.envs["a"].left else ()
        return tuple(dict(zip(self.envs, each, strict=True)) for each in zip(*results, strict=True))


class WanderingTeam:
    """Three agents, which end one after another. The run's steps are their joint ones."""

    possible_agents = agents = ("a", "b", "c")

    def __init__(self, critic, record, *arguments):
        self.critic, self.record = critic, record
        self.own = Record(dataclasses.replace(record.run, steps=[]))
        self.envs = {agent: Wander(self.own, *arguments) for agent in self.agents}

    observation_space, action_space, state = (
        WanderingPair.observation_space,
        WanderingPair.action_space,
        WanderingPair.state,
    )

    def _view(self, shown):
        team = [env.view.observation * (agent in shown) for agent, env in self.envs.items()]
        return View(None, None, np.concatenate(team, None) if self.critic == "team" else self.state().ravel())

    def reset(self, *, seed=None, options=None):
        results = [env.reset(seed=seed and seed + index) for index, env in enumerate(self.envs.values())]
        self.agents, self.latest = self.possible_agents, None
        return tuple(dict(zip(self.envs, each, strict=True)) for each in zip(*results, strict=True))

    def step(self, actions):
        before, previous, self.own.published = self._view(actions), self.latest, self.record.published
        results = [self.envs[agent].step(action) for agent, action in actions.items()]
        members = {agent: self.envs[agent].latest for agent in actions}
        self.agents = [agent for agent, step in members.items() if not step.last]
        terminated = all(step.terminated for step in members.values())
        after, last = self._view(self.agents or actions), not self.agents
        self.latest = Step(before, [], [], 0, after, terminated, 0, previous, last=last, members=members)
        if previous:
            previous.next = self.latest
        self.record.run.steps.append(self.latest)
        return tuple(dict(zip(actions, each, strict=True)) for each in zip(*results, strict=True))


def _recording(base, record, offline):
    def own_rows(wants, host):
        """Those of the steps that were drawn, or that make up the round."""
        if isinstance(wants, parts.Sequences):
            return slice(wants.burn_in, None, wants.length)
        return host["mark"] == STEP if isinstance(wants, parts.Rounds) else slice(None)

    class Recording(base):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            record.algorithm = self

        def update(self, trainer, batch):
            rows = own_rows(self.wants, batch.host)
            record.columns.append({name: column[rows].copy() for name, column in batch.host.items()})
            known = {
                member.before.observation.tobytes(): step
                for step in record.run.steps
                for member in step.members.values() or [step]
            }
            seen = record.columns[-1].get("observation", [])
            if self.spaces.team:  # The first agent that acts tells which joint step it is.
                seen = seen[np.arange(len(seen)), record.columns[-1]["info['acting agents']"].argmax(1)]
            rng = copy.deepcopy(trainer.rng)  # which will draw what the learner is about to
            turn = Turn(
                env_steps=batch.env_steps if offline else len(record.run.steps),
                steps=[known[each.tobytes()] for each in seen],
                shuffle=rng.permutation,
                noise=lambda steps, reals: rng.standard_normal((2, steps, reals), np.float32),
            )
            record.run.turns.append(turn)
            if offline:  # Its sampler runs ahead of the priorities, so the weights are made up here.
                turn.weights = [0.5 + abs(np.sin(each.flat[0])) for each in seen]
                weight = batch.host["weight"].reshape(len(seen), -1) * np.float32(turn.weights)[:, None]
                batch = batch._replace(data=batch.data | trainer.put({"weight": weight.ravel()}))
            yield from super().update(trainer, batch)
            turn.updates, record.published = len(record.updates) - record.published, len(record.updates)

    return Recording


def _trained(learning):
    weights = {name: array for name, array in learning.weights().items() if not name.startswith("moments.")}
    for ours, theirs in _NAMES.items():
        weights = {name.replace(ours, theirs): array for name, array in weights.items()}
    return weights


def _shapes(space):
    """Its groups of choices, and the bounds of its reals."""
    leaves = list(space) if isinstance(space, spaces.Tuple) else [space]
    boxes = [leaf for leaf in leaves if isinstance(leaf, spaces.Box)]
    sizes = (np.ravel(getattr(leaf, "nvec", getattr(leaf, "n", []))).tolist() for leaf in leaves)
    return [n for each in sizes for n in each], *(
        (boxes[0].low, boxes[0].high) if boxes else np.zeros((2, 0))
    )


def _random_play(folder, env):
    env.action_space.seed(0)

    def choose(_, info):
        flags = np.split(info["action_mask"], np.cumsum(env.record.run.groups))[:-1] if env.masked else [None]
        return env.action_space.sample(tuple(flags) if len(flags) > 1 else flags[0])

    return datasets.record(folder, env, choose, episodes=12)


def record_run(case, native="auto"):
    """Runs a `Case` in serial mode."""
    # Long fragments let the collector run as far ahead as the lag allows.
    fragment = 32 if case.algorithm in ("appo", "impala") else 4
    record = Record(Run(case.shape, *_shapes(ACTIONS[case.actions]), LANES, fragment, case.replay))
    critic, arguments = case.policy.get("critic"), (record, case.actions, case.masked)
    team, offline = case.algorithm in ("vdn", "qmix"), case.algorithm in ("bc", "iql")
    agents = 2 if critic and not team else 1

    def env():
        if team:
            return WanderingTeam(critic, *arguments)
        return WanderingPair(critic, *arguments) if critic else Wander(*arguments)

    def begin(learning):
        record.run.initial = _trained(learning)
        if not offline:
            record.run.steps.clear()  # of the trial that a launch makes

    hooks = [
        {"call": begin, "when": "before_run"},
        {"call": lambda learning: record.updates.append(_trained(learning)), "when": "after_update"},
    ]
    config = {
        "policy": case.policy,
        "collector": {"count": 1, "envs": LANES // agents, "fragment": fragment, "inference": "collector"},
        "learner": {"native": native, "device": "cpu", "hooks": hooks},
        "evaluator": {"episodes": 0},
        "stop": {"env_steps": case.steps // agents},
        "supervision": {"max_restarts": 0},
        "cluster": {"mode": "serial"},
    }
    if offline:
        config["data"] = {"source": _random_play(f"{case.name}-{native}-data", env())}
        del config["collector"]
    elif team or case.algorithm in (
        "dqn",
        "sac",
        "td3",
    ):  # by turns, so that it is known which priorities each batch met
        config["replay"] = {
            "capacity": 1000,
            "warmup": 8,
            "turns": {"samples": 16, "updates": 3},
        } | case.replay
    with mock.patch("repertory.core.replay.spec._MESSAGE_BATCHES", 3 if offline else 64):
        repertory.train(
            config,
            {"run_dir": f"{case.name}-{native}"},
            env=None if offline else env,
            algorithm=_recording(getattr(parts, case.algorithm.upper()), record, offline),
            quiet=True,
        )
    return record
