"""Whole runs on the serial driver, under seeded message orders and kills."""

import collections
import contextlib
import dataclasses
import itertools
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from repertory.actors.planning.live_config import LiveConfig
from repertory.actors.planning.planner import make_plan
from repertory.actors.planning.probe import probe
from repertory.actors.planning.shared_layout import SharedViews, regions
from repertory.actors.protocol.messages import MESSAGES
from repertory.actors.run_directory.directory import RunDirectory
from repertory.actors.runtime.messages import Codec
from repertory.actors.runtime.serial_driver import SerialDriver
from repertory.actors.runtime.system.arena import Arena
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.session.actor_factory import PlannedActorFactory
from repertory.actors.session.supervisor import RunSupervisor
from repertory.core.config.load import load_config
from tests.support import audit

SHARDS, RUNS = 4, int(os.environ.get("MESSAGE_ORDERS", "200")) // 4
BUDGET = 120


def draw_policy(pick, log):
    shared = {"model": {"hidden": [4]}, "log": log}
    if pick([True, False]):
        rounds = {"rollout_steps": pick([4, 12, 17]), "lag": pick([0, 0, 1, 3]), "batch_size": 4, "epochs": 1}
        return {"algorithm": audit.AuditedPPO, **shared, **rounds}
    ratio = pick([None, 0.4, 1, 2])
    replay = {
        "sampler": pick(["prioritized", "uniform", "fifo"]),
        "capacity": pick([400, 1000]),
        "warmup": pick([0, 20]),
        "samples_per_insert": ratio,
        "max_reuse": pick([2, 5] if ratio == 2 else [None, 1, 2]),
        "max_staleness": pick([None, 40] if ratio else [None, 0, 3]),
        "tolerance": pick(["auto", 50]),
    }
    return {
        "algorithm": audit.AuditedDQN,
        **shared,
        "batch_size": pick([2, 7]),
        "n_step": pick([1, 3]),
        "replay": replay,
    }


def draw_config(pick, folder):
    envs, inference = pick([1, 2]), pick(["learner", "collector"])
    agents = pick([{"all": "*"}, {"all": "*"}, {"fast": "fast_*", "slow": "slow"}])
    league = pick([None, None, None, "uniform"]) if len(agents) > 1 else None
    return {
        "import_paths": [],
        "env": {
            "factory": f"tests.support.envs:{'Trace' if len(agents) == 1 else 'Shifts'}",
            "sides": ["fast_*", "slow"] if league else None,
            "curriculum": pick([[], [{"until": {"env_steps": 30}}, {"until": {"env_steps": 31}}, {}]]),
        },
        "policy": {"algorithm": "dqn"},
        "policies": {
            name: draw_policy(pick, f"{folder}/{name}") | {"agents": names} for name, names in agents.items()
        },
        "collector": {
            "count": pick([1, 2, 3]),
            "envs": envs,
            "fragment": pick([1, 3, 8]),
            "inference": inference,
            "overlap": envs == 2 and inference == "learner" and pick([True, False]),
        },
        "evaluator": {"episodes": 1 if league else pick([0, 1]), "every_steps": 50},
        "league": {"opponents": league, "every_steps": 20, "pool": 2, "games": 2},
        "checkpoint": {
            "every_steps": pick([None, 40]),
            "every_seconds": None,
            "replay": pick([False, False, True]),
        },
        "stop": {"env_steps": BUDGET},
        "supervision": {"max_restarts": 1000},
    }


class Listener(list):
    announce = list.append

    def reported(self, name, report):
        pass

    def ranked(self, league):
        self.league = league

    def evaluated(self, result):
        pass

    written = evaluated

    def change(self, changes):
        self.live.publish(changes)


def simulate(seed, folder):
    """Returns the roles that it killed."""
    rng, directory = random.Random(seed), RunDirectory(folder)
    config = load_config(draw_config(rng.choice, folder)).config
    plan = dataclasses.replace(make_plan(config, probe(config), Machine(2, 2**40)), run_dir=folder)
    directory.checkpoints.path.mkdir()
    with contextlib.closing(Arena()) as arena:
        arena.reserve(regions(plan).size)
        driver, listener = (
            SerialDriver(PlannedActorFactory(plan, arena), Codec(MESSAGES), rng, wall=lambda: 0),
            Listener(),
        )
        listener.live = LiveConfig(plan, SharedViews(plan, arena))
        supervisor = RunSupervisor(driver.port, driver, plan, listener, lambda: False)
        steps, killed, kills = itertools.count(), [], rng.choice([0, 2, 6])

        def concluded():
            """A learner that dies after saying so cannot save, and rightly fails the run."""
            return any(b"Concluded" in frame for frames in driver.port.inbox.values() for frame in frames)

        def interfere():
            assert next(steps) < 200_000, "a livelock"
            due = supervisor.started and len(killed) < kills and rng.random() < 0.015
            if due and not (supervisor.stopping or concluded()):
                killed.append(rng.choice(plan.units).name)
                driver.kill(killed[-1], "Killed.")

        driver.run(supervisor, interfere)
        counters = SharedViews(plan, arena).counters()
    assert supervisor.status == "finished", supervisor.failure
    told = [text for text in listener if not ("learner" in killed and text.startswith("the learner goes"))]
    assert all(text.endswith(("Killed.", "starting.")) for text in told), listener
    # Steps logged for a replay that died are sent to its successor, on top of what that granted.
    spare = plan.collectors * plan.groups * plan.envs * plan.fragment if "replay" in killed else 0
    assert BUDGET <= counters.env_steps < BUDGET + plan.envs + spare
    for policy in plan.policies:
        rows, settings = audit.read(folder / policy.name), policy.table.settings
        restored = config.checkpoint.replay and "replay" in killed
        once = settings.max_reuse == 1 and not restored
        audit.check(rows, policy.table.wants.window, faults=bool(killed or config.env.curriculum), once=once)
        if getattr(policy.settings, "lag", None) == 0:
            assert np.abs(rows["drift"]).max(initial=0) < 1e-5, "a round was not collected by its own weights"
        if not killed and settings.samples_per_insert and not config.policies.keys() - {"all"}:
            assert len(rows) <= (counters.agent_steps - settings.warmup) * settings.samples_per_insert + 1e-6
    return [name.partition("-")[0] for name in killed]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_no_order_of_messages_and_kills_deadlocks_or_corrupts_a_step(shard, monkeypatch):
    # Swapping the global generators is costly at one tick a turn.
    monkeypatch.setattr("repertory.actors.acting.evaluator.IsolatedGenerators", contextlib.nullcontext)
    in_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None  # where fsync is free
    killed = collections.Counter()
    for seed in range(shard * RUNS, (shard + 1) * RUNS):
        folder = Path(tempfile.mkdtemp(dir=in_memory))
        try:
            killed.update(simulate(seed, folder))
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            shutil.rmtree(folder)
    assert killed.keys() == {"collector", "replay", "learner", "evaluator"}
