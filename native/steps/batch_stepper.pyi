# The types of batch_stepper.pyx, which has the docstrings.

from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

class BatchStepper:
    call_step: Callable[[], object]
    call_reset: Callable[[], object]
    present: NDArray[Any]
    def __init__(
        self,
        arrays: Any,
        lanes: Any,
        columns: Iterable[str],
        checks: Iterable[Callable[[], object]],
        send_actions: Iterable[Callable[[NDArray[Any]], object]],
        before_reset: Iterable[Callable[[], object]],
        teams: NDArray[Any],
        info: NDArray[Any],
        activity: NDArray[Any],
        finished: list[NDArray[Any]],
        on_error: Callable[[Exception], None],
    ) -> None: ...
    def reset(self) -> None: ...
    def step(self, chosen: NDArray[Any]) -> int: ...
    def running(self, env: int) -> NDArray[Any]: ...
