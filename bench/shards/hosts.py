"""Starts a run whose head and shards are each in a network namespace."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tests.support.launch import Launch, overrides
from tests.support.network import Network


class Hosts:
    """A head, and the shards `s1`, `s2` and so on, each with one collector."""

    def __init__(self, stack: contextlib.ExitStack, count: int, delay_ms: float) -> None:
        self._stack = stack
        self.network = stack.enter_context(contextlib.closing(Network()))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.names = [f"s{number}" for number in range(1, count)]
        self._prefixes = {"head": self.network.add("head")}
        self._prefixes |= {name: self.network.add(name, delay_ms) for name in self.names}
        self.shards: dict[str, Any] = {}

    def launch(self, config: str | Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        if not isinstance(config, str):
            (path := self.folder / "config.yaml").write_text(json.dumps(config))
            config = str(path)
        if self.names:
            listen = f"{self.network.address('head')}:0"
            settings = {"learner.hosts": 1 + len(self.names), "cluster.listen": listen, **settings}
        self.run = Launch(self.folder / "run", config, *overrides(settings), prefix=self._prefixes["head"])
        self._stack.callback(self.run.close)
        for name in self.names:
            self.attach(name)

    def attach(self, name: str) -> None:
        words = "--learner", "--collectors", 1, "--logs", self.folder / name
        self.shards[name] = self.run.attach(*words, prefix=self._prefixes[name])
        self._stack.callback(self.shards[name].close)


@contextlib.contextmanager
def running(
    config: str | Mapping[str, Any],
    settings: Mapping[str, Any],
    count: int,
    delay_ms: float = 0,
) -> Iterator[Hosts]:
    """Runs on `count` hosts. Packets to and from a shard take `delay_ms`."""
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack, count, delay_ms)
        hosts.launch(config, settings)
        yield hosts
