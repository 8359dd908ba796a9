# The types of berth.pyx, which has the docstrings.

from typing import Any, Final

INFO_NAMES: Final[tuple[str, ...]]

class Ports:
    def __init__(self, arrays: Any, generators: list[Any], rounds: int, load: float) -> None: ...
    def reset(self) -> None: ...
    def step(self) -> None: ...
