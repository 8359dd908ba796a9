"""Finds the Python state that some code could read or change, and puts a guard on each piece of it.

The code's reach is overestimated, which is safe: it is every object that can be got to from the roots,
through containers and through attributes whose names the code mentions.
"""

import collections
import enum
import functools
import gc
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from repertory.core.tracing import origins
from repertory.native.machine import guards
from repertory.native.machine.guards import ABSENT, Guard


class Origin(NamedTuple):
    """How some code names a piece of state, and the first line that does."""

    name: str
    where: str


_CONSTANTS = (
    type(vars(Origin)["name"]),  # a named tuple's field
    *(
        type(None),
        type(...),
        type(NotImplemented),
        int,
        float,
        complex,
        str,
        bytes,
        range,
        slice,
        enum.Enum,
        re.Pattern,
    ),
    *(np.generic, np.dtype, np.ufunc, np.finfo, types.GenericAlias, types.UnionType, types.CodeType),
    *(
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
    ),
)
_TORCH_CONSTANTS = ("dtype", "device", "layout", "memory_format", "finfo", "iinfo")
# What these call is found in their attributes.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MACHINERY = "wiring"  # what an algorithm holds for the runtime
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MOST_ARRAY_BYTES = 1 << 16  # A guard compares a NumPy array's bytes before every run.
_POINTER = np.dtype(np.intp).itemsize


class PythonState:
    """The guards on everything that has been reached.

    Args:
        refuse: Is told of anything reached that can change without a guard seeing it.
        copies_tensors: Whether `restore` must put back the values of tensors too.

    Attributes:
        guards: What must hold for the code to do the same again.
        mutable: The objects with guards on them, by their ids.
    """

    def __init__(self, refuse: Callable[[str], None], *, copies_tensors: bool = False) -> None:
        self.guards: list[Guard] = []
        self.mutable: dict[int, Any] = {}
        self._refuse = refuse
        self._copies_tensors = copies_tensors
        self._tensor_restorers: list[Callable[[], object]] = []
        self._without_gradient: list[tuple[Any, Origin]] = []
        self._origins: dict[Guard, Origin] = {}
        self._restorers: dict[Guard, Callable[[], object]] = {}
        self._seen: dict[int, Any] = {}
        self._entries: set[tuple[int, str]] = set()
        self._namespaces: list[
            tuple[dict[str, Any], bool]
        ] = []  # each with whether Repertory's code knows it
        self._copies: dict[int, dict[Any, Any]] = {}  # of each guarded dict as it was, by its id
        self._classes: dict[int, type] = {}  # by the ids of their dicts
        self._names: dict[str, str] = {}  # the first line of a user's that mentions each
        self._own_names: dict[str, str] = {}  # the same for Repertory's code
        self._any_name: str | None = None  # the line that computes an attribute's name, if one does

    # What the code mentions.

    def mention(self, name: str, where: str, *, by_user: bool) -> None:
        """Follows this attribute of every object that has been reached, or will be.

        Repertory's own code knows only the attributes of its own classes, so its names are followed only in
        those.
        """
        names = self._names if by_user else self._own_names
        if name not in names:
            names[name] = where
            for namespace, ours in self._namespaces[:]:
                if name in namespace and (by_user or ours):
                    self.entry(namespace, name, where)

    def mention_any(self, where: str) -> None:
        """Follows every attribute, for code that computes an attribute's name."""
        if self._any_name is None:
            self._any_name = where
            for namespace, ours in self._namespaces[:]:
                self._follow(namespace, ours)

    def entry(self, namespace: dict[str, Any], name: str, where: str) -> None:
        """Guards one global or attribute, and reaches its value."""
        if (id(namespace), name) not in self._entries:
            self._entries.add((id(namespace), name))
            before = self._copies.get(id(namespace), namespace)  # The call may have changed it for a while.
            guard = guards.entry(namespace, name, before.get(name, ABSENT))
            self._add(
                guard, Origin(name, where), functools.partial(self._put_back, namespace, name, guard.expected)
            )
            self.reach(guard.expected, Origin(name, where))

    def _follow(self, namespace: dict[str, Any], ours: bool) -> None:
        # A computed name is not followed into Repertory's modules, which would lead to all that they import.
        any_name = None if ours and "__spec__" in namespace else self._any_name
        for name in list(namespace):
            where = self._names.get(name, self._own_names.get(name) if ours else None)
            if where is None and not name.startswith(("__", "_abc_")) and not (ours and name == _MACHINERY):
                where = any_name
            if where is not None:
                self.entry(namespace, name, where)

    # What it can get to.

    def reach(self, value: Any, origin: Origin) -> None:
        """Guards a value, and whatever the code could get to from it."""
        if isinstance(value, _CONSTANTS) or type(value) is object or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.ModuleType):
            if self._is_open(value.__name__, origin):
                self._namespace(vars(value), origin, ours=value.__name__.startswith("repertory."))
        elif isinstance(value, type):
            self._class(value, origin)
        elif isinstance(value, types.FunctionType):
            self._function(value, origin)
        elif type(value) in _WRAPPERS:
            self._all((getattr(value, name) for name in _WRAPPERS[type(value)]), origin)
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType) or _is_compiled(value):
            self._compiled_function(value, origin)
        elif isinstance(value, types.MappingProxyType):
            self._all(gc.get_referents(value), origin)
        elif isinstance(value, np.ndarray):
            self._array(value, origin)
        else:
            self._instance(value, origin)

    def _all(self, values: Iterable[Any], origin: Origin) -> None:
        for value in list(values):
            self.reach(value, origin)

    def _add(self, guard: Guard, origin: Origin, restore: Callable[[], object] | None = None) -> None:
        self.guards.append(guard)
        self.mutable[id(guard.holder)] = guard.holder
        self._origins[guard] = origin
        if restore:
            self._restorers[guard] = restore

    def _opaque(self, what: str, origin: Origin) -> None:
        self._refuse(f"the use of {origin.name} ({what}), at {origin.where}")

    def _is_open(self, module: str, origin: Origin) -> bool:
        """Returns whether a module's insides need guards. One that no guard can cover is refused."""
        if origins.is_impure(module):
            self._opaque(f"from {module}", origin)
            return False
        return not origins.is_trusted(module)

    def _namespace(
        self, namespace: dict[str, Any], origin: Origin, *, ours: bool = False, whole: bool = False
    ) -> None:
        """Guards the attributes that are mentioned, or all, and that none is added."""
        copy = self._copies[id(namespace)] = dict(namespace)
        guard = guards.items(namespace) if whole else guards.reading(namespace, len)
        self._add(guard, origin, functools.partial(self._put_all_back, namespace, copy))
        self._namespaces.append((namespace, ours))
        self._follow(namespace, ours)

    def _class(self, cls: type, origin: Origin) -> None:
        self._all(cls.__bases__, origin)
        if self._is_open(cls.__module__, origin):
            (namespace,) = gc.get_referents(vars(cls))  # the dict behind the read-only proxy
            self._classes[id(namespace)] = cls
            self._namespace(namespace, origin, ours=_is_ours(cls))

    def _function(self, function: types.FunctionType, origin: Origin) -> None:
        self.reach(vars(function).get("__wrapped__"), origin)
        if not self._is_open(str(function.__globals__.get("__name__")), origin):
            return
        self._all([function.__defaults__, function.__kwdefaults__], origin)
        if vars(function):
            self._namespace(vars(function), origin)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            inner = Origin(name, origins.place(function.__code__, function.__code__.co_firstlineno))
            guard = guards.reading(cell, _contents)
            self._add(guard, inner, functools.partial(setattr, cell, "cell_contents", guard.expected))
            self.reach(guard.expected, inner)

    def _compiled_function(self, function: Any, origin: Origin) -> None:
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType):
            self.reach(owner, origin)
        elif not origins.is_trusted(module := str(function.__module__)):
            self._opaque(f"from {module}", origin)

    def _array(self, array: Any, origin: Origin) -> None:
        if array.dtype.hasobject or array.nbytes > _MOST_ARRAY_BYTES:
            self._opaque("a NumPy array that is large, or of objects", origin)
        else:
            self._add(
                guards.reading(array, np.ndarray.tobytes),
                origin,
                functools.partial(np.copyto, array, array.copy()),
            )

    def _instance(self, value: Any, origin: Origin) -> None:
        torch = sys.modules["torch"]
        cls = type(value)
        if (cls.__module__ == "torch" and cls.__name__ in _TORCH_CONSTANTS) or cls.__module__ in (
            "typing",
            "torch._ops",
        ):
            return
        if isinstance(value, torch.Tensor):
            self._tensor(value, origin)
            return
        if isinstance(value, dict):
            copy = self._copies[id(value)] = dict(value)
            self._add(guards.items(value), origin, functools.partial(_refill, value, copy))
            self._all(copy.values(), origin)
        elif isinstance(value, list | set | collections.deque):
            self._add(guards.members(value), origin, functools.partial(_refill, value, list(value)))
            self._all(value, origin)
        elif isinstance(value, tuple | frozenset):
            self._all(value, origin)
        elif _has_hidden_state(cls):
            self._opaque(f"a {cls.__module__}.{cls.__qualname__}", origin)
            return
        self.reach(cls, origin)
        for slot in _slots(cls):
            guard = guards.reading(value, functools.partial(_attribute, slot))
            self._add(guard, origin, functools.partial(object.__setattr__, value, slot, guard.expected))
            self.reach(guard.expected, origin)
        if cls.__dictoffset__ and cls is not collections.OrderedDict:
            self._attributes(value, origin)

    def _tensor(self, tensor: Any, origin: Origin) -> None:
        """Guards all of a tensor but its values, which a program reads afresh."""
        if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
            self._opaque("a sparse or special tensor", origin)
            return
        self._add(guards.reading(tensor, type(tensor).data_ptr), origin)
        self._add(guards.reading(tensor, operator.attrgetter("requires_grad")), origin)
        self._namespace(vars(tensor), origin)
        for name in (*_TENSOR_HOOKS, *["grad"] * tensor.is_leaf) if tensor.requires_grad else ():
            guard = guards.reading(tensor, operator.attrgetter(name))
            self._add(guard, origin, functools.partial(setattr, tensor, name, guard.expected))
            self.reach(guard.expected, origin)
            if name == "grad" and guard.expected is None:
                self._without_gradient.append((tensor, origin))
        if self._copies_tensors:
            self._tensor_restorers.append(_restorer_of(tensor))

    def _attributes(self, value: Any, origin: Origin) -> None:
        """Guards an object's attributes.

        PyTorch's code is not watched, so all that it may read is guarded.
        """
        namespace = vars(value)
        read_by_torch = any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)
        self._namespace(namespace, origin, ours=_is_ours(type(value)), whole=read_by_torch)
        if isinstance(value, sys.modules["torch"].nn.Module):
            layer = sum(cls.__module__.startswith("torch.") for cls in type(value).__mro__) > 1
            for name, part in list(namespace.items()):
                if (
                    name in ("_modules", "_parameters", "_buffers")
                    or name.endswith(("ward_hooks", "ward_pre_hooks"))
                    or (layer and not name.startswith("_"))
                ):
                    self.reach(part, origin)
        elif read_by_torch:
            self._all(namespace.values(), origin)

    # Afterwards.

    def change(self) -> str | None:
        """Names something that has changed since it was guarded, if anything has."""
        guard = guards.first_broken(self.guards)
        if guard is None:
            return None
        name, where = self._origins[guard]
        if (before := self._copies.get(id(guard.holder))) is not None:
            now = guard.holder
            changed = [
                key for key in {**before, **now} if before.get(key, ABSENT) is not now.get(key, ABSENT)
            ]
            name = next(
                (key for key in changed if key in self._names), changed[0] if changed and not where else name
            )
            where = self._names.get(name, where)
        return f"a change to {name}" + (f", at {where}" if where else "")

    def stray_gradient(self) -> str | None:
        """Names a tensor that has been given a gradient, and left with it for the user's code to apply."""
        for tensor, (name, where) in self._without_gradient:
            if tensor.grad is not None:
                return f"a gradient for {name}, which is no part of the model, at {where}"
        return None

    def restore(self) -> None:
        """Puts back whatever has changed since it was guarded."""
        for guard, restore in reversed(self._restorers.items()):
            if guards.first_broken([guard]):
                restore()
        for restore in self._tensor_restorers:
            restore()

    def _put_all_back(self, namespace: dict[str, Any], before: dict[str, Any]) -> None:
        for name in {**namespace, **before}:
            self._put_back(namespace, name, before.get(name, ABSENT))

    def _put_back(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        cls = self._classes.get(id(namespace))  # A class caches its attributes, so it must be told.
        if namespace.get(name, ABSENT) is value:
            return
        if cls and value is ABSENT:
            delattr(cls, name)
        elif cls:
            setattr(cls, name, value)
        elif value is ABSENT:
            del namespace[name]
        else:
            namespace[name] = value


def _restorer_of(tensor: Any) -> Callable[[], None]:
    """Returns a function that gives a tensor its present memory and values again."""
    data = tensor.data
    memory = data.new_empty(0, dtype=sys.modules["torch"].uint8).set_(data.untyped_storage())
    saved = memory.clone()

    def restore() -> None:
        if tensor.data_ptr() != data.data_ptr():
            tensor.data = data
        if not memory.equal(saved):  # It may be read-only.
            memory.copy_(saved)

    return restore


def _is_ours(cls: type) -> bool:
    return any(base.__module__.startswith("repertory.") for base in cls.__mro__)


def _is_compiled(value: Any) -> bool:
    return type(value).__name__ in ("cython_function_or_method", "_ArrayFunctionDispatcher")


def _slots(cls: type) -> list[str]:
    """Returns the names of the slots that Python classes have given the instances of a class."""
    declaring = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        name
        for each in declaring
        for name, member in each.items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _has_hidden_state(cls: type) -> bool:
    """Returns whether instances are larger than their attributes need, as those of a C class are."""
    pointers = len(_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return bool(cls.__itemsize__) or cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def _attribute(name: str, holder: Any) -> Any:
    return getattr(holder, name, ABSENT)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return ABSENT


def _refill(collection: Any, contents: Any) -> None:
    collection.clear()
    (collection.update if isinstance(collection, dict | set) else collection.extend)(contents)
