"""Writes the episodes of a checkpoint, a function or random play as a Minari data set."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.commands.evaluate import add_playing_options, playing_overrides
from repertory.actors.monitoring.status_text import score
from repertory.actors.runtime.output.streams import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory record`, and returns its exit status."""
    options = parser("record", __doc__)
    add_playing_options(options, "POLICY")
    options.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder for the data set"
    )
    return execute(options, _record, argv)


def _record(arguments: argparse.Namespace) -> int:
    from repertory.actors.api.evaluation import record

    overrides = playing_overrides(arguments, [arguments.path])
    with contextlib.redirect_stdout(sys.stderr):
        summary = record(
            arguments.path,
            arguments.out.expanduser(),
            episodes=arguments.episodes,
            seed=arguments.seed,
            overrides=overrides,
            sample=arguments.sample,
            trust=arguments.trust,
        )
    say(
        f"wrote {summary['steps']:,} steps in {summary['episodes']:,} episodes to {arguments.out},"
        f" with a mean return of {score(summary['mean_return'])}"
    )
    return 0
