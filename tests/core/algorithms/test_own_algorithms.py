"""Algorithms on the open interface: named modules, objectives, `act`, and a layout of batches."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import repertory
from repertory.core.algorithms.context import Batch
from repertory.core.backends.interface import Backend
from repertory.core.preparing import samples
from repertory.core.seeds import Seeds
from repertory.parts import DQN, Algorithm, BatchSpec, Field, Objective, TargetUpdate, Transitions
from tests.support.training import make, step_fields

pytestmark = pytest.mark.usefixtures("one_thread")


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))


class TD3(Algorithm):
    scales_actions = True

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.wants = Transitions(settings.batch_size, 1, settings.gamma)
        self.objectives = {
            "critic": Objective(self.critic_loss, ("q1", "q2")),
            "actor": Objective(self.actor_loss, "actor", lr=0.02, every=2, optimizer="sgd"),
        }
        self.target_update = TargetUpdate(share=0.3, every=2)

    def build_modules(self):
        return {"actor": mlp(3, 1), "q1": mlp(4, 1), "q2": mlp(4, 1)}

    def act(self, model, observation, state, mask, noise):
        action = model["actor"](observation).tanh()
        return action if noise is None else (action + 0.1 * noise["normal"]).clamp(-1, 1)

    def critic_loss(self, model, batch):
        with torch.no_grad():
            smoothing = (0.2 * torch.randn_like(batch.action)).clamp(-0.5, 0.5)
            action = (model.target["actor"](batch.next_observation).tanh() + smoothing).clamp(-1, 1)
            following = torch.cat([batch.next_observation, action], 1)
            value = torch.minimum(model.target["q1"](following), model.target["q2"](following))[:, 0]
        taken = torch.cat([batch.observation, batch.action], 1)
        return sum(
            (model[name](taken)[:, 0] - batch.reward - batch.discount * value).square().mean()
            for name in ("q1", "q2")
        )

    def actor_loss(self, model, batch):
        return -model["q1"](
            torch.cat([batch.observation, model["actor"](batch.observation).tanh()], 1)
        ).mean()


def plain_td3(networks, columns, size):
    """The same, with nothing of Repertory's."""
    targets = copy.deepcopy(networks)
    critics = [*networks["q1"].parameters(), *networks["q2"].parameters()]
    optimizers = torch.optim.Adam(critics, 0.01), torch.optim.SGD(networks["actor"].parameters(), 0.02)
    for number, start in enumerate(range(0, len(columns["action"]), size)):
        s, a, r, d, s2 = (
            torch.tensor(columns[name][start : start + size])
            for name in ("observation", "action", "reward", "discount", "next_observation")
        )
        a2 = (targets["actor"](s2).tanh() + (0.2 * torch.randn(size, 1)).clamp(-0.5, 0.5)).clamp(-1, 1)
        y = (
            r
            + d
            * torch.minimum(*(targets[name](torch.cat([s2, a2], 1)) for name in ("q1", "q2")))[:, 0].detach()
        )
        for optimizer in optimizers:
            optimizer.zero_grad()
        sum(
            (networks[name](torch.cat([s, a], 1))[:, 0] - y).square().mean() for name in ("q1", "q2")
        ).backward()
        if number % 2 == 0:
            value = networks["q1"](torch.cat([s, networks["actor"](s).tanh()], 1))
            (-value.mean()).backward(inputs=list(networks["actor"].parameters()))
        for optimizer in optimizers:
            optimizer.step()
        if number % 2 == 1:
            for target, parameter in zip(targets.parameters(), networks.parameters(), strict=True):
                target.data.lerp_(parameter.data, 0.3)


@pytest.mark.parametrize("native", [True, False])
def test_objectives_train_their_own_parts_at_their_own_pace(native):
    spaces = gymnasium.spaces.Box(-9, 9, (3,)), gymnasium.spaces.Box(-2, 2, (1,))
    algorithm = make({"algorithm": TD3, "lr": 0.01, "batch_size": 7, "max_grad_norm": None}, *spaces)
    trainer = algorithm.trainer(Backend(native), Seeds(0))
    networks = nn.ModuleDict(algorithm.build_modules())
    networks.load_state_dict(
        {name.removeprefix("added."): torch.tensor(array) for name, array in trainer.weights().arrays.items()}
    )
    columns = samples.batch(algorithm, step_fields(algorithm), algorithm.wants, 12, np.random.default_rng(0))
    torch.manual_seed(0)
    list(algorithm.update(trainer, Batch(columns, trainer.put(columns), 0)))
    torch.manual_seed(0)
    plain_td3(networks, columns, 7)
    for name, expected in networks.state_dict().items():
        np.testing.assert_allclose(
            trainer.weights().arrays[f"added.{name}"], expected, atol=2e-5, err_msg=name
        )
    assert trainer.metrics().keys() == {"loss", "critic_loss", "actor_loss", "grad_norm"}


def test_it_runs_natively_resumes_and_exports_the_act_that_it_plays_with(tmp_path):
    config = {
        "env": {"id": "Pendulum-v1"},
        "learner": {"native": True},
        "cluster": {"mode": "serial"},
        "evaluator": {"episodes": 1},
    }
    run = repertory.train(
        config, {"stop.updates": 10, "replay.sampler": "uniform"}, algorithm=TD3, quiet=True
    ).run_dir
    assert repertory.train(run, {"stop.updates": 20}, algorithm=TD3, resume=True, quiet=True).updates == 20
    policy = repertory.load_policy(run, algorithm=TD3)
    repertory.export(run, tmp_path / "policy.pt2", algorithm=TD3)
    observations = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    (actions,) = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(observations))
    np.testing.assert_allclose(actions, [policy.act(observation) for observation in observations], atol=1e-6)
    assert actions.abs().max() > 0.01


class OnlyRewards(BatchSpec):
    """Each drawn step's observation, with the reward of the step after it."""

    steps, window, span = 16, 2, 1

    def fields(self, step):
        seen = {name: field for name, field in step.items() if field.role == "observation"}
        return seen | {"tally": step["tally"], "later": Field("float32"), "state": step["state"]}

    def rows(self, batches):
        return batches * self.steps

    def fill(self, store, rows, weights, out):
        for name in out.keys() - {"later"}:
            store.gather(name, rows, out[name])
        out["later"][: len(rows)] = store.windows(rows, 2, 1.0)[0] - store.windows(rows, 1, 1.0)[0]
        return len(rows)


@pytest.mark.parametrize("inference", ["collector", "learner"])
def test_a_layout_a_state_and_a_recorded_column_of_ones_own(inference):
    batches = []

    class Tallying(Algorithm):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.model = self.model.plus(state=1)
            self.choice["tally"] = Field("int64")
            self.wants = OnlyRewards()

        def build_modules(self):
            return {"guess": nn.Linear(4, 1)}

        def act(self, model, observation, state, mask, noise):
            return {"action": state[:, 0].long() % 2, "state": state + 1, "tally": 10 * state[:, 0].long()}

        def update(self, trainer, batch):
            batches.append({name: column.copy() for name, column in batch.host.items()})
            yield from super().update(trainer, batch)

        def loss(self, model, batch):
            return {"loss": (model["guess"](batch.observation)[:, 0] - batch.later).square().mean()}

    config = {
        "env": {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 4}},
        "cluster": {"mode": "serial"},
        "replay": {"sampler": "uniform", "warmup": 64},
    }
    repertory.train(
        config,
        {"stop.updates": 20, "learner.native": True, "collector.inference": inference},
        algorithm=Tallying,
        quiet=True,
    )
    tally, state, later = (
        np.concatenate([batch[name] for batch in batches]).ravel() for name in ("tally", "state", "later")
    )
    assert set(tally) == {0, 10, 20, 30} and (tally == 10 * state).all() and (later == (state < 3)).all()


def test_names_that_a_subclass_used_before_they_had_a_meaning_still_work(train):
    class Older(DQN):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.objectives = ["win"]

        def act(self, q):
            return q.argmin(1)

        def explore(self, outputs, choice, explorer):
            super().explore(outputs, choice, explorer)
            choice["action"][::2] = self.act(outputs["q"])[::2]

    assert train("Cue", {"stop.updates": 5, "learner.native": True}, Older).updates == 5


def _changed(**members):
    def __init__(self, settings, spaces):
        TD3.__init__(self, settings, spaces)
        self.objectives = members.get("own_objectives", lambda self: self.objectives)(self)

    return type("Changed", (TD3,), {"__init__": __init__, **members})


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (_changed(own_objectives=lambda self: {}), r"must have loss\(self, model, batch\), or set self.objectives"),
        (_changed(act=Algorithm.act), r"must have act\(self, model, observation, state, mask, noise\), or explore"),
        (_changed(own_objectives=lambda self: {"a": Objective(self.actor_loss, "acter")}), "trains 'acter', but the model's parts are actor, q1, q2"),
        (_changed(own_objectives=lambda self: {name: Objective(self.actor_loss, "actor") for name in "ab"}), "two objectives train 'actor'"),
        (_changed(act=lambda self, model, observation, state, mask, noise: observation), r"must return 'action' as a tensor \[rows, 1\]"),
        (_changed(actor_loss=lambda self, model, batch: batch.reward), "the objective 'actor' must return a scalar"),
    ],
)  # fmt: skip
def test_a_mistake_in_an_algorithm_is_named_at_launch(algorithm, message):
    with pytest.raises(repertory.ConfigError, match=message):
        repertory.train(
            {"env": {"id": "Pendulum-v1"}, "cluster": {"mode": "serial"}, "stop": {"updates": 1}},
            algorithm=algorithm,
            quiet=True,
        )
