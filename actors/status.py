"""Shows how a run is doing, or how it ended."""

import argparse
import json
import sys
from collections.abc import Sequence

from actors import _command
from actors.run.directory import RunDirectory
from actors.run.display import doing, host_line, league_lines, outcome, say


def main(argv: Sequence[str] | None = None) -> int:
    options = _command.parser("status", __doc__)
    options.add_argument("run_dir", metavar="RUN_DIR")
    options.add_argument("--json", action="store_true", help="print one JSON object")
    return _command.execute(options, _status, argv)


def _status(arguments: argparse.Namespace) -> int:
    status = RunDirectory.existing(arguments.run_dir).read_status()
    if arguments.json:
        say(json.dumps(status, indent=2))
        return 0
    say(outcome(status))
    say(f"\n{'actor':<14}{'pid':>8}{'busy':>6}{'restarts':>10}  state")
    for actor in (actor for actor in status["actors"] if "@" not in actor["name"]):
        figures = f"{actor['pid'] or '-':>8}{actor['busy']:>6.0%}{actor['restarts']:>10}"
        say(f"{actor['name']:<14}{figures}  {doing(actor)}")
    if status["listen"] and status["status"] == "running":
        say(f"\n{len(status['hosts'])} host(s) attached to {status['listen']}")
        for host in status["hosts"]:
            say(host_line(host))
    if lines := league_lines(status["league"]):
        say("\n".join(["", *lines]))
    if status.get("error"):
        say(f"\n{status['error']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
