"""Weights & Biases and MLflow behind one interface.

Each takes its server from its own environment variables.
"""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from repertory.actors.run_directory.directory import RunDirectory
from repertory.core.config.raw_values import flattened

_PROJECT = "repertory"
_LONGEST_PARAMETER = 6000  # characters, in MLflow


class Tracker(Protocol):
    """One run's record in a tracker. Making one opens the record, or on a resume opens it again."""

    def row(self, env_steps: int, metrics: Mapping[str, float]) -> None:
        """Adds a row of metrics."""

    def video(self, env_steps: int, path: Path) -> None:
        """Adds a video."""

    def summary(self, summary: Mapping[str, Any], directory: RunDirectory) -> None:
        """Records how the run ended, and its config as it then stood."""

    def best(self, path: Path) -> None:
        """Stores the best checkpoint."""

    def finish(self, status: str) -> None:
        """Closes the record, given the run's status."""


def _saved_id(path: Path) -> str | None:
    return path.read_text().strip() if path.exists() else None


class WeightsAndBiases:
    """Its charts are by `env_steps`. Its own step would refuse the rows that a resume repeats."""

    def __init__(self, directory: RunDirectory) -> None:
        import wandb

        id_file = directory.path / "wandb.id"
        self._run = wandb.init(
            id=_saved_id(id_file),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", directory.path.name),
            dir=os.environ.get("WANDB_DIR", directory.path),
            config=directory.read_config(),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        id_file.write_text(self._run.id)
        self._run.define_metric("*", step_metric="env_steps")

    def row(self, env_steps: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "env_steps": env_steps})

    def video(self, env_steps: int, path: Path) -> None:
        import wandb

        self._run.log({"video": wandb.Video(str(path), format="mp4"), "env_steps": env_steps})

    def summary(self, summary: Mapping[str, Any], directory: RunDirectory) -> None:
        self._run.summary.update(dict(summary))
        self._run.config.update(directory.read_config(), allow_val_change=True)

    def best(self, path: Path) -> None:
        self._run.log_artifact(path, name=f"{self._run.id}-best", type="model")

    def finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status in ("failed", "crashed")))


class MLflow:
    """Its parameters cannot change, so they stay as at the first launch, and `config.yaml` has the latest."""

    def __init__(self, directory: RunDirectory) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        id_file = directory.path / "mlflow.id"
        if saved := _saved_id(id_file):
            self._id = saved
            client.update_run(saved, status="RUNNING")
        else:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or mlflow.set_experiment(name).experiment_id
            self._id = client.create_run(experiment, run_name=directory.path.name).info.run_id
            id_file.write_text(self._id)
            settings = dict(flattened(directory.read_config()))
            texts = {_mlflow_name(key): str(value)[:_LONGEST_PARAMETER] for key, value in settings.items()}
            client.log_batch(self._id, params=[mlflow.entities.Param(*pair) for pair in texts.items()])
        client.log_artifact(self._id, str(directory.config))

    def row(self, env_steps: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        values = [Metric(_mlflow_name(name), value, now, env_steps) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=values)

    def video(self, env_steps: int, path: Path) -> None:
        self._client.log_artifact(self._id, str(path), "videos")

    def summary(self, summary: Mapping[str, Any], directory: RunDirectory) -> None:
        self._client.set_tag(self._id, "status", summary["status"])
        if summary["best_return"] is not None:
            self._client.log_metric(
                self._id, "best_return", summary["best_return"], step=summary["env_steps"]
            )
        for path in (directory.config, directory.summary):
            self._client.log_artifact(self._id, str(path))

    def best(self, path: Path) -> None:
        self._client.log_artifact(self._id, str(path), "checkpoints")

    def finish(self, status: str) -> None:
        words = {"failed": "FAILED", "crashed": "KILLED"}
        self._client.set_terminated(self._id, words.get(status, "FINISHED"))


def _mlflow_name(name: str) -> str:
    """Returns a name that MLflow takes: a short, normal, relative path, of few kinds of character."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:240].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


TRACKERS: dict[str, Callable[[RunDirectory], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
