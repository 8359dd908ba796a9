"""Learners on threads, joined by real Gloo sockets, against one learner that has all their rows."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from repertory.actors.learning.policy_learner import PolicyLearner
from repertory.actors.learning.tables import make_table
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.protocol.training import Batch
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.core.algorithms import context
from repertory.core.algorithms.dqn import DQN
from repertory.core.backends import gradient_sum
from repertory.core.backends.all_reduce import SHARD, AllReduce, dealt
from repertory.core.backends.collectives import Connection, GroupBrokenError, Rendezvous
from repertory.core.config.load import load_config
from repertory.core.data import columns
from repertory.core.errors import ConfigError
from repertory.core.replay.store import no_tails
from repertory.core.seeds import Seeds
from repertory.native import CUT, STEP, TERMINATED
from tests.support.training import assert_same_state

pytestmark = pytest.mark.usefixtures("one_thread")

ALPHA, BETA = 0.6, 0.4
ROUND = {"algorithm": "ppo", "rollout_steps": 48, "batch_size": 16, "epochs": 2}
MEMORY = {"model": {"hidden": [8], "recurrent": "gru"}, "unroll_len": 4}
CASES = {  # the policy, each shard's part of a batch, and the learners of each shard
    "ppo": (ROUND | {"normalize_observations": True, "target_kl": 1e-9}, [30, 18], 1),
    "ppo-gru": (ROUND | MEMORY, [12, 0, 36], 1),
    "appo": (ROUND | {"algorithm": "appo"}, [24, 24], 2),
    "dqn": ({"algorithm": "dqn", "batch_size": 16, "normalize_observations": True}, [10, 2, 4], 1),
    "dqn-without-the-head": ({"algorithm": "dqn", "batch_size": 16}, [0, 16], 2),
    "dqn-gru": ({"algorithm": "dqn", "batch_size": 32, "burn_in": 2} | MEMORY, [5, 3], 1),
    "sac": ({"algorithm": "sac", "batch_size": 16}, [6, 10], 1),
    "td3": ({"algorithm": "td3", "batch_size": 16}, [16, 0], 1),
}


def together(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def connect(size, seconds=30):
    rendezvous = Rendezvous()
    options = {"address": "127.0.0.1", "seconds": seconds, "device": "cpu"}
    return together(lambda rank: Connection(rank, size, rendezvous, **options), size)


def fill(table, policy, rng):
    """Gives a table random episodes, and if it has priorities, random ones. Returns them by first reading."""
    fragment = columns.allocate(policy.fragment, 60)
    for column in fragment.values():
        if column.dtype.kind == "f":
            column[:] = np.tanh(rng.normal(0, 0.5, column.shape))
    if fragment["action"].dtype.kind == "i":
        fragment["action"][:] = rng.integers(2, size=60)
    fragment["mark"][:] = ([STEP] * 6 + [TERMINATED] + [STEP] * 12 + [TERMINATED]) * 3
    fragment["mark"][-1] = CUT
    table.insert(fragment, no_tails(policy.stored_lanes))
    priorities = np.float32(rng.uniform(0.1, rng.uniform(1, 9), 60))
    if policy.table.settings.sampler == "prioritized":
        table._prioritize(np.arange(60), priorities)
    return dict(zip(fragment["observation"].reshape(60, -1)[:, 0].tolist(), priorities, strict=True))


class Shards:
    def __init__(self, policy, parts, count, native):
        action = "box" if policy["algorithm"] in ("sac", "td3") else "discrete"
        env = {"factory": "tests.support.envs:Spaced", "kwargs": {"action": action}}
        given = {"env": env, "policy": {"model": {"hidden": [8]}} | policy, "learner": {"native": native}}
        config = load_config(given, {"replay.capacity": 1000} if "epochs" not in policy else {}).config
        (self.policy,) = make_plan(config, probe(config), Machine(1, 2**40)).policies
        self.parts, self.count, self.notices = parts, count, []
        self.batches = 1 if "epochs" in policy else 3
        rng = np.random.default_rng(0)
        self.tables = [make_table(config, self.policy, rng, Seeds(0), []) for _ in parts]
        self.priorities = {}
        for table in self.tables:
            self.priorities |= fill(table, self.policy, rng)
        self.slots = [columns.allocate(self.policy.batch, self.policy.batch_rows) for _ in parts]
        self.learners = [self.learner(rank, each) for rank, each in enumerate(connect(len(parts) * count))]
        together(lambda rank: self.learners[rank].take_first_state(), len(self.learners))

    def learner(self, rank, connection):
        all_reduce = AllReduce(rank % self.count, self.count)
        all_reduce.connection = connection
        slots, memory = [self.slots[rank // self.count]], np.zeros(1, np.uint8)
        return PolicyLearner(
            self.policy, Seeds(rank), slots=slots, slot_memory=memory, all_reduce=all_reduce, notify=self.notices.append
        )  # fmt: skip

    def draw(self):
        """Returns the rows of all the shards, as one table would have laid them out."""
        self.draws = [
            table.sample(self.batches, 0, slot, part)
            for table, slot, part in zip(self.tables, self.slots, self.parts, strict=True)
        ]
        return self.joined(
            [slot | {SHARD: np.full(len(slot["reward"]), n, np.int16)} for n, slot in enumerate(self.slots)]
        )

    def joined(self, slots):
        pieces = [
            {name: column[: draw.rows][batch * size : (batch + 1) * size] for name, column in slot.items()}
            for batch in range(self.batches)
            for slot, draw in zip(slots, self.draws, strict=True)
            for size in [draw.rows // self.batches]
        ]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def train(self):
        def train(rank):
            draw = self.draws[rank // self.count]
            scales = [] if draw.scales is None else draw.scales.tolist()
            list(self.learners[rank].train_on(Batch(0, 0, 0, draw.rows, self.batches, 0, self.parts, scales)))

        together(train, len(self.learners))

    def assert_alike_to_the_bit(self):
        first, *others = (learner.trainer.state() for learner in self.learners)
        for other, name in itertools.product(others, first):
            assert name.startswith("random/") or first[name].tobytes() == other[name].tobytes(), name


def weights_of_one_table(shards, whole):
    """Schaul's importance weights from the priorities of all the shards. A sequence's are spread over it."""
    wants = shards.policy.table.wants
    length, first = getattr(wants, "length", 1), getattr(wants, "burn_in", 0)
    drawn = whole["observation"].reshape(len(whole["weight"]), -1)[first::length, 0].tolist()
    chances = np.array([(shards.priorities[each] + 1e-6) ** ALPHA for each in drawn]).reshape(
        shards.batches, -1
    )
    weights = (chances**-BETA / (chances**-BETA).max(1, keepdims=True)).repeat(length, 1)
    trained = whole["weight"].reshape(weights.shape) > 0
    return np.float32(weights * trained / trained.mean(1, keepdims=True)).ravel()


@pytest.mark.parametrize("native", [True, False], ids=["native", "torch"])
@pytest.mark.parametrize("case", CASES)
def test_shards_make_the_update_that_one_learner_makes_on_the_same_rows(case, native):
    shards = Shards(*CASES[case], native)
    whole = shards.draw()
    if shards.policy.table.settings.sampler == "prioritized":
        whole["weight"] = weights_of_one_table(shards, whole)
    algorithm = shards.policy.algorithm()
    alone = algorithm.trainer(shards.policy.training, Seeds(0))
    data = alone.put({name: column for name, column in whole.items() if name != SHARD})
    list(algorithm.learn(alone, context.Batch(whole, data, 0)))

    shards.train()
    assert shards.learners[0].trainer.updates == alone.updates >= 3 and not shards.notices
    assert_same_state(shards.learners[0].trainer, alone)
    shards.assert_alike_to_the_bit()
    if "priority" in whole:
        np.testing.assert_allclose(shards.joined(shards.slots)["priority"], whole["priority"], 1e-3, 1e-5)


class Normalized(nn.Sequential):
    def __init__(self, observation_space):
        super().__init__(nn.Flatten(), nn.BatchNorm1d(6))

    def forward(self, observation):
        return super().forward(observation.float())


def test_batch_normalisations_running_mean_is_that_of_the_whole_batch():
    policy = {"algorithm": "ppo", "model": {"hidden": [8], "encoder": Normalized}}
    shards = Shards(ROUND | policy | {"batch_size": 48, "epochs": 1}, [30, 18], 1, native=False)
    whole = shards.draw()
    shards.train()
    shards.assert_alike_to_the_bit()
    weights = shards.learners[1].trainer.weights().arrays
    mean, count = (
        next(each for name, each in weights.items() if name.endswith(end)) for end in ("_mean", "_tracked")
    )
    np.testing.assert_allclose(
        mean, 0.1 * whole["observation"][whole["mark"] == STEP].mean(0).ravel(), atol=1e-6
    )
    assert count == 1


def test_a_learner_whose_weights_have_strayed_takes_the_first_ones_state():
    shards = Shards(*CASES["sac"], native=True)
    trainer = shards.learners[1].trainer
    name, array = next(iter(trainer.weights().arrays.items()))
    trainer.load_weights({name: np.nextafter(array, 9)})
    for _ in range(2):
        shards.draw()
        shards.train()
    shards.assert_alike_to_the_bit()
    assert len(shards.notices) == 1 and "came to differ" in shards.notices[0]


def test_a_batch_of_which_a_table_lacks_its_part_is_skipped_by_all():
    shards = Shards(*CASES["sac"], native=True)
    shards.draw()
    shards.draws[1] = shards.draws[1]._replace(rows=0)
    shards.train()
    assert [(each.skipped, each.trainer.updates, each.batches) for each in shards.learners] == [
        (True, 0, 3)
    ] * 2


def test_a_hook_is_not_called_again_for_a_step_that_the_others_left_unfinished():
    shards, called = Shards(*CASES["sac"], native=True), []
    first, second = shards.learners
    first.trainer.listener = SimpleNamespace(before_update=called.append, after_update=called.append)
    whole = shards.draw()
    whole |= dict.fromkeys(("noise", "next_noise"), np.zeros_like(whole["action"]))
    second._all_reduce.connection.close()
    with pytest.raises(GroupBrokenError):
        first.trainer.step(whole, slice(16), 0.01)
    first._all_reduce.connection = None
    del whole[SHARD]
    first.trainer.step(whole, slice(16), 0.01)
    assert called == [1, 1]


class OwnRows(DQN):
    """Steps on rows in an order of its own, which it takes from the batch or else puts together itself."""

    keeps = True

    def update(self, trainer, batch):
        order = trainer.rng.permutation(len(batch.host["action"]))
        names = [name for name in batch.host if self.keeps or name != SHARD]
        trainer.step(trainer.put({name: batch.host[name][order] for name in names}), slice(0, 20), 0.01)
        trainer.step(batch.data, order[:7], 0.01)
        yield


def test_a_users_own_choice_of_rows_gives_the_same_update_or_else_a_clear_error(monkeypatch):
    shards = Shards({"algorithm": OwnRows, "batch_size": 16}, [10, 6], 1, native=False)
    whole = shards.draw()
    whole["weight"] = weights_of_one_table(shards, whole)
    del whole[SHARD]
    algorithm = shards.policy.algorithm()
    alone = algorithm.trainer(shards.policy.training, Seeds(0))
    list(algorithm.learn(alone, context.Batch(whole, alone.put(whole), 0)))
    shards.train()
    assert_same_state(shards.learners[1].trainer, alone)
    monkeypatch.setattr(OwnRows, "keeps", False)
    with pytest.raises(ConfigError, match="a step must know which host has each row"):
        shards.train()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_sent_during_the_backward_pass_add_up_whoever_has_them(monkeypatch, reentrant):
    monkeypatch.setattr(gradient_sum, "_BUCKET_BYTES", 1)
    torch.manual_seed(0)
    first = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
    inputs, connections = torch.randn(3, 5, 3, requires_grad=True), connect(3)
    models = [nn.ModuleList(nn.Linear(3, 3) for _ in range(4)) for _ in range(3)]

    def loss(layers, rank):
        """No rank uses the first layer, only rank 1 uses the second, and the last is used twice."""
        hidden = layers[2](layers[1](inputs[rank]) if rank == 1 else inputs[rank])
        hidden = checkpoint(layers[3], hidden, use_reentrant=True) if reentrant else layers[3](hidden)
        return layers[3](hidden).square().sum()

    def backward(rank):
        models[rank].load_state_dict(first.state_dict())
        own = loss(models[rank], rank) if rank < 2 else None
        gradient_sum.GradientSum(list(models[rank].parameters()))(connections[rank], own, [])

    together(backward, 3)
    (loss(first, 0) + loss(first, 1)).backward()
    for model in models:
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in first.parameters()])
        assert all(torch.equal(a.grad, b.grad) for a, b in zip(model[1:].parameters(), models[0][1:].parameters(), strict=True))  # fmt: skip


@pytest.mark.parametrize("length", [5, 600_000])
def test_a_sum_has_the_same_bits_everywhere(length):
    values, connections = np.random.default_rng(0).standard_normal((3, length), np.float32), connect(3)
    expected = values.sum(0)
    together(lambda rank: connections[rank].add_up(values[rank]), 3)
    np.testing.assert_allclose(values[0], expected, atol=1e-5)
    assert values[0].tobytes() == values[1].tobytes() == values[2].tobytes()


@pytest.mark.parametrize(
    ("closes", "cause"), [(True, "closed|Read error|write"), (False, "^Timed out waiting")]
)
def test_a_learner_does_not_wait_for_ever_for_one_that_has_gone_or_hangs(closes, cause):
    ours, theirs = connect(2, seconds=30 if closes else 1)
    if closes:
        theirs.close()
    with pytest.raises(GroupBrokenError, match=cause):
        ours.add_up(np.zeros(3))


def test_every_minibatch_has_an_even_part_of_each_shards_steps():
    shards = np.repeat([0, 1, 2], [60, 30, 10])
    order = dealt(np.random.default_rng(0).permutation(100), shards, 20)
    assert sorted(order) == list(range(100)) and order[:12].tolist() != sorted(order[:12])
    assert shards[order].reshape(5, 20).tolist() == [[0] * 12 + [1] * 6 + [2] * 2] * 5
