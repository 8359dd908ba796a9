"""What the commands share: their parser, and how errors become exit statuses."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence

from actors.runtime.output.causes import cause_of, from_users_code
from actors.runtime.output.streams import drain, tell
from actors.runtime.output.text import clipped
from core.errors import RunError, UsageError


def parser(verb: str, description: str | None) -> argparse.ArgumentParser:
    program = "repertory" if sys.argv[0].endswith("repertory") else "python -m actors."
    return argparse.ArgumentParser(
        f"{program} {verb}".replace(". ", "."), description=description, allow_abbrev=False
    )


def execute(
    options: argparse.ArgumentParser, command: Callable[[argparse.Namespace], int], argv: Sequence[str] | None
) -> int:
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
