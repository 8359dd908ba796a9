"""Runs the batch script on three shards under a real Slurm, up to its time limit, and then requeues it."""

import contextlib
import tempfile
from pathlib import Path

from repertory.actors.run_directory.directory import RunDirectory
from tests.support.launch import ROOT
from tests.support.network import Network
from tests.support.slurm import Slurm

_CONFIG = "env: {id: CartPole-v1}\npolicy: {algorithm: ppo}\ncollector: {count: 1}\n"


def main() -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        network = stack.enter_context(contextlib.closing(Network()))
        slurm = stack.enter_context(contextlib.closing(Slurm(network, nodes=3)))
        Path("run.yaml").write_text(_CONFIG)
        run = RunDirectory("run")
        job = slurm.submit("--time=4", ROOT / "configs/slurm/train.sbatch", "--learner", "run.yaml", "run")
        assert slurm.wait(job, 240) == 143 and run.read_status()["updates"]
        steps = run.read_status()["env_steps"]
        slurm.run("scontrol", "requeue", job)
        slurm.until(job, lambda: slurm.output(job).count("training on 3 of 3 hosts") == 2, 300)
        slurm.until(job, lambda: run.read_status()["env_steps"] > steps)
        slurm.run("scancel", "--batch", "--signal=TERM", job)
        assert slurm.wait(job) == 143 and f"resuming at {steps:,} env steps" in slurm.output(job)
        print(slurm.output(job))


if __name__ == "__main__":
    main()
