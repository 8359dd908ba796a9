"""Tells users' code from that of libraries, and names the line of it that is running."""

import os
import sys
from types import CodeType, FrameType

# These compute only from their arguments and from the attributes of the objects that they are called on.
_LIBRARIES = {"torch", "numpy", "sympy", "pydantic", "pydantic_core", "typing_extensions"}
_PURE_STANDARD = """
    abc _abc builtins bisect _bisect cmath collections _collections _collections_abc contextlib copy copyreg
    dataclasses enum fractions functools _functools heapq _heapq inspect itertools math numbers operator
    _operator re string types typing warnings _warnings weakref _weakref _weakrefset __future__
"""
_PURE = _LIBRARIES | set(_PURE_STANDARD.split())
_MACHINERY = (
    "repertory.core.tracing",
    "repertory.core.backends",
    "repertory.core.programs",
    "repertory.native",
)
_IMPURE = ("numpy.random", "torch.jit", "torch._dynamo", "torch.distributed", "repertory.actors")


def is_trusted(module: str) -> bool:
    """Returns whether a module's code is known to keep no state that a trace could depend on."""
    return (module.partition(".")[0] in _PURE or module.startswith(_MACHINERY)) and not is_impure(module)


def is_impure(module: str) -> bool:
    """Returns whether a module is known to reach beyond its arguments: to clocks, files or random states."""
    package = module.partition(".")[0]
    return module.startswith(_IMPURE) or (package in sys.stdlib_module_names and package not in _PURE)


def is_users(module: str) -> bool:
    """Returns whether a module is a user's, or part of a library that nothing is known about."""
    return not (is_trusted(module) or is_impure(module) or module.partition(".")[0] == "repertory")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def place(code: CodeType, line: int | None) -> str:
    """Returns a line of code in the form `model.py:12`."""
    return f"{code.co_filename.rpartition(os.sep)[2]}:{line}"


def running_line(frame: FrameType | None) -> str:
    """Returns the innermost running line of a user's code in this traced call, or else of Repertory's.

    If that line has called one of PyTorch's layers, it names the layer too.
    """
    layer = ours = ""
    while frame and not module_of(frame).startswith("repertory.core.backends"):
        module, code = module_of(frame), frame.f_code
        if is_users(module):
            return place(code, frame.f_lineno) + layer
        if not ours and module.startswith("repertory.") and not is_trusted(module):
            ours = place(code, frame.f_lineno) + layer
        if not layer and code.co_name == "forward" and module.startswith("torch.nn."):
            layer = f", in {code.co_qualname.partition('.')[0]}"
        frame = frame.f_back
    return ours
