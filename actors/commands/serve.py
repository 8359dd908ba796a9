"""Answers requests for actions over HTTP, from a checkpoint, and takes up any that replaces it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands.arguments import add_checkpoint, execute, parser
from repertory.actors.runtime.output.streams import say
from repertory.core import optional_packages
from repertory.core.errors import UsageError

# The options that are also keys of `env.external`, each with its type, its placeholder and its help.
_SETTINGS = {
    "token_file": (
        str,
        "FILE",
        "a file with the secret that clients must send; any --host but loopback needs it",
    ),
    "certificate": (str, "FILE", "speak TLS, with this PEM certificate chain"),
    "private_key": (str, "FILE", "the certificate's key, if it has a file of its own"),
    "max_request_bytes": (int, "N", "default: 4 MiB"),
    "request_timeout": (float, "SECONDS", "for a slow or idle client; default: 30"),
    "episode_timeout": (float, "SECONDS", "for a silent episode; default: 60"),
}
_OPTIONS = {key: f"--{key.replace('_', '-')}" for key in _SETTINGS} | {"listen": "--host or --port"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory serve`, and returns its exit status."""
    options = parser("serve", __doc__)
    add_checkpoint(options)
    options.add_argument(
        "--port", type=int, default=8792, metavar="P", help="default: 8792; 0 picks a free one"
    )
    options.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    options.add_argument("--name", help="serve only this one of several policies, to a lone agent")
    options.add_argument("--sample", action="store_true", help="draw actions, as in training")
    options.add_argument(
        "--max-episodes", type=int, default=10_000, metavar="N", help="in progress; default: 10,000"
    )
    for key, (kind, placeholder, text) in _SETTINGS.items():
        options.add_argument(_OPTIONS[key], type=kind, metavar=placeholder, help=text)
    return execute(options, _serve, argv)


def _serve(arguments: argparse.Namespace) -> int:
    optional_packages.require("aiohttp", "serve", "serve")
    uvloop = optional_packages.require("uvloop", "serve", "serve")
    from pydantic import ValidationError

    from repertory.actors.serving.access import Credentials, listening
    from repertory.actors.serving.service import Service
    from repertory.core.settings.external import ServerSettings

    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    given = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    try:
        settings = ServerSettings.model_validate(given | {"listen": f"{host}:{arguments.port}"})
    except ValidationError as error:
        (first, *_) = error.errors()
        option = _OPTIONS[str(first["loc"][0])] if first["loc"] else "the server"
        raise UsageError(
            f"{option} {first['msg'].removeprefix('Value error, ').removeprefix('Input ')}"
        ) from None
    if arguments.max_episodes < 1:
        raise UsageError("--max-episodes should be at least 1")

    with listening(settings, _OPTIONS) as (listener, url, warning):
        service = Service(
            Path(arguments.path).expanduser(),
            settings,
            Credentials.read(settings, _OPTIONS),
            name=arguments.name,
            sample=arguments.sample,
            trust=arguments.trust,
            most_episodes=arguments.max_episodes,
            say=say,
        )
        if warning:
            say(f"warning: {warning}")
        uvloop.run(service.run(listener, on_ready=lambda: say(f"serving {arguments.path} at {url}")))
    return 0
