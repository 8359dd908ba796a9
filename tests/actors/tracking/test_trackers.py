"""The real clients of W&B, offline, and of MLflow, on a local store."""

import json
import signal
from pathlib import Path

import psutil
import pytest

import repertory
from tests.support.levels import CONFIG

pytest.importorskip("imageio_ffmpeg")
SETTINGS = {"evaluator.video_steps": 1000, "stop.env_steps": 64}


@pytest.fixture(autouse=True)
def _own_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))


def scores():
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [(row["evaluator/env_steps"], row["evaluator/score"]) for row in rows if "evaluator/score" in row]


def train_and_resume(logger):
    def log_oddly(learning):
        repertory.log_scalar("../it's odd", 2)

    settings = SETTINGS | {"metrics.loggers": logger, "learner.hooks": [{"call": log_oddly}]}
    repertory.train(CONFIG, settings | {"env.kwargs.level": 3}, quiet=True)
    repertory.train("run", settings | {"stop.env_steps": 192}, resume=True, quiet=True)


def wandb_records(path):
    """Reads an offline run's log, which is in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pending += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_gets_the_config_every_score_videos_and_the_best_checkpoint_in_one_record(capsys):
    pytest.importorskip("wandb")
    train_and_resume("wandb")
    records = [
        record
        for path in sorted(Path("run/wandb").glob("offline-*/*.wandb"))
        for record in wandb_records(path)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) == 2 and {run.run_id for run in runs} == {Path("run/wandb.id").read_text()}
    config = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert config["env"]["kwargs"] == {"level": 3}
    rows = [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item} for record in records]  # fmt: skip
    assert [
        (row["env_steps"], row["evaluator/score"]) for row in rows if "evaluator/score" in row
    ] == scores()
    assert len(list(Path("run/wandb").glob("offline-*/files/media/videos/*.mp4"))) == 2
    *_, artifact = (record.artifact for record in records if record.HasField("artifact"))
    (entry,) = artifact.manifest.contents
    assert Path(entry.local_path).read_bytes() == Path("run/checkpoints/best").read_bytes()
    assert not capsys.readouterr().err


def test_mlflow_gets_the_same(capsys):
    mlflow = pytest.importorskip("mlflow")
    train_and_resume("mlflow")
    assert not capsys.readouterr().err, Path("run/logs/mlflow.log").read_text()
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("repertory").experiment_id])
    assert (run.info.status, run.data.params["env.kwargs.level"]) == ("FINISHED", "3")
    history = client.get_metric_history(run.info.run_id, "evaluator/score")
    assert [(each.step, each.value) for each in history] == scores() and run.data.metrics[
        "user/_/it_s odd"
    ] == 2
    artifacts = Path(run.info.artifact_uri.removeprefix("file://"))
    assert (artifacts / "checkpoints/best").read_bytes() == Path("run/checkpoints/best").read_bytes()
    assert sorted(path.name for path in (artifacts / "videos").iterdir()) == ["step-192.mp4", "step-64.mp4"]


@pytest.mark.parametrize("how", ["refused", "killed", "hung"])
def test_a_logger_that_fails_never_ends_training(how, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")
    monkeypatch.setattr(
        "repertory.actors.tracking.process._LAST_UPLOAD_SECONDS", 0.2 if how == "hung" else 60
    )
    with repertory.Run(CONFIG, {"metrics.loggers": ["mlflow"]}) as run:
        (client,) = (each for each in psutil.Process().children() if "mlflow" in each.cmdline())
        if how != "refused":
            client.send_signal(signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        assert run.train(env_steps=640)["env_steps"] == 640
    assert capsys.readouterr().err.count("warning: the mlflow logger") == 1 and not client.is_running()
