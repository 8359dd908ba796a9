"""The optimizer that `policy.optimizer` names: as a rule for the native kernels, or as PyTorch's object."""

import gc
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from repertory.core import user_code
from repertory.core.data.columns import Array, Columns
from repertory.core.errors import ConfigError
from repertory.core.settings import env_kwargs
from repertory.core.settings.policy import PolicySettings

_KEY = "policy.optimizer"
_CLASSES = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}  # in `torch.optim`
# The options that the kernels have, with PyTorch's defaults. They lack any other that is true.
_OPTIONS: dict[str, dict[str, Any]] = {
    "adam": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0},
    "rmsprop": {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0, "momentum": 0},
    "sgd": {"momentum": 0, "weight_decay": 0, "nesterov": False},
}
_WITHOUT_EFFECT = ("params", "param_names", "lr", "initial_lr", "foreach", "fused", "capturable")
_RELEASED_PREFIXES = {"exp_avg": "adam/first/", "exp_avg_sq": "adam/second/"}
_NUMBER = "optimizer-number/"  # the prefix of a saved entry that was not a tensor


def _prefix(entry: str) -> str:
    """Returns the prefix under which an entry of an optimizer's state is saved, for each parameter."""
    return _RELEASED_PREFIXES.get(entry, f"optimizer/{entry}/")


class Rule(NamedTuple):
    """How the kernels step one parameter.

    Attributes:
        kind: `adam`, `rmsprop` or `sgd`.
        options: The arguments of PyTorch's optimizer of that name.
        rate: The factor for the learning rate.
    """

    kind: str
    options: dict[str, Any]
    rate: float = 1

    @property
    def moments(self) -> list[str]:
        """The prefixes of the running values that it keeps."""
        entries = {"adam": ["exp_avg", "exp_avg_sq"], "rmsprop": ["square_avg"], "sgd": []}[self.kind]
        return list(map(_prefix, entries + ["momentum_buffer"] * bool(self.options.get("momentum"))))


def _rule(name: str, options: Mapping[str, Any], rate: float = 1) -> Rule | None:
    kind = "adam" if name == "adamw" else name
    given = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
    extra = (
        {"decoupled": given.pop("decoupled_weight_decay", False) or name == "adamw"} if kind == "adam" else {}
    )
    if any(value for key, value in given.items() if key not in _OPTIONS[kind]):
        return None
    return Rule(kind, {key: given.get(key, default) for key, default in _OPTIONS[kind].items()} | extra, rate)


def _arguments(reference: Any, settings: PolicySettings) -> dict[str, Any]:
    """Returns an optimizer's arguments, other than the parameters and the learning rate."""
    named = is_named(reference)
    arguments = {"weight_decay": settings.weight_decay} if named or settings.weight_decay else {}
    if named and reference != "sgd":
        arguments["eps"] = settings.adam_eps
    return arguments | (
        env_kwargs.copied(settings.optimizer_kwargs) if reference == settings.optimizer else {}
    )


def is_named(reference: Any) -> bool:
    """Returns whether an optimizer is given as one of the four built-in names."""
    return isinstance(reference, str) and reference in _CLASSES


def named_rule(reference: Any, settings: PolicySettings) -> Rule | None:
    """Returns the rule of a built-in optimizer without arguments of the user's, which needs no PyTorch."""
    return (
        _rule(reference, _arguments(reference, settings))
        if is_named(reference) and not settings.optimizer_kwargs
        else None
    )


class TorchOptimizer:
    """PyTorch's optimizer of one parameter group, with a state that can be saved as named arrays.

    Raises:
        ConfigError: The optimizer cannot be built.
    """

    def __init__(self, reference: Any, settings: PolicySettings, parameters: dict[str, Any]) -> None:
        import torch

        self.parameters = parameters
        first_rate = settings.lr.start or settings.lr.end or settings.lr.at(0) or 1
        arguments = {"lr": first_rate} | _arguments(reference, settings)
        self._device = next(iter(parameters.values())).device
        if reference in ("adam", "adamw"):
            # The rate is a tensor, so that a captured graph sees it change.
            arguments |= {"lr": torch.tensor(arguments["lr"], dtype=torch.float32, device=self._device)}
            first_rate = float(np.float32(first_rate))
            arguments = {"fused": True, "capturable": self._device.type == "cuda"} | arguments
        make = (
            getattr(torch.optim, _CLASSES[reference])
            if is_named(reference)
            else user_code.resolve(reference, _KEY)
        )
        try:
            self.optimizer = make(list(parameters.values()), **arguments)
        except (TypeError, ValueError) as error:
            given = f"the parameters and {', '.join(arguments)}"
            message = f"{_KEY} {user_code.name_of(reference)} cannot be built from {given}"
            raise ConfigError(f"{message}: {error}", _KEY) from None
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"{_KEY} must return a torch.optim.Optimizer, not a {type(self.optimizer).__name__}", _KEY
            )
        if self._device.type == "cuda":  # The calls before a capture are eager on purpose.
            vars(self.optimizer)["_warned_capturable_if_run_uncaptured"] = True
        self._first_groups = [dict(group) for group in self.optimizer.param_groups]
        # A rate that the user's function chose keeps its ratio to `policy.lr`.
        self._factors = [float(group["lr"]) / first_rate for group in self._first_groups]
        self.step = self.optimizer.step

    def set_rate(self, lr: float) -> None:
        for group, factor in zip(self.optimizer.param_groups, self._factors, strict=True):
            if hasattr(group["lr"], "fill_"):
                group["lr"].fill_(lr * factor)
            else:
                group["lr"] = lr * factor

    def rules(self) -> dict[str, Rule] | None:
        """Returns the rule of each parameter that it steps, or `None` if the kernels have no such rules."""
        import torch

        optimizer = self.optimizer
        name = next(
            (name for name, cls in _CLASSES.items() if type(optimizer) is getattr(torch.optim, cls)), None
        )
        if (
            name is None
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or "step" in vars(optimizer)
        ):
            return None
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        rules: dict[str, Rule] = {}
        for group, factor in zip(optimizer.param_groups, self._factors, strict=True):
            if (rule := _rule(name, group, float(factor))) is None:
                return None
            rules |= {names[id(parameter)]: rule for parameter in group["params"]}
        return rules

    def let_go(self) -> bool:
        """Drops PyTorch's object, unless a user's code holds it too and so may change it. Returns which."""
        reference = weakref.ref(self.optimizer)
        del self.optimizer, self.step
        if reference():
            gc.collect()
        if held := reference():
            self.optimizer, self.step = held, held.step
        return held is None

    def state(self) -> Columns:
        """Returns a copy of each parameter's state, and of any number that has changed in a group."""
        import torch

        rules = self.rules() or {}
        state: Columns = {}
        for name, parameter in self.parameters.items():
            for prefix in rules[name].moments if name in rules else ():
                state[prefix + name] = np.zeros(parameter.shape, np.float32)  # before its first step
            for entry, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    if entry != "step" or not rules:  # A rule's steps are counted by the trainer.
                        state[_prefix(entry) + name] = (
                            value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()
                        )
                elif isinstance(value, int | float):
                    state[f"{_NUMBER}{entry}/{name}"] = np.array(value)
                elif value is not None:
                    raise ConfigError(
                        f"{_KEY} keeps a {type(value).__name__} as {entry!r}, which cannot be saved;"
                        " keep tensors or numbers",
                        _KEY,
                    )
        for prefix, group, first in self._groups():
            changed = {
                key: value
                for key, value in group.items()
                if isinstance(value, int | float) and value != first.get(key)
            }
            state |= {prefix + key: np.array(value) for key, value in changed.items() if key != "lr"}
        return state

    def _groups(self) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
        """Returns each of PyTorch's groups with its prefix in a saved state, and as it first was."""
        pairs = enumerate(zip(self.optimizer.param_groups, self._first_groups, strict=True))
        return [(f"optimizer-group/{next(iter(self.parameters))}/{number}/", *pair) for number, pair in pairs]

    def load_state(self, state: Mapping[str, Array], steps: int) -> None:
        """Takes over what `state` returned, or what the kernels saved, after so many steps."""
        import torch

        rules = self.rules() or {}
        released = {prefix: entry for entry, prefix in _RELEASED_PREFIXES.items()}
        self.optimizer.state.clear()
        for key, array in state.items():
            kind, entry, name = [*key.split("/", 2), "", ""][:3]
            prefix = f"{kind}/{entry}/"
            if name not in self.parameters or (name in rules and prefix not in rules[name].moments):
                continue
            parameter = self.parameters[name]
            if prefix.startswith(_NUMBER):
                self.optimizer.state[parameter][entry] = array.item()
            elif kind == "optimizer" or prefix in released:
                saved = torch.tensor(array)
                if saved.shape == parameter.shape and saved.dtype == parameter.dtype and entry != "step":
                    saved = torch.empty_like(parameter).copy_(
                        saved
                    )  # A fused kernel assumes the same memory format.
                self.optimizer.state[parameter][released.get(prefix, entry)] = saved
                if name in rules and rules[name].kind != "sgd":
                    self.optimizer.state[parameter]["step"] = torch.tensor(
                        float(steps), device=self._device if rules[name].kind == "adam" else "cpu"
                    )
        for prefix, group, _ in self._groups():
            group.update(
                {
                    key.removeprefix(prefix): array.item()
                    for key, array in state.items()
                    if key.startswith(prefix)
                }
            )
