"""Algorithms that write down every step that reaches the learner, and the checks of what they wrote."""

import collections
import hashlib
import os
import time
from pathlib import Path

import numpy as np

from repertory.core.algorithms.dqn import DQN, DQNSettings
from repertory.core.algorithms.ppo import PPO, PPOSettings
from repertory.core.backends.all_reduce import SHARD
from repertory.native import STEP, TERMINATED
from tests.support.envs import EPISODE, HISTORY, LENGTH, TERMINATES, TIME, require_whole_stacks

ROW = np.dtype(
    [("observation", "f8", 5), ("next", "f8", 5), ("action", "i8"), ("reward", "f8"), ("discount", "f8"), ("drift", "f8")]
)  # fmt: skip


def _write(log, trainer, host, steps, *columns):
    """A shard writes its own rows, and beside them a digest of the whole batch and of its state."""
    rows = np.zeros(len(columns[0]), ROW)
    for name, column in zip(ROW.names, columns, strict=False):
        rows[name] = np.pad(column, [(0, 0), (0, 5 - column.shape[1])]) if column.ndim == 2 else column
    if SHARD in host:
        rows = rows[host[SHARD][steps] == trainer._all_reduce.shard]
        state = b"".join(
            each.tobytes() for name, each in sorted(trainer.state().items()) if "random" not in name
        )
        digests = [hashlib.sha256(each).hexdigest()[:16] for each in (host["reward"].tobytes(), state)]
        with Path(f"{log}-states").open("a") as file:
            print(trainer.updates, *digests, file=file)
    with Path(f"{log}.{os.getpid()}").open("ab") as file:
        file.write(rows.tobytes())


class AuditedDQN(DQN):
    class Settings(DQNSettings):
        log: str

    def update(self, trainer, batch):
        names = ("observation", "next_observation", "action", "reward", "discount")
        _write(self.settings.log, trainer, batch.host, slice(None), *(batch.host[name] for name in names))
        yield from super().update(trainer, batch)


def _logits(weights, features):
    """The default policy's, in NumPy."""
    layers = [
        name.removesuffix("weight")
        for name in weights
        if name.startswith("heads.policy") and "weight" in name
    ]
    for layer in layers:
        logits = features @ weights[f"{layer}weight"].T + weights[f"{layer}bias"]
        features = np.tanh(logits)
    return logits


class AuditedPPO(PPO):
    class Settings(PPOSettings):
        log: str

    def update(self, trainer, batch):
        host, steps = batch.host, np.flatnonzero(batch.host["mark"] == STEP)
        assert len(steps) == self.settings.rollout_steps
        logits, action = _logits(trainer.weights().arrays, host["observation"][steps]), host["action"][steps]
        log_prob = logits[np.arange(len(steps)), action] - np.logaddexp.reduce(logits, 1)
        discount = self.settings.gamma * (host["mark"][steps + 1] != TERMINATED)
        seen, ahead = host["observation"][steps], host["observation"][steps + 1]
        _write(
            self.settings.log,
            trainer,
            host,
            steps,
            seen,
            ahead,
            action,
            host["reward"][steps],
            discount,
            log_prob - host["log_prob"][steps],
        )
        yield from super().update(trainer, batch)


class FilmDQN(DQN):
    def update(self, trainer, batch):
        for name in ("observation", "next_observation"):
            require_whole_stacks(batch.host[name])
        yield from super().update(trainer, batch)


class SlowDQN(DQN):
    """Once it has trained a little, spends `seconds` inside one update, either computing or asleep."""

    class Settings(DQNSettings):
        seconds: float
        asleep: bool
        once: str

    def update(self, trainer, batch):
        if trainer.updates > 10 and not Path(self.settings.once).exists():
            Path(self.settings.once).touch()
            deadline = time.monotonic() + self.settings.seconds
            while time.monotonic() < deadline:
                if self.settings.asleep:
                    time.sleep(self.settings.seconds)
        yield from super().update(trainer, batch)


def read(log):
    """A learner that was killed may have left half a row."""
    files = (path.read_bytes() for path in sorted(Path(log).parent.glob(f"{Path(log).name}.*")))
    return np.concatenate(
        [np.zeros(0, ROW), *(np.frombuffer(raw, ROW, len(raw) // ROW.itemsize) for raw in files)]
    )


def check_states(log, shards=2):
    """All shards began each batch in the same state, to the bit. Returns how many had at least `shards`."""
    states = collections.defaultdict(list)
    for line in Path(f"{log}-states").read_text().splitlines():
        updates, batch, state = line.split()
        states[updates, batch].append(state)
    assert all(len(set(found)) == 1 for found in states.values()), "the shards' states differ"
    return sum(len(found) >= shards for found in states.values())


def check(rows, n_step=1, gamma=0.99, *, faults=False, once=False):
    """Every row is what `Trace` did. Only `faults` may shorten a window."""
    before, after = rows["observation"].T, rows["next"].T
    for same in (EPISODE, LENGTH, TERMINATES):
        np.testing.assert_array_equal(after[same], before[same], "a transition spans two episodes")
    taken, due = (after[TIME] - before[TIME]).astype(int), np.minimum(n_step, before[LENGTH] - before[TIME])
    assert ((taken >= 1) & (taken <= due) if faults else taken == due).all(), "a window has the wrong length"
    reward = sum((k < taken) * gamma**k * (before[TIME] + k + 1 + before[EPISODE]) for k in range(n_step))
    np.testing.assert_allclose(rows["reward"], reward, 1e-5)
    terminated = (after[TIME] == after[LENGTH]) & (after[TERMINATES] == 1)
    np.testing.assert_allclose(rows["discount"], np.where(terminated, 0, gamma**taken), 1e-5)
    np.testing.assert_array_equal(after[HISTORY].astype(int) >> (taken - 1) & 1, rows["action"])
    if once:
        assert len(np.unique(before[[EPISODE, TIME]], axis=1).T) == len(rows), "a step was used twice"
