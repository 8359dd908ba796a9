"""Moves a PyTorch module's weights to and from CPU memory."""

import torch
from torch import Tensor

from repertory.core.backends.device import Device
from repertory.core.models.modules import Model
from repertory.core.models.weights import Weights


class Mirror:
    """A copy of a module's state dict as `Weights` in CPU memory, which crosses to a GPU in one piece."""

    def __init__(self, model: Model, device: Device) -> None:
        self._model = model
        self._staged: Tensor | None = None  # the same bytes on the GPU
        if not device.cuda:
            self.weights = Weights(model.fields())
            self._tensors = [torch.from_numpy(array) for array in self.weights.arrays.values()]
            return
        self.weights = weights = Weights(
            model.fields(), lambda size: torch.zeros(size, dtype=torch.uint8, pin_memory=True).numpy()
        )
        self._staged = staged = torch.from_numpy(weights.bytes).to(device.where)
        self._tensors = [
            staged[start : start + field.nbytes].view(getattr(torch, field.dtype)).view(field.shape)
            for start, field in zip(weights.starts.values(), weights.fields.values(), strict=True)
        ]

    def upload(self) -> None:
        """Copies `weights` to the module."""
        if self._staged is not None:
            self._staged.copy_(torch.from_numpy(self.weights.bytes))
        if self._tensors:
            torch._foreach_copy_(self._state(), self._tensors)

    def download(self) -> Weights:
        """Copies the module to `weights`, and returns those."""
        if self._tensors:
            torch._foreach_copy_(self._tensors, self._state())
        if self._staged is not None:
            torch.from_numpy(self.weights.bytes).copy_(self._staged)
        return self.weights

    def _state(self) -> list[Tensor]:
        """Returns the module's tensors, looked up anew since it may rebind its buffers."""
        state = self._model.state_dict()
        return [state[name] for name in self.weights.fields]
