"""The benchmarks' commands work. No speed is asserted."""

import json
import subprocess
import sys

import pytest

import repertory
from bench import ours
from bench.scored import TRAININGS
from tests.support.launch import ROOT


def bench(module, *arguments):
    command = [sys.executable, "-m", f"bench.{module}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("workload", sorted(ours.RATES.keys() - {"minatar", "wide", "pong"}))
def test_a_workload_trains_on_the_native_path(workload, tmp_path):
    config, overrides = ours.RATES[workload]
    settings = {"run_dir": tmp_path, "learner.native": True, "cluster.mode": "serial", "stop.updates": 2}
    assert repertory.train(config, overrides | settings, quiet=True).updates >= 2


@pytest.mark.parametrize("workload", TRAININGS)
def test_a_scored_workload_trains_on_the_native_path(workload, tmp_path):
    training = TRAININGS[workload]
    settings = {"run_dir": tmp_path, "learner.native": True, "cluster.mode": "serial", "stop.updates": 2}
    assert repertory.train(training.config, training.settings(0) | settings, quiet=True).updates >= 2


def test_the_kernel_workloads_have_their_stated_sizes():
    assert ours.replay_cycle(1024)().shape == (256,) and ours.gae_call()().shape == (8192 + 64,)


def test_the_inference_benchmark_sweeps_one_flag_in_either_spelling(tmp_path):
    path = tmp_path / "report.json"
    done = bench(
        "inference",
        "--world_size",
        4,
        "--state-size",
        "3-4-3",
        "--batch",
        "yes,false",
        "--output_file_path",
        path,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(path.read_text())
    assert (report["x_axis_name"], report["world_size"], report["state_size"]) == ("batch", 4, "3-4-3")
    assert [run.pop("batch") for run in report["benchmark_results"]] == [
        True,
        False,
    ] and "batch" not in report
    for run in report["benchmark_results"]:
        assert list(run) == [
            "agent latency (seconds)",
            "agent throughput",
            "observer latency (seconds)",
            "observer throughput",
        ]
        assert all(0 < row["p50"] <= row["p75"] <= row["p90"] <= row["p95"] for row in run.values())
    assert "observer throughput" in done.stdout and path.with_suffix(".png").read_bytes().startswith(
        b"\x89PNG"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--nlayers", "1,2", "--batch", "y,n"], "only one flag"), (["--world-size", "2"], "3 or more")],
)
def test_the_inference_benchmark_refuses_bad_flags(arguments, message):
    done = bench("inference", *arguments)
    assert done.returncode == 2 and message in done.stderr
