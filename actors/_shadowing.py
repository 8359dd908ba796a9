"""`core` and `native` are common names. If the user's own would be imported in place of ours, say so."""

import importlib.util
import sys
from pathlib import Path


def require_own_packages() -> None:
    home = Path(__file__).resolve().parents[1]
    for name in ("core", "native"):
        spec = importlib.util.find_spec(name)
        if spec is None or (spec.origin and Path(spec.origin).resolve().parents[1] == home):
            continue
        theirs = spec.origin or next(iter(spec.submodule_search_locations or []), name)
        message = (
            f"{theirs} hides Repertory's own `{name}` package. Rename it, or run `repertory` rather than"
            " `python -m actors...`, which does not look in the current folder"
        )
        if sys.argv[:1] == ["-m"]:  # a command, whose user needs no traceback
            print(message, file=sys.stderr)
            raise SystemExit(2)
        raise ImportError(message)
