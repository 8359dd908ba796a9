"""Every kind of optimizer takes the same steps on both backends, and goes on from either's saved state."""

import numpy as np
import pytest
import torch

from repertory.core.backends.interface import Backend
from repertory.core.errors import ConfigError
from repertory.core.preparing import prepare
from repertory.core.seeds import Seeds
from tests.support.training import assert_same_state, make, step_fields, update

pytestmark = pytest.mark.usefixtures("one_thread")


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                parameter.add_(mean.lerp(parameter.grad, 0.1).tanh(), alpha=-group["lr"])
                mean.lerp_(parameter.grad, 0.01)


class Counting(Lion):
    """It keeps Python's numbers, both for each parameter and for each group."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] = 0.9 * group.get("scale", 1)
            for parameter in group["params"]:
                self.state[parameter]["count"] = count = self.state[parameter].get("count", 0) + 1
                parameter.sub_(group["lr"] * group["scale"] / count * parameter.grad)


def in_two_groups(parameters, lr):
    slow = {"params": parameters[:2], "lr": lr / 10, "weight_decay": 0.5}
    return torch.optim.AdamW([slow, {"params": parameters[3:]}], lr, betas=(0.5, 0.9))


# Each has the settings, and what keeps its step in PyTorch.
CASES = {
    "rmsprop": ({"optimizer": "rmsprop", "optimizer_kwargs": {"momentum": 0.5, "alpha": 0.9}, "weight_decay": 0.1, "adam_eps": 0.01}, None),
    "sgd": ({"optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9, "nesterov": True}, "max_grad_norm": 0.1}, None),
    "adamw": ({"optimizer": "adamw", "weight_decay": 0.5}, None),
    "groups": ({"optimizer": in_two_groups}, None),
    "own": ({"optimizer": Lion, "lr": 0.05, "max_grad_norm": 0.1}, None),
    "counting": ({"optimizer": Counting}, "a change to"),
    "adagrad": ({"optimizer": "torch.optim:Adagrad"}, "item()"),
    "amsgrad": ({"optimizer_kwargs": {"amsgrad": True}}, ""),
}  # fmt: skip


def algorithm_with(settings):
    falling = {"start": 0.02, "end": 0.005, "steps": 4}
    return make({"algorithm": "dqn", "batch_size": 13, "model": {"hidden": [5, 4]}, "lr": falling} | settings)


@pytest.mark.parametrize("case", CASES)
def test_steps_and_saved_states_agree(case):
    algorithm = algorithm_with(CASES[case][0])
    trainers = [algorithm.trainer(Backend(native), Seeds(0)) for native in (False, True)]
    for seed in range(4):
        for trainer in trainers:
            update(algorithm, trainer, seed)
        if seed == 1:
            for saved, native in zip(trainers[:], (True, False), strict=True):
                trainers.append(algorithm.trainer(Backend(native), Seeds(1)))
                trainers[-1].load_state(saved.state(), saved.updates)
    for trainer in trainers[1:]:
        assert_same_state(trainer, trainers[0])
    first = algorithm.trainer(Backend(True), Seeds(0)).weights().arrays["heads.q.4.bias"]
    assert np.abs(trainers[0].weights().arrays["heads.q.4.bias"] - first).max() > 1e-3


@pytest.mark.parametrize("case", CASES)
def test_only_the_step_of_an_optimizer_that_cannot_be_traced_is_left_to_pytorch(case):
    settings, reason = CASES[case]
    algorithm = algorithm_with(settings)
    programs = prepare.for_training(algorithm, step_fields(algorithm))
    assert programs.training_obstacle is None
    assert programs.optimizer_obstacle is None if reason is None else reason in programs.optimizer_obstacle


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamx"}, "should be adam, adamw, rmsprop, sgd or module:callable"),
        ({"optimizer": "sgd", "optimizer_kwargs": {"betas": [0.9, 0.9]}}, "sgd cannot be built.*betas"),
        ({"optimizer": lambda parameters, lr: None}, "must return a torch.optim.Optimizer"),
    ],
)
def test_a_wrong_optimizer_is_refused_at_launch(train, settings, message, native):
    with pytest.raises(ConfigError, match=message):
        train(
            "Trace", {"policy": settings, "learner.native": "auto" if native else False, "stop.env_steps": 8}
        )
