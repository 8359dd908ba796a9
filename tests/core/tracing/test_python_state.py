"""Code that depends on Python's state trains as it does in eager PyTorch, whether or not it can stay native."""

import dataclasses
import itertools
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

from repertory.core.algorithms.dqn import DQN
from repertory.core.backends.interface import Backend
from repertory.core.preparing import prepare
from repertory.core.seeds import Seeds
from repertory.core.tracing.function import TracedFunction
from tests.support.training import assert_same_state, make, step_fields, update

pytestmark = pytest.mark.usefixtures("one_thread")
UPDATES = 8  # of three steps each

SCALE = 1.0
SHARED = {}
TABLE = np.ones(3, np.float32)


class Knob:
    value = 1.0


class Slotted:
    __slots__ = ("value",)


class Model(nn.Module):
    """A case changes its output in `change`, and may do something between updates."""

    reason = None  # what a launch names, if it finds that the case cannot be native
    stays_native = True

    def __init__(self, space, outputs):
        super().__init__()
        self.linear, self.dropout = nn.Linear(6, 3), nn.Dropout(0)
        self.count, self.factor, self.mask = 0, 1.0, None
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, observation):
        return self.change(self.dropout(self.linear(observation.flatten(1).float())))

    def change(self, q):
        return q

    def between(self, number):
        pass


class Eager(Model):
    stays_native = False


class Counter(Eager):
    reason = "a change to count"

    def change(self, q):
        self.count += 1
        return q * (1 + 0.1 * self.count)


class SleepingCounter(Counter):
    """It has no effect until long after any trace."""

    def change(self, q):
        self.count += 1
        return -q if self.count > 40 else q


class GlobalCounter(Eager):
    reason = "a change to SCALE"

    def change(self, q):
        global SCALE
        SCALE += 0.1
        return q * SCALE


class ClassCounter(Eager):
    reason = "a change to value"

    def change(self, q):
        Knob.value += 0.1
        return q * Knob.value


class Appends(Eager):
    reason = "a change to SHARED"

    def change(self, q):
        SHARED.setdefault("seen", []).append(len(q))
        return q * len(SHARED["seen"]) ** 0.1


class ClosureCounter(Eager):
    reason = "a change to total"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        total = 0

        def change(q):
            nonlocal total
            total += 1
            return q + 0.1 * total

        self.change = change


class Iterates(Eager):
    reason = "itertools.count"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.numbers = itertools.count()

    def change(self, q):
        return q + 0.01 * (next(self.numbers) // 10)


class NumpyDraw(Eager):
    reason = "a draw from NumPy"

    def change(self, q):
        return -q if np.random.rand() < 0.1 else q


class OwnGenerator(Eager):
    reason = "Generator"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rng = np.random.default_rng(0)

    def change(self, q):
        return q + torch.from_numpy(self.rng.random(3, np.float32))


class StandardDraw(Eager):
    reason = "random"

    def change(self, q):
        return q * (2 if random.random() < 0.1 else 1)


class Clock(Eager):
    reason = "time"

    def change(self, q):
        return q * (time.time() > 0)


class ReadsAValue(Eager):
    reason = "item"

    def change(self, q):
        return q / (1 + q.abs().max().item())


class ThroughNumpy(Eager):
    reason = "numpy()"

    def change(self, q):
        return q + torch.from_numpy(np.sign(q.detach().numpy()))


class ListOfTensors(Eager):
    reason = "list of tensors"

    def change(self, q):
        return q + torch.tensor([q.detach().min(), q.detach().max(), q.detach().mean()])


class Selects(Eager):
    reason = "index with a mask"

    def change(self, q):
        return q + q[q > 0].sum()


class Unsupported(Eager):
    reason = "the operation linalg_matrix_exp"

    def change(self, q):
        return q @ torch.linalg.matrix_exp(0.1 * self.linear.weight[:, :3])


class CountingHook(Eager):
    reason = "a change to SHARED"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.linear.register_forward_hook(lambda *_: SHARED.update(calls=SHARED.get("calls", 0) + 1))


class AnnealedOutside(Eager):
    def change(self, q):
        return q * self.factor

    def between(self, number):
        self.factor *= 0.9


class GlobalSetLater(Model):
    def change(self, q):
        return q * SCALE

    def between(self, number):
        globals()["SCALE"] = 3.0 if number > 3 else 1.0


class EntrySetLater(Model):
    def change(self, q):
        return q * SHARED.get("scale", 1)

    def between(self, number):
        if number == 4:
            SHARED["scale"] = 3


class ArraySetLater(Model):
    def change(self, q):
        return q * torch.from_numpy(TABLE)

    def between(self, number):
        TABLE[1] = -2 if number > 3 else 1


class ClassAttributeSetLater(Model):
    def change(self, q):
        return q * self.knob().value

    def knob(self):
        return Knob()

    def between(self, number):
        Knob.value = 3.0 if number > 3 else 1.0


class SlotSetLater(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.held = types.SimpleNamespace(inner=[Slotted()])
        self.held.inner[0].value = 1

    def change(self, q):
        return q * getattr(self.held, "in" + "ner"[:3])[0].value

    def between(self, number):
        self.held.inner[0].value = 3 if number > 3 else 1


class LayerChangedLater(Model):
    def between(self, number):
        self.dropout.p = 0.5 if number > 3 else 0


class HookAddedLater(Model):
    def between(self, number):
        if number == 3:
            self.linear.register_forward_hook(lambda module, inputs, output: output.tanh())
        if number == 5:
            self.linear.weight.register_hook(lambda gradient: -gradient)


class FrozenLater(Model):
    def between(self, number):
        self.linear.bias.requires_grad_(number not in (3, 4, 5))


class TensorSetLater(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scale = torch.ones(3)

    def change(self, q):
        return q * self.scale

    def between(self, number):
        self.scale.mul_(0.9)
        if number == 4:
            self.scale = torch.full((3,), 2.0)
            self.linear.bias.data = torch.ones(3)


class Branches(Model):
    def change(self, q):
        if self.training:
            self.mean.lerp_(
                q.detach().mean(0), 0.5
            )  # A run that then takes the wrong side must take this back.
            return q + torch.randn_like(q) if q[0, 0] > q[1, 0] else q - self.mean
        return q


class TensorCounter(Model):
    def change(self, q):
        if self.training:
            self.mean += 1
        return -q if self.mean[0] > 15 else q


class RebindsABuffer(Model):
    def change(self, q):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * q.detach().mean(0)
        return q - self.mean


class FillsACache(Model):
    def change(self, q):
        if self.mask is None:
            self.mask = torch.tensor([1.0, 0.5, 2])
        return q * self.mask


class OwnGradient(Model):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -SCALE * gradient

    def change(self, q):
        return self.Reverse.apply(q)

    between = GlobalSetLater.between


class Tied(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.again, self.unused = self.linear, nn.Linear(2, 2)

    def change(self, q):
        return q + self.again(torch.cat([q, q], 1))


@dataclasses.dataclass
class Options:
    gain: float = 1.0


class FieldsReadByALibrary(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.options = Options()

    def change(self, q):
        return q * sum(dataclasses.astuple(self.options))

    def between(self, number):
        self.options.gain = 3.0 if number > 3 else 1.0


def reverse_gradient(parameter):
    parameter.grad.neg_()


class TensorsAttributeSetLater(Model):
    def change(self, q):
        return q * self.linear.weight.gain if "gain" in vars(self.linear.weight) else q

    def between(self, number):
        if number == 4:
            self.linear.weight.gain = 3.0
        if number == 6:
            self.linear.bias.register_post_accumulate_grad_hook(reverse_gradient)


class LayersFunctionChangedLater(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        gain = 1.0

        def between(number):
            nonlocal gain
            gain = 3.0 if number > 3 else 1.0

        self.between = between
        self.layer = nn.TransformerEncoderLayer(3, 1, 4, 0, lambda x: gain * x, bias=False)

    def change(self, q):
        return q + self.layer._ff_block(q)


class OldConstructor(Eager):
    reason = "list of tensors"

    def change(self, q):
        return q + torch.FloatTensor([self.mean[0], 1, 2])

    def between(self, number):
        self.mean.fill_(number)


class Sparse(Eager):
    reason = "sparse"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.links = torch.eye(3).to_sparse()

    def change(self, q):
        return torch.sparse.mm(self.links, q.t()).t()


class SwapsBuffers(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("before", torch.zeros(3))

    def change(self, q):
        if self.training:
            self.before, self.mean = self.mean, 0.5 * self.mean + 0.5 * q.detach().mean(0)
        return q - self.before


def subclasses(cls):
    return [
        each for child in cls.__subclasses__() for each in (child, *subclasses(child)) if each is not Eager
    ]


@pytest.fixture
def reset(monkeypatch):
    def reset():
        monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.0)
        monkeypatch.setattr(Knob, "value", 1.0)
        SHARED.clear()
        TABLE[:] = 1
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    reset()
    return reset


def python_state():
    return SCALE, Knob.value, repr(SHARED), random.random(), np.random.rand(), torch.rand(()).item()


def algorithm_with(factory):
    return make(
        {
            "algorithm": "dqn",
            "batch_size": 13,
            "lr": 0.02,
            "weight_decay": 0.01,
            "model": {"factory": factory},
        }
    )


@pytest.mark.parametrize("case", subclasses(Model), ids=lambda case: case.__name__)
def test_it_trains_as_in_eager_pytorch(case, reset, monkeypatch):
    in_pytorch, trainers, states = [], [], []
    original = TracedFunction._without_program
    monkeypatch.setattr(
        TracedFunction, "_without_program", lambda *arguments: (in_pytorch.append(1), original(*arguments))[1]
    )
    for native in (False, True):
        algorithm = algorithm_with(case)
        trainer = algorithm.trainer(Backend(native), Seeds(0))
        trainer.most_steps = 3
        module = (trainer._model.module if native else trainer._model).module
        reset()
        for number in range(UPDATES):
            module.between(number)
            update(algorithm, trainer, number)
        trainers.append(trainer)
        states.append((python_state(), module.count))
    assert states[0] == states[1]
    assert_same_state(*trainers)
    if case.stays_native:
        assert len(in_pytorch) <= 3 * UPDATES / 2


@pytest.mark.parametrize("case", subclasses(Model), ids=lambda case: case.__name__)
def test_a_rehearsal_names_the_cause_and_the_line(case, reset):
    algorithm = algorithm_with(case)
    obstacle = prepare.for_training(algorithm, step_fields(algorithm)).training_obstacle
    if case.reason is None:
        assert obstacle is None
    else:
        assert case.reason in obstacle and "at test_python_state.py:" in obstacle


def test_a_user_is_told_once_when_a_running_loss_leaves_the_kernels(reset):
    algorithm, told = algorithm_with(AnnealedOutside), []
    trainer = algorithm.trainer(Backend(True), Seeds(0))
    trainer.notify = told.append
    for number in range(20):
        trainer._model.module.module.between(number)
        update(algorithm, trainer, number)
    (text,) = told
    assert text.startswith(
        "the loss runs in PyTorch for now, because of a change to factor, at test_python_state.py:"
    )


def test_a_failed_check_raises_pytorchs_own_error(reset):
    class Validated(Model):
        def change(self, q):
            return torch.distributions.Categorical(logits=q * self.mean.exp()).logits

    algorithm = algorithm_with(Validated)
    trainer = algorithm.trainer(Backend(True), Seeds(0))
    update(algorithm, trainer, 0)
    trainer.load_weights({"module.mean": np.full(3, np.nan)})
    with pytest.raises(ValueError, match="Expected parameter logits"):
        update(algorithm, trainer, 1)


@pytest.mark.parametrize(
    ("reason", "prepare_module", "change"),
    [
        ("between module.linear.weight and module.twin", lambda m: setattr(m, "twin", nn.Parameter(m.linear.weight.t())), lambda m, q: q),
        ("between module.linear.bias and module.views", lambda m: setattr(m, "views", [m.linear.bias.detach()]), lambda m, q: q),
        ("mean from torch.int64 to torch.float32", lambda m: setattr(m, "mean", torch.tensor(1)), lambda m, q: setattr(m, "mean", m.mean * 0.9) or q if m.training else q),
        ("changes with the number of rows", lambda m: None, lambda m, q: q - q.mean(0) if len(q) > 16 else q),
    ],
)  # fmt: skip
def test_a_model_that_flat_weights_or_one_program_cannot_stand_for_is_refused(reason, prepare_module, change):
    def factory(space, outputs):
        module = type("Case", (Model,), {"change": change})(space, outputs)
        prepare_module(module)
        return module

    algorithm = algorithm_with(factory)
    obstacle = prepare.for_training(algorithm, step_fields(algorithm)).training_obstacle
    assert set(reason.split()) <= set(obstacle.replace(",", "").split())


class Multiplied(DQN):
    """It trains a multiplier by an optimizer of its own, and anneals a tensor."""

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.multiplier, self.weight = torch.zeros((), requires_grad=True), torch.ones(())
        self.optimizer = torch.optim.SGD([self.multiplier], lr=0.1)

    def loss(self, model, batch):
        results = super().loss(model, batch)
        return results | {"loss": (self.weight + self.multiplier) * results["loss"]}

    def update(self, trainer, batch):
        self.weight.mul_(0.9)
        for _ in super().update(trainer, batch):
            self.optimizer.step()
            self.optimizer.zero_grad()
            yield


def trained_both_ways(policy, between=lambda number: None):
    """Holds native training to eager, and returns both algorithms."""
    pairs = []
    for native in (False, True):
        algorithm = make(
            {"algorithm": "dqn", "batch_size": 13, "lr": 0.02, "model": {"hidden": [8]}} | policy
        )
        pairs.append((algorithm, algorithm.trainer(Backend(native), Seeds(0))))
        for number in range(4):
            between(number)
            update(*pairs[-1], number)
    algorithms, trainers = zip(*pairs, strict=True)
    assert_same_state(*trainers)
    return algorithms


def test_a_tensor_outside_the_model_gets_its_gradient():
    eager, native = trained_both_ways({"algorithm": Multiplied})
    assert native.multiplier.item() == pytest.approx(eager.multiplier.item(), rel=1e-4) != 0


def test_a_rehearsal_names_such_a_tensor_and_leaves_every_tensor_as_it_was():
    algorithm = make({"algorithm": Multiplied, "batch_size": 13})
    obstacle = prepare.for_training(algorithm, step_fields(algorithm)).training_obstacle
    assert obstacle.startswith(
        "a gradient for multiplier, which is no part of the model, at test_python_state.py"
    )
    assert (algorithm.weight.item(), algorithm.multiplier.item(), algorithm.multiplier.grad) == (1, 0, None)


def test_an_optimizer_that_the_user_has_kept_may_be_changed_later():
    kept = []

    def optimizer(parameters, lr):
        kept.append(torch.optim.SGD(parameters, lr, momentum=0.9))
        return kept[-1]

    def between(number):
        if number == 2:
            kept[-1].state.clear()
            kept[-1].param_groups[0]["weight_decay"] = 0.5

    trained_both_ways({"optimizer": optimizer}, between)


def test_a_scalar_stays_in_the_batches_and_a_subclass_may_use_the_runtimes_words():
    class Own(DQN):
        training = acting = programs = has_target = overrides = predict = True

        def update(self, trainer, batch):
            trainer.step(batch.data, slice(13), 0.1, **({} if trainer.updates else {"gain": 0.25}))
            yield

        def loss(self, model, batch):
            results = super().loss(model, batch)
            return results | {"loss": results["loss"] * batch["gain"]}

    trained_both_ways({"algorithm": Own, "optimizer": "sgd"})
