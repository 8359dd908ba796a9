from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

DTYPES: tuple[str, ...]
MOST_AXES: int

def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str) -> None: ...
def vector_width() -> int: ...
def kernels() -> Collection[tuple[str, str]]: ...

class Crew:
    def __init__(self, size: int) -> None: ...

class Routine:
    seconds: NDArray[Any]
    def __init__(
        self, instructions: list[tuple[Any, ...]], slots: int, forks: Sequence[tuple[int, int, int, int]] = ()
    ) -> None: ...
    def bind(self, slot: int, array: NDArray[Any]) -> None: ...
    def bind_rows(self, wanted: tuple[Any, ...], columns: dict[str, Any], start: int, rows: int) -> bool: ...

class RowCall:
    runs: int
    def __init__(
        self,
        routine: Routine,
        guards: list[Any],
        rows: int,
        inputs: Iterable[Any],
        results: Iterable[Any],
        crew: Crew | None,
        timed: bool,
        steady: int,
    ) -> None: ...
    def __call__(self, columns: Any) -> dict[str, NDArray[Any]] | None: ...
    def into(
        self, columns: dict[str, NDArray[Any]], results: dict[str, NDArray[Any]]
    ) -> Callable[[], bool] | None: ...

def run(
    routines: tuple[Routine, ...], runs: int = 1, crew: Crew | None = None, timed: bool = False
) -> int: ...
