"""A simulator that drives its own loop: a SimPy workshop asks for each decision, and is then served.

Jobs arrive at random, and each must be sent at once to one of three machines: a fast one and two slow
ones. The cost is the time that jobs spend in the shop. Nothing here has a `step` method. The process that
routes the jobs simply asks for an action, first of a run with `env.external`, and then of `repertory serve`.

    pip install ".[serve]" simpy
    python examples/simpy_workshop.py
"""

import contextlib
import itertools
import random
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable

import simpy
from simpy.events import ProcessGenerator

import repertory
from repertory.client import Client, RunEnded

RATES = (1.0, 0.12, 0.12)  # the jobs that each machine finishes in a minute
ARRIVALS = 0.7  # in a minute
JOBS = 200  # in a shift

CONFIG = {
    "env": {
        "external": {
            "listen": "127.0.0.1:0",  # a free port, which the run writes to its file `url`
            "observation_space": {"type": "Box", "shape": [3]},
            "action_space": {"type": "Discrete", "n": 3},
        }
    },
    "policy": {"algorithm": "ppo", "gamma": 0.9, "lr": 3e-3, "rollout_steps": 1024},
    "evaluator": {"episodes": 2, "every_steps": None},  # only the last weights are scored
    "stop": {"env_steps": 8192},
}

Decide = Callable[[list[float], float], int]  # from the queues, and the reward for the last decision


def shift(decide: Decide, seed: int) -> float:
    """Simulates one shift, and returns the mean minutes that a job took."""
    clock, rng = simpy.Environment(), random.Random(seed)
    machines = [simpy.Resource(clock) for _ in RATES]
    minutes = []

    def queues() -> list[float]:
        return [(machine.count + len(machine.queue)) / 4 for machine in machines]

    def job(machine: int, work: float) -> ProcessGenerator:
        arrived = clock.now
        with machines[machine].request() as turn:
            yield turn
            yield clock.timeout(work / RATES[machine])
        minutes.append(clock.now - arrived)

    def router() -> ProcessGenerator:
        reward = 0.0
        for _ in range(JOBS):
            machine = decide(queues(), reward)
            reward = -(4 * queues()[machine] + 1) / RATES[machine]  # the minutes that this job can expect
            clock.process(job(machine, work=rng.expovariate(1)))
            yield clock.timeout(rng.expovariate(ARRIVALS))

    clock.process(router())
    clock.run()
    return statistics.fmean(minutes)


def train_by_shifts(url: str) -> None:
    """Simulates shifts for a run, each as one episode, until the run has ended."""
    client = Client(url)
    with contextlib.suppress(RunEnded):
        for seed in itertools.count(1000):
            with client.start() as episode:  # Leaving the block ends it, as cut short by the clock.
                shift(episode.act, seed)


def mean_minutes(decide: Decide) -> float:
    return statistics.fmean(shift(decide, seed) for seed in range(5))


def main() -> None:
    with repertory.Run(CONFIG) as run:
        url = (run.run_dir / "url").read_text()
        threading.Thread(target=train_by_shifts, args=(url,), daemon=True).start()
        run.train()

    command = [sys.executable, "-m", "repertory", "serve", str(run.run_dir), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        client = Client(server.stdout.readline().split()[-1])
        learned = mean_minutes(lambda queues, _: client.act(queues))
        server.terminate()

    shortest = mean_minutes(lambda queues, _: queues.index(min(queues)))
    print(f"A job takes {learned:.1f} minutes under the policy, and {shortest:.1f} at the shortest queue.")
    assert learned < shortest


if __name__ == "__main__":
    main()
