"""`repertory.train`, which runs a config to its end."""

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from repertory.actors.api.caller_state import CallerState
from repertory.actors.api.launching import launcher_of
from repertory.actors.api.objects import with_objects
from repertory.actors.api.run import Callback, Run
from repertory.actors.session.session import Result, Session
from repertory.actors.session.signals import Signals
from repertory.core.errors import RunError


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    model: Any = None,
    algorithm: Any = None,
    resume: bool = False,
    quiet: bool = False,
    callbacks: Callback | Iterable[Callback] = (),
) -> Result:
    """Trains a policy until one of the config's stop rules ends the run.

    The run writes its checkpoints, metrics and logs to a run directory. It starts other processes, but your
    script needs no `if __name__ == "__main__"` guard.

    Args:
        config: The path of a YAML file, the name of a shipped config, or a dict of settings. With `resume`,
            it is a run directory.
        overrides: Values that replace the config's, by dotted key, such as `{"policy.lr": 1e-3}`.
        env: A Gymnasium id, a function or class that makes an environment, or an environment, which is
            copied for each use. It stands for `env.id` or `env.factory`.
        model: A function or class that makes a PyTorch module, or a module, which is copied for each use. It
            stands for `policy.model.factory`.
        algorithm: An algorithm's class or name. It stands for `policy.algorithm`.
        resume: Whether to continue the run in `config` from its newest checkpoint. Pass `env`, `model` or
            `algorithm` again if the run was given one that cannot be imported by its name.
        quiet: Whether to hide the plan and the progress. Warnings are still shown.
        callbacks: Functions that are called with each `Event`, in order, on the thread that called `train`.
            The run does not wait for them, except in serial mode. If one raises, the run stops with a
            checkpoint, and `train` raises the same exception.

    Returns:
        How the run ended, and where its directory is.

    Raises:
        ConfigError: The config cannot be used. This is raised before training starts.
        CheckpointError: The run to resume has no checkpoint that can be used.
        RunError: The run failed.
        KeyboardInterrupt: Ctrl-C was pressed. A run that has started saves a checkpoint first, unless
            Ctrl-C is pressed again.
        SystemExit: The process received SIGTERM or SIGHUP. A run that has started saves a checkpoint first.

    Example:
        ```python
        import repertory

        result = repertory.train("ppo.yaml", {"stop.env_steps": 10_000}, env="Acrobot-v1")
        print(result.status, result.best_return)

        # Continue the same run, with a larger budget.
        repertory.train(result.run_dir, {"stop.env_steps": 20_000}, resume=True)
        ```
    """
    settings = with_objects(overrides, env=env, model=model, algorithm=algorithm)
    if callbacks:
        run = Run(config, settings, resume=resume, quiet=quiet, callbacks=callbacks)
        signals = run._session.signals
        with _ending_by(signals), signals.installed(), run:
            run.train()
        result = run.stop()
    else:
        caller = CallerState()
        with caller.protected(computing=False):
            session = Session(config, settings, resume=resume, quiet=quiet)
        signals = session.signals
        with _ending_by(signals), caller.protected(computing=session.config.cluster.mode == "serial"):
            result = launcher_of(session).run()
    if result.error:
        raise RunError(result.error)
    if signals.received:
        raise KeyboardInterrupt
    return result


@contextlib.contextmanager
def _ending_by(signals: Signals) -> Iterator[None]:
    """Ends the program after the block, if a signal other than Ctrl-C has come."""
    try:
        yield
    finally:
        if signals.received is not None and signals.received != signal.SIGINT:
            raise SystemExit(128 + signals.received)  # This is how a shell reports an end by that signal.
