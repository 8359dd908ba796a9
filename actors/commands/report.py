"""Writes one self-contained HTML page of runs' curves and scores."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory report`, and returns its exit status."""
    options = parser("report", __doc__)
    options.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a folder of runs")
    options.add_argument("--out", required=True, type=Path, metavar="FILE.html")
    return execute(options, _report, argv)


def _report(arguments: argparse.Namespace) -> int:
    from repertory.actors.reporting.page import report

    run_count = report(arguments.runs, arguments.out)
    say(f"wrote {arguments.out}, of {run_count} run(s)")
    return 0
