"""Checks that a plan can continue from a checkpoint, and makes it start from there."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.actors.planning.plan import Plan, PolicyPlan
from repertory.core.algorithms.base import Algorithm
from repertory.core.checkpoints.file_format import Checkpoint
from repertory.core.checkpoints.loading import require_same_meaning
from repertory.core.config import yaml_text
from repertory.core.data.columns import unprefixed
from repertory.core.errors import CheckpointError, ConfigError
from repertory.core.models.weights import Weights
from repertory.core.settings.config import Config
from repertory.core.user_code import name_of, released_name

_START_ANEW = "start a new run, with learner.load for weights that fit"


def continued(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """Returns the plan as one that continues from `checkpoint`, or refuses it if the two do not match."""
    names = [policy.name for policy in plan.policies]
    if set(names) != checkpoint.policies.keys():
        raise ConfigError(
            f"the checkpoint has the policies {list(checkpoint.policies)}, not {names}", "policies"
        )
    if plan.config.preset != checkpoint.config.get("preset", "balanced"):
        message = "cannot resume with another preset, since the run's config.yaml gives every key"
        raise ConfigError(f"{message}; override the keys themselves", "preset")
    for policy in plan.policies:
        _require_same_policy(plan.config, checkpoint, policy)
    return dataclasses.replace(
        plan,
        notes=(*plan.notes, *_resume_notes(plan, checkpoint)),
        resumed=True,
        env_steps_before=checkpoint.env_steps,
        started=plan.started - checkpoint.seconds,
    )


def require_same_algorithm(config: Path, overrides: Mapping[str, Any], error: ConfigError) -> None:
    """Raises a clearer error in place of `error`, if it came of resuming with another algorithm.

    A run's saved `config` lists every setting of its own algorithm, so with another algorithm it fails to
    load, for a setting that the user never wrote.
    """
    saved = yaml_text.read(config, str(config))[0]
    for key, value in overrides.items():
        if key == "policy" and isinstance(value, Mapping) and "algorithm" in value:
            key = "policy.algorithm"
            value = value["algorithm"]
        # The key may be under `policy` or under `policies`.
        sets_algorithm = key.startswith("polic") and key.endswith(".algorithm")
        if sets_algorithm and " setting" in str(error):
            saved_entry = saved.get("policies", {}).get(key.split(".")[1], {})
            before = saved_entry.get("algorithm", saved["policy"]["algorithm"])
            now = name_of(value)
            if released_name(before) != released_name(now):
                raise ConfigError(
                    f"cannot resume with {key} {now}: the run is of {before}; {_START_ANEW}"
                ) from None


def _require_same_policy(config: Config, checkpoint: Checkpoint, policy: PolicyPlan) -> None:
    """Refuses a policy whose spaces, model or algorithm are not those in the checkpoint."""
    state = checkpoint.policies[policy.name]
    if problem := policy.spaces.difference(state.spaces):
        raise ConfigError(f"cannot resume: {problem} as in the checkpoint", "env")
    try:
        Weights(policy.weights).assign(state.weights)
    except CheckpointError as error:
        raise ConfigError(f"cannot resume: {error}", "policy.model") from None
    algorithm = policy.algorithm()
    require_same_meaning(checkpoint, policy.name, algorithm)
    _require_same_start(config, checkpoint, policy.name, algorithm)
    if algorithm.wiring.has_target and not unprefixed("target/", state.arrays):
        message = f"cannot resume: the checkpoint is of another algorithm; {_START_ANEW}"
        raise ConfigError(message, "policy.algorithm")


def _require_same_start(config: Config, checkpoint: Checkpoint, name: str, algorithm: Algorithm) -> None:
    """Refuses a change to a setting that only starts a run, since the checkpoint's weights override it."""
    entry = config.entry(name)
    saved = checkpoint.settings_of(name)
    fields = type(entry.settings).model_fields
    before_and_now = {}
    for constant, key in algorithm.starts_from.items():
        if constant in algorithm.model.constants:
            before = saved.get(key, fields[key].default)
            before_and_now[f"policy.{key}"] = before, getattr(entry.settings, key)
    before_and_now["learner.load"] = checkpoint.config["learner"]["load"], config.learner.load
    entry_name = name.partition(".")[0]
    before_and_now[f"policies.{entry_name}.load"] = saved.get("load"), entry.load

    for key, (before, now) in before_and_now.items():
        if now is not None and now != before:
            raise ConfigError(
                f"cannot resume with another {key}, which only starts a run; {_START_ANEW}", key
            )


def _resume_notes(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    """Says where the run resumes, and what would keep it from learning more."""
    notes = [f"resuming at {checkpoint.env_steps:,} env steps and {checkpoint.updates:,} updates"]
    for policy in plan.policies:
        updates = checkpoint.policies[policy.name].updates
        if policy.settings.lr.at(checkpoint.env_steps, updates) == 0:
            notes.append("policy.lr has fallen to 0, so nothing more will be learned; override it")
    for name, limit in plan.config.stop:
        if limit is not None and name != "mean_return" and getattr(checkpoint, name) >= limit:
            notes.append(f"stop.{name} has already been reached; raise it to train further")
    return notes
