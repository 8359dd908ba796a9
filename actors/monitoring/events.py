"""What a run tells callbacks and trackers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    """Something that happened in a run. Each of the `callbacks` of `train` or `Run` is called with it.

    Attributes:
        kind: It is `"metrics"` for a row of training metrics, `"evaluation"` for a score, `"checkpoint"`
            once a checkpoint is on disk, and `"end"` when the run is over.
        env_steps: How far the run had got. For a score or a checkpoint, it is when the weights were taken.
        metrics: The row, as `metrics.jsonl` has it, in which a score is under `evaluator/score`. For a
            checkpoint it has only `env_steps`, and at the end it has the keys of `summary.json`.
        path: The checkpoint's file, or the video that was recorded with a score, or at the end the run
            directory. Otherwise it is `None`.
        run: The `Run`, through which a callback may change or stop it.

    Example:
        ```python
        def watch(event):
            if event.kind == "evaluation" and event.metrics["evaluator/score"] > 200:
                event.run.stop()


        repertory.train("ppo.yaml", callbacks=[watch])
        ```
    """

    kind: Literal["metrics", "evaluation", "checkpoint", "end"]
    env_steps: int
    metrics: dict[str, Any]
    path: Path | None = None
    run: Any = None
