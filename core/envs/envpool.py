"""EnvPool's vector environments, as ones that obey `reset(seed=...)`."""

from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from repertory.core.envs import wrappers


def with_seeded_envpool(env: Any) -> Any:
    """Puts a `SeededEnvPool` around the bare environment, if that is an EnvPool."""
    *outer, bare = wrappers.layers(env)
    from_envpool = any(cls.__module__.startswith("envpool.") for cls in type(bare).__mro__)
    if not (from_envpool and isinstance(bare, VectorEnv)):
        return env
    if not outer:
        return SeededEnvPool(bare)
    outer[-1].env = SeededEnvPool(bare)
    return env


class SeededEnvPool(VectorWrapper):
    """Builds an EnvPool again at each seeded reset, since it takes a seed only when it is built."""

    env: Any

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            settings = {"seed": seed}
            if self.setting("env_seed") is not None:
                settings["env_seed"] = []
            self.reconfigure(**settings)
        return self.env.reset(options=options)

    def setting(self, name: str) -> Any:
        """Returns one of the pool's settings, or None if it has no such setting."""
        return getattr(self.env.spec.config, name, None)

    def reconfigure(self, **settings: Any) -> None:
        """Replaces the pool with a new one that differs in these settings."""
        old = self.env
        spec = type(old.spec)(old.spec.config._replace(**settings))
        self.env = type(old)(spec)
        old.close()
