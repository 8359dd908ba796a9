"""Writes a greedy policy that runs without Repertory, and beside it a description of its inputs."""

import argparse
import json
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from actors import _command
from actors.runtime.output.streams import say
from core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    options = _command.parser("export", __doc__)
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
    return _command.execute(options, _export, argv)


def _export(arguments: argparse.Namespace) -> int:
    from core.algorithms.base import Algorithm
    from core.saved import Saved
    from core.seeds import Seeds

    out: Path = arguments.out
    if out.suffix.lower() not in (".onnx", ".pt2") or not out.absolute().parent.is_dir():
        raise UsageError(f"--out should end in .onnx or .pt2, in a folder that exists; not {out}")
    saved = Saved(arguments.path, {}, trust=arguments.trust, with_env=False)
    (_, agent), *others = saved.agents(arguments.name, Seeds(0).generator())
    if others:
        raise UsageError("this policy is a mixture; export its members, from checkpoints/league, one by one")
    if type(agent.algorithm).greedy is not Algorithm.greedy:
        raise UsageError("this algorithm has a greedy() of its own, in NumPy, which cannot be exported")
    from core.models.export import Standalone

    policy, notes = Standalone(agent.algorithm, agent.network.weights.arrays), Path(f"{out}.json")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            policy.save(out)
        notes.write_text(json.dumps(policy.description(), indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    say(f"wrote {out}, and {notes}:")
    for side, entries in policy.description().items():
        for entry in entries:
            say(f"  {side[:-1]:<7}{entry['name']}: {entry['dtype']} [{', '.join(map(str, entry['shape']))}]")
    return 0


if __name__ == "__main__":
    sys.exit(main())
