"""Exports a policy as an ONNX file or a `torch.export` program, which runs without Repertory."""

import io
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from repertory.core import optional_packages
from repertory.core.algorithms.base import Algorithm
from repertory.core.data import masks
from repertory.core.data.columns import Columns, allocate
from repertory.core.data.policy_spaces import FLAGS
from repertory.core.data.spaces import MASK, Leaf
from repertory.core.models import custom
from repertory.core.models.modules import Model
from repertory.core.models.spec import STATE
from repertory.core.seeds import Seeds


def _identifiers(columns: Sequence[str]) -> dict[str, str]:
    """Returns an identifier for each column, such as `observation_camera_0` for `observation['camera'][0]`.

    Where two columns would get the same one, the later gets a number after it.
    """
    stems = [re.sub(r"\W+", "_", column).strip("_") for column in columns]
    names: list[str] = []
    for stem in stems:
        name = stem
        numbers = itertools.count(2)
        while name in names or (name != stem and name in stems):
            name = f"{stem}_{next(numbers)}"
        names.append(name)
    return dict(zip(columns, names, strict=True))


class ExportedPolicy(nn.Module):
    """A greedy policy as one PyTorch module, from raw observations to the environment's actions.

    Its inputs are the observation's leaves, then any mask from `info`, then any recurrent state. Its outputs
    are the action's leaves, then any next state. Each has a row for every observation.
    """

    def __init__(self, algorithm: Algorithm, weights: Columns) -> None:
        super().__init__()
        self.algorithm = algorithm
        spaces = algorithm.spaces
        self.model = Model(algorithm.model, Seeds(0))
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        mask = {FLAGS: spaces.seen[FLAGS]} if spaces.mask_in_info else {}
        self.inputs = spaces.observation.fields() | mask | algorithm.model.memory
        self.leaves = spaces.action.leaves("action")
        self.eval().requires_grad_(False)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Returns the outputs for the inputs, both in the order that `description` lists."""
        columns = dict(zip(self.inputs, inputs, strict=True))
        mask = self._allowed(columns) if self.algorithm.mask else None
        # An algorithm that chooses in NumPy gets the default `act`, which does what the default `greedy`
        # does.
        act = (
            self.algorithm.wiring.act_method
            if self.algorithm.wiring.way(exploring=False).kind == "greedy"
            else self.algorithm.act_greedily
        )
        outputs = act(self.model, self.model.batch(columns)["observation"], columns.get(STATE), mask, None)
        outputs = outputs if isinstance(outputs, Mapping) else {"action": outputs}
        chosen = outputs["action"].reshape(inputs[0].shape[0], -1).float()
        if self.algorithm.scales_actions:
            chosen = self._scaled(chosen)
        spans = self.algorithm.actions.spans
        results = [self._in_space(leaf, chosen[:, spans[leaf.name]]) for leaf in self.leaves]
        if STATE in columns:
            results.append(outputs[STATE])
        return tuple(results)

    def _scaled(self, chosen: Tensor) -> Tensor:
        """Maps real values from between -1 and 1 to their bounds.

        The map is linear, so its values at 0 and at 1 are enough to repeat it in PyTorch.
        """
        actions = self.algorithm.actions
        middle = actions.scaled(np.full(chosen.shape[1], 0)).astype(np.float32)
        top = actions.scaled(np.full(chosen.shape[1], 1)).astype(np.float32)
        return torch.tensor(middle) + torch.tensor(top - middle) * chosen

    def _allowed(self, columns: Mapping[str, Tensor]) -> Tensor:
        """Returns a flag for each logit that says whether the mask allows it."""
        spaces = self.algorithm.spaces
        mask = columns[FLAGS] if spaces.mask_in_info else spaces.observation.tree(columns.get)[MASK]
        mask = custom.map_leaves(Tensor.float, mask)  # ONNX Runtime cannot compare every type of integer
        allowed: Tensor = masks.batch_flags(spaces.action, mask, MASK, torch)
        return allowed

    @staticmethod
    def _in_space(leaf: Leaf, part: Tensor) -> Tensor:
        """Gives one leaf's part of the actions the shape, the dtype and the range of its space."""
        low, high = (torch.tensor(bound) for bound in leaf.space.bounds)
        part = part.reshape(-1, *leaf.space.shape)
        if leaf.space.kind == "Box":
            return part.to(low.dtype).maximum(low).minimum(high)
        return (part.long() + low.long()).to(low.dtype)

    def description(self) -> dict[str, Any]:
        """Returns the name, dtype, shape and meaning of each of the `inputs` and `outputs`."""
        names = _identifiers([*self.inputs, *(leaf.name for leaf in self.leaves), "next_state"])

        def entry(column: str, dtype: str, shape: tuple[int, ...], meaning: str) -> dict[str, Any]:
            return {"name": names[column], "dtype": dtype, "shape": ["rows", *shape], "meaning": meaning}

        inputs = []
        for name, field in self.inputs.items():
            if name == STATE:
                meaning = "zeros at an episode's start, then the last next_state"
            else:
                meaning = f"{name}, as the environment gives it"
            inputs.append(entry(name, field.dtype, field.shape, meaning))
        outputs = [
            entry(name, space.dtype, space.shape, f"{name}, in {space}") for name, _, space in self.leaves
        ]
        for field in self.algorithm.model.memory.values():
            outputs.append(entry("next_state", field.dtype, field.shape, "the next step's state"))
        return {"inputs": inputs, "outputs": outputs}

    def as_program(self) -> bytes:
        """Returns the file of a `torch.export` program, which takes any number of rows."""
        file = io.BytesIO()
        torch.export.save(self._trace(), file)
        return file.getvalue()

    def as_onnx(self) -> bytes:
        """Returns an ONNX file, which takes any number of rows."""
        optional_packages.require("onnxscript", "an ONNX export", "onnx")
        description = self.description()
        inputs = [entry["name"] for entry in description["inputs"]]
        outputs = [entry["name"] for entry in description["outputs"]]
        exported = torch.onnx.export(
            self._trace(), (), input_names=inputs, output_names=outputs, verbose=False
        )
        assert exported
        for node in exported.model.graph.all_nodes():
            node.metadata_props.clear()
        return compact(exported.model_proto)

    def _trace(self) -> torch.export.ExportedProgram:
        # The example has two rows, since the tracer would take a single row for a fixed size.
        blank = allocate(self.inputs, 2) | self.algorithm.spaces.observation.blank(2)
        examples = tuple(torch.from_numpy(blank[name]) for name in self.inputs)
        rows = torch.export.Dim("rows")
        shapes = tuple({0: rows} for _ in examples)
        # A distribution's check of its arguments is a branch on their values, which cannot be exported.
        validating = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            program = torch.export.export(self, examples, dynamic_shapes=(shapes,))
        finally:
            Distribution.set_default_validate_args(validating)
        for node in program.graph.nodes:  # they hold the paths of this machine's source files
            node.meta.pop("stack_trace", None)
        return program


def compact(model: Any) -> bytes:
    """Returns an ONNX model's file, without the notes and inner names that can outweigh a small network."""
    graph = model.graph
    for each in (model, graph, *graph.input, *graph.output, *graph.initializer):
        each.ClearField("metadata_props")
    graph.ClearField("value_info")
    # A branch or a loop has a graph of its own, which may use the outer one's names.
    if not any(each.HasField("g") for node in graph.node for each in node.attribute):
        names = {name: name for name in ("", *(each.name for each in (*graph.input, *graph.output)))}

        def short(name: str) -> str:
            return names.setdefault(name, f"{len(names)}")  # which no input or output is called

        for weight in graph.initializer:
            weight.name = short(weight.name)
        for node in graph.node:
            node.ClearField("name")
            node.input[:], node.output[:] = list(map(short, node.input)), list(map(short, node.output))
    return bytes(model.SerializeToString())
