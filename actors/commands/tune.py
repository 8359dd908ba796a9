"""Searches for the settings that learn best, and writes them as best.yaml in run_dir."""

import argparse
import shlex
from collections.abc import Sequence

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import say
from repertory.core import optional_packages
from repertory.core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory tune`, and returns its exit status."""
    options = parser("tune", __doc__)
    options.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a shipped one")
    options.add_argument("overrides", nargs="*", metavar="key.path=value", help="settings for every trial")
    options.add_argument(
        "--space",
        action="append",
        required=True,
        metavar="key=VALUES",
        help="a,b,c, or uniform, log, int or logint(low,high); may be repeated",
    )
    options.add_argument(
        "--trials", type=int, default=20, metavar="N", help="in all, over any resumes; default: 20"
    )
    options.add_argument(
        "--jobs", type=int, metavar="J", help="trials at a time; default and most: one for each core"
    )
    options.add_argument(
        "--seeds", type=int, default=3, metavar="K", help="fresh seeds for each finalist; default: 3"
    )
    options.add_argument(
        "--objective",
        choices=("best", "mean"),
        default="best",
        help="the best checkpoint's score (the default), or the mean of all scores, which favours"
        " learning early",
    )
    return execute(options, _tune, argv)


def _tune(arguments: argparse.Namespace) -> int:
    if arguments.trials < 1 or arguments.seeds < 0 or (arguments.jobs is not None and arguments.jobs < 1):
        raise UsageError("--trials and --jobs must be at least 1, and --seeds at least 0")
    optional_packages.require("optuna", "repertory tune", "tune")
    from repertory.actors.session.signals import Signals
    from repertory.actors.tuning.search import Search
    from repertory.actors.tuning.space import Space
    from repertory.core.config.load import parse_overrides

    search = Search(
        arguments.config,
        parse_overrides(arguments.overrides),
        Space.parse(arguments.space),
        trials=arguments.trials,
        jobs=arguments.jobs,
        seeds=arguments.seeds,
        objective=arguments.objective,
    )
    signals = Signals()
    with signals.installed():
        best = search.run(signals)
    say(f"to train with it: repertory launch {shlex.quote(str(best))}")
    return 0
