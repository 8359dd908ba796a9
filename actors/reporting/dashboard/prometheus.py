"""Gives runs' figures in Prometheus's text format. Whatever users have named is a label, never a name."""

from collections.abc import Iterator, Sequence

import prometheus_client
from prometheus_client.core import CollectorRegistry, GaugeMetricFamily, Metric

from repertory.actors.reporting.runs import RunRecord
from repertory.actors.runtime.output.text import encodable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# These are gauges, since a resume from a checkpoint takes even the counts back.
_OF_RUNS = {
    "env_steps": "The env steps that the run has taken.",
    "agent_steps": "The actions that agents have taken.",
    "updates": "The gradient steps that the run has made.",
    "seconds": "How long the run has been running.",
    "env_steps_per_second": "The rate of env steps since this launch's first update.",
    "best_return": "The score of the best checkpoint.",
    "restarts": "How many times a process or an environment was restarted.",
}
_OF_ACTORS = {"busy": "The share of its time that an actor is busy.", "restarts": "An actor's restarts."}
_OF_HOSTS = {
    "collectors": "An attached host's collectors.",
    "env_steps_per_second": "An attached host's rate of env steps.",
    "bytes_per_second": "The rate of what is received from an attached host.",
    "lag": "The mean age of an attached host's steps, in versions of the weights.",
}


def exposition(runs: Sequence[RunRecord]) -> bytes:
    """Returns the text for `/metrics`."""
    registry = CollectorRegistry()
    registry.register(_Figures(runs))
    return prometheus_client.generate_latest(registry)


class _Figures:
    def __init__(self, runs: Sequence[RunRecord]) -> None:
        self._families: dict[str, GaugeMetricFamily] = {}
        for run in runs:
            self._add_run(run)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def _add(self, name: str, meaning: str, value: float | None, /, **labels: object) -> None:
        if value is not None:
            family = GaugeMetricFamily(f"repertory_{name}", meaning, labels=list(labels))
            texts = [encodable(str(label)) for label in labels.values()]
            self._families.setdefault(name, family).add_metric(texts, value)

    def _add_run(self, record: RunRecord) -> None:
        run, status = record.name, record.status
        self._add("running", "Whether the run is alive.", status["status"] == "running", run=run)
        for name, meaning in _OF_RUNS.items():
            self._add(name, meaning, status[name], run=run)
        if stage := status.get("bottleneck"):
            self._add("bottleneck", "The stage that limits the run.", 1, run=run, stage=stage)
        # Two hosts may have one name, so their entries also have a number.
        for number, actor in enumerate(status["actors"]):
            for name, meaning in _OF_ACTORS.items():
                self._add(f"actor_{name}", meaning, actor[name], run=run, actor=actor["name"], number=number)
        for number, host in enumerate(status["hosts"]):
            for name, meaning in _OF_HOSTS.items():
                self._add(f"host_{name}", meaning, host[name], run=run, host=host["host"], number=number)
        for name, curve in record.curves.items():
            self._add("metric", "The newest value of a metric of the run.", curve[-1, 1], run=run, name=name)
