"""The workloads, who runs them, and one side-by-side measurement."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.peers import install
from bench.timing import Scored

ROOT = Path(__file__).parents[1]


class Contender(NamedTuple):
    name: str
    environment: str | None  # a peer's, or None for this one
    module: str
    workload: str

    @property
    def ours(self) -> bool:
        return self.name.startswith("Repertory")

    @property
    def available(self) -> bool:
        return self.environment is None or install.installed(self.environment)

    def run(self, seed: int) -> Scored:
        python = install.python(self.environment) if self.environment else sys.executable
        offline = [ROOT / "bench/peers/offline"] if self.environment == "rllib" else []
        command = list(map(str, [*offline, python, "-m", f"bench.{self.module}", self.workload, seed]))
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
        answers = [line for line in done.stdout.splitlines() if line.startswith('{"value"')]
        if not answers:
            raise RuntimeError(f"{self.name} failed:\n{done.stderr[-3000:]}")
        return Scored(**json.loads(answers[-1]))


@dataclass(frozen=True)
class Workload:
    name: str
    work: str
    unit: str
    required: float  # times the fastest peer, or PyTorch if there is none
    others: tuple[Contender, ...]
    module: str = "ours"

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (Contender("Repertory", None, self.module, self.name), *self.others)

    def advantage(self, ours: list[Scored], theirs: list[Scored]) -> float:
        """The median over turns of how many times faster we were."""
        ratios = [a.value / b.value for a, b in zip(ours, theirs, strict=True)]
        return statistics.median(ratio if self.unit.endswith("/s") else 1 / ratio for ratio in ratios)


def in_turn(contenders: list[Contender], turns: int) -> dict[str, list[Scored]]:
    """One at a time and interleaved, so that a noisy stretch falls on all of them."""
    results: dict[str, list[Scored]] = {contender.name: [] for contender in contenders}
    for turn in range(turns):
        for contender in contenders:
            results[contender.name].append(result := contender.run(seed=turn))
            score = "" if result.score is None else f", scoring {result.score:.3g}"
            print(f"{contender.workload}: {contender.name} {result.value:,.1f}{score}", flush=True)
    return results


def _baselines(workload: str) -> tuple[Contender, Contender]:
    return (
        Contender("Stable-Baselines3", "sb3", "peers.baselines", workload),
        Contender("SBX", "sbx", "peers.baselines", workload),
    )


def _eager(workload: str) -> Contender:
    return Contender("Repertory, native off", None, "ours", f"{workload}-torch")


def _default_network(workload: str) -> Contender:
    return Contender("Repertory, default network", None, "ours", workload)


def _rltools(workload: str) -> Contender:
    return Contender("RLtools", "rltools", "peers.rltools_runs", workload)


def _fastapi(workload: str) -> tuple[Contender, Contender]:
    return (
        Contender("FastAPI and PyTorch", "fastapi", "peers.fastapi_server", workload),
        Contender("the same, async", "fastapi", "peers.fastapi_server", f"{workload}-async"),
    )


def _first_release(workload: str) -> Contender:
    return Contender("First release", "first", "peers.first_release", workload)


_ALL = (
    Workload(
        "replay",
        "2^20 items of 8 floats: sample 256 by priority, with rows and weights, then update them",
        "µs",
        8,
        (
            Contender("Tianshou", "tianshou", "peers.buffers", "replay"),
            Contender("cpprb", "tianshou", "peers.buffers", "replay-cpprb"),
        ),
    ),
    Workload(
        "returns",
        "GAE over 8,192 steps",
        "µs",
        1.5,
        (Contender("Tianshou", "tianshou", "peers.buffers", "returns"),),
    ),
    Workload(
        "inference",
        "`python -m bench.inference` with its defaults: 8 observers, batched; one observer's rate at p50",
        "requests/s",
        7,
        (
            _eager("inference"),
            Contender("torch RPC", None, "ours", "inference-rpc"),
        ),
    ),
    Workload(
        "ppo",
        "CartPole-v1, 16 environments x 128 steps, 4 epochs, batch 256, separate 64x64 tanh networks",
        "env steps/s",
        4,
        (
            _eager("ppo"),
            *_baselines("ppo"),
            Contender("Sample Factory", "sf", "peers.factory", "ppo"),
            Contender("RLlib", "rllib", "peers.rllib", "ppo"),
        ),
    ),
    Workload(
        "dqn",
        "CartPole-v1, 8 environments, 64x64 ReLU, batch 64, an update every 4 steps, 3-step returns."
        " Repertory and Tianshou do double Q-learning with priorities; the others do neither",
        "env steps/s",
        6,
        (
            _eager("dqn"),
            *_baselines("dqn"),
            Contender("Tianshou", "tianshou", "peers.tianshou_dqn", "dqn"),
        ),
    ),
    Workload(
        "dqn-own",
        "`dqn` with a user's 64x64 module that has a LayerNorm after each layer. SBX has its plain network",
        "env steps/s",
        2.5,
        (_eager("dqn-own"), _default_network("dqn"), _baselines("dqn")[1]),
    ),
    Workload(
        "dqn-loss",
        "`dqn` with a subclass that also learns to predict the reward",
        "env steps/s",
        8,
        (_eager("dqn-loss"),),
    ),
    Workload(
        "ppo-own",
        "`ppo` with the module of `dqn-own` for the policy and for the critic",
        "env steps/s",
        3.5,
        (_eager("ppo-own"), _default_network("ppo")),
    ),
    Workload(
        "ppo-gru",
        "`ppo` with a GRU of 64 units, in sequences of 16 steps. sb3-contrib has an LSTM of that size",
        "env steps/s",
        1,
        (_eager("ppo-gru"), Contender("sb3-contrib", "sb3", "peers.baselines", "ppo-gru")),
    ),
    Workload(
        "attention",
        "`ppo` on the last 8 observations as tokens, through one `TransformerEncoderLayer` of width 32,"
        " with 4 heads and 64 hidden units",
        "env steps/s",
        2.5,
        (_eager("attention"),),
    ),
    Workload(
        "minatar",
        "`dqn-minatar.yaml`, which has one small convolution",
        "env steps/s",
        2,
        (_eager("minatar"),),
    ),
    Workload(
        "wide",
        "`dqn` with 1024x1024 and batch 256, an update every 16 steps",
        "env steps/s",
        1,
        (_eager("wide"),),
    ),
    Workload(
        "start",
        "`dqn-own` with nothing cached, from the command's start to the first update",
        "s",
        1,
        (_eager("start"),),
    ),
    Workload(
        "solve",
        "`ppo` with lr 1e-3, from the command's start until 10 greedy episodes average 475; a seed each turn",
        "s",
        2,
        _baselines("solve")[:1],
    ),
    Workload(
        "sac",
        "Pendulum-v1, 256x256, batch 256, one update for each step",
        "env steps/s",
        1.3,
        (*_baselines("sac"), _rltools("sac")),
    ),
    Workload(
        "sac-small",
        "Pendulum-v1, 64x64, batch 100, one update for each step",
        "env steps/s",
        1.5,
        (_rltools("sac-small"),),
    ),
    Workload(
        "td3",
        "Pendulum-v1, 400x300, batch 256, one update for each step",
        "env steps/s",
        2,
        _baselines("td3")[:1],
    ),
    Workload(
        "iql",
        "100,000 recorded steps of Pendulum-v1, 256x256, batch 256",
        "updates/s",
        2,
        (Contender("d3rlpy", "d3rlpy", "peers.d3rlpy_iql", "iql"),),
    ),
    Workload(
        "pong",
        "PPO on Pong, 84x84x4, the Nature CNN, 8 environments x 128 steps, 4 epochs, batch 256",
        "env steps/s",
        1.3,
        (_eager("pong"), _baselines("pong")[0]),
    ),
    Workload(
        "crowd",
        "PPO, one 64x64 policy for a dict environment of 50 agents (17 observations, 3 actions),"
        " 8,000 agent steps a round, 4 epochs, batch 500",
        "agent steps/s",
        10,
        (Contender("RLlib", "rllib", "peers.rllib", "crowd"),),
    ),
    Workload(
        "serve",
        "a 64x64 policy for CartPole over HTTP and JSON on loopback, with 64 clients that each wait for their"
        " answer. The peer runs under Uvicorn with uvloop and httptools, with a plain or an `async` handler",
        "requests/s",
        2,
        _fastapi("serve"),
        module="serve",
    ),
    Workload(
        "serve-latency",
        "`serve` with one client; the 99th percentile",
        "µs",
        1,
        _fastapi("serve-latency"),
        "serve",
    ),
    Workload(
        "pendulum",
        "PPO on Gymnasium's Pendulum-v1, 4 environments x 1,024 steps, 2 epochs, batch 256, separate 64x64"
        " ReLU networks, for 100 rounds",
        "env steps/s",
        1.6,
        (_rltools("pendulum"),),
    ),
    Workload(
        "pendulum-compiled",
        "`pendulum` for 500 rounds, each side with its own compiled environment",
        "env steps/s",
        1.3,
        (
            _rltools("pendulum-compiled"),
            _rltools("pendulum-compiled-threads")._replace(name="RLtools, two threads"),
        ),
    ),
    Workload(
        "ppo-batched",
        "`ppo` on 512 CartPoles x 16 steps, for 250 rounds. Repertory's are compiled, Rejax has gymnax's, and"
        " the first release has Gymnasium's vector version",
        "env steps/s",
        1.8,
        (
            Contender("Repertory, Gymnasium's vector", None, "ours", "ppo-batched-gymnasium"),
            _first_release("ppo-batched-gymnasium"),
            Contender("Rejax", "rejax", "peers.rejax_ppo", "ppo-batched"),
        ),
    ),
    Workload(
        "berth",
        "`berth.yaml` with 200 vessels, for 8,000 env steps. The first release has only the Python planner."
        " The score is the share of cost saved",
        "agent steps/s",
        2,
        (_first_release("berth"),),
    ),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
