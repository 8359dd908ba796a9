"""Makes one environment of the kind that a config names."""

import collections
import functools
import importlib.util
import socket
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from repertory.core import optional_packages, registry, user_code
from repertory.core.envs import atari, build_errors, calls, wrappers
from repertory.core.envs.adapters.game import SingleAgentGame
from repertory.core.envs.adapters.mask_method import with_masks_in_info
from repertory.core.envs.adapters.multi_agent_arrays import has_arrays
from repertory.core.envs.adapters.multi_agent_lists import has_smac_interface
from repertory.core.envs.adapters.old_gym import OldStyleEnv, is_old_style
from repertory.core.envs.adapters.players import PlayerGame
from repertory.core.envs.batch_env import BatchEnv
from repertory.core.envs.env_info import is_atari
from repertory.core.envs.envpool import make_pool, with_pool_wrapper
from repertory.core.envs.foreign_arrays import AsNumpy
from repertory.core.envs.game_detection import game_of
from repertory.core.envs.sb3_vector import SB3VectorEnv, is_sb3_vector
from repertory.core.envs.shipped import COMPILED, SHIPPED
from repertory.core.errors import ConfigError
from repertory.core.seeds import Seeds
from repertory.core.settings import env_kwargs
from repertory.core.settings.env import EnvSettings

_PETTINGZOO_FAMILIES = ("classic", "mpe", "sisl", "butterfly")


@dataclass(frozen=True)
class Context:
    """Tells an environment's factory which of a run's copies it is building.

    A factory receives one if it declares an argument named `context`.

    Attributes:
        role: `collector`, `evaluator`, or `probe` for the copy that is built at launch to read the spaces.
        index: The number of this copy among those of the same role on the same host.
        seed: A seed for this copy.
    """

    role: str
    index: int
    seed: int

    @functools.cached_property
    def port(self) -> int:
        """A TCP port that was free when this was first read, for a simulator that runs as a server."""
        with socket.socket() as trial:
            trial.bind(("127.0.0.1", 0))
            return int(trial.getsockname()[1])


@dataclass
class EnvFactory:
    """Makes and seeds the environments of one group. It implements `interface.Source`.

    Attributes:
        settings: The config's `env` section.
        role: Who the environments are for, as in `Context`.
        seeds: The seeds from which each environment's are derived.
        count: The number of environments in the group.
        first: The number, on this host, of the group's first environment.
        rendering: Whether the environments must be able to draw frames for a video.
        paired: Whether neighbours play the two games of a match, and so must be the same variant.
        by_lives: Whether an Atari game's lost life ends an episode for learning. `make` sets it.
    """

    settings: EnvSettings
    role: str
    seeds: Seeds
    count: int = 1
    first: int = 0
    rendering: bool = False
    paired: bool = False
    by_lives: bool = False
    _seeds_given: collections.Counter[int] = field(default_factory=collections.Counter)  # by index

    @property
    def factory(self) -> Any:
        """The function or class that returns an environment, or None for Gymnasium's and PettingZoo's ids."""
        settings = self.settings
        reference = self._plain_factory
        if settings.vector == "compiled":
            if settings.id not in COMPILED:
                message = f"env.vector is compiled, which serves the ids {', '.join(COMPILED)}"
                raise ConfigError(f"{message}; a BatchEnv of your own needs only env.factory", "env.vector")
            if not self.rendering:  # The Python version plays the same episodes, and can draw them.
                reference = COMPILED[settings.id]
        return user_code.resolve(reference, "env.factory")

    @property
    def _plain_factory(self) -> Any:
        """What names that function or class, whatever `env.vector` says."""
        return self.settings.factory or (SHIPPED | registry.NAMES["env"]).get(str(self.settings.id))

    @property
    def sizable(self) -> bool:
        """Whether a vector environment from here can be told to have `count` environments."""
        if self.factory is None:
            return True
        takes_size = bool(user_code.taken_by(self.factory, {"num_envs": 1}))
        return takes_size and "num_envs" not in self.settings.kwargs

    def seed(self, index: int) -> int:
        self._seeds_given[index] += 1
        return self.seeds.child(self.first + index, self._seeds_given[index]).integer()

    def first_reset_seed(self, index: int) -> int:
        """Returns the seed of an environment's first episode. A function's `Context` takes the one before."""
        return self.seeds.child(self.first + index, 1 if self._plain_factory is None else 2).integer()

    def make(self, index: int) -> Any:
        """Makes one environment, with its wrappers and its players.

        The result is a Gymnasium environment, a vector one, a `BatchEnv`, one with the array interface, or a
        `Game`.
        """
        if not self.settings.given:
            message = "the run learned from data alone, so it has no environment; give one with env.id=ID"
            raise ConfigError(message, "env")
        env = self._make_playable(index)
        if self.role == "collector":
            for call in self.settings.calls:
                calls.apply(env, call)
        return env

    def _make_playable(self, index: int) -> Any:
        env = self._make_wrapped(index)
        batched = isinstance(env, gymnasium.vector.VectorEnv | BatchEnv) or has_arrays(env)
        # The seeds of its episodes count from 1.
        game = None if batched else game_of(env, self.seeds.child(self.first + index, 0).integer())
        if self.settings.player is None:
            if isinstance(env, BatchEnv):
                return env
            if isinstance(env, gymnasium.vector.VectorEnv):
                env = AsNumpy(env)
            return with_masks_in_info(env) if game is None else game
        if batched:
            raise ConfigError("env.player cannot take a seat in a vector or array environment", "env.player")
        if game is None:
            game = SingleAgentGame(env)
        return PlayerGame(game, self._make_player)

    def _make_wrapped(self, index: int) -> Any:
        """Makes an environment, and applies `env.wrappers` to it."""
        env, lives_by_arguments = self._make_bare(index)
        if is_sb3_vector(env):
            env = SB3VectorEnv(env, scoring=self.role == "evaluator")
        env = with_pool_wrapper(env, training=self.role == "collector")
        build_errors.require_servable(env)
        if not (isinstance(env, BatchEnv) or has_smac_interface(env)) and is_old_style(env):
            env = OldStyleEnv(env)
        for entry in self.settings.wrappers:
            name = user_code.name_of(entry.wrapper)
            with build_errors.explained(name, "env.wrappers", {"env.wrappers": entry.kwargs}):
                wrapper = user_code.resolve(entry.wrapper, "env.wrappers")
                env = wrapper(env, **env_kwargs.copied(entry.kwargs))
            if isinstance(env, gymnasium.vector.VectorEnv):
                build_errors.require_servable(env)
        env, lives_by_wrapper = atari.without_life_endings(env)
        self.by_lives = (lives_by_arguments or lives_by_wrapper) and self.role == "collector"
        return wrappers.unnormalized(env) if self.role == "evaluator" else env

    def _make_bare(self, index: int) -> tuple[Any, bool]:
        """Makes an environment without `env.wrappers`.

        Returns:
            The environment, and whether it is an Atari game whose arguments ask for an episode to end at
            each lost life.
        """
        settings = self.settings
        by_setting = self._arguments(index)
        kwargs: dict[str, Any] = {}
        for arguments in by_setting.values():
            kwargs |= arguments
        name, key = (settings.id, "env.id") if settings.id else (settings.factory, "env.factory")
        by_lives = atari.asks_for_lives(kwargs)
        with build_errors.explained(user_code.name_of(name), key, by_setting):
            env = self._construct(index, env_kwargs.copied(kwargs))
            if by_lives and atari.is_vector(env) and not is_atari(settings.id):
                # Only the result shows that this is ale-py's, which must not be given those arguments.
                env.close()
                env = self._construct(index, env_kwargs.copied(atari.for_whole_games(kwargs)))
        return env, by_lives and (is_atari(settings.id) or atari.is_vector(env))

    def _arguments(self, index: int) -> dict[str, dict[str, Any]]:
        """Returns an environment's arguments, by the setting that gives them. Later settings override."""
        settings = self.settings
        by_setting = {"env.kwargs": settings.kwargs}
        if settings.curriculum:
            by_setting["env.curriculum"] = settings.present_stage.kwargs
        if settings.variants:
            number = self.first + index
            if self.paired:
                number //= 2
            by_setting["env.variants"] = settings.variants[number % len(settings.variants)]
        if self.role == "evaluator":
            by_setting["env.evaluation_kwargs"] = settings.evaluation_kwargs
        _require_complete(by_setting)
        return by_setting

    def _construct(self, index: int, kwargs: dict[str, Any]) -> Any:
        """Calls the factory, or else makes the environment by its id."""
        settings = self.settings
        for module in settings.imports:
            user_code.import_module(module, "env.imports")
        rendering = {"render_mode": "rgb_array"} if self.rendering else {}
        if self.factory is None:
            if settings.vector == "envpool" or not is_atari(settings.id):
                kwargs = kwargs | rendering
            return self._construct_by_id(str(settings.id), kwargs)
        context = Context(role=self.role, index=self.first + index, seed=self.seed(index))
        offered = {"context": context, "num_envs": self.count, **rendering}
        arguments = user_code.taken_by(self.factory, offered) | kwargs
        return self.factory(**arguments)

    def _construct_by_id(self, name: str, kwargs: dict[str, Any]) -> Any:
        """Makes an environment that is registered with Gymnasium or PettingZoo."""
        vector = self.settings.vector
        if vector == "envpool":
            if kwargs.get("batch_size") and self.settings.wrappers:
                raise build_errors.wrapped_asynchronous_pool()
            return make_pool(name, self.count, kwargs, training=self.role == "collector")
        if is_atari(name):
            optional_packages.require("ale_py", name, "atari")
            vector = vector is not False
            kwargs = atari.vector_arguments(kwargs, self.role) if vector else atari.for_whole_games(kwargs)
        elif ":" in name:
            user_code.import_module(name.partition(":")[0], "env.id")
        env = _from_pettingzoo(name.rpartition(":")[2], kwargs)
        if env is not None:
            return env
        if vector is True:
            if "num_envs" in kwargs:
                raise ConfigError("env.kwargs has num_envs; set collector.envs instead", "env.kwargs")
            return gymnasium.make_vec(name, self.count, "vector_entry_point", **kwargs)
        return gymnasium.make(name, **kwargs)

    def _make_player(self, seat: str, observation_space: Any, action_space: Any) -> Any:
        """Builds `env.player` for one seat, with those of the offered arguments that it declares."""
        factory = user_code.resolve(self.settings.player, "env.player")
        offered = {
            "seat": seat,
            "training": self.role == "collector",
            "observation_space": observation_space,
            "action_space": action_space,
        }
        kwargs = self.settings.player_kwargs
        with build_errors.explained(user_code.name_of(factory), "env.player", {"env.player_kwargs": kwargs}):
            arguments = user_code.taken_by(factory, offered) | env_kwargs.copied(kwargs)
            return factory(**arguments)


def _require_complete(by_setting: dict[str, dict[str, Any]]) -> None:
    """Refuses an argument that a saved run could not keep, unless a later setting overrides it."""
    in_force = {}
    for setting, arguments in by_setting.items():
        for name, value in arguments.items():
            in_force[name] = (f"{setting}.{name}", value)
    for key, value in in_force.values():
        if env_kwargs.incomplete(value):
            raise ConfigError(f"{key} was a Python object, which is not saved; give it again", key)


def _from_pettingzoo(name: str, kwargs: dict[str, Any]) -> Any:
    """Makes a PettingZoo environment, in its parallel form if it has one. Any other name gives None."""
    if name in gymnasium.registry:
        return None
    family = name.partition("/")[0]
    if family not in _PETTINGZOO_FAMILIES and not importlib.util.find_spec("pettingzoo"):
        return None
    pettingzoo = optional_packages.require("pettingzoo", name, "multiagent")
    if family == "mpe":
        optional_packages.require("mpe2", name, "multiagent")
    if name in pettingzoo.parallel_registry:
        return pettingzoo.make("parallel", name, **kwargs)
    if name in pettingzoo.aec_registry:
        return pettingzoo.make("aec", name, **kwargs)
    if family in _PETTINGZOO_FAMILIES:
        known = [other for other in pettingzoo.aec_registry if other.startswith(family)]
        raise ConfigError(f"env.id: PettingZoo has no {name}; it has {', '.join(known)}", "env.id")
    return None
