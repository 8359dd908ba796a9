"""Behaviour cloning: the cross-entropy of the choices, and the squared error of the reals."""

from dataclasses import dataclass

from tests.textbook import critics, replay
from tests.textbook.network import Network
from tests.textbook.training import Optimizer, tensor


@dataclass(kw_only=True)
class Settings(replay.Settings):
    batch_size: int = 256
    like: str = "sac"
    scale_actions: bool = False


def train(run, settings):
    choices, squashed = sum(run.groups), settings.like == "sac"
    defaults = {"activation": "relu", "hidden": (256, 256)} if squashed else {"activation": "tanh"}
    network = Network(run, {"policy": choices + len(run.low)}, **defaults | settings.model)
    adam = Optimizer(network.parameters(), settings)
    for batch in replay.replayed(run, settings, "uniform", network):
        policy = network("policy", batch.features(network)[0])
        reals = tensor([step.reals for step in batch.steps])
        if squashed or settings.scale_actions:
            reals = critics.taken_reals(run, batch)
        errors = (policy[:, choices:].tanh() if squashed else policy[:, choices:]) - reals
        losses = errors.square().sum(1) - critics.choices_log_prob(run, policy, batch)
        adam.step(adam.gradient((batch.weights * losses).mean()), batch.turn.at(settings.lr))
        yield network
