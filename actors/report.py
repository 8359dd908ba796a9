"""Writes one self-contained HTML page of runs' curves and scores."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from actors import _command
from actors.runtime.output.streams import say
from core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    options = _command.parser("report", __doc__)
    options.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a folder of runs")
    options.add_argument("--out", required=True, type=Path, metavar="FILE.html")
    return _command.execute(options, _report, argv)


def _report(arguments: argparse.Namespace) -> int:
    from actors.reporting.page import page
    from actors.reporting.runs import grouped, read_runs

    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out should end in .html, and {arguments.out} does not")
    runs = read_runs(arguments.runs)
    try:
        arguments.out.write_text(page(grouped(runs)), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {arguments.out}: {error.strerror}") from None
    say(f"wrote {arguments.out}, of {len(runs)} run(s)")
    return 0


if __name__ == "__main__":
    sys.exit(main())
