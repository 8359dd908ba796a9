"""The Python interface."""

import copy
import functools
import os
import signal
from collections.abc import Mapping
from typing import Any

import numpy as np

from actors._guest import Guest
from actors.run.session import Result, Session
from core.errors import RunError
from core.policy import Policy
from core.saved import Saved


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    model: Any = None,
    algorithm: Any = None,
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Runs `config` (a file, a shipped config's name or a dict) until a stop rule ends it.

    `overrides` maps dotted keys to values. `env`, `model` and `algorithm` stand for `env.factory`,
    `policy.model.factory` and `policy.algorithm`; an environment or a module is copied for each use.
    With `resume`, `config` is a run directory.

    Raises `ConfigError` before anything starts and `RunError` if the run fails. After Ctrl-C it
    saves, then raises `KeyboardInterrupt`.
    """
    guest, settings = Guest(), with_objects(overrides, env, model, algorithm)
    with guest.visit(computing=False):
        session = Session(config, settings, resume=resume, quiet=quiet)
    try:
        with guest.visit(computing=session.config.cluster.mode == "serial"):
            result = session.run()
    finally:
        if (number := session.signals.received) not in (None, signal.SIGINT):
            raise SystemExit(128 + (number or 0))
    if result.error:
        raise RunError(result.error)
    if session.signals.received:
        raise KeyboardInterrupt
    return result


def load_policy(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    trust: bool = False,
    model: Any = None,
    algorithm: Any = None,
) -> Policy:
    """The policy in a checkpoint, or in a run directory's best one (else its latest).

    `name` picks among several policies. A checkpoint outside its run directory imports the modules
    that it names only with `trust`. Pass `model` or `algorithm` again if `train` was given one that
    cannot be imported. The environment is never built.
    """
    with Guest().visit(computing=True):
        saved = Saved(path, with_objects({}, None, model, algorithm), trust=trust, with_env=False)
        return Policy(saved.agents(name, np.random.default_rng()))


def _copy_of(original: Any, *_: Any) -> Any:
    return copy.deepcopy(original)


def with_objects(overrides: Mapping[str, Any] | None, env: Any, model: Any, algorithm: Any) -> dict[str, Any]:
    def factory(given: Any, mark: str) -> Any:
        instance = hasattr(given, mark) and not isinstance(given, type)
        return functools.partial(_copy_of, given) if instance else given

    objects = {
        "env.id" if isinstance(env, str) else "env.factory": factory(env, "step"),
        "policy.model.factory": factory(model, "state_dict"),
        "policy.algorithm": algorithm,
    }
    return {**(overrides or {}), **{key: value for key, value in objects.items() if value is not None}}
