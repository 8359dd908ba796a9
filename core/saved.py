"""Opens what a run saved, to act with it."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from core import algorithms, checkpoints
from core.checkpoints import Checkpoint
from core.config.load import load_config, named_modules
from core.config.sections import is_script
from core.envs.lineup import Lineup, line_up
from core.errors import CheckpointError, ConfigError, UsageError
from core.evaluation import Evaluation
from core.models.interface import Backend
from core.policy import Agent
from core.seating import Mixture, Script
from core.seeds import Seeds

log = logging.getLogger(__name__)


def find_checkpoint(path: Path) -> Checkpoint:
    """The file itself; or a run directory's best checkpoint, or its newest if it has no best."""
    if not path.is_dir():
        return checkpoints.read(path)
    folder = checkpoints.Folder(path)
    if folder.best.exists():
        try:
            return checkpoints.read(folder.best)
        except CheckpointError as error:
            log.warning("%s; using the latest checkpoint", error)
    if checkpoint := folder.newest(log.warning):
        return checkpoint
    raise CheckpointError(f"{path} is not a run directory with a checkpoint")


class Saved:
    """A checkpoint and its config.

    A config can name code. In a run directory it is trusted, as that directory's config.yaml would
    be. A checkpoint on its own imports only what `overrides` name, unless `trust` is set.
    """

    def __init__(
        self, path: str | os.PathLike[str], overrides: Mapping[str, Any], *, trust: bool, with_env: bool
    ) -> None:
        self._path = path = Path(path)
        self.checkpoint = find_checkpoint(path)
        data = dict(self.checkpoint.config)
        if not with_env:
            data |= {"env": {"id": "unused"}, "evaluator": {}}
        around = path.absolute().parent
        around = around.parent if around.name == "league" else around
        if not (
            trust
            or path.is_dir()
            or (around.name == "checkpoints" and (around.parent / "config.yaml").exists())
        ):
            data["import_paths"] = [str(Path.cwd())] if named_modules({}, overrides) else []
            if names := set(named_modules(data, overrides)) - set(named_modules({}, overrides)):
                raise CheckpointError(
                    f"{path} would import {', '.join(sorted(map(str, names)))}. If you trust where it came"
                    " from, add --trust (in Python, trust=True)"
                )
        elif not data.get("import_paths"):
            data.pop("import_paths", None)  # the working directory, should an override name a module
        self.config = load_config(data, overrides).config

    def _name(self, name: str | None) -> str:
        states = self.checkpoint.policies
        if name is None and len(states) == 1:
            (name,) = states
        if name not in states:
            raise UsageError(f"choose a policy with name=; the checkpoint has {', '.join(states)}")
        return name

    def agents(
        self, name: str | None, rng: np.random.Generator, sample: bool = False
    ) -> list[tuple[float, Agent]]:
        """One policy, with shares: its own weights, or after PSRO the mixture of its snapshots."""
        name, league = self._name(name), self.checkpoint.league
        state, settings = self.checkpoint.policies[name], self.config.entry(name).settings
        algorithm = algorithms.find(settings.algorithm)(settings, state.spaces)
        native = self.config.learner.native is not False and not algorithm.model.native_obstacle
        weights = [(1.0, state.weights)]
        if league and self.config.league.opponents == "psro":
            weights = [(member.share, member.weights[name]) for member in league.members if member.share]
            sample = sample or self.config.league.sampled
        agents = [
            (s, Agent.of(algorithm, Backend(native, threads=None), own, rng, sample)) for s, own in weights
        ]
        for _, agent in agents:
            agent.explorer.env_steps = self.checkpoint.env_steps
        return agents

    def mixture(self, lineup: Lineup, rng: np.random.Generator, sample: bool = False) -> Mixture:
        """For every agent of `lineup`: the policy that played it, or else the one of the same name."""
        states, made = self.checkpoint.policies, dict[str, list[tuple[float, Agent]]]()
        played = {agent: name for name, state in states.items() for agent in state.agents}
        names = {a: played.get(a, policy) for policy, own in lineup.agents.items() for a in own}
        names = {agent: name for agent, name in names.items() if name in states}
        for agent, name in names.items():
            spaces = lineup.by_agent[agent] if name not in made else None
            if spaces and (problem := spaces.difference(states[name].spaces)):
                raise ConfigError(f"{problem} as in {self._path}", "env")
            made[name] = made.get(name) or self.agents(name, rng, sample)
        scripts: dict[str, Script] = {}
        for policy, own in lineup.agents.items():
            if policy.partition(".")[0] in self.config.all_policies and (
                script := self.config.entry(policy).script
            ):
                scripts |= dict.fromkeys(own, Script.named(script, f"policies.{policy}.script", rng))
        if missing := lineup.by_agent.keys() - names.keys() - scripts.keys():
            raise CheckpointError(f"{self._path} has no policy for {', '.join(sorted(missing))}")
        shares = [share for share, _ in next(iter(made.values()))]
        return [
            (share, {agent: made[name][index][1] for agent, name in names.items()} | scripts)
            for index, share in enumerate(shares)
        ]

    def evaluate(
        self,
        episodes: int,
        seed: int,
        sample: bool = False,
        against: Sequence[str | Callable[..., Any]] | None = None,
        trust: bool = False,
    ) -> Evaluation:
        """Against the run's own opponents, unless others are given. A function is given `describe` too."""
        from core.envs.build import build, probe
        from core.envs.source import EnvSource

        config, seeds = self.config, Seeds(seed).child("evaluate")
        lineup, rng = line_up(config, probe(config.env, seeds)), seeds.child("acting").generator()
        ours, names = self.mixture(lineup, rng, sample), config.judges if against is None else against
        watched = any(map(callable, names))  # a person plays one game at a time
        source = EnvSource(
            config.env, "evaluator", seeds, 1 if watched else min(config.evaluator.envs, episodes)
        )
        seeds.seed_globals()
        with contextlib.closing(build(source, lineup)) as envs:
            names = [
                functools.partial(n, describe=envs.offers("describe")) if callable(n) else n for n in names
            ]
            opponents = rivals(names, lineup, rng, sample, trust=trust)
            evaluation = Evaluation(envs, lineup, ours, episodes, config.evaluator.max_steps, rng, opponents)
            while not evaluation.done:
                evaluation.tick()
            evaluation.judge()
            return evaluation


def rivals(
    names: Sequence[Any],
    lineup: Lineup,
    rng: np.random.Generator,
    sample: bool = False,
    *,
    trust: bool = False,
) -> list[Mixture]:
    """Each is `random`, a script or a path."""
    found: list[Mixture] = []
    for name in names:
        lineup.require_sides("evaluator.opponents")
        if callable(name) or is_script(name):
            found.append(
                [(1, dict.fromkeys(lineup.by_agent, Script.named(name, "evaluator.opponents", rng)))]
            )
        else:
            found.append(Saved(name, {}, trust=trust, with_env=False).mixture(lineup, rng, sample))
    return found
