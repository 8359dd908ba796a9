"""Adds this host's collectors to a run, and with --learner its share of training. It needs no config."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands.arguments import execute, parser
from repertory.core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory attach`, and returns its exit status."""
    options = parser("attach", __doc__)
    options.add_argument("address", metavar="ADDRESS", help="the head's tcp://HOST:PORT")
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="this host's own, such as env.kwargs.level=3"
    )
    options.add_argument("--key", required=True, type=Path, metavar="FILE", help="the head's cluster.key")
    options.add_argument(
        "--collectors",
        type=int,
        metavar="N",
        help="default: one for each core, or with --learner as on the head",
    )
    options.add_argument(
        "--learner", action="store_true", help="also keep these steps and train on them; see learner.hosts"
    )
    options.add_argument("--wait", action="store_true", help="wait for a run, and serve one after another")
    options.add_argument(
        "--patience", type=float, default=600, metavar="SECONDS", help="for a lost head; default: 600"
    )
    options.add_argument("--logs", type=Path, metavar="DIR", help="keep each actor's output here")
    return execute(options, _attach, argv)


def _attach(arguments: argparse.Namespace) -> int:
    from repertory.actors.protocol.link import MOST_COLLECTORS
    from repertory.actors.session.attachment import Attachment
    from repertory.core.config.load import parse_overrides
    from repertory.core.settings.endpoint import Endpoint

    try:
        address = Endpoint.parse(arguments.address)
    except ValueError as error:
        raise UsageError(f"ADDRESS {error}, not {arguments.address!r:.80}") from None
    if arguments.collectors is not None and not 1 <= arguments.collectors <= MOST_COLLECTORS:
        raise UsageError(f"--collectors must lie between 1 and {MOST_COLLECTORS}")
    if not arguments.patience >= 0:  # Unlike `< 0`, this refuses NaN.
        raise UsageError("--patience must be at least 0")
    logs = _make_log_folder(arguments.logs) if arguments.logs else None
    attachment = Attachment(
        address=address,
        key_file=Path(os.path.expanduser(arguments.key)).absolute(),  # noqa: PTH111 (which never raises)
        collectors=arguments.collectors,
        overrides=parse_overrides(arguments.overrides),
        wait=arguments.wait,
        patience=arguments.patience,
        logs=logs,
        learner=arguments.learner,
    )
    attachment.run()
    received = attachment.signals.received
    return 128 + received if received else 0


def _make_log_folder(path: Path) -> Path:
    folder = path.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    return folder
