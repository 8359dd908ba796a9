"""Translates a nerveX serial config into ours, and says what became of every key."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from repertory.core.config.yaml_text import Key, Origins, dotted
from repertory.core.errors import ConfigError
from repertory.core.settings.scalars import scalar

# Our algorithm for each of nerveX's policy types.
_ALGORITHMS = {"dqn": "dqn", "r2d2": "dqn", "ppo": "ppo", "impala": "impala", "sac": "sac", "a2c": "ppo"}
_REPLAYED = ("dqn", "sac")
_UNTRANSLATED = ("td3", "vdn", "qmix")
# The Gymnasium id of each of nerveX's classic environment types.
_CLASSIC = {"cartpole": "CartPole-v0", "pendulum": "Pendulum-v1", "lunarlander": "LunarLander-v3"}
_SCHEDULES = {"exp": "exponential"}
_UPDATES_PER_TURN = ("policy.learn.train_iteration", "policy.learn.train_step")
_MOST_ENVS = 65536  # the upper limit of `collector.envs`
# Our keys under `replay`, and the names that each may have in nerveX.
_BUFFER = {
    "capacity": ("replay_buffer_size", "meta_maxlen", "maxlen"),
    "warmup": ("replay_start_size",),
    "max_reuse": ("max_reuse", "max_use"),
    "max_staleness": ("max_staleness",),
}
# Keys of `policy.learn.algo` that are ours under another name, and the algorithms that have them.
_ALGO = {
    "target_update_freq": ("target_every", ("dqn",)),
    "burnin_step": ("burn_in", ("dqn",)),
    "value_weight": ("value_weight", ("ppo", "impala")),
    "entropy_weight": ("entropy", ("ppo", "impala")),
    "clip_ratio": ("clip", ("ppo",)),
    "gae_lambda": ("gae_lambda", ("ppo",)),
    "lambda_": ("vtrace_lambda", ("impala",)),
    "rho_clip_ratio": ("rho_max", ("impala",)),
    "c_clip_ratio": ("c_max", ("impala",)),
    "target_theta": ("tau", ("sac",)),
    "alpha": ("temperature", ("sac",)),
    "is_auto_alpha": ("tune_temperature", ("sac",)),
    "actor_update_freq": ("policy_delay", ("sac",)),
}
# Why a nerveX key is not used, by the last part of its name.
_REASONS = {
    "shared_memory": "observations always go through shared memory",
    "context": "processes are always forked",
    "deepcopy": "a batch is always a copy",
    "obs_dim": "it is read from the environment",
    "action_dim": "it is read from the environment",
    "encoder_type": "the encoder follows from the observation",
    "on_policy": "it follows from the algorithm",
    "traj_print_freq": "progress is printed by the clock: metrics.print_seconds",
    "collect_print_freq": "progress is printed by the clock: metrics.print_seconds",
    "replay_path": "videos come from `evaluate --video`",
}


def recognises(data: dict[str, Any]) -> bool:
    """Says whether these raw values are a nerveX config."""
    policy = data.get("policy")
    return "replay_buffer" in data or (isinstance(policy, dict) and "policy_type" in policy)


def translate(data: dict[str, Any], origins: Origins) -> tuple[dict[str, Any], list[str]]:
    """Returns our config's raw values, and a line for each nerveX key that says what became of it.

    `origins` gains our keys, so that an error in one of them points at the nerveX line that it came from.
    """
    translation = _Translation(data, origins)
    try:
        translation.run()
    except ConfigError:
        raise
    except (TypeError, AttributeError, ArithmeticError, LookupError, ValueError, StopIteration) as error:
        key = translation.last_key
        raise ConfigError(f"a value near {key} is of the wrong kind or size ({error!r})", key) from None
    width = max(map(len, translation.given))
    return translation.ours, [f"{key:<{width}}  {translation.outcome(key)}" for key in translation.given]


def _flattened(value: Any, key: Key) -> Iterator[tuple[str, Any]]:
    """Yields each value that is not null with its dotted key. Text that spells a number becomes one."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, (*key, name))
    elif isinstance(value, str):
        number = scalar(".inf" if value == "inf" else value)
        yield dotted(key), number if isinstance(number, int | float) else value
    elif value is not None:
        yield dotted(key), value


def _algo_keys(name: str) -> tuple[str, ...]:
    """Returns the keys under which a nerveX config may give this hyperparameter."""
    return f"policy.learn.algo.{name}", f"policy.collect.algo.{name}", f"policy.learn.{name}"


def _norm_keys(name: str) -> tuple[str, ...]:
    """Returns the keys under which a nerveX config may turn this normalisation on."""
    return f"env.{name}.use_norm", f"env.{name}"


def _frame_stack_wrappers(frames: int) -> list[dict[str, Any]]:
    return [{"wrapper": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": frames}}]


class _Translation:
    """One nerveX config on its way to ours.

    Attributes:
        given: The nerveX values, by dotted key.
        ours: Our config's raw values so far.
        last_key: The nerveX key that was moved last, for an error to point at.
    """

    def __init__(self, data: dict[str, Any], origins: Origins) -> None:
        self.given = dict(_flattened(data, ()))
        self.ours: dict[str, Any] = {}
        self.last_key = ""
        self._origins = origins
        self._their_origins = dict(origins)
        self._outcomes: dict[str, list[str]] = {}  # by nerveX key, the settings that it became
        self._collector_section = "actor" if "actor" in data else "collector"
        policy_type = self.given.get("policy.policy_type")
        if not isinstance(policy_type, str):
            raise ConfigError("policy.policy_type is required in a nerveX config", "policy")
        if policy_type in _UNTRANSLATED:
            message = f"a nerveX config of {policy_type} is not translated; write one with policy.algorithm"
            raise ConfigError(f"{message}: {policy_type}", "policy.policy_type")
        self._policy_type = policy_type
        self._algorithm = _ALGORITHMS.get(policy_type, policy_type)

    def run(self) -> None:
        """Fills `ours`. Later parts read what earlier ones have set."""
        self._env()
        self._policy()
        if self._algorithm in _REPLAYED:
            self._replay()
            self._turns()
        else:
            self._rounds()
        self._move("seed", "seed")
        self._evaluator()
        self._learner()

    def outcome(self, key: str) -> str:
        """Says which of our settings a nerveX key became, or why it is not used."""
        if key in self._outcomes:
            return f"-> {', '.join(self._outcomes[key])}"
        reason = _REASONS.get(key.rpartition(".")[2], "it has no meaning here")
        return f"not used: {reason}"

    def _set(self, ours: str, value: Any, *sources: str) -> None:
        """Sets our dotted key, and credits it to those of the nerveX keys `sources` that are given."""
        path = tuple(ours.split("."))
        section = self.ours
        for name in path[:-1]:
            section = section.setdefault(name, {})
        section[path[-1]] = value
        for source in sources:
            if source in self.given:
                self._outcomes.setdefault(source, []).append(f"{ours}={'null' if value is None else value}")
                self._origins[path] = self._their_origins.get(tuple(source.split(".")), "")

    def _move(self, ours: str, *theirs: str, change: Callable[[Any], Any] = lambda value: value) -> Any:
        """Sets our key from the first of `theirs` that is given, and returns the value that was set.

        If none is given, it sets nothing and returns None. Infinity means no limit, and becomes null.
        """
        found = [key for key in theirs if key in self.given]
        if not found:
            return None
        self.last_key = found[0]
        their_value = self.given[found[0]]
        value = None if their_value == math.inf else change(their_value)
        agreeing = [key for key in found if self.given[key] == their_value]
        self._set(ours, value, *agreeing)
        return value

    def _env(self) -> None:
        env_type = self.given.get("env.env_type")
        self._env_id(env_type)
        if env_type == "atari":
            self._move("env.kwargs.stack_num", "env.frame_stack")
        elif self.given.get("env.frame_stack", 1) != 1:
            self._move("env.wrappers", "env.frame_stack", change=_frame_stack_wrappers)
        self._imports()
        self._move("evaluator.envs", "env.evaluator_env_num")
        self._env_manager(atari=env_type == "atari")
        if env_type and env_type not in ("atari", "mujoco", *_CLASSIC):
            self._pass_env_section()

    def _env_id(self, env_type: Any) -> None:
        name = self.given.get("env.env_id")
        if env_type in ("atari", "mujoco") and not isinstance(name, str):
            raise ConfigError(f"env.env_id is required when env.env_type is {env_type}", "env.env_type")
        if env_type == "atari":
            words = re.sub(r"(NoFrameskip|Deterministic)?-v\d+$", "", str(name)).split("_")
            game = "".join(word[:1].upper() + word[1:] for word in words)
            sticky_actions = 0.25 if str(name).endswith("-v0") else 0.0
            self._set("env.id", f"ALE/{game}-v5", "env.env_type", "env.env_id")
            self._set("env.kwargs.repeat_action_probability", sticky_actions, "env.env_id")
            self._set("env.kwargs.episodic_life", True, "env.env_type")
        elif env_type == "mujoco":
            task = re.sub(r"-v[0-9]+$", "", str(name))
            self._set("env.id", f"{task}-v5", "env.env_type", "env.env_id")
        elif env_type:
            self._set("env.id", _CLASSIC.get(env_type, env_type), "env.env_type")

    def _imports(self) -> None:
        """Keeps the user's own modules, and leaves out nerveX's."""
        keys = "env.import_names", "policy.import_names"
        modules = [module for key in keys for module in self.given.get(key, [])]
        users_modules = [module for module in modules if not module.startswith(("app_zoo", "nervex"))]
        self._set("env.imports", users_modules, *keys)

    def _pass_env_section(self) -> None:
        """Gives a user's environment class the values directly under `env`, as its `cfg` argument."""
        keys = [key for key in self.given if key.startswith("env.") and key.count(".") == 1]
        self._set("env.kwargs.cfg", {key.removeprefix("env."): self.given[key] for key in keys})
        for key in keys:
            self._outcomes.setdefault(key, ["env.kwargs.cfg"])

    def _env_manager(self, *, atari: bool) -> None:
        env_counts = "env.actor_env_num", "env.collector_env_num"
        envs = self._move("collector.envs", *env_counts)
        subprocesses = self.given.get("env.env_manager_type") == "subprocess"
        self._set("collector.count", 1)
        if subprocesses and atari and envs:  # ale-py has its own vector form, so the processes are collectors
            collectors = next(count for count in (4, 3, 2, 1) if envs % count == 0)
            for key in env_counts:
                self._outcomes.pop(key, None)
            self._set("collector.count", collectors, "env.env_manager_type", *env_counts)
            self._set("collector.envs", envs // collectors, *env_counts)
            return
        manager = "subprocess" if subprocesses else "inline"
        self._move("collector.manager", "env.env_manager_type", change=lambda _: manager)
        if subprocesses:
            if not self._move("collector.wait_num", "env.manager.wait_num"):  # then it waits for them all
                self._set("collector.wait_num", envs or _MOST_ENVS, "env.manager.wait_num")
            if self._move("collector.timeout", "env.manager.timeout") is None:
                self._set("collector.timeout", 0, "env.manager.timeout")

    def _policy(self) -> None:
        algorithm = self._algorithm
        self._set("policy.algorithm", algorithm, "policy.policy_type")
        self._move("learner.device", "policy.use_cuda", change=lambda wanted: "auto" if wanted else "cpu")
        self._move("policy.batch_size", "policy.learn.batch_size")
        self._move("policy.lr", "policy.learn.learning_rate", "policy.learn.learning_rate_q")
        self._move("policy.weight_decay", "policy.learn.weight_decay")
        self._move("policy.gamma", *_algo_keys("discount_factor"))
        self._move("policy.normalize_observations", *_norm_keys("norm_obs"))
        for theirs, (ours, algorithms) in _ALGO.items():
            if algorithm in algorithms:
                self._move(f"policy.{ours}", *_algo_keys(theirs))
        if algorithm in _REPLAYED:
            n_step = self._move("policy.n_step", *_algo_keys("nstep"))
            if n_step is None:
                self._set("policy.n_step", 1)
        if algorithm in ("ppo", "impala"):
            self._move("policy.normalize_rewards", *_norm_keys("norm_reward"))
            if self._algorithm == "ppo":  # nerveX normalises only when it is asked to.
                self.ours["policy"].setdefault("normalize_rewards", False)
            self._move("policy.scale_actions", "env.use_act_scale")
        if algorithm == "sac":
            self._sac()
        self._model()
        self._sequences()
        if algorithm == "dqn":
            self._dqn()

    def _sac(self) -> None:
        self._move("policy.actor_lr", "policy.learn.learning_rate_policy")
        self._move("policy.temperature_lr", "policy.learn.learning_rate_alpha")
        twin_keys = "policy.model.use_twin_q", *_algo_keys("use_twin_q")
        self._move("policy.critics", *twin_keys, change=lambda twin: 2 if twin else 1)

    def _model(self) -> None:
        if self.ours["env"].get("id", "").startswith("ALE/"):
            self._move("policy.model.conv_features", "policy.model.embedding_dim")
        else:
            self._move("policy.model.hidden", "policy.model.embedding_dim", change=lambda width: [width] * 2)

    def _sequences(self) -> None:
        """Translates the length of training sequences, and makes R2D2 a recurrent DQN."""
        if self._policy_type != "r2d2":
            if self._algorithm != "sac" and self.given.get("policy.collect.unroll_len", 1) > 1:
                self._move("policy.unroll_len", "policy.collect.unroll_len")
            return
        length = self._move("policy.unroll_len", "policy.collect.unroll_len")
        self._set("policy.model.recurrent", "lstm", "policy.policy_type")
        sequences = self.given.get("policy.learn.batch_size")  # nerveX counts sequences, and we count steps
        if sequences and length:
            self._outcomes.pop("policy.learn.batch_size")
            self._set("policy.batch_size", sequences * length, "policy.learn.batch_size")

    def _dqn(self) -> None:
        self._move("policy.dueling", "policy.model.head_kwargs.dueling")
        self._move(
            "policy.epsilon.schedule",
            "policy.command.eps.type",
            change=lambda kind: _SCHEDULES.get(kind, kind),
        )
        self._move("policy.epsilon.start", "policy.command.eps.start")
        self._move("policy.epsilon.end", "policy.command.eps.end")
        if self._move("policy.epsilon.steps", "policy.command.eps.decay"):
            self._set("policy.epsilon.unit", "updates", "policy.command.eps.decay")

    def _replay(self) -> None:
        buffers = self.given.get("replay_buffer.buffer_name", ["agent"])
        if len(buffers) != 1:
            raise ConfigError("replay_buffer.buffer_name should name one buffer", "replay_buffer.buffer_name")
        if "replay_buffer.buffer_name" in self.given:
            self._outcomes["replay_buffer.buffer_name"] = ["replay"]

        def keys(*names: str) -> list[str]:
            """Returns the keys of these settings, under the buffer's name and then without it."""
            sections = f"replay_buffer.{buffers[0]}", "replay_buffer"
            return [f"{section}.{name}" for section in sections for name in names]

        for ours, theirs in _BUFFER.items():
            self._move(f"replay.{ours}", *keys(*theirs))
        if "warmup" not in self.ours.get("replay", {}):
            batch_size = self.ours["policy"].get("batch_size", 64)
            warmup = self._move(
                "replay.warmup", *keys("min_sample_ratio"), change=lambda ratio: math.ceil(ratio * batch_size)
            )
            if not warmup:
                self._set("replay.warmup", 0)
        prioritized = self.given.get("policy.use_priority", False)
        self._set("replay.sampler", "prioritized" if prioritized else "uniform", "policy.use_priority")
        self._move("replay.alpha", *keys("alpha"))
        beta = self._move("replay.beta", *keys("beta"))
        anneal_keys = keys("anneal_step")
        steps = next((self.given[key] for key in anneal_keys if key in self.given), None)
        if steps:
            start = 0.4 if beta is None else beta
            schedule = {"start": start, "end": 1, "steps": steps, "unit": "updates"}
            self._set("replay.beta", start if steps == math.inf else schedule, *anneal_keys)

    def _turns(self) -> None:
        """Translates how much an algorithm with replay collects and trains in each turn."""
        collector = self._collector_section
        length_keys = f"{collector}.traj_len", "policy.collect.traj_len"
        if any(self.given.get(key) == math.inf for key in length_keys):
            self._set("collector.fragment", "episode", *length_keys)
        else:
            self._move("collector.fragment", *length_keys)
        amount = self._move("replay.turns.samples", f"{collector}.n_sample")
        if not amount:
            amount = self._move("replay.turns.episodes", f"{collector}.n_episode")
        if amount:
            self._set("replay.turns.updates", 1)
            self._move("replay.turns.updates", *_UPDATES_PER_TURN)

    def _rounds(self) -> None:
        """Translates how much an on-policy algorithm collects and trains in each round."""
        samples_key = f"{self._collector_section}.n_sample"
        if samples_key not in self.given:
            message = f"{self._policy_type} trains on rounds of a fixed size here, so it needs {samples_key}"
            raise ConfigError(message, self._collector_section)
        self._set("policy.lag", 0, "policy.on_policy")
        if self._algorithm == "impala":
            self._outcomes.pop("policy.learn.batch_size", None)
            self._move("policy.batch_size", samples_key)
            return
        steps = self._move("policy.rollout_steps", samples_key)
        batch_size = self.ours["policy"].setdefault("batch_size", min(steps, 256))
        batches = math.ceil(steps / batch_size)
        self._set("policy.epochs", 1)
        self._move("policy.epochs", *_UPDATES_PER_TURN, change=lambda updates: math.ceil(updates / batches))

    def _evaluator(self) -> None:
        self._move("evaluator.episodes", "evaluator.n_episode")
        self._move(
            "stop.mean_return", "evaluator.stop_val", "evaluator.stop_value", "env.stop_val", "env.stop_value"
        )
        if self._move("evaluator.every_updates", "evaluator.eval_freq"):
            self._set("evaluator.every_steps", None)

    def _learner(self) -> None:
        self._move("learner.load", "learner.load_path", change=lambda path: path or None)
        for key, hook_type in self.given.items():
            if key.startswith("learner.hook.") and key.endswith(".type"):
                self._hook(key.removesuffix("type"), hook_type)

    def _hook(self, prefix: str, hook_type: str) -> None:
        """Translates the hook whose keys begin with `prefix`, which ends in a dot."""
        keys = [key for key in self.given if key.startswith(prefix)]
        arguments = f"{prefix}ext_args."
        kwargs = {key.removeprefix(arguments): self.given[key] for key in keys if key.startswith(arguments)}
        every = kwargs.pop("freq", 1)
        position = self.given.get(f"{prefix}position", "after_iter")
        if hook_type == "save_ckpt" and position.endswith("iter"):
            self._set("checkpoint.every_updates", every, *keys)
            self._set("checkpoint.keep", 1_000_000)  # nerveX deletes no checkpoint
        elif hook_type == "load_ckpt" and kwargs.get("load_path"):
            self._set("learner.load", kwargs["load_path"], *keys)
        elif hook_type in ("save_ckpt", "load_ckpt", "log_show", "log_reduce"):
            self._outcomes |= {key: [f"built in ({hook_type})"] for key in keys}
        else:
            hook = {
                "call": hook_type,
                "when": position.replace("iter", "update"),
                "every": every,
                "kwargs": kwargs,
                "priority": self.given.get(f"{prefix}priority", 100),
            }
            earlier = self.ours.get("learner", {}).get("hooks", [])
            self._set("learner.hooks", [*earlier, hook], f"{prefix}type")
            self._outcomes |= {key: ["learner.hooks"] for key in keys}
