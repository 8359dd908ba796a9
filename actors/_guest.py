"""Leaves the calling program's global state as it was."""

import contextlib
from collections.abc import Iterator

from core.models.backends import torch_as_new
from core.references import OwnPath
from core.seeds import OwnGenerators


class Guest:
    """What one run changes of the process, kept apart from one call to the next."""

    def __init__(self) -> None:
        self._path, self._generators = OwnPath(), OwnGenerators()

    @contextlib.contextmanager
    def visit(self, *, computing: bool) -> Iterator[None]:
        """`computing` says that models or environments will run in this process.

        Otherwise the generators are left alone, since the caller's other threads may be drawing from them.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._path)
            if computing:
                stack.enter_context(self._generators)
                stack.enter_context(torch_as_new())
            yield
