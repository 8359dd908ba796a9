"""Trains a narrower network to act as a policy does, and compares the two."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from repertory.actors.commands import shrinking
from repertory.actors.commands.arguments import add_checkpoint, execute, parser
from repertory.actors.runtime.output.streams import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory distill`, and returns its exit status."""
    options = parser("distill", __doc__)
    add_checkpoint(options)
    options.add_argument("--hidden", required=True, type=_widths, metavar="A,B", help="the new hidden layers")
    options.add_argument("--out", required=True, type=Path, metavar="DIR", help="the run directory to write")
    options.add_argument(
        "--steps", type=int, default=200_000, metavar="N", help="to learn from; default: 200,000"
    )
    shrinking.add_options(options)
    return execute(options, _distill, argv)


def _widths(text: str) -> list[int]:
    widths = [width.strip() for width in text.split(",") if width.strip()]
    if not all(width.isdecimal() and int(width) for width in widths):
        raise argparse.ArgumentTypeError("should be widths above 0 with commas between them, such as 16,16")
    return list(map(int, widths))


def _distill(arguments: argparse.Namespace) -> int:
    from repertory.actors.api.shrinking import distill

    given = shrinking.options_given(arguments)
    comparison = distill(arguments.path, arguments.out, arguments.hidden, steps=arguments.steps, **given)
    say(f"wrote {arguments.out}")
    shrinking.print_comparison(comparison)
    return 0
