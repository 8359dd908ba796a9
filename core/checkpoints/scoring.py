"""Scores a saved policy, a function or random play on listed episodes, and compares two on the same ones."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from repertory.core.checkpoints.loading import LoadedCheckpoint, load_opponents
from repertory.core.envs.agent_mapping import AgentMapping, map_agents
from repertory.core.envs.interface import Envs
from repertory.core.playing.evaluation import Evaluation, Log, Watch, evaluation_env_count
from repertory.core.playing.opponents import LanePlayer, Mixture, ScriptedPolicy, scripted_policies
from repertory.core.seeds import Seeds
from repertory.core.settings.actors import is_script
from repertory.core.settings.config import DEFAULT_POLICY, Config
from repertory.core.user_code import name_of, taken_by

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Substitute:
    """A checkpoint in which other players take the place of some policies, by their names."""

    loaded: LoadedCheckpoint
    players: Mapping[str, LanePlayer]

    def mixture(self, agent_mapping: AgentMapping, rng: np.random.Generator, sample: bool = False) -> Mixture:
        names = self.loaded.policy_names(agent_mapping)
        ours = {agent: self.players[name] for agent, name in names.items() if name in self.players}
        return [
            (share, {**member, **ours}) for share, member in self.loaded.mixture(agent_mapping, rng, sample)
        ]


# A checkpoint, a function, or text that is `random`, `module:function` or a path.
Player: TypeAlias = LoadedCheckpoint | Substitute | Callable[..., Any] | str


def mixture_of(
    player: Player,
    config: Config,
    agent_mapping: AgentMapping,
    rng: np.random.Generator,
    *,
    sample: bool = False,
    trust: bool = False,
) -> Mixture:
    """Builds what plays each agent. A function plays all of them, except those that the config scripts."""
    if isinstance(player, str) and not is_script(player):
        player = LoadedCheckpoint(player, {}, trust=trust, with_env=False)
    if isinstance(player, LoadedCheckpoint | Substitute):
        return player.mixture(agent_mapping, rng, sample)
    script = ScriptedPolicy.named(player, "the policy", rng)
    return [
        (1, dict.fromkeys(agent_mapping.by_agent, script) | scripted_policies(config, agent_mapping, rng))
    ]


def named(players: Sequence[Any]) -> dict[str, Any]:
    """Gives each player a short name of its own: that of its function, its file or its run directory."""
    by_name: dict[str, Any] = {}
    for number, player in enumerate(players, 1):
        if is_script(player):
            name = name_of(player).rpartition(":")[2].rpartition(".")[2].strip("<>")
        else:
            name = Path(player.path if isinstance(player, LoadedCheckpoint) else player).name
        by_name[f"{name}-{number}" if name in by_name else name] = player
    return by_name


@dataclass
class Episodes:
    """Some episodes of a config's environment, which any number of players can be scored on.

    Attributes:
        count: How many there are.
        seed: The seed of the actions, and of the episodes unless `seeds` lists them.
        seeds: The seed that each episode is reset with.
        sample: Whether networks draw their actions as a collector would, rather than greedily.
        against: The opponents, as `load_opponents` takes them; by default the config's own.
        trust: Whether a checkpoint that is given by its path may import the modules that it names.
    """

    config: Config
    count: int
    seed: int
    seeds: Sequence[int] | None = None
    sample: bool = False
    against: Sequence[str | Callable[..., Any]] | None = None
    trust: bool = False

    def __post_init__(self) -> None:
        from repertory.core.envs.build import probe

        self._seeds = Seeds(self.seed).child("evaluate")
        self._env_info = probe(self.config.env, self._seeds)
        for concern in self._env_info.concerns:
            if concern.fatal:
                log.warning("%s", concern)
        self._agent_mapping = map_agents(self._config_for_agents(), self._env_info)
        self._opponents = self.config.evaluation_opponents if self.against is None else self.against
        if self.seeds is None:
            self.seeds = self._default_seeds()

    def _default_seeds(self) -> list[int]:
        """Returns the seeds that a group with an environment for each episode would begin from.

        Released programs get these for their `seed`, so they must stay as they are.
        """
        from repertory.core.envs.factory import EnvFactory

        numbers = range(self.count)
        if self._opponents:  # The episodes of a match share a seed.
            first = int(self._seeds.child("acting").generator().integers(2**30))
            return [first + number // len(self._agent_mapping.sides_in_training) for number in numbers]
        factory = EnvFactory(self.config.env, "evaluator", self._seeds)
        if self._env_info.vector and self.config.env.vector != "compiled":  # which plays its Python version's
            return [factory.first_reset_seed(0) + number for number in numbers]
        return [factory.first_reset_seed(number) for number in numbers]

    def _config_for_agents(self) -> Config:
        """Returns the config, with a policy for each agent if it has none that could serve them all."""
        config = self.config
        first, *others = self._env_info.agents.values()
        if config.policies or not any(first.difference(other) for other in others):
            return config
        entry = config.entry(DEFAULT_POLICY).model_copy(update={"independent": True})
        return config.model_copy(update={"policies": {DEFAULT_POLICY: entry}})

    def play(self, player: Player, watch: Watch | None = None, steps_log: Log | None = None) -> Evaluation:
        """Builds the environment, plays all the episodes, and returns the finished evaluation."""
        agent_mapping = self._agent_mapping
        rng = self._seeds.child("acting").generator()
        ours = mixture_of(player, self.config, agent_mapping, rng, sample=self.sample, trust=self.trust)
        # A function may remember its episode, a watcher follows one, and a vector environment takes one seed.
        functions = [each for each in (player, *self._opponents) if each != "random" and is_script(each)]
        one_at_a_time = bool(functions or watch or steps_log or self._env_info.vector)
        self._seeds.seed_globals()

        with contextlib.ExitStack() as stack:
            groups = self._build(stack, one_at_a_time=one_at_a_time, rendering=watch is not None)
            names = [_with_describe(name, lambda: evaluation.envs) for name in self._opponents]
            evaluation: Evaluation = Evaluation(
                groups if one_at_a_time else groups[0],
                agent_mapping,
                ours,
                episodes=self.count,
                max_steps=self.config.evaluator.max_steps,
                rng=rng,
                opponents=load_opponents(names, agent_mapping, rng, self.sample, trust=self.trust),
                seeds=self.seeds,
            )
            while not evaluation.done:
                evaluation.tick(watch, steps_log)
            evaluation.add_env_measures()
            return evaluation

    def _build(self, stack: contextlib.ExitStack, *, one_at_a_time: bool, rendering: bool) -> list[Envs]:
        """Builds one group, or one environment of each variant.

        Either way an episode gets the same variant.
        """
        from repertory.core.envs.build import build
        from repertory.core.envs.factory import EnvFactory

        paired = bool(self._opponents)
        per_variant = 2 if paired else 1
        period = min(max(len(self.config.env.variants), 1) * per_variant, self.count)
        factory = functools.partial(
            EnvFactory, self.config.env, "evaluator", self._seeds, rendering=rendering, paired=paired
        )
        if one_at_a_time:
            factories = [factory(first=first) for first in range(0, period, per_variant)]
        else:
            factories = [factory(max(evaluation_env_count(self.config, self.count, paired=paired), period))]
        return [
            stack.enter_context(contextlib.closing(build(each, self._agent_mapping))) for each in factories
        ]


def _with_describe(opponent: Any, envs: Callable[[], Envs]) -> Any:
    """Gives an opponent that is a function the environment's `describe`, if it takes that argument."""
    if not (callable(opponent) and taken_by(opponent, {"describe": None})):
        return opponent

    @functools.wraps(opponent)
    def describing(*args: Any, **kwargs: Any) -> Any:
        return opponent(*args, **kwargs, describe=envs().attribute_of_first("describe"))

    return describing
