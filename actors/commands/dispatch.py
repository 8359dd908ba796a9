"""Repertory: distributed reinforcement learning.

usage: repertory COMMAND [--help] ...

  launch     train, or continue a run
  tune       search for the settings that learn best
  attach     add collectors to a run on another host
  status     look at a run
  dashboard  watch runs in a browser
  stop       end a run cleanly
  evaluate   score a policy, compare it with others, or play matches with it
  record     write a policy's episodes as a data set
  report     write one HTML page of runs' curves and scores
  export     write a policy that runs without Repertory
  distill    train a narrower network to act as a policy does
  serve      answer requests for actions over HTTP
  catalog    list algorithms, environments, models and configs
"""

import importlib
import sys

_COMMANDS = (
    "launch",
    "attach",
    "status",
    "stop",
    "evaluate",
    "record",
    "report",
    "export",
    "catalog",
    "tune",
    "dashboard",
    "distill",
    "serve",
)


def main() -> int:
    """Runs the command that the first argument names, and returns its exit status."""
    verb, *rest = sys.argv[1:] or [""]
    if verb in _COMMANDS:
        status: int = importlib.import_module(f"repertory.actors.commands.{verb}").main(rest)
        return status
    asked_for_help = verb in ("-h", "--help")
    print(__doc__, file=sys.stdout if asked_for_help else sys.stderr, end="")
    return 0 if asked_for_help else 2
