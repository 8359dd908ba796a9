"""What the commands share: their parser, and how errors become exit statuses."""

import argparse
import contextlib
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from repertory.actors.runtime.output.causes import cause_of, from_users_code
from repertory.actors.runtime.output.streams import drain, tell
from repertory.actors.runtime.output.text import clipped
from repertory.core.errors import RunError, UsageError


def parser(verb: str, description: str | None) -> argparse.ArgumentParser:
    """Makes the parser of one command, whose usage line is spelled as the command was."""
    as_module = Path(sys.argv[0]).name == f"{verb}.py"
    program = f"python -m actors.{verb}" if as_module else f"repertory {verb}"
    return argparse.ArgumentParser(program, description=description, allow_abbrev=False)


def add_checkpoint(options: argparse.ArgumentParser) -> None:
    """Adds the arguments of a command that opens one checkpoint: its path, and whether it is trusted."""
    options.add_argument(
        "path", metavar="PATH", help="a checkpoint, or a run directory (its best, else its latest)"
    )
    add_trust(options)


def add_trust(options: argparse.ArgumentParser) -> None:
    """Adds `--trust`, for a command that opens checkpoints."""
    options.add_argument(
        "--trust", action="store_true", help="let a lone checkpoint import the modules it names"
    )


def run_as_module(main: Callable[[], int]) -> NoReturn:
    """Runs a command for `python -m actors.VERB`, and exits with its status."""
    # Python imported our `actors` to get here, but a config may name a module of the user's by that name.
    sys.modules.pop("actors", None)
    sys.exit(main())


def callable_as(module: str, function: str) -> None:
    """Lets a command's module be called as the function of the same name, which it would otherwise hide."""

    class CallableModule(types.ModuleType):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return getattr(sys.modules["repertory"], function)(*args, **kwargs)

    sys.modules[module].__class__ = CallableModule


def execute(
    options: argparse.ArgumentParser, command: Callable[[argparse.Namespace], int], argv: Sequence[str] | None
) -> int:
    """Parses a command's arguments, runs it, and returns its exit status.

    An error is printed as a message. The status is then 2 if the user gave something that cannot be used,
    and 1 for any other failure. After a signal it is 128 plus the signal's number.
    """
    try:
        return command(options.parse_intermixed_args(argv))
    except UsageError as error:
        tell(clipped(str(error)), sys.stderr)
        return 2
    except RunError as error:
        tell(str(error), sys.stderr)
        return 1
    except Exception as error:
        if isinstance(error, OSError) and error.filename and not from_users_code(error):
            tell(clipped(f"{error.filename}: {error.strerror}"), sys.stderr)
            return 2
        tell(cause_of(error), sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        return 128 + int(getattr(interruption, "number", 2))
    finally:
        with contextlib.suppress(KeyboardInterrupt):
            drain()
