"""Scores a checkpoint on fresh episodes."""

import argparse
import contextlib
import json
import statistics
import sys
from collections.abc import Sequence

from actors import _command
from actors.run.display import say, score
from core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    options = _command.parser("evaluate", __doc__)
    options.add_argument(
        "path", metavar="PATH", help="a checkpoint, or a run directory (its best, else its latest)"
    )
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="settings that replace the run's"
    )
    options.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    options.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    options.add_argument("--sample", action="store_true", help="act as a collector does, not greedily")
    options.add_argument(
        "--trust", action="store_true", help="let a lone checkpoint import the modules it names"
    )
    options.add_argument("--json", action="store_true", help="print mean_return, returns and lengths")
    return _command.execute(options, _evaluate, argv)


def _evaluate(arguments: argparse.Namespace) -> int:
    from core.config.load import parse_overrides
    from core.saved import Saved

    if arguments.episodes < 1 or arguments.seed < 0:
        raise UsageError("--episodes must be at least 1, and --seed at least 0")
    with contextlib.redirect_stdout(sys.stderr):  # what an environment prints must not spoil the JSON
        saved = Saved(
            arguments.path, parse_overrides(arguments.overrides), trust=arguments.trust, with_env=True
        )
        result = saved.evaluate(arguments.episodes, arguments.seed, arguments.sample)
    if arguments.json:
        say(
            json.dumps(
                {"mean_return": result.mean_return, "returns": result.returns, "lengths": result.lengths}
            )
        )
    else:
        say(
            f"mean return {score(result.mean_return)} over {arguments.episodes} episodes"
            f" (lowest {score(min(result.returns))}, highest {score(max(result.returns))},"
            f" mean length {statistics.mean(result.lengths):,.1f})"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
