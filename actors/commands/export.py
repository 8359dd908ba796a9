"""Writes a greedy policy that runs without Repertory, and beside it a description of its inputs."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.actors.commands import shrinking
from repertory.actors.commands.arguments import add_checkpoint, execute, parser
from repertory.actors.runtime.output.streams import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory export`, and returns its exit status."""
    options = parser("export", __doc__)
    add_checkpoint(options)
    options.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help=".onnx, or .pt2 for torch.export"
    )
    options.add_argument("--name", help="which of several policies")
    options.add_argument(
        "--int8", action="store_true", help="compute in 8 bits; the options below are for this"
    )
    shrinking.add_options(options)
    return execute(options, _export, argv)


def _export(arguments: argparse.Namespace) -> int:
    from repertory.actors.api.exporting import export

    given = shrinking.options_given(arguments)
    description = export(arguments.path, arguments.out, name=arguments.name, int8=arguments.int8, **given)
    comparison = description.pop("comparison", None)
    say(f"wrote {arguments.out}, and {arguments.out}.json:")
    _print_description(description)
    if comparison:
        shrinking.print_comparison(comparison)
    return 0


def _print_description(description: Mapping[str, Any]) -> None:
    """Prints a line for each input and each output of an exported policy."""
    for heading, entries in description.items():
        singular = heading[:-1]
        for entry in entries:
            shape = ", ".join(map(str, entry["shape"]))
            say(f"  {singular:<7}{entry['name']}: {entry['dtype']} [{shape}]")
