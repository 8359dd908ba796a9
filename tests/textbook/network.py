"""An encoder, perhaps a recurrent cell, and an MLP for each output."""

import itertools

import numpy as np
import torch
from torch import nn

from tests.textbook.training import tensor

ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "identity": nn.Identity,
}


def mlp(sizes, activation, layer_norm):
    layers = []
    for before, after in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(before, after), *[nn.LayerNorm(after)] * layer_norm, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def convolutions(shape, conv, features):
    layers, channels = [], shape[0]
    for out, *geometry in conv:
        layers += [nn.Conv2d(channels, out, *geometry), nn.ReLU()]
        channels = out
    width = nn.Sequential(*layers)(torch.zeros(1, *shape)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, features), nn.ReLU())


def masked(outputs, views):
    if views[0].mask is None:
        return outputs
    return outputs.masked_fill(tensor([view.mask for view in views]) == 0, -1e9)


class Network(nn.Module):
    def __init__(
        self,
        run,
        outputs,  # name -> width
        constants=(),  # name -> the values that it starts with
        extras=(),  # name -> the width of what that output sees beside the observation
        *,
        activation,
        hidden=(64, 64),
        conv=None,
        conv_features=None,
        recurrent=None,
        memory=64,
        encoder=None,
        factory=None,
        revision=2,
        layer_norm=False,
        kwargs=(),
        added=None,
    ):
        super().__init__()
        assert conv or revision == 1 or len(run.shape) == 1, "the default convolutions are not written here"
        space = np.zeros(run.shape)  # a model of the user's needs only its shape
        self.module = factory and not extras and factory(space, outputs)
        self.encoder = convolutions(run.shape, conv, conv_features) if conv else nn.Flatten()
        self.encoder = encoder(space, **dict(kwargs)) if encoder else self.encoder
        width = self.encoder(torch.zeros(1, *run.shape)).shape[1]
        self.cell = recurrent and {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[recurrent](width, memory)
        width += memory if recurrent else 0
        self.heads = nn.ModuleDict()
        for name, size in () if self.module else outputs.items():
            inputs = width + dict(extras).get(name, 0)
            if factory:  # Outputs that differ in what they see each get a whole model.
                self.heads[name] = factory(np.zeros(inputs), {name: size})
            else:
                self.heads[name] = mlp([inputs, *hidden, size], activation, layer_norm)
        self.added = nn.ModuleDict(added)
        self.double().load_state_dict(
            {name: tensor(array) for name, array in run.initial.items() if not name.startswith("constants.")}
        )
        self.constants = nn.ParameterDict({name: tensor(start) for name, start in dict(constants).items()})
        self.counted = np.zeros((0, *run.shape))

    def count(self, views):
        """From now on, observations are standardised by all those counted so far."""
        self.counted = np.concatenate([self.counted, [view.observation for view in views]])

    def encode(self, views):
        seen = np.array([view.observation for view in views], np.float64)
        if len(self.counted):
            seen = np.clip((seen - self.counted.mean(0)) / np.sqrt(self.counted.var(0) + 1e-8), -10, 10)
        return self.encoder(tensor(seen))

    def remember(self, view, state):
        """The cell's output and state after one more observation. `None` is the state of a new episode."""
        state = self.cell(self.encode([view]), state)
        return state[0] if isinstance(state, tuple) else state, state

    def features(self, views, state=None):
        """What the MLPs see. With a cell, `views` follow one another, from that state."""
        if not self.cell:
            return self.encode(views)
        outputs = []
        for view in views:
            output, state = self.remember(view, state)
            outputs.append(output)
        return torch.cat([self.encode(views), torch.cat(outputs)], 1)

    def forward(self, name, features, *extras):
        if self.module:
            return self.module(features)[name]
        output = self.heads[name](torch.cat([features, *extras], 1))
        return output[name] if isinstance(output, dict) else output


@torch.no_grad()
def stored_state(step, published):
    """The state that a step was taken in, as the networks that acted in its episode left it."""
    if step.previous is None or not published[step.acted_by].cell:
        return None
    actor = published[step.previous.acted_by]
    return actor.remember(step.previous.before, stored_state(step.previous, published))[1]
