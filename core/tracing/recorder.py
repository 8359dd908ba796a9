"""Records the operations that one call makes on tensors, while PyTorch carries them out as usual.

A tensor is recorded as a place in its storage, so views and operations in place need no rules of their own.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from repertory.core.data.columns import Array
from repertory.core.programs.operations import OPERATIONS
from repertory.core.programs.program import ITEMSIZES, Buffer, Call, Program, UntraceableError, View
from repertory.core.tracing import draws, origins
from repertory.core.tracing.watcher import unwatched

_SEEN_IN_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out")
_WITHOUT_EFFECT = ("_assert_tensor_metadata", "is_same_size", "_has_compatible_shallow_copy_type")
_STATISTICS = {
    "native_batch_norm": (3, 4)
}  # It writes to these arguments, though its schema does not say so.
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PYTHON = torch._C.DispatchKey.Python
_READS = (Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__)
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes", "_unsafe_view")
_MOST_DEPTH = 12  # of decompositions within decompositions


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _bytes(tensor: Tensor) -> Array:
    """Returns a tensor's whole storage, as bytes that share its memory."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Recorder(TorchDispatchMode):
    """Notes each operation, and what it overwrites in memory that outlasts the call.

    Args:
        slots: The tensors that lie in slots, each with its slot's name and the byte of it where its storage
            starts.
        refuse: Is told of an operation that no program can do. The call then goes on unrecorded.

    Attributes:
        draws: Functions that make the call's random draws again, into memory that the program reads.
        overwritten: Each lasting storage that the call wrote to, with a copy of what it held, and its dtype.
    """

    def __init__(self, slots: Iterable[tuple[Tensor, str, int]], refuse: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: list[Callable[[], object]] = []
        self.overwritten: dict[int, tuple[Array, Array, str]] = {}
        self._refuse = refuse
        self._refused = False
        self._buffers: list[Buffer] = []
        self._numbers: dict[int, int] = {}  # of each storage's buffer
        self._kept: list[Tensor] = []  # so that no storage's address is used again
        self._calls: list[Call] = []
        self._dispatches = 0
        self._depth = 0
        self._where = ""
        self._lines: dict[
            int | None, str
        ] = {}  # where each node of the backward pass was made, by its number
        for tensor, slot, start in slots:
            self._add(tensor, Buffer(tensor.untyped_storage().nbytes(), slot, start))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would mean importing it, which takes a second.

    def program(self, returned: Any) -> Program:
        return Program(tuple(self._buffers), tuple(self._calls), returned, self._dispatches)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records what runs in the block. oneDNN is off, since with it a whole LSTM is one operation."""
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            with _Functions(self.refuse), self:
                yield
        finally:
            torch._C._set_mkldnn_enabled(enabled)

    def refuse(self, what: str, where: str | None = None) -> None:
        self._refused = True
        where = where or self._where
        self._refuse(f"{what}, at {where}" if where else what)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._refused or function.namespace == "profiler":
            return function(*args, **kwargs)
        if self._depth:
            return self._record(function, args, kwargs)
        with unwatched():
            self._dispatches += 1
            node = torch._C._current_autograd_node()
            self._where = origins.running_line(sys._getframe()) or self._lines.get(
                node._sequence_nr() if node else None, ""
            )
            self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, self._where)
            return self._record(function, args, kwargs)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Carries out one operation, and records it."""
        name = function._opname
        if function.namespace == "prims" and hasattr(function, "impl_aten"):
            return self._inside(function.impl_aten, args, kwargs)
        if _is_composite(function):  # Where autograd is on, it has taken these apart already.
            return self._inside(functools.partial(function._op_dk, _COMPOSITE), args, kwargs)
        try:
            for tensor in _tensors((args, kwargs)) if name != "lift_fresh" else ():
                self._view(tensor)
        except UntraceableError as error:
            self.refuse(str(error))
            return function(*args, **kwargs)
        written = _written(function, args, kwargs)
        for tensor in written:
            self._save(tensor)

        usual = name.removesuffix("_") if written and not name.startswith("__") else name
        if torch.Tag.nondeterministic_seeded in function.tags and usual not in OPERATIONS:
            return self._draw(function, args, kwargs)
        if torch.Tag.inplace_view in function.tags or name in _WITHOUT_EFFECT:
            if name == "set_":
                self.refuse(name)
            return function(*args, **kwargs)
        if function.namespace == "aten" and usual in OPERATIONS:
            arguments = (
                self._plain(args),
                tuple(
                    (key, self._plain(value))
                    for key, value in kwargs.items()
                    if key not in _SEEN_IN_THE_RESULT
                ),
            )
            result = function(*args, **kwargs)
            self._note(usual, *arguments, result)
            return result
        if name in ("lift_fresh", "_local_scalar_dense"):
            result = function(*args, **kwargs)
            (self._lift if name == "lift_fresh" else self._read)(args[0])
            return result
        if function.is_view or name in _UNDECLARED_VIEWS:
            result = function(*args, **kwargs)
            if any(_storage(tensor) not in self._numbers for tensor in _tensors(result)):
                self.refuse(f"the operation {name}")
            return result
        return self._decompose(function, args, kwargs)

    # Tensors as views of buffers.

    def _add(self, tensor: Tensor, buffer: Buffer) -> None:
        self._numbers[_storage(tensor)] = len(self._buffers)
        self._buffers.append(buffer)
        self._kept.append(tensor.detach())

    def _view(self, tensor: Tensor, *, made: bool = False) -> View:
        """Returns a tensor's view.

        If its storage is new, it is a temporary if just `made`, and else it lasts.
        """
        dtype = str(tensor.dtype).removeprefix("torch.")
        ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_nested
        if dtype not in ITEMSIZES or not (ordinary and tensor.is_cpu and tensor.layout == torch.strided):
            raise UntraceableError(
                f"a tensor of {dtype}" if dtype not in ITEMSIZES else "a sparse or special tensor"
            )
        nbytes = tensor.untyped_storage().nbytes()
        if _storage(tensor) not in self._numbers:
            self._add(tensor, Buffer(nbytes, data=None if made else _bytes(tensor)))
        number = self._numbers[_storage(tensor)]
        if nbytes > self._buffers[number].nbytes:  # An operation has resized its `out`.
            self._buffers[number] = self._buffers[number]._replace(nbytes=nbytes)
        shape = tuple(tensor.shape)
        strides = tuple(stride * (size != 1) for size, stride in zip(shape, tensor.stride(), strict=True))
        return View(number, dtype, shape, strides, int(tensor.storage_offset()) * ITEMSIZES[dtype])

    def _plain(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._view(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self._plain, argument))
        return argument if isinstance(argument, int | float | str | None) else str(argument)

    def _save(self, tensor: Tensor) -> None:
        view = self._view(tensor)
        if not self._buffers[view.buffer].temporary and view.buffer not in self.overwritten:
            memory = _bytes(tensor)
            self.overwritten[view.buffer] = (memory, memory.copy(), view.dtype)

    def _note(self, name: str, args: tuple[Any, ...], kwargs: tuple[Any, ...], result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        try:
            views = tuple(None if each is None else self._view(each, made=True) for each in results)
        except UntraceableError as error:
            self.refuse(str(error))
            return
        operation = OPERATIONS[name]
        if not _accepts(operation.lower, len(args) + operation.takes_result, tuple(key for key, _ in kwargs)):
            self.refuse(f"this form of {name}")
        self._calls.append(Call(name, args, kwargs, views, self._where))

    def _copy_in(self, memory: Tensor, result: Tensor, *, constant: bool) -> None:
        """Records that a result is a copy of a tensor whose memory the program carries along."""
        self._add(memory, Buffer(memory.untyped_storage().nbytes(), data=_bytes(memory), constant=constant))
        self._note("clone" if constant else "draw", (self._view(memory),), (), result)

    # Operations that need more than a note.

    def _lift(self, tensor: Tensor) -> None:
        """Records a tensor that was made from Python's numbers, or from a NumPy array."""
        if _storage(tensor) not in self._numbers:
            self._copy_in(tensor.clone(), tensor, constant=True)

    def _read(self, tensor: Tensor) -> None:
        """Records that Python read a tensor's value.

        The program is then good only while that is the value.
        """
        if tensor.is_floating_point():
            self.refuse("turning a tensor into a Python number, as item() or float() does")
        else:
            self._note("expect", (self._view(tensor), tensor.item()), (), ())

    def _draw(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function._opname
        own_generator = kwargs.get("generator") is not None
        in_place = name.endswith("_")
        if name in draws.PLAIN and not own_generator and not _tensors((args[1:], kwargs)):
            result = function(*args, **kwargs)
            drawn = result.clone()
            self._copy_in(drawn, result, constant=False)
            fill = functools.partial(function, drawn, *args[1:], **kwargs)
            self.draws.append(fill if in_place else lambda: drawn.copy_(function(*args, **kwargs)))
            return result
        if name in draws.COMPOSED and not own_generator and "out" not in kwargs:
            result = self._inside(
                draws.COMPOSED[name],
                args,
                {key: value for key, value in kwargs.items() if key != "generator"},
            )
            if result is not NotImplemented:
                return result
        self.refuse(f"a random draw by {name}")
        return function(*args, **kwargs)

    def _inside(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the operations of a function that stands for one operation."""
        self._depth += 1
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _decompose(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an operation as the simpler ones that PyTorch can express it in."""
        decomposition = decomposition_table.get(function)
        stand_in = NotImplemented
        if decomposition and self._depth < _MOST_DEPTH:
            before = [(tensor, tensor.clone()) for tensor in _written(function, args, kwargs)]
            stand_in = self._inside(decomposition, args, kwargs)
            for tensor, held in before:
                tensor.copy_(held)
        result = function(*args, **kwargs)
        results = _tensors(result)
        if stand_in is NotImplemented or len(_tensors(stand_in)) < len(results) or not results:
            self.refuse(f"the operation {function._opname}")
        for ours, theirs in zip(tree_leaves(stand_in), tree_leaves(result), strict=False):
            if isinstance(theirs, Tensor) and ours is not theirs and not self._refused:
                self._note("clone", (self._view(ours),), (), theirs)
        return result


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the arguments that an operation overwrites."""
    found = [args[index] for index in _STATISTICS.get(function._opname, ())]
    if function._schema.is_mutable and torch.Tag.inplace_view not in function.tags:
        for index, argument in enumerate(function._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                found.append(args[index] if index < len(args) else kwargs.get(argument.name))
    return _tensors(found) if found else []


@functools.cache
def _is_composite(function: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE))


@functools.cache
def _accepts(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


class _Functions(TorchFunctionMode):
    """Deals with the few of PyTorch's functions that read a tensor's values before any operation is made."""

    def __init__(self, refuse: Callable[[str, str], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.one_hot:
            count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if count >= 0:  # PyTorch would read the least and the greatest index, only to check them.
                return args[0].new_zeros(*args[0].shape, count).scatter_(-1, args[0][..., None], 1)
        if function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor):
            data = args[-1] if args else kwargs.get("data")
            unrecorded = isinstance(data, list | tuple) and bool(_tensors(data))
        else:  # A constructor such as FloatTensor turns the recorder off while it reads a list.
            unrecorded = function in _READS and torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
        if unrecorded:
            self._refuse(
                "a tensor made from a list of tensors, in place of torch.stack",
                origins.running_line(sys._getframe()),
            )
        return function(*args, **kwargs)
