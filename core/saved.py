"""Opens what a run saved, to act with it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core import algorithms, checkpoints
from core.algorithms.base import Explorer
from core.checkpoints import Checkpoint
from core.config.load import load_config, named_modules
from core.errors import CheckpointError, UsageError
from core.evaluation import Evaluation
from core.models.backends import make_network
from core.models.interface import Backend
from core.policy import Agent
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
        path = Path(path)
        self.checkpoint = find_checkpoint(path)
        data = dict(self.checkpoint.config)
        if not with_env:
            data["env"] = {"id": "unused"}
        around = path.absolute().parent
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

    def agent(self, name: str | None = None, seeds: Seeds | None = None) -> Agent:
        states = self.checkpoint.policies
        if name is None and len(states) == 1:
            (name,) = states
        if name not in states:
            raise UsageError(f"choose a policy with name=; the checkpoint has {', '.join(states)}")
        settings = self.config.all_policies[name].settings
        algorithm = algorithms.find(settings.algorithm)(settings, states[name].spaces)
        native = self.config.learner.native is not False and not algorithm.model.native_obstacle
        rng = (seeds or Seeds(int.from_bytes(os.urandom(8)))).generator()
        network = make_network(algorithm.model, Backend(native, threads=None))
        agent = Agent(algorithm, network, Explorer(rng, self.checkpoint.env_steps))
        agent.network.weights.assign(states[name].weights)
        agent.network.refresh()
        return agent

    def evaluate(self, episodes: int, seed: int, sample: bool = False) -> Evaluation:
        from core.envs.build import build
        from core.envs.source import EnvSource

        states = self.checkpoint.policies
        settings = self.config.evaluator
        seeds = Seeds(seed).child("evaluate")
        agents = {name: self.agent(name, seeds.child(name)) for name in states}
        source = EnvSource(self.config.env, "evaluator", seeds, min(settings.envs, episodes))
        seeds.seed_globals()
        envs = build(
            source, {n: s.agents for n, s in states.items()}, {n: s.spaces for n, s in states.items()}
        )
        try:
            evaluation = Evaluation(envs, agents, episodes, settings.max_steps, sample)
            while not evaluation.done:
                evaluation.tick()
            return evaluation
        finally:
            envs.close()
