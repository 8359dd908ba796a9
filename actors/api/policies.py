"""`repertory.load_policy`, which opens a trained policy for use in a program."""

import os
from typing import Any

import numpy as np

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.objects import with_objects
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.envs.adapters.game import SOLE_AGENT
from repertory.core.playing.user_policy import Policy


def load_policy(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    trust: bool = False,
    model: Any = None,
    algorithm: Any = None,
) -> Policy:
    """Loads a trained policy, so that your own program can act with it.

    The environment is never built.

    Args:
        path: A checkpoint file, or a run directory. Of a run directory's checkpoints the best is taken, or
            the latest if there is no best.
        name: Which policy to load, if the run had several. With `"*"` all are loaded, and `act` takes a dict
            of all agents' observations.
        trust: Whether a checkpoint that lies outside its run directory may import the modules that it
            names. Importing runs their code, so set this only if you trust where the checkpoint came from.
        model: The `model` that `train` was given, if it cannot be imported by its name.
        algorithm: The `algorithm` that `train` was given, if it cannot be imported by its name.

    Returns:
        The policy, whose `act` turns an observation into an action.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or it needs `trust`.
        ConfigError: The run's model or algorithm cannot be imported.
        ValueError: `name` is not one of the run's policies, or is left out though there are several.

    Example:
        ```python
        import gymnasium
        import repertory

        result = repertory.train("ppo.yaml", {"stop.env_steps": 10_000})
        policy = repertory.load_policy(result.run_dir)

        observation, _ = gymnasium.make("CartPole-v1").reset()
        action = policy.act(observation)
        ```
    """
    with CallerState().protected(computing=True):
        overrides = with_objects({}, env=None, model=model, algorithm=algorithm)
        loaded = LoadedCheckpoint(path, overrides, trust=trust, with_env=False)
        rng = np.random.default_rng()
        names = list(loaded.checkpoint.policies) if name == "*" else [loaded.policy_name(name)]
        agents = {agent: policy for agent, policy in loaded.played_by().items() if agent != SOLE_AGENT}
        return Policy({each: loaded.agents(each, rng) for each in names}, agents, loaded)
