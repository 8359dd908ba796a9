"""Trains a policy, or continues a run."""

import argparse
import gc
import importlib
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import tell
from repertory.core.errors import RunError, UsageError

_RUNTIME = "repertory.actors.api.launching"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory launch`, and returns its exit status."""
    options = parser("launch", __doc__)
    options.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a YAML file, or the name of a shipped one"
    )
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="settings that replace the config's"
    )
    options.add_argument("--resume", metavar="RUN_DIR", help="continue this run, in place of CONFIG")
    options.add_argument("--check", action="store_true", help="validate and print the plan, without training")
    options.add_argument("--profile", action="store_true", help="write each actor's time to RUN_DIR/profile")
    options.add_argument(
        "--sweep", action="append", metavar="key=a,b,c", help="a run for each value, in turn; may be repeated"
    )
    return execute(options, _launch, argv)


def _import_the_runtime() -> None:
    """Imports what a launch needs, out of the garbage collector's sight, which saves a fifth of the time."""
    if _RUNTIME in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module(_RUNTIME)
        gc.freeze()
    finally:
        gc.enable()


def _launch(arguments: argparse.Namespace) -> int:
    _import_the_runtime()
    from repertory.actors.api.launching import launcher_of
    from repertory.actors.session.session import Session

    source = arguments.resume or arguments.config
    if source is None:
        raise UsageError("give a CONFIG, such as cluster.yaml, or --resume RUN_DIR")
    failures = []
    for overrides in _overrides_of_each_run(source, arguments):
        session = Session(source, overrides, resume=bool(arguments.resume))
        if arguments.check:
            launcher_of(session).check()
            continue
        result = launcher_of(session).run(arguments.profile)
        if result.error:  # A sweep goes on, since failing may be just what this setting does.
            failures.append(f"{result.run_dir}: {result.error}" if arguments.sweep else result.error)
        if session.signals.received:
            if result.error:
                break
            return 128 + session.signals.received
    if failures:
        raise RunError("\n".join(failures))
    if arguments.sweep and not arguments.check:
        folder = shlex.quote(str(result.run_dir.parent))
        tell(f"\nto compare them: repertory report {folder} --out report.html")
    return 0


def _overrides_of_each_run(source: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the overrides of the one run, or of each run of a sweep."""
    from repertory.actors.commands.sweep import expand_sweep
    from repertory.core.config.load import parse_overrides

    texts = arguments.overrides
    if arguments.resume and arguments.config:  # A resume has no CONFIG, so that is its first override.
        texts = [arguments.config, *texts]
    overrides = parse_overrides(texts)
    if not arguments.sweep:
        return [overrides]
    if arguments.resume:
        raise UsageError("--sweep starts new runs; --resume each of them by its own directory")
    return expand_sweep(source, overrides, arguments.sweep)
