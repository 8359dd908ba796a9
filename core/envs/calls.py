"""Calls a method of an environment by its name, for `env.calls` and `Run.call_envs`."""

import difflib
from collections.abc import Sequence
from typing import Any

from repertory.core.envs import wrappers
from repertory.core.errors import ConfigError
from repertory.core.settings import env_kwargs
from repertory.core.settings.env import Call


def apply(env: Any, call: Call) -> None:
    """Calls the method on the outermost layer that has it, or else on each member of a vector environment.

    Raises:
        ConfigError: The environment has no such method.
    """
    args, kwargs = env_kwargs.copied(call.args), env_kwargs.copied(call.kwargs)
    layer = wrappers.layer_with(env, call.method)
    bare = wrappers.unwrapped(env)
    if layer is None and (members := wrappers.members(env)):
        for member in members:
            apply(member, call)
    elif layer is None and wrappers.members_have(env, call.method):
        bare.call(call.method, *args, **kwargs)
    elif callable(method := getattr(bare if layer is None else layer, call.method, None)):
        method(*args, **kwargs)
    else:
        close = difflib.get_close_matches(call.method, dir(bare), n=1)
        hint = f"; did you mean {close[0]}?" if close and callable(getattr(bare, close[0])) else ""
        raise ConfigError(
            f"the environment, a {type(bare).__name__}, has no method {call.method}{hint}", "env.calls"
        )


def added(before: Sequence[Call], now: Sequence[Call]) -> Sequence[Call]:
    """Returns the calls that are left to make on an environment which has had those `before`."""
    made = 0
    while made < min(len(before), len(now)) and before[made].model_dump() == now[made].model_dump():
        made += 1
    return now[made:]
