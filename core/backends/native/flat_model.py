"""A model whose weights are flat NumPy arrays, which programs and a PyTorch module share."""

import collections
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repertory.core.data.columns import Array, Fields
from repertory.core.models.spec import ModelSpec
from repertory.core.models.weights import Weights
from repertory.core.programs.program import WEIGHTS, UntraceableError
from repertory.core.seeds import Seeds

TARGET = "target/"  # as `WEIGHTS`, for a target network


def weight_fields(spec: ModelSpec) -> Fields:
    """Returns the name, dtype and shape of each of a model's weights."""
    if spec.plain:
        return spec.plain_fields
    from repertory.core.models.modules import Model

    return Model(spec, Seeds(0)).fields()


def _require_separate(module: Any) -> None:
    """Raises `UntraceableError` if a weight shares memory with another tensor, which moving it would undo."""
    import torch
    from torch.utils._pytree import tree_leaves

    holders: dict[int, dict[int, str]] = collections.defaultdict(dict)  # names by ids, by their storage
    for path, part in module.named_modules():
        for name, value in {**vars(part), **part._parameters, **part._buffers}.items():
            for tensor in () if name in ("_parameters", "_buffers") else tree_leaves(value):
                if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                    holders[tensor.untyped_storage()._cdata].setdefault(id(tensor), f"{path}.{name}")
    for weight in module.state_dict().values():
        first, *others = holders.get(weight.untyped_storage()._cdata, {0: ""}).values()
        if others:
            raise UntraceableError(f"memory that is shared between {first} and {others[0]}")


class _Home(NamedTuple):
    """Where a module keeps one of its tensors, and the tensor of the flat array that this must stay."""

    holder: dict[str, Any]
    key: str
    tensor: Any
    memory: Any


class FlatModel:
    """The weights, and on demand a PyTorch module whose tensors are views of them. It is a tracer's `Host`.

    Args:
        spec: The model.
        owner: The object whose methods are traced.
        fields: The fields of the weights, which then start as zeros. Give either these or `seeds`.
        seeds: The source of the first weights.
        target: Whether to keep a target network too.
        threads: The number of PyTorch's threads, should the module be needed. `None` leaves its setting
            alone.

    Attributes:
        parts: The weights of the model and of any target network, by slot.
        arrays: The bytes of each slot. The model's user adds its own.
    """

    def __init__(
        self,
        spec: ModelSpec,
        owner: object,
        *,
        fields: Fields | None = None,
        seeds: Seeds | None = None,
        target: bool = False,
        threads: int | None = None,
    ) -> None:
        self._spec = spec
        self._owner = owner
        self._threads = threads
        self._built: Any = None
        self._homes: list[_Home] = []
        self._tensors: dict[tuple[str, int, tuple[int, ...]], Any] = {}  # by their slot, start and shape
        self._ties: list[
            tuple[Array, Array]
        ] = []  # the second and the first entry of each tensor that has two names
        if fields is not None:
            initial = None
        elif spec.plain:
            assert seeds
            fields, initial = spec.plain_fields, spec.initial_plain(seeds)
        else:
            from repertory.core.models.modules import Model

            assert seeds
            self._built = Model(spec, seeds)
            fields = self._built.fields()
            initial = {name: tensor.numpy() for name, tensor in self._built.state_dict().items()}
        self.parts = {slot: Weights(fields) for slot in (WEIGHTS, TARGET)[: 1 + target]}
        self.arrays = {slot: part.bytes for slot, part in self.parts.items()}
        for part in self.parts.values() if initial is not None else ():
            part.assign(initial or {})

    @functools.cached_property
    def module(self) -> Any:
        """The model in PyTorch."""
        import torch

        from repertory.core.backends.device import set_threads
        from repertory.core.models.modules import Model

        if self._threads:
            set_threads(self._threads)
        module = Model(self._spec, Seeds(0)) if self._built is None else self._built
        _require_separate(module)
        modules = {WEIGHTS: module}
        if TARGET in self.parts:
            with torch.no_grad():
                modules[TARGET] = vars(module)["target"] = copy.deepcopy(module).eval().requires_grad_(False)
        for slot, each in modules.items():
            self._move_in(each, slot)
        return module

    def _move_in(self, module: Any, slot: str) -> None:
        """Makes the module's tensors views of the slot's weights."""
        arrays = self.parts[slot].arrays
        first_names: dict[int, str] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            for holder in (part._parameters, part._buffers):
                for key, tensor in holder.items():
                    name = f"{path}.{key}".removeprefix(".")
                    if name not in arrays:
                        continue
                    first = first_names.setdefault(id(tensor), name)
                    if first != name:
                        self._ties.append((arrays[name], arrays[first]))
                    tensor.data = memory = self.tensor(slot, arrays[first])
                    self._homes.append(_Home(holder, key, tensor, memory))

    @functools.cached_property
    def parameters(self) -> dict[str, bool]:
        """Whether each parameter is trained, by its name. The other weights are buffers."""
        if not self._spec.users_code:
            return {name: True for name in self.parts[WEIGHTS].arrays if not name.startswith("moments.")}
        return {name: parameter.requires_grad for name, parameter in self.module.named_parameters()}

    @property
    def buffers(self) -> list[str]:
        """The names of the weights that are not parameters."""
        names = self.parts[WEIGHTS].arrays
        if not self._spec.users_code:
            return [name for name in names if name not in self.parameters]
        return [name for name, _ in self.module.named_buffers() if name in names]

    def tensor(self, slot: str, array: Array) -> Any:
        """Returns the tensor of an array that lies in a slot. A trace will know it to lie there."""
        import torch

        key = (slot, array.ctypes.data - self.arrays[slot].ctypes.data, array.shape)
        if key not in self._tensors:
            self._tensors[key] = torch.from_numpy(array)
        return self._tensors[key]

    def settle(self) -> None:
        """Takes the value of any tensor that a user's code has replaced, and puts the old tensor back.

        Raises:
            UntraceableError: The new tensor has another dtype.
        """
        replaced = [
            (home, home.holder[home.key].detach().clone())  # It may be another of the model's tensors.
            for home in self._homes
            if home.holder[home.key] is not home.tensor or home.tensor.data_ptr() != home.memory.data_ptr()
        ]
        for (holder, key, tensor, memory), values in replaced:
            if values.dtype != memory.dtype:
                raise UntraceableError(f"a change of the model's {key} from {memory.dtype} to {values.dtype}")
            memory.copy_(values)
            tensor.data = memory
            holder[key] = tensor

    def weights(self, slot: str = WEIGHTS) -> Weights:
        """Returns a slot's weights, with a tensor that has two names under both."""
        for second, first in self._ties:
            np.copyto(second, first)
        return self.parts[slot]

    def tensors(self) -> Iterator[tuple[Any, str, int]]:
        self.roots()
        self.settle()
        return ((tensor, slot, start) for (slot, start, _), tensor in self._tensors.items())

    def roots(self) -> list[Any]:
        return [self._owner, self.module, vars(self.module).get("target")]
