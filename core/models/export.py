"""A policy as one PyTorch module, from raw observations to the environment's actions, and its files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core import extras
from core.algorithms.base import Algorithm
from core.columns import Columns, allocate
from core.models.modules import Model
from core.models.spec import STATE
from core.seeds import Seeds
from core.spaces import Leaf
from native import FORBIDDEN


def _plain(column: str) -> str:
    """observation['camera'][0] as observation_camera_0."""
    return re.sub(r"\W+", "_", column).strip("_")


class Standalone(nn.Module):
    """Greedy. Its inputs are the observation's leaves, then a mask from `info`, then the recurrent state."""

    def __init__(self, algorithm: Algorithm, weights: Columns) -> None:
        super().__init__()
        self.algorithm, spaces = algorithm, algorithm.spaces
        self.model = Model(algorithm.model, Seeds(0))
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        mask = {algorithm.mask: spaces.seen[algorithm.mask]} if algorithm.mask else {}
        self.inputs = spaces.observation.fields() | mask | algorithm.model.memory
        self.leaves = spaces.action.leaves("action")
        self.eval().requires_grad_(False)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        algorithm, actions = self.algorithm, self.algorithm.actions
        columns = dict(zip(self.inputs, inputs, strict=True))
        outputs = self.model.run(self.model.batch(columns), algorithm.model.acting[:1])
        first = outputs[algorithm.model.acting[0]]
        logits, parts = first[:, : actions.logits], []
        if algorithm.mask:
            logits = logits.masked_fill(columns[algorithm.mask].flatten(1).float() == 0, FORBIDDEN)
        if actions.groups:
            parts.append(
                torch.stack([group.argmax(1) for group in logits.split(actions.sizes.tolist(), 1)], 1).float()
            )
        if actions.reals:
            reals = first[:, actions.logits : actions.logits + actions.reals]
            parts.append(reals.tanh() if algorithm.squashes else reals)
        chosen = torch.cat(parts, 1)
        if algorithm.scales_actions:
            middle, top = (
                actions.scaled(np.full(chosen.shape[1], side)).astype(np.float32) for side in (0, 1)
            )
            chosen = torch.tensor(middle) + torch.tensor(top - middle) * chosen
        spans = actions.spans
        return (
            *(self._leaf(leaf, chosen[:, spans[leaf.name]]) for leaf in self.leaves),
            *([outputs[STATE]] if STATE in outputs else []),
        )

    @staticmethod
    def _leaf(leaf: Leaf, part: Tensor) -> Tensor:
        low, high = (torch.tensor(bound) for bound in leaf.space.bounds)
        part = part.reshape(-1, *leaf.space.shape)
        if leaf.space.kind == "Box":
            return part.to(low.dtype).maximum(low).minimum(high)
        return (part.long() + low.long()).to(low.dtype)

    def description(self) -> dict[str, Any]:
        def entry(column: str, dtype: str, shape: tuple[int, ...], meaning: str) -> dict[str, Any]:
            return {"name": _plain(column), "dtype": dtype, "shape": ["rows", *shape], "meaning": meaning}

        memory = self.algorithm.model.memory
        meanings = {STATE: "zeros at an episode's start, then the last next_state"}
        return {
            "inputs": [
                entry(name, *field, meanings.get(name, f"{name}, as the environment gives it"))
                for name, field in self.inputs.items()
            ],
            "outputs": [
                *(
                    entry(name, space.dtype, space.shape, f"{name}, in {space}")
                    for name, _, space in self.leaves
                ),
                *(entry("next_state", *field, "the next step's state") for field in memory.values()),
            ],
        }

    def save(self, path: Path) -> None:
        """ONNX if the name ends in .onnx, and otherwise `torch.export`. Either takes any number of rows."""
        onnx = path.suffix.lower() == ".onnx" and extras.require("onnxscript", "an ONNX export", "onnx")
        blank = allocate(self.inputs, 2) | self.algorithm.spaces.observation.blank(
            2
        )  # one row would stay one
        examples, rows = (
            tuple(torch.from_numpy(blank[name]) for name in self.inputs),
            torch.export.Dim("rows"),
        )
        program = torch.export.export(self, examples, dynamic_shapes=(tuple({0: rows} for _ in examples),))
        if not onnx:
            with path.open("wb") as file:
                torch.export.save(program, file)
            return
        inputs, outputs = ([entry["name"] for entry in part] for part in self.description().values())
        torch.onnx.export(
            program, (), path, input_names=inputs, output_names=outputs, external_data=False, verbose=False
        )
