"""Turns an exported policy's weights and activations into 8-bit integers, and plays such a file."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from repertory.core.checkpoints.export import ExportedPolicy, compact
from repertory.core.data.columns import Array, Columns, allocate
from repertory.core.envs.interface import Lanes
from repertory.core.errors import UsageError
from repertory.core.models.spec import STATE

_LAYERS = ["Conv", "Gemm", "MatMul"]
_PER_CHANNEL_BYTES = 1 << 18  # In a smaller file, a scale for each channel would undo much of the saving.
_CALIBRATION_BYTES = 1 << 28


def session_of(model: bytes) -> Any:
    """Opens an ONNX model on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@dataclass(eq=False)
class OnnxPlayer:
    """Plays lanes with an ONNX model of an `ExportedPolicy`.

    Attributes:
        fed: If it is a list, what the model is given is appended to it, as far as a limit on memory.
    """

    model: bytes
    exported: ExportedPolicy
    fed: list[Columns] | None = None
    session: Any = field(init=False)

    def __post_init__(self) -> None:
        self.session = session_of(self.model)

    def bind(self, lanes: Lanes) -> "_OnnxLanes":
        return _OnnxLanes(self, lanes)


class _OnnxLanes:
    def __init__(self, player: OnnxPlayer, lanes: Lanes) -> None:
        self._player, self._lanes = player, lanes
        self._memory = allocate(player.exported.algorithm.model.memory, lanes.count)
        names = [each.name for each in player.session.get_inputs()]
        columns = lanes.observation | self._memory
        self._inputs = {name: columns[key] for name, key in zip(names, player.exported.inputs, strict=True)}

    def act(self, rows: Array) -> Array:
        player, layout = self._player, self._lanes.actions
        inputs = {name: column[rows] for name, column in self._inputs.items()}
        if (
            player.fed is not None
            and len(player.fed) * sum(each.nbytes for each in inputs.values()) < _CALIBRATION_BYTES
        ):
            player.fed.append(inputs)
        outputs = player.session.run(None, inputs)
        if self._memory:
            self._memory[STATE][rows] = outputs.pop()
        chosen = np.zeros((len(rows), layout.groups + layout.reals))
        for (name, _, space), values in zip(player.exported.leaves, outputs, strict=True):
            first = 0 if space.kind == "Box" else space.bounds[0].astype(np.float64)
            chosen[:, layout.spans[name]] = (values - first).reshape(len(rows), -1)
        return chosen.reshape(len(rows), *layout.field.shape)

    def stepped(self) -> None:
        for state in self._memory.values():
            state[self._lanes.end != 0] = 0


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Sequence[Columns]) -> None:
        self._inputs = iter(inputs)

    def get_next(self) -> Columns | None:
        return next(self._inputs, None)


def quantized(model: bytes, inputs: Sequence[Columns]) -> bytes:
    """Returns an ONNX model with 8-bit linear and convolutional layers, whose ranges suit these inputs."""
    if not any(node.op_type in _LAYERS for node in onnx.load_from_string(model).graph.node):
        raise UsageError("this policy has no linear or convolutional layer, so --int8 could save nothing")
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It would give advice on the root logger, and set that up to do so.
    handlers = list(logging.root.handlers)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            source.write_bytes(model)
            quantization.quantize_static(
                source,
                result,
                _Calibration(inputs),
                op_types_to_quantize=_LAYERS,
                per_channel=len(model) > _PER_CHANNEL_BYTES,
                # On an x86 CPU without VNNI, products with signed weights saturate, silently.
                weight_type=quantization.QuantType.QUInt8,
                activation_type=quantization.QuantType.QUInt8,
                # A layer's result stays a float, since the gaps between Q-values can be tiny beside them.
                extra_options={"OpTypesToExcludeOutputQuantization": _LAYERS, "MatMulConstBOnly": True},
            )
            return compact(onnx.load(result))
    finally:
        logging.disable(disabled)
        logging.root.handlers[:] = handlers
