"""QMIX (Rashid et al., 2018)."""

from dataclasses import dataclass

from torch import nn

from tests.textbook import dqn, vdn
from tests.textbook.network import mlp
from tests.textbook.training import tensor


@dataclass(kw_only=True)
class Settings(vdn.Settings):
    critic: str = "auto"  # The run's views hold what it should see.
    mixer_width: int = 32
    hyper_width: int = 64


def mix(network, values, views):
    mixer, state = network.added["mixer"], tensor([view.central for view in views])
    first = mixer["first"](state).abs().unflatten(1, (values.shape[1], -1))
    hidden = nn.functional.elu(values[:, None] @ first + mixer["first_bias"](state)[:, None])
    return (hidden @ mixer["second"](state).abs()[:, :, None])[:, 0] + mixer["second_bias"](state)


def train(run, settings):
    state, agents = len(run.steps[0].before.central), len(run.steps[0].members)
    width, hyper = settings.mixer_width, settings.hyper_width
    mixer = {
        "first": mlp([state, hyper, agents * width], "relu", False),
        "first_bias": nn.Linear(state, width),
        "second": mlp([state, hyper, width], "relu", False),
        "second_bias": mlp([state, width, 1], "relu", False),
    }
    return vdn.train(run, settings, dqn.build(run, settings, added={"mixer": nn.ModuleDict(mixer)}), mix)
