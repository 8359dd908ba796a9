"""A policy behind FastAPI and Uvicorn, as one would write it: with a plain handler, or with `async`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from bench import load
from bench.timing import answer


def serve(port: int, *, in_event_loop: bool) -> None:
    import fastapi
    import pydantic
    import torch
    import uvicorn
    from torch import nn

    torch.set_num_threads(1)
    network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))

    class Request(pydantic.BaseModel):
        observation: list[float]

    def act(request: Request) -> dict[str, int]:
        with torch.inference_mode():
            return {"action": int(network(torch.tensor(request.observation)).argmax())}

    async def act_async(request: Request) -> dict[str, int]:
        return act(request)

    app = fastapi.FastAPI()
    app.post("/v1/act")(act_async if in_event_loop else act)
    uvicorn.run(app, port=port, log_level="error", access_log=False)


def measured(measure: Callable[[Any], float], in_event_loop: bool, seed: int) -> float:
    program = "from bench.peers.fastapi_server import serve; serve({}, in_event_loop={})"
    return measure(lambda port: [sys.executable, "-c", program.format(port, in_event_loop)])


if __name__ == "__main__":
    measures = {"serve": load.requests_a_second, "serve-latency": load.p99_microseconds}
    answer(
        {
            name + suffix: functools.partial(measured, measure, bool(suffix))
            for name, measure in measures.items()
            for suffix in ("", "-async")
        }
    )
