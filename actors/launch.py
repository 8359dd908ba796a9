"""Trains a policy, or continues a run."""

import argparse
import sys
from collections.abc import Sequence

from actors import _command
from core.errors import RunError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    options = _command.parser("launch", __doc__)
    options.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a YAML file, or the name of a shipped one"
    )
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="settings that replace the config's"
    )
    options.add_argument("--resume", metavar="RUN_DIR", help="continue this run, in place of CONFIG")
    options.add_argument("--check", action="store_true", help="validate and print the plan, without training")
    options.add_argument("--profile", action="store_true", help="write each actor's time to RUN_DIR/profile")
    return _command.execute(options, _launch, argv)


def _launch(arguments: argparse.Namespace) -> int:
    from actors.run.session import Session
    from core.config.load import parse_overrides

    source, overrides = arguments.resume or arguments.config, arguments.overrides
    if source is None:
        raise UsageError("give a CONFIG, such as cluster.yaml, or --resume RUN_DIR")
    if arguments.resume and arguments.config:
        overrides = [arguments.config, *overrides]
    session = Session(source, parse_overrides(overrides), resume=bool(arguments.resume))
    if arguments.check:
        session.check()
        return 0
    if error := session.run(arguments.profile).error:
        raise RunError(error)
    return 128 + session.signals.received if session.signals.received else 0


if __name__ == "__main__":
    sys.exit(main())
