"""Checks that a plan can continue from a checkpoint, and sets its counters going from there."""

import dataclasses

from actors.run.plan import Plan
from core.checkpoints import Checkpoint
from core.columns import under
from core.errors import CheckpointError, ConfigError
from core.models.weights import Weights
from core.saved import require_same_meaning


def continued(plan: Plan, checkpoint: Checkpoint) -> Plan:
    names = [policy.name for policy in plan.policies]
    if set(names) != checkpoint.policies.keys():
        raise ConfigError(
            f"the checkpoint has the policies {list(checkpoint.policies)}, not {names}", "policies"
        )
    notes = [f"resuming at {checkpoint.env_steps:,} env steps and {checkpoint.updates:,} updates"]
    for policy in plan.policies:
        state = checkpoint.policies[policy.name]
        if problem := policy.spaces.difference(state.spaces):
            raise ConfigError(f"cannot resume: {problem} as in the checkpoint", "env")
        try:
            Weights(policy.weights).assign(state.weights)
        except CheckpointError as error:
            raise ConfigError(f"cannot resume: {error}", "policy.model") from None
        algorithm = policy.algorithm()
        require_same_meaning(checkpoint, policy.name, algorithm)
        if algorithm.keeps_target and not under("target/", state.arrays):
            raise ConfigError("cannot resume: the checkpoint is of another algorithm", "policy.algorithm")
        if policy.settings.lr.at(checkpoint.env_steps, state.updates) == 0:
            notes.append("policy.lr has fallen to 0, so nothing more will be learned; override it")
    for name, limit in plan.config.stop:
        if limit is not None and name != "mean_return" and getattr(checkpoint, name) >= limit:
            notes.append(f"stop.{name} has already been reached; raise it to train further")
    return dataclasses.replace(
        plan,
        notes=(*plan.notes, *notes),
        resumed=True,
        env_steps_before=checkpoint.env_steps,
        started=plan.started - checkpoint.seconds,
    )
