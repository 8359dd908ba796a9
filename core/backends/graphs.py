"""Runs a PyTorch function as a CUDA graph whenever one is known to do the same, and otherwise as it is.

A graph repeats the GPU's work and none of Python's. So the function is first watched, as it is for the
native path, and a graph is used only while the guards from that watch hold.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from repertory.core.backends.device import Device, Result, Tensors
from repertory.core.tracing import origins
from repertory.core.tracing.watcher import Watcher, unwatched
from repertory.native.machine.guards import Guard, first_broken

_WARM_UP_CALLS = 3  # The first lets libraries and the optimizer make their state, and two are watched.
_MOST_SHAPES = 64  # Inputs of any further shape run eagerly.
# A capture costs as much as many calls. So after this many that were of little use, each waits longer.
_FREE_TRIES = 2
_USEFUL_REPLAYS = 50


@dataclass
class _Graph(Generic[Result]):
    """The graph for inputs of one shape, or how far its making has come."""

    calls_left: int = _WARM_UP_CALLS  # before it is captured
    operations: list[str] = field(default_factory=list)  # of the last call that was watched
    watcher: Watcher | None = None  # of that call
    guards: list[Guard] = field(default_factory=list)
    inputs: Tensors = field(default_factory=dict)
    replay: Callable[[], Result] | None = None
    replays: int = 0
    wasted: int = 0  # the tries in a row that came to little


class Graphed(Generic[Result]):
    """Runs `function` as one graph for each shape of its inputs. A result is valid until the next call.

    Args:
        name: What to call the function in messages.
        function: It is given the inputs on the device.
        roots: The objects that its calls start from.
        forced: Whether to capture it even if the graph may not do the same.
        notify: Is told, once for each reason, when it has to run eagerly.
        pad: Whether to round the rows up to a power of two, so that few graphs serve any batch. That is
            right only if rows do not affect each other. The result may then have more rows than the inputs.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tensors], Result],
        device: Device,
        *,
        roots: Iterable[Any],
        forced: bool,
        notify: Callable[[str], None],
        pad: bool = False,
    ) -> None:
        self._name = name
        self._function = function
        self._device = device
        self._roots = list(roots)
        self._forced = forced
        self._notify = notify
        self._pad = pad
        self._graphs: dict[Hashable, _Graph[Result]] = {}
        self._told: set[str] = set()

    def __call__(self, inputs: Tensors) -> Result:
        """Calls the function on these columns, which may still be in the CPU's memory."""
        rows = len(next(iter(inputs.values())))
        size = 1 << (rows - 1).bit_length() if self._pad else rows
        key = (size, *((name, tensor.dtype, tensor.shape[1:]) for name, tensor in inputs.items()))
        if key not in self._graphs:
            if len(self._graphs) == _MOST_SHAPES:
                return self._eagerly(self._copied(inputs, rows))
            self._graphs[key] = _Graph()
        graph = self._graphs[key]
        if graph.watcher and first_broken(graph.guards):
            graph = self._start_again(key, graph.watcher.state.change() or "a change")
        if not (graph.calls_left or graph.replay):
            graph = self._capture(key, self._copied(inputs, size))
        if not graph.replay:
            return self._warm_up(key, self._copied(inputs, size))
        places = [tensor[:rows] for tensor in graph.inputs.values()] if rows < size else graph.inputs.values()
        torch._foreach_copy_(list(places), list(inputs.values()), non_blocking=True)
        graph.replays += 1
        return graph.replay()

    def _copied(self, inputs: Tensors, size: int) -> Tensors:
        """Returns a copy with so many rows. Padding repeats the first, as zeros may lie outside a space."""
        copies = {name: tensor.to(self._device.where, non_blocking=True) for name, tensor in inputs.items()}
        return {
            name: torch.cat([tensor, tensor[:1].expand(size - len(tensor), *tensor.shape[1:])])
            for name, tensor in copies.items()
        }

    def _eagerly(self, inputs: Tensors) -> Result:
        # A kept activation ties later backward passes to this stream, so it must be the one that captures.
        with self._device.as_in_a_capture():
            return self._function(inputs)

    def _warm_up(self, key: Hashable, inputs: Tensors) -> Result:
        """Makes a call eagerly. The last two before a capture are watched, and must do the same."""
        graph = self._graphs[key]
        graph.calls_left -= 1
        if graph.calls_left > 1:
            return self._eagerly(inputs)
        watcher = Watcher(self._roots, rehearsing=False)
        operations = _Operations(self._device.where.type, watcher.refuse)
        with self._device.as_in_a_capture(), operations, watcher.watching():
            result = self._function(inputs)
        if graph.calls_left:
            graph.operations = operations.made
            return result
        problem = watcher.problem or watcher.state.stray_gradient() or watcher.state.change()
        if not problem and (watcher.unsettled or operations.made != graph.operations):
            problem = "work that changes from call to call"
        if not problem:
            graph.watcher, graph.guards = watcher, watcher.state.guards
        elif not self._forced:
            self._start_again(key, problem)
        return result

    def _capture(self, key: Hashable, inputs: Tensors) -> _Graph[Result]:
        graph = self._graphs[key]
        try:
            graph.replay = self._device.capture(lambda: self._function(inputs))
        except RuntimeError as error:
            return self._start_again(key, f"a failed capture ({str(error).splitlines()[0]})")
        graph.inputs = inputs
        return graph

    def _start_again(self, key: Hashable, reason: str) -> _Graph[Result]:
        """Drops a graph, or what has been learned towards one."""
        old = self._graphs[key]
        graph = self._graphs[key] = _Graph(wasted=0 if old.replays >= _USEFUL_REPLAYS else old.wasted + 1)
        if graph.wasted > _FREE_TRIES:
            graph.calls_left = 100 * 2 ** (graph.wasted - _FREE_TRIES)
            if reason not in self._told:
                self._told.add(reason)
                self._notify(f"{self._name} runs without CUDA graphs for now, because of {reason}")
        return graph


class _Operations(TorchDispatchMode):
    """Lists a call's operations, and tells `refuse` of any that a graph would leave out or could not hold.

    Attributes:
        made: Each operation, with its arguments other than tensors.
    """

    def __init__(self, device_type: str, refuse: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: list[str] = []
        self._device_type = device_type
        self._refuse = refuse
        self._numbers: dict[int, Tensor] = {}  # made on the CPU from Python's, as `x[0] = 1` does, by id

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would mean importing it, which takes a second.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            result = function(*args, **(kwargs or {}))
            if function.namespace == "profiler":
                return result
            leaves = tree_leaves((args, kwargs))
            tensors = [leaf for leaf in leaves + tree_leaves(result) if isinstance(leaf, Tensor)]
            self.made.append(repr([function, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))]))
            elsewhere = [each for each in tensors if each.device.type != self._device_type and each.numel()]
            if function._opname == "lift_fresh" and elsewhere and not result.ndim:
                self._numbers[id(result)] = result
                self.made.append(repr(result))
                return result
            if len(elsewhere) < len(tensors):
                elsewhere = [each for each in elsewhere if id(each) not in self._numbers]
            if torch.Tag.data_dependent_output in function.tags or function._opname == "is_nonzero":
                self._refuse(f"reading a tensor's value, at {origins.running_line(sys._getframe(1))}")
            # Outside a capture, attention keeps the seed of its dropout on the CPU.
            elif elsewhere and "attention" not in function._opname:
                self._refuse(f"a tensor on the CPU, at {origins.running_line(sys._getframe(1))}")
            return result
