"""Runs Repertory and its peers in turn, and writes the table and chart of docs/design/performance.md."""

import argparse
import importlib.metadata
import platform
import re
import statistics
from pathlib import Path

from bench.pages import DOCS, figure, rewrite
from bench.peers import install
from bench.timing import Scored
from bench.workloads import WORKLOADS, in_turn
from repertory.actors.runtime.system.resource_limits import Machine

Results = dict[str, dict[str, list[Scored]]]  # workload -> contender -> a figure for each turn


def _setting(turns: int) -> str:
    cpu = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    ours = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numpy", "gymnasium")]
    peers = [
        need.replace("==", " ") for needs in install.REQUIREMENTS.values() for need in needs if "==" in need
    ]
    return (
        f"{turns} turns on {Machine.detect().cores} cores of {found[1] if found else platform.machine()},"
        f" {platform.system()}, Python {platform.python_version()}; {', '.join(ours + peers)}."
    )


def _verdict(advantage: float) -> str:
    if max(advantage, 1 / advantage) < 1.05:
        return "**level**"
    return f"{advantage:.1f}x faster" if advantage > 1 else f"**{1 / advantage:.1f}x slower**"


def table(results: Results) -> str:
    lines = ["| workload | contender | median | range | Repertory is | score |", "|---|---|--:|--:|---|--:|"]
    for name, figures in results.items():
        workload = WORKLOADS[name]
        for contender, turns in figures.items():
            advantage = workload.advantage(figures["Repertory"], turns)
            values = [turn.value for turn in turns]
            scores = [turn.score for turn in turns if turn.score is not None]
            verdict = _verdict(advantage)
            label, verdict = (
                (f"`{name}` ({workload.unit})", "") if contender == "Repertory" else ("", verdict)
            )
            spread = f"{figure(min(values))} to {figure(max(values))}"
            score = figure(statistics.median(scores)) if scores else ""
            cells = label, contender, figure(statistics.median(values)), spread, verdict, score
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"- `{name}`: {WORKLOADS[name].work}." for name in results)])


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = -(-len(results) // 3)
    picture = Figure((12, 2.15 * rows), layout="constrained")
    for place, (name, figures) in enumerate(results.items(), 1):
        axes, unit = picture.add_subplot(rows, 3, place), WORKLOADS[name].unit
        medians = [statistics.median(turn.value for turn in turns) for turns in figures.values()]
        colours = ["#1f6fb2" if contender.startswith("Repertory") else "#b5b5b5" for contender in figures]
        axes.bar_label(
            axes.barh(list(figures), medians, color=colours), list(map(figure, medians)), padding=3
        )
        axes.set_title(f"{name}: {unit}\n{'more' if unit.endswith('/s') else 'less'} is better", fontsize=10)
        axes.set(
            xticks=[],
            xlim=(0, 1.35 * max(medians)),
            ylim=(5.5, -0.5),
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    picture.savefig(path, dpi=110)


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.compare", description=__doc__)
    options.add_argument(
        "workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; if any is given, nothing is written"
    )
    options.add_argument("--turns", type=int, default=3)
    arguments = options.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        options.error(f"there is no workload {', '.join(unknown)}")
    results = {}
    for name in arguments.workloads or WORKLOADS:
        contenders = list(WORKLOADS[name].contenders)
        for peer in filter(None, (contender.environment for contender in contenders)):
            install.install(peer)
        results[name] = in_turn(contenders, arguments.turns)
    text = f"{table(results)}\n\n{_setting(arguments.turns)}"
    print(text)
    if not arguments.workloads:
        rewrite("design/performance.md", "compare", text)
        chart(results, DOCS / "images/performance.png")


if __name__ == "__main__":
    main()
