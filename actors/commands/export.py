"""Writes a greedy policy that runs without Repertory, and beside it a description of its inputs."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory export`, and returns its exit status."""
    options = parser("export", __doc__)
    options.add_argument(
        "path", metavar="PATH", help="a checkpoint, or a run directory (its best, else its latest)"
    )
    options.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help=".onnx, or .pt2 for torch.export"
    )
    options.add_argument("--name", help="which of several policies")
    options.add_argument(
        "--trust", action="store_true", help="let a lone checkpoint import the modules it names"
    )
    return execute(options, _export, argv)


def _export(arguments: argparse.Namespace) -> int:
    from repertory.actors.api.exporting import export

    description = export(arguments.path, arguments.out, name=arguments.name, trust=arguments.trust)
    say(f"wrote {arguments.out}, and {arguments.out}.json:")
    _print_description(description)
    return 0


def _print_description(description: Mapping[str, Any]) -> None:
    """Prints a line for each input and each output of an exported policy."""
    for heading, entries in description.items():
        singular = heading[:-1]
        for entry in entries:
            shape = ", ".join(map(str, entry["shape"]))
            say(f"  {singular:<7}{entry['name']}: {entry['dtype']} [{shape}]")
