"""Scores policies on whole episodes, alone or in matches."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from repertory.core.data.columns import Array
from repertory.core.envs.agent_mapping import AgentMapping
from repertory.core.envs.finished import Episode
from repertory.core.envs.interface import Envs
from repertory.core.errors import ConfigError
from repertory.core.playing.confidence import half_interval
from repertory.core.playing.opponents import Mixture, OpponentLanes, PolicyByAgent
from repertory.core.playing.policy import NetworkPolicy, draw
from repertory.core.playing.user_policy import Policy
from repertory.core.settings.config import Config

_RATES = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}  # by the sign of the margin

# Is called before each step, with the environments and the number of the episode in the first of them.
Watch: TypeAlias = Callable[[Envs, int], None]


class Log(Protocol):
    """Follows the steps in the first environment of a group."""

    def acting(self, envs: Envs, actions: dict[str, Array]) -> None:
        """Takes each policy's actions, before the step."""

    def stepped(self, envs: Envs, seed: int | None, *, cut: bool) -> None:
        """Takes the outcome, the seed of its episode, and whether that is cut short here."""


class Evaluation:
    """Plays a number of episodes, and collects their returns and other measures.

    It plays in waves: every environment is reset, and plays exactly one episode. Taking episodes as they
    finish would favour short ones. The caller drives it a `tick` at a time, and so stays responsive.

    With `opponents`, each pair of episodes is a match against the next of them, played once from each side
    and from the same seed, so that luck cancels. The return is then that of our side. We never take a side
    whose policies are all scripted or frozen.

    Args:
        envs: The environments to play in. Given a list of groups, it plays one episode or match at a time, in
            the first environment of each group in turn.
        agent_mapping: Which policy and which side each agent belongs to.
        ours: The policies to score. Each episode draws one member of the mixture.
        episodes: How many episodes to play.
        max_steps: An episode that reaches this many steps is scored as it stands.
        rng: The source of the seeds, and of the draws from the mixtures.
        opponents: The opponents, if the episodes are matches.
        repeatable: Whether every episode starts from a seed that follows from `rng` and its number alone.
        seeds: The seed of each episode, in place of those.
    """

    def __init__(
        self,
        envs: Envs | list[Envs],
        agent_mapping: AgentMapping,
        ours: Mixture,
        episodes: int,
        max_steps: int,
        rng: np.random.Generator,
        opponents: Sequence[Mixture] = (),
        *,
        repeatable: bool = False,
        seeds: Sequence[int] | None = None,
    ) -> None:
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.margins: list[float] = []  # in matches, our side's return less the opponent's
        self._in_turn = envs if isinstance(envs, list) else []
        self.envs = envs[0] if isinstance(envs, list) else envs  # those of the wave under way
        self._seeds = seeds
        self._agent_mapping = agent_mapping
        self._ours = ours
        self._episodes = episodes
        self._max_steps = max_steps
        self._rng = rng
        self._opponents = opponents
        self._repeatable = repeatable
        self._opponent_lanes = OpponentLanes(self.envs.lanes, agent_mapping)  # here it plays our lanes too
        self._our_sides = agent_mapping.sides_in_training
        self._first_seed = int(rng.integers(2**30))
        self._other_measures: dict[str, list[float]] = {}
        # The wave under way, by the index of each environment.
        self._playing: set[int] = set()
        self._finished: dict[int, Episode] = {}
        self._ticks = 0

    @property
    def done(self) -> bool:
        """Whether all the episodes have been played."""
        return len(self.returns) == self._episodes

    @property
    def mean_return(self) -> float:
        """The mean return of the episodes so far."""
        return statistics.fmean(self.returns)

    def measures(self) -> dict[str, float]:
        """Returns the mean of each measure, by the name that `evaluator.metric` would give it."""
        measures = {"return": self.mean_return, "length": statistics.fmean(self.lengths)}
        if self._opponents:
            for name, sign in _RATES.items():
                measures[name] = float(np.mean(np.sign(self.margins) == sign))
        return measures | {name: statistics.fmean(values) for name, values in self._other_measures.items()}

    def measure_names(self) -> list[str]:
        """Returns the names of the measures that are certain to exist, and of those seen so far."""
        certain = certain_measures(self._agent_mapping, matches=bool(self._opponents))
        return list(dict.fromkeys([*certain, *self._other_measures]))

    def add_env_measures(self) -> None:
        """Adds the environment's own measures of the greedy policy, if it has a `judge` method."""
        judge = self.envs.attribute_of_first("judge")
        _, first_member = self._ours[0]
        if judge and all(isinstance(policy, NetworkPolicy) for policy in first_member.values()):
            measures = judge([(share, _greedy(member)) for share, member in self._ours])
            self._other_measures |= {name: [float(value)] for name, value in measures.items()}

    def _side(self, episode: int) -> int:
        """Returns the side that we play in that episode of the matches."""
        return self._our_sides[episode % len(self._our_sides)]

    def _draw(self, mixture: Mixture) -> PolicyByAgent:
        shares = [share for share, _ in mixture]
        _, member = mixture[draw(shares, self._rng)]
        return member

    def _begin_wave(self) -> None:
        """Resets the environments, and gives an episode to as many of them as are needed."""
        played = len(self.returns)
        if self._in_turn:
            turn = played // 2 if self._opponents else played
            self.envs = self._in_turn[turn % len(self._in_turn)]
            self._opponent_lanes = OpponentLanes(self.envs.lanes, self._agent_mapping)
        envs = self.envs
        if self._seeds:
            envs.reset([self._seeds[(played + index) % self._episodes] for index in range(envs.count)])
        elif self._opponents or self._repeatable:
            per_seed = len(self._our_sides) if self._opponents else 1  # the episodes of a match share a seed
            envs.reset([self._first_seed + (played + index) // per_seed for index in range(envs.count)])
        else:
            envs.reset([None] * envs.count if played else None)
        self._opponent_lanes.forget()
        self._playing = set(range(min(1 if self._in_turn else envs.count, self._episodes - played)))
        self._ticks = 0
        for index in range(envs.count):
            if index in self._playing:
                self._assign(index, episode=played + index)
            else:
                envs.rest(index)

    def _assign(self, env: int, episode: int) -> None:
        """Draws the policies that play that episode, and gives them the environment's lanes."""
        ours = self._draw(self._ours)
        if not self._opponents:
            self._opponent_lanes.assign(env, ours)
            return
        match = episode // 2
        theirs = self._draw(self._opponents[match % len(self._opponents)])
        if self._side(episode) == 0:
            self._opponent_lanes.assign(env, ours, theirs)
        else:
            self._opponent_lanes.assign(env, theirs, ours)

    def summary(self) -> dict[str, Any]:
        """Returns the results as plain values, with a 95% confidence interval of the mean return."""
        mean = self.mean_return
        spread = half_interval(self.returns)
        summary: dict[str, Any] = {
            "mean_return": mean,
            "interval": None if spread is None else [mean - spread, mean + spread],
            "returns": self.returns,
            "lengths": self.lengths,
        }
        if self._seeds:
            summary["seeds"] = list(self._seeds)
        if self.margins:
            signs = np.sign(self.margins).tolist()
            summary |= {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)}
        return summary | {"measures": self.measures()}

    def tick(self, watch: Watch | None = None, log: Log | None = None) -> None:
        """Steps the environments once, first beginning a wave if none is under way."""
        if not self._playing:
            self._begin_wave()
        envs = self.envs
        if watch:
            watch(envs, len(self.returns))
        actions = self._opponent_lanes.act({})
        if log:
            log.acting(envs, actions)
        envs.step(actions)
        self._opponent_lanes.stepped()
        self._ticks += 1
        if log:
            seed = self._seeds[len(self.returns)] if self._seeds else None
            log.stepped(envs, seed, cut=self._ticks == self._max_steps)
        if self._ticks == self._max_steps:
            envs.finished.singles += [envs.running_episode(index, self._ticks) for index in self._playing]
        for episode in envs.finished:
            index = episode[0]
            if index in self._playing:
                self._playing.remove(index)
                self._finished[index] = episode
                envs.rest(index)
        envs.finished.clear()
        if not self._playing:
            for index in sorted(self._finished):
                _, total, length, measures = self._finished[index]
                self._record(total, length, measures)
            self._finished.clear()

    def _record(self, total: float, length: int, measures: dict[str, float]) -> None:
        """Records a finished episode."""
        total = measures.pop("info/final_eval_reward", total)  # nerveX's environments score themselves
        if self._opponents:
            side = self._side(len(self.returns))
            total = measures[f"side/{side}"]
            self.margins.append(total - measures[f"side/{1 - side}"])
        self.returns.append(total)
        self.lengths.append(length)
        # In a match, a policy's return mixes our episodes with the opponent's.
        left_out = ("side/", "return/") if self._opponents else ("side/",)
        for name, value in measures.items():
            if not name.startswith(left_out):
                self._other_measures.setdefault(name, []).append(value)


def _greedy(policy_by_agent: PolicyByAgent) -> Callable[..., Any]:
    """Returns the function through which an environment's `judge` asks for an agent's greedy action."""
    policies = {
        agent: Policy({agent: [(1, policy)]})
        for agent, policy in policy_by_agent.items()
        if isinstance(policy, NetworkPolicy)
    }

    def act(agent: str, observation: Any, mask: Any = None) -> Any:
        return policies[agent].act(observation, mask=mask)

    return act


def evaluation_env_count(config: Config, episodes: int, *, paired: bool) -> int:
    """Returns how many environments play at once, for that many episodes.

    If it takes several waves, each holds the variants equally often, so that a score does not depend on
    the number of waves. With `paired`, for matches, each variant takes two environments.
    """
    count = min(config.evaluator.envs, episodes)
    period = len(config.env.variants) * (2 if paired else 1)
    if count < episodes and 0 < period <= count:
        return count - count % period
    return count


def certain_measures(agent_mapping: AgentMapping, *, matches: bool) -> list[str]:
    """Returns the names of the measures that depend on neither the environment's `info` nor its `judge`."""
    names = ["return", "length"]
    if matches:
        names += list(_RATES)
    elif len(agent_mapping.agents) > 1:
        names += [f"return/{policy}" for policy in agent_mapping.agents]
    return names


def score(metric: str, measures: dict[str, float]) -> float:
    """Returns the measure that `evaluator.metric` names.

    More is better, so a leading minus turns a cost into a score.
    """
    name = metric.removeprefix("-")
    if name not in measures:
        if name.startswith("info/"):
            advice = "give one of those, or put that number in the `info` of every episode's last step"
        elif name in _RATES:
            advice = "set evaluator.opponents, or give one of those"
        else:
            advice = "give one of those, or info/<key> for a number in an episode's last `info`"
        message = f"evaluator.metric is {name}, but the measures are {', '.join(measures)}; {advice}"
        raise ConfigError(message, "evaluator.metric")
    return measures[name] if name == metric else -measures[name]
