"""Seeded random graphs of operations, views and writes in place, against eager PyTorch.

They are for what no one operation shows: a fault in simplifying, or in reusing memory.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from tests.core.programs.compare import assert_native_equals_eager, normal

pytestmark = pytest.mark.usefixtures("one_thread")
GRAPHS = int(os.environ.get("RANDOM_GRAPHS", 60))
SIZES = [1, 2, 3, 5, 8, 16, 17, 33, 70]


def like(x, y):
    """`y` cut or repeated to a shape that broadcasts with `x`."""
    for axis in range(2):
        if y.shape[axis] not in (1, x.shape[axis]):
            y = y.narrow(axis, 0, x.shape[axis]) if y.shape[axis] > x.shape[axis] else y.narrow(axis, 0, 1)
    return y


def product(x, y, rng):
    inner = min(x.shape[1], y.shape[0])
    result = x[:, :inner] @ y[:inner]
    result = result + like(result, rng.choice([x, y])) if rng.random() < 0.5 else result
    return (result.relu() if rng.random() < 0.5 else result) / inner**0.5


def overwritten(x, y, rng):
    """Writes to a part of a copy, between two reads of it."""
    z = x.clone()
    before = z + 1
    part = z[:, rng.randrange(z.shape[1]) :] if rng.random() < 0.7 else z
    rng.choice([part.add_, part.copy_, part.sub_])(like(part, y))
    return z + before * (z + 1).tanh()


def rewritten(x, y, rng):
    """Changes the source of a copy, and of a product, afterwards."""
    z = x.detach() * 1
    copy, square = z.clone(), z @ z.t()
    z.mul_(0.5)
    return (square + 1).relu().mean(1, keepdim=True).tanh() + copy - z + x


def indexed(x, y, rng):
    index = torch.tensor([rng.randrange(len(x)) for _ in range(rng.choice(SIZES))])
    return x[index] if rng.random() < 0.5 else x.gather(0, index[:, None].expand(-1, x.shape[1]))


STEPS = [
    *[product] * 4,
    *(overwritten, overwritten, rewritten, indexed),
    lambda x, y, rng: x + like(x, y),
    lambda x, y, rng: x * like(x, y).tanh(),
    lambda x, y, rng: x / (1 + like(x, y).square()),
    lambda x, y, rng: torch.where(torch.arange(x.shape[1]) % 3 == 0, x, like(x, y)),
    lambda x, y, rng: rng.choice(
        [torch.tanh, torch.sigmoid, F.gelu, F.softplus, F.elu, torch.sin, torch.clone]
    )(x),
    lambda x, y, rng: x.t(),
    lambda x, y, rng: x.t().contiguous(),
    lambda x, y, rng: x.reshape(x.shape[1], -1),
    lambda x, y, rng: x[rng.randrange(len(x)) :: rng.choice([1, 2])],
    lambda x, y, rng: x[:, :1].expand(-1, rng.choice(SIZES)),
    lambda x, y, rng: x.mean(rng.randrange(2), keepdim=True),
    lambda x, y, rng: x.softmax(rng.randrange(2)),
    lambda x, y, rng: x.logsumexp(1, keepdim=True) - x,
    lambda x, y, rng: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda x, y, rng: torch.cat([x, like(x, y).expand_as(x)], rng.randrange(2))[:80, :80],
    lambda x, y, rng: x.double().cumsum(0).float() / len(x),
    lambda x, y, rng: F.dropout(x, 0.3),
]


def random_graph(seed):
    """Returns a function of tensors, and what makes its inputs."""

    def graph(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(25):
            step, x, y, state = rng.choice(STEPS), rng.choice(values[-5:]), rng.choice(values), rng.getstate()
            values.append(step(x, y, rng))
            if rng.random() < 0.15:  # The same again, which need be computed only once.
                rng.setstate(state)
                values.append(step(x, y, rng))
        return values[-3:] + rng.sample(values, 2)

    rng = random.Random(-seed)
    return graph, [normal(rng.choice(SIZES), rng.choice(SIZES)) for _ in range(3)]


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(seed):
    graph, inputs = random_graph(seed)
    assert_native_equals_eager(graph, *inputs, seed=seed, threads=1 + seed % 2, tolerance=1e-4, nudged=True)
