"""Serves a live page of one run or many, and their figures at /metrics for Prometheus."""

import argparse
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import say
from repertory.core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory dashboard`, and returns its exit status."""
    options = parser("dashboard", __doc__)
    options.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a folder of runs")
    options.add_argument(
        "--port", type=int, default=8790, metavar="P", help="default: 8790; 0 picks a free one"
    )
    options.add_argument(
        "--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1; there is no password"
    )
    return execute(options, _dashboard, argv)


def _dashboard(arguments: argparse.Namespace) -> int:
    from werkzeug.serving import make_server

    from repertory.actors.reporting.dashboard.server import Dashboard
    from repertory.actors.runtime.system.addresses import is_loopback

    host = arguments.host
    if missing := [path for path in arguments.runs if not path.is_dir()]:
        raise UsageError(f"{missing[0]} is not a run directory, or a folder of them")
    ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, arguments.port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot listen on port {arguments.port} of {host}: {error}; choose another --port"
        ) from None

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # It would print every request.
    with listener:
        port = listener.getsockname()[1]
        dashboard = Dashboard(arguments.runs, local=is_loopback(host))
        server = make_server(host, port, dashboard, threaded=True, fd=listener.fileno())
        say(f"the dashboard is at http://{f'[{host}]' if ipv6 else host}:{port}/")
        server.serve_forever()  # This returns on Ctrl-C.
    return 0
