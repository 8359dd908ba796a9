"""What `cluster.mode: ray` decides before it needs a cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import repertory
from repertory.actors.on_ray.code_bundle import CodeBundle
from repertory.actors.on_ray.resources import Demand, Resources
from repertory.core.config.load import load_config
from repertory.core.errors import ConfigError
from tests.support.launch import ROOT


def config(settings):
    return load_config("cluster.yaml", {"cluster.mode": "ray"} | settings).config


def python(script):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )


def test_by_default_each_collector_and_the_learner_get_a_cpu():
    demand = Demand.of(config({"cluster.ray": {"groups": 4, "collectors": 6}, "learner.device": "cuda"}))
    assert demand == Demand(head=Resources(3, 1), group=Resources(6, 0), groups=4)


@pytest.mark.parametrize(
    ("node", "need", "beside", "room"),
    [
        ((8, 0), (3, 0), (0, 0), 2),
        ((8, 0), (3, 0), (3, 0), 1),
        ((0.3, 0), (0.1, 0), (0, 0), 3),
        ((8, 0), (1, 0.1), (0, 0), 0),
        ((8, 2), (1, 0.4), (0, 0), 4),  # the two fifths left over are on different GPUs
        ((8, 2), (1, 0.4), (1, 0.5), 3),
        ((8, 4), (1, 2), (1, 0.5), 1),
    ],
)
def test_room_on_a_node(node, need, beside, room):
    assert Resources(*node).room_for(Resources(*need), Resources(*beside)) == room


def test_the_head_keeps_off_a_node_that_the_groups_need():
    nodes = {"small": Resources(2, 0), "large": Resources(4, 1)}
    assert Demand(Resources(2, 0), Resources(4, 0), 1).head_nodes(nodes, growing=False) == ["small"]
    with pytest.raises(ConfigError, match=r"room for 1 group\(s\) with 4 CPU\(s\), not 2"):
        Demand(Resources(2, 0), Resources(4, 0), 2).head_nodes(nodes, growing=False)
    assert Demand(Resources(2, 0), Resources(4, 0), 2).head_nodes(nodes, growing=True) == ["small", "large"]
    with pytest.raises(ConfigError, match=r"the head needs 1 CPU\(s\) and 2 GPU\(s\) on one node"):
        Demand(Resources(1, 2), Resources(1, 0), 1).head_nodes(nodes, growing=True)


def test_each_shard_needs_what_the_head_does():
    demand = Demand.of(config({"learner.hosts": 3, "collector.count": 3}))
    assert demand == Demand(head=Resources(4, 0), group=Resources(2, 0), groups=1, shards=2)
    assert demand.head_nodes({"a": Resources(8, 0), "b": Resources(6, 0)}, growing=False) == ["a", "b"]
    with pytest.raises(ConfigError, match=r"no room for a head and 2 shard\(s\) with 4 CPU\(s\) each"):
        demand.head_nodes({"a": Resources(7, 0), "b": Resources(7, 0)}, growing=False)
    with pytest.raises(ConfigError, match=r"room for 0 group\(s\)"):
        demand.head_nodes({"a": Resources(8, 0), "b": Resources(5, 0)}, growing=False)


def test_a_code_bundle_has_modules_and_data_but_no_runs_environments_or_hidden_files(tmp_path):
    kept = {"mine.py", "maps/a.txt", "bin/simulator"}
    for name in (*kept, ".env", ".git/HEAD", "venv/pyvenv.cfg", "runs/a/run.lock", "runs/a/cluster.key"):
        (file := Path("project", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    Path("project/bin/simulator").chmod(0o755)
    Path("project/maps/circle").symlink_to("..")
    (copy,) = map(Path, CodeBundle.of(config({"import_paths": ["project"]})).unpack(tmp_path / "node"))
    assert {file.read_text() for file in copy.rglob("*") if file.is_file()} == kept
    assert os.access(copy / "bin/simulator", os.X_OK) and sys.path[0] == str(copy)
    with Path("project/video.raw").open("wb") as video:
        video.truncate(101 << 20)
    with pytest.raises(ConfigError, match="too much to ship .*video.raw"):
        CodeBundle.of(config({"import_paths": ["project"]}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cluster.ray.gpus": 1.5}, "a fraction of one GPU, or a whole number"),
        ({"cluster.max_attached": 1}, "cluster.ray has 2 collectors"),
        ({"learner.device": "cuda", "cluster.ray.head_gpus": 0}, "head_gpus is 0"),
        ({"env.factory": lambda: None}, "which Ray's nodes cannot import"),
    ],
)
def test_a_config_that_could_not_work_is_refused_before_ray_is_asked(settings, message, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "none")  # should one get through, it is not to join a real cluster
    with pytest.raises(ConfigError, match=message):
        repertory.train("cluster.yaml", {"cluster.mode": "ray"} | settings)


def test_other_modes_do_not_import_ray_and_a_missing_one_is_named():
    done = python(
        "import sys; from repertory.actors.commands.launch import main\n"
        "assert main(['cluster.yaml', '--check']) == 0 and 'ray' not in sys.modules\n"
        "sys.modules['ray'] = None\n"
        "sys.exit(main(['cluster.yaml', 'cluster.mode=ray']))"
    )
    assert done.returncode == 2 and 'pip install ".[ray]"' in done.stderr
