"""Short names for the built-in algorithms and for users' own parts.

A loaded config holds a registered part itself, so only loading needs its name.
"""

from typing import Any

from repertory.core.errors import UsageError

# The other built-in names were free in a release, so a user's own algorithm may have one, and then wins.
RESERVED = ("dqn", "ppo", "appo", "impala", "a3c", "sac")
ALGORITHMS = {
    name: f"repertory.core.algorithms.{name}:{name.upper()}"
    for name in (*RESERVED, "td3", "bc", "iql", "vdn", "qmix")
}
# What users have registered, by kind and then by name.
NAMES: dict[str, dict[str, Any]] = {"algorithm": {}, "env": {}, "model": {}, "encoder": {}}


def register(kind: str, name: str, part: Any = None) -> Any:
    """Gives a part of your own a short name, which a config can use in place of `module:name`.

    Call it with the part, or use it as a decorator:

    ```python
    @repertory.register("encoder", "normed")
    def encoder(space):
        return nn.Sequential(nn.Linear(space.shape[0], 32), nn.LayerNorm(32))
    ```

    The name must be registered before the config is loaded. In a config file, list the module that registers
    it in `env.imports`. Registering a name again replaces the earlier part.

    Args:
        kind: What the part is, and so which setting takes the name: `"algorithm"` (`policy.algorithm`),
            `"env"` (`env.id`), `"model"` (`policy.model.factory`) or `"encoder"` (`policy.model.encoder`).
        name: The short name. It cannot be empty or hold a colon, and an algorithm cannot be named `dqn`,
            `ppo`, `appo`, `impala`, `a3c` or `sac`. Any other name wins over a built-in algorithm's.
        part: The subclass of `Algorithm`, or the function or class that builds the environment, the model
            or the encoder. Leave it out to get a decorator.

    Returns:
        `part` itself, or a decorator that registers what it decorates and returns that unchanged.

    Raises:
        ValueError: If `kind` or `name` is not allowed.
    """
    if kind not in NAMES:
        raise UsageError(f"what can be registered is an {', '.join(NAMES)}; not {kind!r}")
    if not name or ":" in name or (kind == "algorithm" and name.lower() in RESERVED):
        raise UsageError(f"{name!r} cannot be registered: a name has no colon, and is not a built-in one")
    if part is None:
        return lambda decorated: register(kind, name, decorated)
    NAMES[kind][name] = part
    return part
