"""Turns a program's operations into instructions, by looking each one up in the table of operations."""

from typing import Any

from repertory.core.programs.operations import OPERATIONS
from repertory.core.programs.program import Call, Program, UntraceableError, View
from repertory.core.programs.values import Builder, Value


def lower(program: Program) -> Builder:
    """Returns a builder that has the program's instructions.

    Raises:
        UntraceableError: An operation was called in a way that the kernels do not cover.
    """
    lowering = _Lowering(program)
    for call in program.calls:
        try:
            lowering.add(call)
        except UntraceableError as error:
            raise UntraceableError(f"{call.name} with {error}, at {call.where}") from None
    return lowering.builder


class _Lowering:
    """Emits one operation after another.

    A temporary that is wholly overwritten gets a new buffer. Most buffers are then written only once, which
    is what lets them be simplified.
    """

    def __init__(self, program: Program) -> None:
        self.builder = Builder(program.buffers)
        self._current = list(range(len(program.buffers)))  # the newest buffer of each of the program's

    def add(self, call: Call) -> None:
        operation = OPERATIONS[call.name]
        self.builder.origin = call.name
        args = self._value(call.args)
        kwargs = {name: self._value(value) for name, value in call.kwargs}
        if operation.takes_result:
            args = (self._value(next(view for view in call.results if view)), *args)
        computed = operation.lower(*args, **kwargs)
        results = computed if isinstance(computed, tuple) else [computed]
        for view, result in zip(call.results, results, strict=False):
            if view is None or result is None:
                continue
            buffer = self.builder.buffers[view.buffer]
            if buffer.temporary and view.fills(buffer):
                self._current[view.buffer] = self.builder.add(buffer)
            if isinstance(result, Value) and result.size == self._value(view).size:
                result = result.reshape(*view.shape)
            self._value(view).assign(result)

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, View):
            return Value(self.builder, argument._replace(buffer=self._current[argument.buffer]))
        if isinstance(argument, tuple):
            return tuple(map(self._value, argument))
        return argument
