"""Writes a greedy policy that runs without Repertory, and beside it a description of its inputs."""

import argparse
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repertory.actors.commands.arguments import execute, parser
from repertory.actors.runtime.output.streams import say
from repertory.core.errors import UsageError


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
    from repertory.core.checkpoints.loading import LoadedCheckpoint
    from repertory.core.seeds import Seeds

    out: Path = arguments.out
    if out.suffix.lower() not in (".onnx", ".pt2") or not out.absolute().parent.is_dir():
        raise UsageError(f"--out should end in .onnx or .pt2, in a folder that exists; not {out}")
    loaded = LoadedCheckpoint(arguments.path, {}, trust=arguments.trust, with_env=False)
    mixture = loaded.agents(arguments.name, Seeds(0).generator())
    if len(mixture) > 1:
        raise UsageError("this policy is a mixture; export its members, from checkpoints/league, one by one")
    _, policy = mixture[0]
    if (
        policy.algorithm.wiring.overrides("greedy")
        and policy.algorithm.wiring.way(exploring=False).kind != "greedy"
    ):
        raise UsageError(
            "this algorithm has a greedy() of its own, in NumPy, which cannot be exported; give it an act()"
        )

    # This imports PyTorch, which the refusals above need not wait for.
    from repertory.core.checkpoints.export import ExportedPolicy

    exported = ExportedPolicy(policy.algorithm, policy.network.weights.arrays)
    description_file = Path(f"{out}.json")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            exported.save(out)
        description_file.write_text(json.dumps(exported.description(), indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    say(f"wrote {out}, and {description_file}:")
    _print_description(exported.description())
    return 0


def _print_description(description: Mapping[str, Any]) -> None:
    """Prints a line for each input and each output of an exported policy."""
    for heading, entries in description.items():
        singular = heading[:-1]
        for entry in entries:
            shape = ", ".join(map(str, entry["shape"]))
            say(f"  {singular:<7}{entry['name']}: {entry['dtype']} [{shape}]")
