"""What the runtime asks of every algorithm. It all follows from what the algorithm declares and overrides."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory.core.algorithms import objectives
from repertory.core.algorithms.acting import ActingFunctions, Chooser, Way
from repertory.core.algorithms.context import Explorer
from repertory.core.algorithms.objectives import TargetUpdate
from repertory.core.algorithms.provenance import guards_on, is_ours
from repertory.core.backends import optimizers
from repertory.core.backends.interface import Acting, Backend, Programs, Trainer, Training
from repertory.core.backends.select import make_network
from repertory.core.data.columns import Data, Field, Fields
from repertory.core.errors import ConfigError
from repertory.core.models.spec import ModelSpec
from repertory.core.seeds import Seeds
from repertory.core.settings.policy import ModelSettings
from repertory.native.machine.guards import Guard

_ACT = ["model", "observation", "state", "mask", "noise"]
# These are given the columns on the trainer's device.
_GET_DATA = ("update", "learn", "targets", "appraise", "values_and_log_probs", "digest", "compute_gradient")


class Wiring:
    """Joins an algorithm to networks and trainers.

    It is apart from `Algorithm`, so that its names cannot clash with those of a user's subclass.

    Attributes:
        programs: What tracing has found. Without it, each function is traced when it is first run.
    """

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm
        self.programs = Programs()
        self._guards: Sequence[Guard] = ()  # what must hold for those programs to stand for this instance
        self._acting_functions = ActingFunctions(algorithm)
        self._changes = 0  # of its settings

    # Whose code it is.

    def overrides(self, method: str) -> bool:
        """Returns whether the method of this name is a user's own, rather than a built-in algorithm's."""
        function = getattr(self.algorithm, method, None)
        if method == "act" and not (
            callable(function) and len(inspect.signature(function).parameters) == len(_ACT)
        ):
            return False  # A subclass may use the name for something else.
        return function is not None and not is_ours(function)

    def require_complete(self) -> None:
        """Raises `ConfigError` unless the algorithm declares all that a run needs."""
        base = next(
            cls for cls in type(self.algorithm).__mro__ if cls.__name__ == "Algorithm" and is_ours(cls)
        )
        inherits = {
            name: getattr(type(self.algorithm), name) is vars(base)[name] and name not in vars(self.algorithm)
            for name in ("explore", "loss")
        }
        lacks = {
            "set self.model, or have build_modules": not hasattr(self.algorithm, "_model_spec"),
            "set self.wants": not hasattr(self.algorithm, "wants"),
            f"have act(self, {', '.join(_ACT)}), or explore": inherits["explore"] and not self.has_act,
            "have loss(self, model, batch), or set self.objectives": inherits["loss"]
            and not objectives.declared(self.algorithm),
        }
        if missing := next((what for what, lacking in lacks.items() if lacking), None):
            raise ConfigError(f"{type(self.algorithm).__name__} must {missing}", "policy.algorithm")

    # Programs.

    def adopt(self, programs: Programs) -> None:
        """Takes up what tracing an algorithm with the same settings has found."""
        self.programs = programs
        self._guards = guards_on(self.algorithm)

    def change_settings(self, settings: Any) -> None:
        """Takes up the values that `Run.set` has changed.

        They are written in place, so that a program whose guards hold the settings object stays in use.
        """
        own = self.algorithm.settings
        live = {*settings.scheduled_keys(), *settings.live_keys}
        changed = {name: value for name, value in settings if name in live and value != getattr(own, name)}
        vars(own).update(changed)
        self._changes += len(changed)
        if changed and (declared := objectives.declared(self.algorithm)):
            rebuilt = objectives.declared(type(self.algorithm)(settings, self.algorithm.spaces))
            for name, objective in declared.items():
                vars(objective)["lr"] = rebuilt[name].lr

    # Acting.

    @property
    def act_method(self) -> Callable[..., Any]:
        """Its `act`, or the built-in one if a subclass uses that name for something else."""
        if self.overrides("act"):
            return self.algorithm.act  # type: ignore[no-any-return]
        built_in = next(cls for cls in type(self.algorithm).__mro__ if is_ours(cls) and "act" in vars(cls))
        return types.MethodType(vars(built_in)["act"], self.algorithm)

    @property
    def has_act(self) -> bool:
        """Whether it has an `act` that explores: a user's own, or a built-in algorithm's."""
        return self.overrides("act") or not self.act_method.__qualname__.startswith("Algorithm.")

    def way(self, *, exploring: bool, masked: bool | None = None, whole: bool = True) -> Way:
        """Returns the network's function for exploring or for scoring.

        Args:
            exploring: Whether the actions are to train on.
            masked: Whether there is a mask. By default it is what the spaces say.
            whole: Whether the network had better run the whole of a built-in `act`. If it is in PyTorch or in
                another process, it is cheaper for it to give its outputs, and for the caller to choose from
                those.
        """
        in_numpy = exploring and (
            self.overrides("explore") or bool(getattr(self.algorithm.settings, "explore", None))
        )
        if not self.overrides("act"):
            in_numpy |= not (whole and self.has_act) or self.overrides("explore") or self.overrides("greedy")
        if in_numpy:
            return Way("outputs")
        return Way(
            "exploring" if exploring else "greedy",
            self.algorithm.mask is not None if masked is None else masked,
        )

    def acting(self, *, choosing: bool = False) -> Acting:
        """Returns what a network for this algorithm is built from.

        One for `choosing` from outputs has no weights.
        """
        spec = (
            ModelSpec(self.algorithm.model.observation, ModelSettings(), {}, (), "identity")
            if choosing
            else self.algorithm.model
        )
        return Acting(spec, self._acting_functions, self.algorithm, self.programs, self._guards)

    @property
    def noise_fields(self) -> Fields:
        """The fields of what `draw_noise` gives."""
        noise = self.algorithm.draw_noise(Explorer(np.random.default_rng(0)), 2)
        if wrong := next(
            (name for name, values in noise.items() if np.shape(values)[:1] not in ((), (2,))), None
        ):
            raise ConfigError(
                f"draw_noise must give {wrong!r} as one number, or with `rows` rows", "policy.algorithm"
            )
        return {name: Field("float32", np.shape(values)[1:]) for name, values in noise.items()}

    @functools.cached_property
    def chooser(self) -> Chooser:
        """Runs a built-in `act` on outputs that the network has given already."""
        return Chooser(
            self.algorithm, make_network(self.acting(choosing=True), Backend(native=True, threads=None))
        )

    def require_maskable(self) -> None:
        """Raises `ConfigError` unless a mask can be applied to the network's outputs.

        For `explore` and `greedy`, a mask is written over the first columns of the first acting output, so
        those must be the choices. A user's `act` is handed the mask.
        """
        if self.overrides("act") and self.way(exploring=True).kind != "outputs":
            return
        name = self.algorithm.model.acting[0]
        width = self.algorithm.model.widths[name]
        logits = self.algorithm.actions.logits
        reals = self.algorithm.actions.reals
        if width not in (logits, logits + reals, logits + 2 * reals):
            raise ConfigError(
                f"a mask needs the first output for acting to have a column for each of {logits} choices, but"
                f" {name!r} has {width}; put such a head first, or give the flags under another key than"
                " action_mask and apply them in your model",
                "policy.algorithm",
            )

    # Training.

    @property
    def has_target(self) -> bool:
        """Whether there is a target network."""
        return bool(self.algorithm.keeps_target) or isinstance(self.algorithm.target_update, TargetUpdate)

    @property
    def update_rows(self) -> int:
        """The number of rows in a usual gradient step."""
        return int(
            self.algorithm.wants.rows(1)
            if self.algorithm.wants.replayed
            else self.algorithm.settings.batch_size
        )

    def training(self) -> Training:
        """Returns what a trainer for this algorithm is built from."""
        spec = self.algorithm.model
        # An `update` of a user's gets NumPy arrays with a built-in loss on the default MLPs, and otherwise
        # tensors.
        default_mlp = spec.plain and spec.activation in ("relu", "tanh", "identity")
        own_loss = any(map(self.overrides, ("loss", "log_prob_and_entropy")))
        return Training(
            spec,
            self.algorithm.settings,
            loss=self._typed_loss,
            predict=self.algorithm._predicted,
            target=self.has_target,
            optimizers={
                name: objective.optimizer for name, objective in objectives.declared(self.algorithm).items()
            },
            owner=self.algorithm,
            programs=self.programs,
            guards=self._guards,
            tensors=any(map(self.overrides, _GET_DATA)) and (own_loss or not default_mlp),
            steps_together=not any(map(self.overrides, ("update", "learn"))),
        )

    def steps(
        self, trainer: Trainer, data: Data, rows: range, size: int, arguments: Callable[[], dict[str, Any]]
    ) -> Iterator[None]:
        """Runs `trainer.steps` on some rows, and asks for its `arguments` again if a setting changes."""
        start = rows.start
        while start < rows.stop:
            changes, updates = self._changes, trainer.updates
            for _ in trainer.steps(data, slice(start, rows.stop), size, **arguments()):
                yield
                if self._changes != changes:
                    break
            start += (trainer.updates - updates) * size

    def require_optimizers(self) -> None:
        """Builds each optimizer that is not simply a built-in one, so that a mistake shows at launch."""
        training = self.training()
        spec, settings = training.spec, self.algorithm.settings
        groups = [
            group
            for group in spec.trained
            if not optimizers.named_rule(training.optimizer_of(group), settings)
        ]
        if not groups:
            return
        from repertory.core.models.modules import Model

        trained = {
            name: each for name, each in Model(spec, Seeds(0)).named_parameters() if each.requires_grad
        }
        for group in groups:
            if parameters := {name: each for name, each in trained.items() if spec.group_of(name) == group}:
                optimizers.TorchOptimizer(training.optimizer_of(group), settings, parameters)

    def _typed_loss(self, model: Any, batch: Data) -> dict[str, Any]:
        results: dict[str, Any] = self.algorithm.loss(model, self.algorithm.wants.record(batch))
        return results
