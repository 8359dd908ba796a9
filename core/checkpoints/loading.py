"""Opens what a run saved, to act with it."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repertory.core.algorithms import lookup
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.bc import BC
from repertory.core.checkpoints import file_format
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.checkpoints.sb3_weights import is_sb3_archive
from repertory.core.config.load import load_config
from repertory.core.config.named_code import named_modules
from repertory.core.envs.agent_mapping import AgentMapping, matches
from repertory.core.errors import CheckpointError, ConfigError, UsageError
from repertory.core.playing.opponents import Mixture, ScriptedPolicy
from repertory.core.playing.policy import NetworkPolicy
from repertory.core.preparing import prepare
from repertory.core.settings.actors import is_script
from repertory.core.settings.config import Config

log = logging.getLogger(__name__)


def find_checkpoint(path: Path) -> Checkpoint:
    """Reads a checkpoint file, or a run directory's best checkpoint, or failing that its newest."""
    if is_sb3_archive(path):
        raise CheckpointError(
            f"{path} is Stable-Baselines3's; start a run from it with learner.load, and use that"
            " run's checkpoint"
        )
    if not path.is_dir():
        return file_format.read(path)
    folder = file_format.CheckpointFolder(path)
    if folder.best.exists():
        try:
            return file_format.read(folder.best)
        except CheckpointError as error:
            log.warning("%s; using the latest checkpoint", error)
    if checkpoint := folder.newest(log.warning):
        return checkpoint
    raise CheckpointError(f"{path} is not a run directory with a checkpoint")


def require_same_meaning(checkpoint: Checkpoint, policy: str, algorithm: Algorithm) -> None:
    """Refuses settings under which the policy's weights would fit, yet act otherwise than they learned to."""
    saved = checkpoint.settings_of(policy)
    activation = saved["model"]["activation"] or algorithm.model.default_activation
    if activation != algorithm.model.activation:
        raise ConfigError(f"the weights were trained with {activation}", "policy.model.activation")
    scaled = saved.get("scale_actions", algorithm.scales_actions)
    if isinstance(algorithm, BC) and "like" in saved:
        if saved["like"] != algorithm.settings.like:
            raise ConfigError(f"the weights were trained with like {saved['like']}", "policy.like")
        scaled |= algorithm.squashes
    if algorithm.actions.reals and scaled != algorithm.scales_actions:
        message = f"the weights were trained with scale_actions {str(scaled).lower()}"
        raise ConfigError(message, "policy.scale_actions")


def _policy_for_acting(policy: dict[str, Any], *, with_env: bool) -> dict[str, Any]:
    """Returns a saved policy's settings without those that only training needs.

    A function from the script that started the run cannot be imported. If it explores, it is dropped, and if
    it is a script that will not play, `random` stands in for it.
    """
    kept = {
        key: value
        for key, value in policy.items()
        if key not in ("on_episode", "replay", "optimizer", "optimizer_kwargs")
        and not (isinstance(value, dict) and "function" in value and "unit" in value)  # a schedule's
    }
    if str(kept.get("explore")).startswith("__main__"):
        del kept["explore"]
    if not with_env and str(kept.get("script")).startswith("__main__"):
        kept["script"] = "random"
    return kept


def _config_for_acting(config: dict[str, Any], *, with_env: bool) -> dict[str, Any]:
    """Returns a saved config without the code that only training needs, which need not exist or be trusted.

    Unless `with_env`, the environment and the evaluator go too.
    """
    entries = config.get("policies", {})
    data = config | {
        "policy": _policy_for_acting(config["policy"], with_env=with_env),
        "replay": {},
        "learner": config["learner"] | {"hooks": []},
        "evaluator": config["evaluator"] | {"baselines": []},
        "policies": {name: _policy_for_acting(entry, with_env=with_env) for name, entry in entries.items()},
    }
    if not with_env:
        data |= {"env": {"id": "unused"}, "evaluator": {}, "policy_map": None}
        # Without `policy_map`, every entry must have `agents`.
        data["policies"] = {name: {"agents": "*"} | entry for name, entry in data["policies"].items()}
    return data


def _in_run_directory(path: Path) -> bool:
    """Says whether a file is one of a run's checkpoints, or of its league's snapshots."""
    folder = path.absolute().parent
    if folder.name.partition("-until-")[0] == "league":
        folder = folder.parent
    return folder.name == "checkpoints" and (folder.parent / "config.yaml").exists()


class LoadedCheckpoint:
    """A checkpoint with its config loaded, from which policies can be built.

    A config can name code. In a run directory it is trusted, as that directory's config.yaml would be. A
    checkpoint on its own imports only what `overrides` name, unless `trust` is set.

    Args:
        path: A checkpoint file or a run directory.
        overrides: Values by dotted key, which are laid over the saved config.
        trust: Whether a checkpoint outside a run directory may import the modules that it names.
        with_env: Whether the environment's settings are needed, as they are for `evaluate`.
        config: The run's own config, if it is at hand. It is then used in place of the saved one.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        overrides: Mapping[str, Any],
        *,
        trust: bool,
        with_env: bool,
        config: Config | None = None,
    ) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (unlike Path's, it never raises)
        self.checkpoint = find_checkpoint(self.path)
        self._overrides = overrides
        self._trust = trust
        if config is None:
            config = self._saved_config(overrides, trust=trust, with_env=with_env)
        self.config = config.at_revisions(self.checkpoint.revisions)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "LoadedCheckpoint":
        """Returns the same weights with the environment's settings loaded, and more overrides."""
        other = copy.copy(self)
        config = self._saved_config({**self._overrides, **overrides}, trust=self._trust, with_env=True)
        other.config = config.at_revisions(self.checkpoint.revisions)
        return other

    def _saved_config(self, overrides: Mapping[str, Any], *, trust: bool, with_env: bool) -> Config:
        """Loads the checkpoint's config, unless it would import code that is not trusted."""
        data = _config_for_acting(self.checkpoint.config, with_env=with_env)
        if trust or self.path.is_dir() or _in_run_directory(self.path):
            if not data.get("import_paths"):
                # The default is then the working directory, should an override name a module.
                data.pop("import_paths", None)
        else:
            allowed = set(named_modules({}, overrides))
            data["import_paths"] = [str(Path.cwd())] if allowed else []
            untrusted = set(named_modules(data, overrides)) - allowed
            if untrusted:
                raise CheckpointError(
                    f"{self.path} would import {', '.join(sorted(map(str, untrusted)))}. If you trust where"
                    " it came from, add --trust (in Python, trust=True)"
                )
        return load_config(data, overrides).config

    def policy_name(self, name: str | None) -> str:
        """Returns `name` if the checkpoint has that policy, or for None the name of its only one."""
        states = self.checkpoint.policies
        if name is None and len(states) == 1:
            (name,) = states
        if name not in states:
            raise UsageError(f"choose a policy with name=; the checkpoint has {', '.join(states)}")
        return name

    def agents(
        self, name: str | None, rng: np.random.Generator, sample: bool = False
    ) -> list[tuple[float, NetworkPolicy]]:
        """Builds the networks that play one policy, each with its share of the episodes.

        That is one network with the policy's weights, or after PSRO the mixture of its snapshots. If
        `sample`, they draw their actions as a collector would have when the checkpoint was saved.
        """
        name = self.policy_name(name)
        state = self.checkpoint.policies[name]
        settings = self.config.entry(name).settings
        algorithm = lookup.find(settings.algorithm)(settings, state.spaces)
        require_same_meaning(self.checkpoint, name, algorithm)
        backend = prepare.acting_backend(algorithm, self.config.learner.native)
        league = self.checkpoint.league
        if league and self.config.league.opponents == "psro":
            members = [(member.share, member.weights[name]) for member in league.members if member.share]
            sample = sample or self.config.league.sampled
        else:
            members = [(1.0, state.weights)]
        networks = []
        for share, weights in members:
            policy = NetworkPolicy.of(algorithm, backend, weights, rng, sample)
            policy.explorer.env_steps = self.checkpoint.env_steps
            policy.explorer.updates = state.updates
            networks.append((share, policy))
        return networks

    def only_network(self, name: str | None, rng: np.random.Generator) -> NetworkPolicy:
        """Builds the one network of a policy that is not a mixture."""
        (_, policy), *others = self.agents(name, rng)
        if others:
            raise UsageError(
                "this policy is a mixture; take its members, from checkpoints/league, one by one"
            )
        return policy

    def mixture(self, agent_mapping: AgentMapping, rng: np.random.Generator, sample: bool = False) -> Mixture:
        """Builds what plays every agent of `agent_mapping`: a saved policy, or one of the run's scripts."""
        policy_names = self.policy_names(agent_mapping)
        networks: dict[str, list[tuple[float, NetworkPolicy]]] = {}
        for agent, name in policy_names.items():
            if name in networks:
                continue
            if problem := agent_mapping.by_agent[agent].difference(self.checkpoint.policies[name].spaces):
                raise ConfigError(f"{problem} as in {self.path}", "env")
            networks[name] = self.agents(name, rng, sample)
        scripts = self._scripts(agent_mapping, rng)
        if missing := agent_mapping.by_agent.keys() - policy_names.keys() - scripts.keys():
            raise CheckpointError(f"{self.path} has no policy for {', '.join(sorted(missing))}")

        # A snapshot has weights for every policy, so all the policies have the same shares.
        shares = [share for share, _ in next(iter(networks.values()))]
        mixture: Mixture = []
        for index, share in enumerate(shares):
            member = {agent: networks[name][index][1] for agent, name in policy_names.items()}
            mixture.append((share, member | scripts))
        return mixture

    def played_by(self) -> dict[str, str]:
        """Returns the name of the saved policy that played each agent in training."""
        return {agent: name for name, state in self.checkpoint.policies.items() for agent in state.agents}

    def policy_names(self, agent_mapping: AgentMapping) -> dict[str, str]:
        """Returns the saved policy for each agent that has one.

        That is the policy that played the agent in training, or else the one that `agent_mapping` names.
        """
        played_by = self.played_by()
        names = {}
        for policy, agents in agent_mapping.agents.items():
            for agent in agents:
                name = played_by.get(agent, policy)
                if name in self.checkpoint.policies:
                    names[agent] = name
        return names

    def _scripts(self, agent_mapping: AgentMapping, rng: np.random.Generator) -> dict[str, ScriptedPolicy]:
        """Returns the first matching script of the config, for each agent that no saved policy played."""
        played_by = self.played_by()
        scripts: dict[str, ScriptedPolicy] = {}
        for policy, entry in self.config.policies.items():
            if entry.script:
                script = ScriptedPolicy.named(entry.script, f"policies.{policy}.script", rng)
                free = agent_mapping.by_agent.keys() - played_by.keys() - scripts.keys()
                scripts |= {agent: script for agent in free if matches(agent, entry.agents or ["*"])}
        return scripts


def load_opponents(
    names: Sequence[Any],
    agent_mapping: AgentMapping,
    rng: np.random.Generator,
    sample: bool = False,
    *,
    trust: bool = False,
) -> list[Mixture]:
    """Builds an opponent for each name, able to play every agent.

    A name is `random`, a script as `module:function` or as a function, or the path of a checkpoint or a run
    directory. `sample` and `trust` apply to those that are paths.
    """
    opponents: list[Mixture] = []
    for name in names:
        agent_mapping.require_sides("evaluator.opponents")
        if is_script(name):
            script = ScriptedPolicy.named(name, "evaluator.opponents", rng)
            opponents.append([(1, dict.fromkeys(agent_mapping.by_agent, script))])
        else:
            loaded = LoadedCheckpoint(name, {}, trust=trust, with_env=False)
            opponents.append(loaded.mixture(agent_mapping, rng, sample))
    return opponents
