"""Says what is wrong, and what to do, when an environment cannot be built from a config."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.vector import DictInfoToList

from repertory.core import optional_packages
from repertory.core.envs import wrappers
from repertory.core.envs.batch_env import BatchEnv
from repertory.core.envs.envpool import pool_in
from repertory.core.errors import ConfigError

_EXTRAS = {"MuJoCo": "mujoco", "Box2D": "box2d"}  # by what Gymnasium says is not installed
_UNKNOWN_ID = gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound
_OLD_ATARI_ID = re.compile(r"^[A-Z]\w+-(ram-)?v[04]$")  # one without ALE/
_UNEXPECTED_ARGUMENT = re.compile(r"unexpected keyword argument '(\w+)'")
_MISSING_ARGUMENTS = re.compile(r"missing \d+ required [\w-]+ arguments?: (.*)")


@contextlib.contextmanager
def explained(name: str, key: str, arguments: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Turns the common errors of building an environment, a wrapper or a player into a `ConfigError`.

    Any other error passes through, with its traceback.

    Args:
        name: The id or the name of what is being built.
        key: The setting that names it.
        arguments: Its arguments, by the setting that gives them.
    """
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if explanation := _explanation(error, name, key, arguments):
            raise explanation from None
        raise


def _explanation(
    error: Exception, name: str, key: str, arguments: Mapping[str, Mapping[str, Any]]
) -> ConfigError | None:
    """Returns the error to raise in place of this one, or None if it is not a known mistake."""
    if isinstance(error, gymnasium.error.DependencyNotInstalled):
        for word, extra in _EXTRAS.items():
            if word in str(error):
                return ConfigError(f"{key}: {optional_packages.missing(name, extra)}", key)
        return ConfigError(f"{key}: {error}", key)
    if missing := _missing_module(error):
        advice = "" if missing is error else str(error)
        return ConfigError(f"{key}: {optional_packages.not_installed(name, missing, advice)}", key)
    if isinstance(error, _UNKNOWN_ID):
        advice = "If another package registers it, name that too: module:id, or env.imports: [module]"
        if _OLD_ATARI_ID.search(name):
            advice += ". Atari's ids are like ALE/Pong-v5, or ale_py:PongNoFrameskip-v4"
        return ConfigError(f"{key}: {str(error).strip()} {advice}", key)
    if key == "env.wrappers" and "Expected env to be a" in str(error):
        advice = "use a wrapper of single ones"
        if "gymnasium.Env" in str(error):
            advice = (
                "a vector environment takes those of gymnasium.wrappers.vector, and a BatchEnv takes none."
                " For an id, you can set env.vector: false"
            )
        return ConfigError(f"{key}: {name} does not fit this kind of environment; {advice}. {error}", key)
    if isinstance(error, ImportError) and not _inside_users_code(error):
        return ConfigError(f"{key}: {name} cannot be built: {error}", key)
    if isinstance(error, gymnasium.error.Error) or type(error).__module__.startswith("pettingzoo."):
        return ConfigError(f"{key}: {error}", key)
    if isinstance(error, TypeError):
        return _wrong_arguments(error, name, arguments)
    return None


def _wrong_arguments(
    error: TypeError, name: str, arguments: Mapping[str, Mapping[str, Any]]
) -> ConfigError | None:
    """Names the setting that gives an argument too many, or that should give one more."""
    if unexpected := _UNEXPECTED_ARGUMENT.search(str(error)):
        for setting, given in reversed(list(arguments.items())):
            if unexpected[1] in given:
                message = f"{setting} has {unexpected[1]}, which {name} does not take; remove or rename it"
                return ConfigError(message, setting)
    missing = _MISSING_ARGUMENTS.search(str(error))
    if missing and not _inside_users_code(error):
        setting = next(iter(arguments))
        return ConfigError(f"{name} needs {missing[1]}; give that in {setting}", setting)
    return None


def _missing_module(error: BaseException | None) -> ModuleNotFoundError | None:
    """Returns the first `ModuleNotFoundError` among an error and its causes."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    return error


def _inside_users_code(error: Exception) -> bool:
    """Whether an error passed through any code that is not Repertory's or Gymnasium's."""
    trace = error.__traceback__
    while trace:
        module = trace.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(("repertory.", "gymnasium.", "contextlib")):
            return True
        trace = trace.tb_next
    return False


def wrapped_asynchronous_pool() -> ConfigError:
    message = "a wrapper cannot go around an asynchronous EnvPool, whose rows are not all new at a step"
    return ConfigError(f"{message}; remove the wrapper, or batch_size", "env")


def _require_whole_batch(env: BatchEnv) -> None:
    """Refuses a `BatchEnv` that lacks something which all must have."""
    has = {
        name: getattr(type(env), name) is not vars(BatchEnv)[name]
        for name in ("seed", "reset", "step", "bind")
    }
    names = list(map(str, env.agent_names))
    lacks = {
        "set num_envs to its number of copies": not isinstance(
            getattr(env, "num_envs", None), int | np.integer
        )
        or env.num_envs < 1,
        "have seed(self, seeds)": not has["seed"],
        "have reset(self, arrays) and step(self, arrays), or bind": not (
            has["bind"] or (has["reset"] and has["step"])
        ),
        "give agent_names and info_names as lists, and not as one string": any(
            isinstance(each, str) for each in (env.agent_names, env.info_names)
        ),
        "give its agents different names": len(set(names)) < len(names),
    }
    if missing := next((what for what, lacking in lacks.items() if lacking), None):
        raise ConfigError(f"{type(env).__name__} is a BatchEnv, so it must {missing}", "env.factory")


def require_servable(env: Any) -> None:
    """Raises a `ConfigError` for an object that is not an environment, or is one that no adapter can step."""
    kind = type(env).__name__
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(f"env.factory returned a {kind}, not an environment", "env.factory")
    if isinstance(env, gymnasium.vector.VectorEnv):
        if any(isinstance(layer, DictInfoToList) for layer in wrappers.layers(env)):
            raise ConfigError("a vector environment's info must be a dict; remove DictInfoToList", "env")
        pool = pool_in(env)
        if pool and pool.made_asynchronous and pool is not env:
            raise wrapped_asynchronous_pool()
        size = None if pool else getattr(env, "batch_size", None)
        if isinstance(size, int) and 0 < size < env.num_envs:
            message = f"{kind} steps {size} of its {env.num_envs} environments at a time; remove batch_size"
            raise ConfigError(message, "env.kwargs")
    elif isinstance(env, BatchEnv):
        _require_whole_batch(env)
    elif "arrays" in getattr(getattr(env.reset, "__code__", None), "co_varnames", ())[1:2]:
        raise ConfigError(
            f"{kind}.reset takes arrays, so it must subclass repertory.parts.BatchEnv", "env.factory"
        )
    elif hasattr(type(env), "step_async") or getattr(type(env), "is_vector_env", False):
        raise ConfigError(
            f"env.factory returned a {kind}, which is a vector environment of old Gym. Return one"
            " environment, of which Repertory builds collector.envs, or a gymnasium.vector.VectorEnv",
            "env.factory",
        )
