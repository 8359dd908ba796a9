"""The recurrent cell of a model, and how it runs over sequences."""

import torch
from torch import Tensor, nn

from repertory.core.models.spec import ModelSpec


class Memory(nn.Module):
    """A recurrent cell whose state is one row. An LSTM's has the output and then the cell's contents."""

    def __init__(self, spec: ModelSpec, inputs: int) -> None:
        super().__init__()
        self.size = spec.settings.memory
        self.unroll = spec.unroll
        self.burn_in = spec.burn_in
        cell_class = nn.LSTMCell if spec.settings.recurrent == "lstm" else nn.GRUCell
        self.cell = cell_class(inputs, self.size)

    def forward(self, inputs: Tensor, stored: Tensor, restart: Tensor | None) -> Tensor:
        """Returns each row's next state.

        Without `restart`, each row starts from its `stored` state. With it, the rows are sequences of
        `unroll` steps. A row then takes its stored state only if it is a sequence's first or `restart` is
        set, and otherwise goes on from the row before.
        """
        if restart is None:
            return self._advance(inputs, stored)
        by_time = [column.unflatten(0, (-1, self.unroll)).unbind(1) for column in (inputs, stored, restart)]
        states: list[Tensor] = []
        for time, (step_inputs, step_stored, step_restart) in enumerate(zip(*by_time, strict=True)):
            state = torch.where(step_restart[:, None], step_stored, states[-1]) if states else step_stored
            if time == self.burn_in:  # No gradient goes back into the burn-in.
                state = state.detach()
            states.append(self._advance(step_inputs, state))
        return torch.stack(states, 1).flatten(0, 1)

    def _advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell.forward(inputs, state)
        output = state[:, : self.size]
        contents = state[:, self.size :]
        return torch.cat(self.cell(inputs, (output, contents)), 1)
