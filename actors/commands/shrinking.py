"""What `export --int8` and `distill` share: their options, and the table of what a smaller policy costs."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repertory.actors.monitoring.status_text import score
from repertory.actors.runtime.output.streams import drain, say, tell


def add_options(options: argparse.ArgumentParser) -> None:
    """Adds the arguments that say what a smaller policy is fitted to, and judged on."""
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="settings that replace the run's"
    )
    options.add_argument(
        "--episodes", type=int, default=20, metavar="N", help="to compare scores on; default: 20"
    )
    options.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    options.add_argument(
        "--observations",
        type=Path,
        metavar="FILE",
        help="real observations as JSON lines, in place of the environment",
    )


def options_given(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns those arguments, and `--trust`, as keyword arguments."""
    from repertory.core.config.load import parse_overrides

    names = ("episodes", "seed", "observations", "trust")
    return {name: getattr(arguments, name) for name in names} | {
        "overrides": parse_overrides(arguments.overrides)
    }


def print_comparison(comparison: Mapping[str, Any]) -> None:
    """Prints the size, the latency and the score from before and after, and any warning."""
    sizes, seconds = comparison["bytes"], comparison["seconds"]
    change = f"{sizes[0] / sizes[1]:.2f} times smaller" if sizes[1] < sizes[0] else "no smaller"
    rows = [
        ("", "before", "after", ""),
        ("size", *(f"{each:,} B" for each in sizes), change),
        ("latency", *(f"{1e6 * each:,.1f} µs" for each in seconds), "for one observation"),
    ]
    if "score" in comparison:
        interval = comparison["difference_interval"]
        doubt = f", paired 95% interval {score(interval[0])} to {score(interval[1])}" if interval else ""
        rows.append(
            (
                "score",
                *map(score, comparison["score"]),
                f"changed by {score(comparison['difference'])}{doubt}",
            )
        )
    for label, before, after, remark in rows:
        say(f"{label:<9}{before:>14}{after:>14}  {remark}".rstrip())
    if "agreement" in comparison:
        say(f"{comparison['agreement']:.1%} of the held-out actions are as before; a file gives no score")
    if comparison["warning"]:
        drain()
        tell(f"warning: {comparison['warning']}", sys.stderr)
