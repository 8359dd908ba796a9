"""The interface of an algorithm.

An algorithm never sees processes or messages. A built-in one imports PyTorch only inside the methods that are
traced, so that a process which only runs their programs never loads it.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from repertory.core import registry
from repertory.core.algorithms import acting, objectives
from repertory.core.algorithms.context import Batch, Explorer
from repertory.core.algorithms.objectives import Objective, TargetUpdate
from repertory.core.algorithms.wiring import Wiring
from repertory.core.backends.all_reduce import SHARD, AllReduce
from repertory.core.backends.interface import Backend, Trainer
from repertory.core.backends.select import make_trainer
from repertory.core.data import columns
from repertory.core.data.action_layout import ActionLayout
from repertory.core.data.columns import Array, Columns, Data, Field, Fields
from repertory.core.data.fragments import RUNNING_RETURN
from repertory.core.data.policy_spaces import ACTING, Spaces
from repertory.core.errors import ConfigError, UsageError
from repertory.core.models.spec import ModelSpec
from repertory.core.replay.interface import BatchSpec
from repertory.core.seeds import Seeds
from repertory.core.settings.data import OfflineSettings
from repertory.core.settings.policy import PolicySettings, TeamSettings
from repertory.core.user_code import name_of, resolve
from repertory.native import STEP


def sequences_in(settings: Any, name: str) -> int:
    """Converts the setting `name`, a number of steps, to a number of sequences of `unroll_len` steps.

    Raises:
        ConfigError: The steps do not make a whole number of sequences.
    """
    steps = getattr(settings, name)
    count, remainder = divmod(steps, settings.unroll_len)
    if remainder:
        raise ConfigError(
            f"policy.{name} ({steps}) must be a multiple of policy.unroll_len ({settings.unroll_len})",
            f"policy.{name}",
        )
    return int(count)


class Algorithm:
    """A learning rule: how actions are chosen, and how the network is trained on the steps that result.

    A subclass's constructor calls this one, and then sets `wants`, and `model` unless it has `build_modules`.
    It has an `act`, and either a `loss` or `objectives`. Those are plain PyTorch, which Repertory traces and
    runs natively.

    The learner and the collectors may be in different processes, each with an instance of its own. So do
    not pass anything from `update` to `act` in an attribute. Attributes are not saved, either.

    Args:
        settings: The config's `policy` section, as an instance of `Settings`.
        spaces: The policy's spaces, in `spaces.observation` and `spaces.action`.

    Raises:
        ConfigError: The algorithm cannot serve the action space.
    """

    Settings: ClassVar[type[PolicySettings]] = PolicySettings
    """The pydantic model of the algorithm's config keys: `PolicySettings`, or a subclass of it."""
    keeps_target: ClassVar[bool] = False
    """Whether there is a target network, which the loss finds in `model.target`.

    A `target_update` implies one.
    """
    starts_from: ClassVar[Mapping[str, str]] = {}
    """For each constant of the model whose first value comes from a setting, the name of that setting."""
    derived: ClassVar[tuple[str, ...]] = ()
    """The names that `update` adds to a batch, which no stored column may have."""
    compares_probabilities: ClassVar[bool] = False
    """Whether the loss compares an action's probability with the one that it was chosen with."""

    _model_spec: ModelSpec
    settings: Any
    """The config's `policy` section, as an instance of `Settings`."""
    spaces: Spaces
    """The policy's observation space and action space."""
    actions: ActionLayout
    """The action space, seen as groups of discrete choices followed by real numbers.

    Its `field` declares the action's column, `sizes` has the number of choices in each choice group,
    `logits` is their total, and `reals` is the number of real values.
    """
    mask: str | None = None
    """The name of the column that has a flag for each choice, if the environment gives an action mask."""
    choice: Fields
    """The columns that are recorded from `act` at each step. By default there is only `action`."""
    wants: BatchSpec
    """How replay lays out batches: as `Transitions`, `Sequences`, `Rounds` or a `BatchSpec` of yours."""
    objectives: Mapping[str, Objective] = MappingProxyType({})
    """For an algorithm with several losses, each as an `Objective` under its name."""
    target_update: TargetUpdate | None = None
    """How the default `update` moves the target network, if there is one."""
    scales_actions = False
    """Whether real actions are chosen between -1 and 1, and scaled to their bounds for the environment."""
    squashes = False
    """Whether the greedy real actions are the tanh of their columns in the first acting output."""

    def __init__(self, settings: Any, spaces: Spaces) -> None:
        self.wiring = Wiring(self)
        self.settings = settings
        self.spaces = spaces
        self.actions = ActionLayout(spaces.action)
        if reason := self.cannot_serve(self.actions):
            raise ConfigError(self._refusal(reason), "policy.algorithm")
        self.mask = spaces.mask
        self.choice = {"action": self.actions.field}
        if self.wiring.overrides("build_modules"):
            self.model = ModelSpec(
                spaces.observation,
                settings.model,
                {},
                (),
                "relu",
                moments=self.moments,
                modules=self.build_modules,
            )

    # What an algorithm declares.

    @property
    def model(self) -> ModelSpec:
        """The description of the network, which the constructor sets."""
        groups = objectives.parameter_groups(objectives.declared(self))
        if groups and groups != self._model_spec.groups:
            self._model_spec = dataclasses.replace(self._model_spec, groups=groups)
        return self._model_spec

    @model.setter
    def model(self, spec: ModelSpec) -> None:
        self._model_spec = dataclasses.replace(spec, masked=self.mask is not None)

    def build_modules(self) -> Mapping[str, Any]:
        """Builds PyTorch modules of your own, in place of the network that a `ModelSpec` describes.

        Returns:
            The modules by name. `act` and the losses find each as `model[name]`.
        """
        return {}

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the running moments that the settings ask for, to pass to `ModelSpec`."""
        return ("observation",) if self.settings.normalize_observations else ()

    @property
    def recorded(self) -> Fields:
        """The columns that a collector records when it chooses an action.

        They are `choice`, the recurrent state, the outputs in `keep_outputs`, and the running return.
        """
        outputs = self.model.outputs
        if unknown := set(self.settings.keep_outputs) - outputs.keys():
            message = f"policy.keep_outputs has {', '.join(unknown)}, but acting gives {', '.join(outputs)}"
            raise ConfigError(message, "policy.keep_outputs")
        kept = {f"output[{name!r}]": outputs[name] for name in self.settings.keep_outputs}
        running = {RUNNING_RETURN: Field("float32")} if "returns" in self.model.moments else {}
        return columns.merged(self.choice, self.model.memory, kept, running)

    @classmethod
    def cannot_serve(cls, actions: ActionLayout) -> str | None:
        """Returns the reason why the algorithm cannot serve an action space, or `None` if it can.

        Args:
            actions: The action space in question.
        """
        return None

    # Acting.

    def act(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Any:
        """Chooses an action for each row, in PyTorch, for collectors, scoring, `load_policy` and export.

        By default it takes the largest value of the first acting output in each choice group, and its real
        values.

        Args:
            model: The network, as for `loss`, in eval mode.
            observation: A batch of observations, with the structure of their space.
            state: Each row's recurrent state, which is zeros at an episode's start, or `None` if there is
                none.
            mask: A bool tensor `[rows, choices]` that is true for the allowed choices, or `None` if there is
                no mask.
            noise: When exploring, a tensor for each entry of `draw_noise`. For the greedy action it is
                `None`.

        Returns:
            The actions, or a dict with them under `action`. The dict also has the other columns of `choice`,
                and with a recurrent state the next one under `state`.
        """
        return self.act_greedily(model, observation, state, mask, noise)

    def act_greedily(self, model: Any, observation: Any, state: Any, mask: Any, noise: Any) -> Data:
        """Does in PyTorch what the default `greedy` does in NumPy."""
        outputs: Data = model(observation, self.model.acting, state)
        first = outputs[self.model.acting[0]]
        layout = self.actions
        logits = acting.masked_logits(first[:, : layout.logits], mask)
        reals = first[:, layout.logits : layout.logits + layout.reals]
        choices = [group.argmax(1) for group in acting.by_choice_group(logits, layout)]
        return outputs | {"action": acting.joined(choices, reals.tanh() if self.squashes else reals)}

    def draw_noise(self, explorer: Explorer, rows: int) -> Mapping[str, Any]:
        """Draws what `act` explores with, in NumPy. A value that follows a schedule belongs here too.

        By default there is `uniform`, `[rows, choice groups]`, and `normal`, `[rows, reals]`, if the action
        has such parts.

        Args:
            explorer: A random generator, and the run's progress.
            rows: The number of rows to draw for.

        Returns:
            By name, an array with `rows` rows, or one number for all of them. `act` gets each as float32 with
                rows.
        """
        layout, noise = self.actions, {}
        if layout.groups:
            noise["uniform"] = explorer.rng.random((rows, layout.groups), np.float32)
        if layout.reals:
            noise["normal"] = explorer.rng.standard_normal((rows, layout.reals), np.float32)
        return noise

    def explore(self, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        """Chooses the actions to train on in NumPy, from the network's outputs, in place of `act`.

        The built-in algorithms' versions run their `act` on these outputs.

        Args:
            outputs: The network's acting outputs, each float32 `[lanes, width]`. In the first of them,
                a choice that a mask forbids has the value `repertory.native.FORBIDDEN`.
            choice: The columns that `self.choice` declares, with a row for each lane. Fill them in place.
            explorer: A random generator, and the run's progress.
        """
        self.wiring.chooser(outputs, choice, self.draw_noise(explorer, len(choice["action"])))

    def greedy(self, outputs: Columns) -> Array:
        """Chooses the actions for scoring in NumPy, if `explore` or this is overridden in place of `act`.

        By default it reads the first acting output, and takes the largest value in each choice group and
        the real values as they are.

        Args:
            outputs: The network's acting outputs, as for `explore`.

        Returns:
            An action for each row, in the form of `self.actions.field`.
        """
        first = outputs[self.model.acting[0]]
        if self.squashes:
            choices, reals = np.split(first, [self.actions.logits], 1)
            first = np.concatenate([choices, np.tanh(reals[:, : self.actions.reals])], 1)
        return self.actions.best(first)

    # Learning.

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the loss of one gradient step, in PyTorch. By default it adds up the due `objectives`.

        Args:
            model: The network, a `torch.nn.Module`. `model(observation)` returns a dict with a `[rows,
                width]` tensor for each head and constant, and `model[name]` is one part. `model.target` is
                the target network.
            batch: The `Rows` that were passed to `trainer.step`, as tensors, and its scalars.

        Returns:
            A dict whose `loss` is the scalar tensor to minimise. For prioritized replay, `priority` has a
                value for each row. Every other entry is a scalar, and becomes the metric `learner/<name>`.
        """
        return objectives.total_loss(objectives.declared(self), model, batch)

    def update(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Trains on what replay sent. By default it takes a step on each batch, and moves any target.

        Args:
            trainer: The model and its optimizers.
            batch: The steps to train on, laid out as `wants` asks.

        Yields:
            Nothing, once after each `trainer.step`, so that the learner can answer messages.
        """
        declared = objectives.declared(self)
        target = self.target_update if isinstance(self.target_update, TargetUpdate) else TargetUpdate(share=0)
        size, rows = self.wants.rows(1), len(next(iter(batch.host.values())))

        def arguments() -> dict[str, Any]:
            rate = batch.at(self.settings.lr)
            rates = {
                name: rate if each.lr is None else batch.at(each.lr)
                for name, each in declared.items()
                if each.every and trainer.updates % each.every == 0
            }
            return {"lr": rates if declared else rate, "target_share": target.share * (target.every == 1)}

        start = 0
        while start < rows:
            # As many steps as are alike go to the trainer together.
            alike = 1 if any((each.every or 1) > 1 for each in declared.values()) else rows
            if target.every > 1:
                alike = min(alike, target.every - trainer.updates % target.every)
            stop = min(start + alike * size, rows)
            for _ in self.wiring.steps(trainer, batch.data, range(start, stop), size, arguments):
                if target.every > 1 and trainer.updates % target.every == 0:
                    trainer.copy_to_target(target.share)
                yield
            start = stop

    def _predicted(self, model: Any, batch: Any, names: Sequence[str]) -> Data:
        """Computes what `Trainer.predict` asks for, in PyTorch.

        By default those are outputs of the network.
        """
        outputs: Data = model.run(batch, names)
        return outputs

    def _state_value(self, model: Any, observation: Any, state: Any, mask: Any) -> Any:
        """Computes `Policy.value` for each row, in PyTorch. By default it is the head `value`."""
        if self.model.heads.get("value") != 1 or "value" in self.model.extras:
            raise UsageError(
                "this policy has no critic that sees just the observation; call its parts through `module`"
            )
        return model(observation, ["value"], state)["value"][:, 0]

    def _choice_probabilities(self, model: Any, observation: Any, state: Any, mask: Any) -> Sequence[Any]:
        """Computes `Policy.probabilities`, as a tensor [rows, choices] for each choice group.

        By default it gives none, for a policy that has only a greedy action.
        """
        return ()

    def compute_gradient(self, trainer: Trainer, fragment: Batch, gradient: Array) -> None:
        """Turns a fragment into a gradient, in the collector. Only an algorithm like A3C has this.

        Args:
            trainer: The collector's own copy of the model.
            fragment: The steps that were just collected, with their closing rows.
            gradient: The flat float32 array to fill, through `trainer.gradient`.
        """
        self.digest(trainer, fragment, gradient)

    def digest(self, trainer: Trainer, fragment: Batch, gradient: Array) -> None:
        """Does the work of `compute_gradient`. A subclass may override either of the two."""
        raise NotImplementedError

    def learn(self, trainer: Trainer, batch: Batch) -> Iterator[None]:
        """Runs `update`, and then counts the batch's observations into their running moments.

        The moments move last, so that the update sees observations as the published weights did.
        """
        yield from self.update(trainer, batch)
        if leaves := self.model.standardized:
            steps = batch.host["mark"] == STEP if "mark" in batch.host else slice(None)
            flat = [batch.host[leaf.name][steps].reshape(-1, leaf.space.size) for leaf in leaves]
            shown = batch.host[ACTING][steps].ravel() if ACTING in batch.host else slice(None)
            values = np.concatenate(flat, axis=1)
            if SHARD in batch.host:  # A team's row has the observations of several agents.
                shards = batch.host[SHARD][steps]
                trainer.observe(
                    "observation", values[shown], shards.repeat(len(values) // len(shards))[shown]
                )
            else:
                trainer.observe("observation", values[shown])

    def trainer(self, backend: Backend, seeds: Seeds, team: AllReduce | None = None) -> Trainer:
        """Builds a trainer of this algorithm's model and loss.

        Args:
            backend: Whether to train on the native kernels or in PyTorch, and on which device.
            seeds: The source of the first weights, and of the trainer's own random numbers.
            team: The all-reduce that joins this learner to the others, if the run has several.
        """
        return make_trainer(self.wiring.training(), backend, seeds, team)

    def _refusal(self, reason: str) -> str:
        """Words the error for an action space that cannot be served, naming the algorithms that can."""
        able = [
            name
            for name, reference in registry.ALGORITHMS.items()
            if not (other := resolve(reference, "policy.algorithm")).cannot_serve(self.actions)
            and not issubclass(other.Settings, OfflineSettings | TeamSettings)
        ]
        advice = f"{', '.join(able)} can" if able else "wrap the environment to use MultiDiscrete, or floats"
        name = name_of(self.settings.algorithm)
        return f"{name} cannot serve the action space {self.spaces.action}: {reason}; {advice}"
