"""Makes up the data that an algorithm is rehearsed on."""

import numpy as np

from repertory.core.algorithms.acting import MASK, NOISE
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Explorer
from repertory.core.data import columns, fragments
from repertory.core.data.columns import Columns, Fields
from repertory.core.data.policy_spaces import ACTING
from repertory.core.data.spaces import MASK as MASK_KEY
from repertory.core.replay.interface import BatchSpec
from repertory.core.replay.store import Store, live_rows, no_tails
from repertory.native import STEP, TERMINATED, TRUNCATED

_EPISODE_STEPS = 7


def rows_of(
    algorithm: Algorithm, fields: Fields, rows: int, rng: np.random.Generator, *, blank: bool = False
) -> Columns:
    """Returns columns with random or `blank` observations, masks that allow all, and otherwise zeros."""
    made = columns.allocate(fields, rows)
    space = algorithm.spaces.observation
    blanks = space.blank(rows)
    for name, path, leaf in space.leaves():
        if name not in made or path[:1] == (MASK_KEY,):
            continue
        low, high = (bound.astype(np.float64) for bound in leaf.bounds)
        if blank:
            made[name][:] = blanks[name]
        elif leaf.dtype.startswith("float"):
            made[name][:] = np.clip(rng.standard_normal(made[name].shape, np.float32), low, high)
        else:
            made[name][:] = np.clip(low.clip(0) + rng.integers(0, 4, made[name].shape, np.uint8), low, high)
    masks = [leaf.name for leaf in space.leaves() if leaf.path[:1] == (MASK_KEY,)]
    for name in made.keys() & {MASK, ACTING, algorithm.mask, *masks}:
        made[name][:] = 1
    if any(name.startswith(NOISE) for name in made):
        for name, values in algorithm.draw_noise(Explorer.settled(rng), rows).items():
            made[NOISE + name][:] = values
    return made


def fragment(algorithm: Algorithm, step: Fields, steps: int, rng: np.random.Generator) -> Columns:
    """Returns a fragment of whole episodes that has at least so many steps."""
    episodes = -(-steps // _EPISODE_STEPS)
    rows = episodes * (_EPISODE_STEPS + 1)
    made = rows_of(algorithm, fragments.fragment_fields(step), rows, rng)
    layout = algorithm.actions
    outputs = rng.uniform(-1, 1, (rows * (algorithm.spaces.team or 1), layout.logits + layout.reals))
    made["action"][:] = layout.best(outputs).reshape(made["action"].shape)
    made["reward"][:] = rng.standard_normal(rows)
    if fragments.RUNNING_RETURN in made:
        made[fragments.RUNNING_RETURN][:] = made["reward"]
    marks = made["mark"].reshape(episodes, -1)
    marks[:] = STEP
    marks[:, -1] = rng.choice([TERMINATED, TRUNCATED], episodes)
    return made


def batch(
    algorithm: Algorithm, step: Fields, wants: BatchSpec, batches: int, rng: np.random.Generator
) -> Columns:
    """Returns so many batches, as replay would lay them out."""
    steps = batches * wants.steps
    episodes = fragment(algorithm, step, min(steps, 64) if wants.replayed else steps, rng)
    store = Store(step, len(episodes["mark"]) + wants.window + 1, wants.window)
    store.append(episodes, no_tails(1))
    live = live_rows(store.ring)
    drawn = rng.choice(live, steps) if wants.replayed else live[:steps]
    out = columns.allocate(wants.fields(step), wants.rows(batches))
    return columns.first(out, wants.fill(store, drawn, None, out))
