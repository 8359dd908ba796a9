"""The benchmark's figures as JSON keys, a table and a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bench.inference.workload import Samples

METRICS = ("agent latency (seconds)", "agent throughput", "observer latency (seconds)", "observer throughput")
PERCENTILES = {"p50": 50, "p75": 75, "p90": 90, "p95": 95}
_CELL = 10


def percentiles(samples: Samples) -> dict[str, dict[str, float]]:
    (seconds, sizes), observer = np.transpose(samples.agent), np.array(samples.observer)
    return {
        metric: {name: float(np.percentile(values, rank)) for name, rank in PERCENTILES.items()}
        for metric, values in zip(METRICS, (seconds, sizes / seconds, observer, 1 / observer), strict=True)
    }


def table(report: Mapping[str, Any]) -> str:
    axis = report.get("x_axis_name")

    def line(label: object, cells: list[str], width: int = _CELL) -> str:
        return ((f"{label!s:<15}" if axis else "") + "".join(f"{cell:<{width}}" for cell in cells)).rstrip()

    lines = [f"{key} : {value}" for key, value in report.items() if key != "benchmark_results"]
    lines += [line(f"{axis} |", list(METRICS), 4 * _CELL), line("", list(PERCENTILES) * len(METRICS))]
    for run in report["benchmark_results"]:
        lines.append(
            line(
                run.get(axis),
                [
                    f"{run[m][p]:.0f}" if run[m][p] >= 100 else f"{run[m][p]:.3g}"
                    for m in METRICS
                    for p in PERCENTILES
                ],
            )
        )
    return "\n".join(lines)


def plot(report: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    runs, axis = report["benchmark_results"], report.get("x_axis_name")
    figure = Figure((9, 6), layout="constrained")
    figure.suptitle(report["backend"])
    for axes, metric in zip(figure.subplots(2, 2).flat, METRICS, strict=True):
        for index, name in enumerate(PERCENTILES):
            axes.bar(
                np.arange(len(runs)) + 0.2 * index - 0.3, [run[metric][name] for run in runs], 0.2, label=name
            )
        axes.set_xticks(range(len(runs)), [str(run.get(axis, "")) for run in runs])
        axes.set(title=metric, xlabel=axis or "")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)
