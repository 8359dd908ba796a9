"""Finds the state from which the first learner's policies go on."""

import json
import logging
from collections.abc import Callable

from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SharedViews
from repertory.core.checkpoints.file_format import Checkpoint, CheckpointFolder
from repertory.core.checkpoints.initial_weights import starting_weights
from repertory.core.config.changes import without_live_values
from repertory.core.errors import CheckpointError
from repertory.core.models.weights import Weights

log = logging.getLogger(__name__)


def load_starting_state(
    policy_learners: list[PolicyLearner],
    plan: Plan,
    shared: SharedViews,
    *,
    restarted: bool,
    warn: Callable[[str], None],
) -> Checkpoint | None:
    """Loads the best state that is to be had, and returns the checkpoint if that is what it was.

    The first choice is the run's newest checkpoint. Without one, a learner that was restarted takes the
    weights that it last published, and a new run takes the weights that its config names, if any.

    Raises:
        CheckpointError: The run is resumed, and there is nothing to go on from.
    """
    buffers = [shared.buffer("weights", policy.name) for policy in plan.policies]
    checkpoint = None
    problem = "there is no checkpoint"
    try:
        checkpoint = _newest_checkpoint(plan, warn)
    except (OSError, CheckpointError) as error:
        problem = str(error)
    if checkpoint:
        for policy_learner in policy_learners:
            policy_learner.restore(checkpoint.policies[policy_learner.plan.name])
        lost = shared.counters().updates - checkpoint.updates
        if lost > 0:
            log.warning("going back %d updates, to the checkpoint of update %d", lost, checkpoint.updates)
    elif restarted and all(buffer.version >= 0 for buffer in buffers):
        warn(f"{problem}; the learner goes on from the weights that it last published, with a new optimizer")
        for policy_learner, buffer in zip(policy_learners, buffers, strict=True):
            weights = Weights(policy_learner.plan.weights)
            buffer.read(weights.bytes)
            policy_learner.trainer.load_weights(weights.arrays)
    elif plan.resumed:
        raise CheckpointError(f"cannot resume: {problem}")
    else:
        algorithms = {each.plan.name: each.algorithm for each in policy_learners}
        initial = starting_weights(
            plan.config, algorithms, {policy.name: policy.weights for policy in plan.policies}
        )
        for policy_learner in policy_learners:
            if policy_learner.plan.name in initial:
                policy_learner.trainer.load_weights(initial[policy_learner.plan.name].arrays)
    return checkpoint


def _newest_checkpoint(plan: Plan, warn: Callable[[str], None]) -> Checkpoint | None:
    """Returns the newest checkpoint in the run directory, if there is any.

    Raises:
        CheckpointError: None can be read, or the newest is another run's: it is neither this launch's,
            nor from before the point where this launch resumed.
    """
    folder = CheckpointFolder(plan.current_run_dir())
    checkpoint = folder.newest(warn)
    if checkpoint:
        from_before_resume = plan.resumed and checkpoint.env_steps <= plan.env_steps_before
        saved, ours = (
            without_live_values(each, plan.config) for each in (checkpoint.config, plan.config.resolved())
        )
        if not from_before_resume and json.dumps(saved) != json.dumps(ours):
            raise CheckpointError(f"the newest checkpoint in {folder.path} is another run's")
    return checkpoint
