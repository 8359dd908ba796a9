"""Watches the Python code of one call, to learn what state it depends on and whether it has other effects."""

import contextlib
import dis
import functools
import gc
import signal
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from repertory.core.tracing import origins
from repertory.core.tracing.state import Origin, PythonState

_CALLED_UNNAMED = (
    "forward backward train __call__ __getattr__ __getitem__ __iter__ __next__ __enter__ __exit__"
)
_COMPUTED_NAMES = {
    "getattr",
    "setattr",
    "hasattr",
    "delattr",
    "vars",
    "__dict__",
    "attrgetter",
    "__getattribute__",
}
_READ_ALL_FIELDS = ("dataclasses", "pydantic", "copy", "inspect")  # trusted, but they compute names too
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "globals", "breakpoint"}
# With these, a tensor's values reach Python without passing through an operation.
_ESCAPES = {"numpy", "tolist", "data_ptr", "untyped_storage", "apply_", "map_"}
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_SIGNALS = tuple(signal.valid_signals())
_MOST_SEARCHED = 100_000  # objects, for each module


class Stopped(BaseException):
    """Ends a rehearsed call just before it would do something that cannot be undone."""


class Watcher:
    """Looks at each function just before it first runs, and guards whatever that function could get to.

    Args:
        roots: The objects that the call starts from. With `None`, the code is trusted and nothing is guarded.
        rehearsing: Whether to raise `Stopped` at the first problem. Otherwise the call goes on as it would.
        recorded: Whether a recorder notes what the call overwrites in tensors. If not, they are copied.

    Attributes:
        state: The guards.
        problem: The first thing that the call did which a program could not do again.
        unsettled: Whether it imported a module, whose state could therefore not be guarded beforehand.
        modules: The names of the users' modules whose code ran.
    """

    def __init__(self, roots: Iterable[Any] | None, *, rehearsing: bool, recorded: bool = True) -> None:
        self.problem: str | None = None
        self.unsettled = False
        self.modules: set[str] = set()
        self.state = PythonState(self.refuse, copies_tensors=not recorded)
        self._roots = roots
        self._rehearsing = rehearsing
        self._looked_at: dict[tuple[int, int], CodeType] = {}  # by the ids of the code and its globals
        self._aside: FrameType | None = None  # an import or a signal's handler, which is no part of the call
        self._handlers = _signal_handlers()
        self._torch = sys.modules["torch"]

    def refuse(self, problem: str) -> None:
        """Notes something that a program could not do again."""
        self.problem = self.problem or problem
        if self._rehearsing:
            raise Stopped

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the code that runs in the block, on this thread."""
        with _profiled_by(None), without_garbage_collection():
            if self._roots is None:
                yield
                return
            for name in _CALLED_UNNAMED.split():
                self.state.mention(name, "", by_user=True)
            hooks = [getattr(self._torch.nn.modules.module, f"_global_{name}") for name in _GLOBAL_HOOKS]
            for root in (*self._roots, *hooks):
                self.state.reach(root, Origin(type(root).__name__, ""))
            with _profiled_by(self._on_event):
                yield

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._aside:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call":
            self._on_compiled_call(frame, argument)

    def _on_call(self, frame: FrameType) -> None:
        module = origins.module_of(frame)
        if module.startswith(("importlib", "_frozen_importlib")) or frame.f_code in self._handlers:
            self._aside = frame
        elif origins.is_impure(module):
            if frame.f_back and origins.is_users(origins.module_of(frame.f_back)):
                self.refuse(
                    f"a call of {module}.{frame.f_code.co_name}, at {origins.running_line(frame.f_back)}"
                )
        elif module.partition(".")[0] in _READ_ALL_FIELDS:
            if frame.f_back and origins.is_users(origins.module_of(frame.f_back)):
                self.state.mention_any(origins.running_line(frame.f_back))
        elif (key := (id(frame.f_code), id(frame.f_globals))) not in self._looked_at:
            self._looked_at[key] = frame.f_code
            if not origins.is_trusted(module):
                self._look_at(frame.f_code, frame.f_globals)
            if origins.is_users(module):
                self.modules.add(module)

    def _on_compiled_call(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        escapes = name in _ESCAPES and isinstance(owner, self._torch.Tensor)
        impure = name in _IMPURE_BUILTINS and isinstance(owner, types.ModuleType)
        if (escapes or impure or type(owner) is self._torch.Generator) and (
            where := origins.running_line(frame)
        ):
            self.refuse(f"a call of {name}(), at {where}")

    def _look_at(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Guards the globals that a function names, and the attributes that it mentions."""
        by_user = origins.is_users(str(namespace.get("__name__")))
        self.state.mention(code.co_name, origins.place(code, code.co_firstlineno), by_user=by_user)
        for operation, name, line in _names_in(code):
            where = origins.place(code, line)
            if name in _COMPUTED_NAMES and by_user:
                self.state.mention_any(where)
            if operation == "IMPORT_NAME":
                self.unsettled |= name not in sys.modules
                value = sys.modules.get(name)
                self.state.reach(value, Origin(name, where))
            elif operation.endswith(("_GLOBAL", "_NAME")):
                value = namespace.get(name)
                self.state.entry(namespace, name, where)
            else:
                self.state.mention(name, where, by_user=by_user)
                continue
            if value is sys.modules["numpy"] and "random" in code.co_names and by_user:
                self.refuse(f"a draw from NumPy, at {_first_mention(code, 'random')}")


def sharing_modules(watchers: Sequence[Watcher]) -> set[str]:
    """Returns the names of the users' modules whose code could change what the watchers have guarded.

    They are those that took part in the calls, and those whose globals lead to something with a guard on it.
    """
    guarded = {
        key for each in watchers for key, holder in each.state.mutable.items() if not _is_definitions(holder)
    }
    modules = {name: module for name, module in list(sys.modules.items()) if _is_users_file(name, module)}
    leading = {name for name, module in modules.items() if _leads_to(module, guarded)}
    return leading.union(*(each.modules for each in watchers))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> list[tuple[str, str, int | None]]:
    """Returns each instruction that names a global, an attribute or a module, with that name and its line."""
    return [
        (each.opname, each.argval, each.positions.lineno if each.positions else None)
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname
    ]


def _first_mention(code: CodeType, name: str) -> str:
    return origins.place(code, next((line for _, named, line in _names_in(code) if named == name), None))


@contextlib.contextmanager
def _profiled_by(function: Any) -> Iterator[None]:
    """Replaces this thread's profile function for a while."""
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        if hasattr(before, "enable"):  # cProfile's, which is not a function
            before.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(before)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Keeps other objects' finalizers out of the block, where they would seem to be part of the call."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _signal_handlers() -> set[CodeType]:
    handlers: Iterable[Any] = (signal.getsignal(number) for number in _SIGNALS)
    return {handler.__code__ for handler in handlers if hasattr(handler, "__code__")}


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which code is not watched."""
    return _profiled_by(None)


def _is_definitions(holder: Any) -> bool:
    """Returns whether a guarded object is the namespace of one of Repertory's own modules or classes."""
    owner = isinstance(holder, dict) and (holder.get("__module__") or holder.get("__name__"))
    return isinstance(owner, str) and owner.startswith("repertory.")


def _is_users_file(name: str, module: Any) -> bool:
    """Returns whether a module is a user's own, and not an installed package's."""
    file = isinstance(module, types.ModuleType) and vars(module).get("__file__", "")
    return isinstance(file, str) and origins.is_users(name) and "-packages" not in file


def _leads_to(module: types.ModuleType, wanted: set[int]) -> bool:
    """Returns whether a module's data holds any of the objects with these ids."""
    seen = {id(vars(module)), id(vars(module).get("__builtins__"))}
    pending = [value for name, value in vars(module).items() if not name.startswith("__")]
    while pending and len(seen) < _MOST_SEARCHED:
        value = pending.pop()
        if id(value) in seen or isinstance(
            value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType
        ):
            continue
        if id(value) in wanted:
            return True
        seen.add(id(value))
        pending += gc.get_referents(value)
    return id(vars(module)) in wanted
