"""What `repertory serve` runs: it answers the protocol from a checkpoint, and follows that as it changes."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import prometheus_client

from repertory.actors.serving.access import Credentials
from repertory.actors.serving.calls import Call, CallReader
from repertory.actors.serving.desk import Desk, Episode, Turn
from repertory.actors.serving.encodings import Refusal
from repertory.actors.serving.served_policies import Memory, Row, ServedPolicies
from repertory.actors.serving.server import Server
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.checkpoints.loading import LoadedCheckpoint
from repertory.core.settings.external import ServerSettings

_LOOK_SECONDS = 0.25  # between two looks at the checkpoint, and for abandoned episodes


class _CheckpointDesk(Desk):
    """Answers every call at once, from the policies of a checkpoint."""

    def __init__(self, policies: ServedPolicies, most_episodes: int, timeout: float) -> None:
        super().__init__(most_episodes, timeout)
        self.policies = policies
        self.reader = CallReader(policies.agents, by_agent=policies.by_agent)
        self.memories: dict[Episode, Memory] = {}

    def begin(self, episode: Episode, call: Call) -> bool:
        self.memories[episode] = self.policies.new_memory()
        return False

    def admits(self, call: Call, episode: Episode | None) -> bool:
        if not episode and self.policies.recurrent:
            raise Refusal(
                422, "episode", "it is missing; this policy has a memory, so start an episode first"
            )
        return True

    def serve(self, turns: list[Turn]) -> int:
        """Answers the calls that were taken. Returns how many rows the networks were given."""
        rows: list[Row] = []
        for call, episode in turns:
            memory = self.memories[episode] if episode else self.policies.new_memory()
            rows += [(agent, call.seen[agent], memory) for agent in call.acting]
            for agent in call.ends:
                memory.states.pop(agent, None)
        actions = iter(self.policies.act(rows))
        for call, episode in turns:
            if episode and call.kind == "end":
                self.end(call, episode)
                del self.memories[episode]
            else:
                self._give(call, episode, {agent: next(actions) for agent in call.acting})
        return len(rows)

    def _give(self, call: Call, episode: Episode | None, actions: dict[str, Any]) -> None:
        for agent, action in actions.items():
            if isinstance(action, Exception):
                problem = f"the policy cannot act on it ({type(action).__name__}: {action})"
                self.fail(call, episode, Refusal(422, f"observation{self.reader.suffix(agent)}", problem))
                self.memories.pop(episode, None)  # type: ignore[arg-type]
                return
        for agent, chosen in call.own_actions.items():
            actions[agent] = self.policies.as_given(agent, chosen)
        self.answer(call, episode, self.reader.action_answer(actions))


def _stamp(path: Path) -> list[tuple[int, ...]]:
    """Returns something that changes when the checkpoint at a path does."""
    folder = CheckpointFolder(path)
    for file in (folder.best, folder.latest) if path.is_dir() else (path,):
        with contextlib.suppress(OSError):
            found = file.stat()
            return [(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)]
    return []


class Service:
    """Serves the checkpoint at a path, and whichever takes its place.

    Args:
        path: A checkpoint file, or a run directory.
        name: As for `ServedPolicies`, like `sample`.
        trust: Whether a checkpoint outside its run directory may import the modules that it names.
        most_episodes: How many episodes may be in progress.
        say: Tells the user of a new checkpoint, or of one that cannot be used.
    """

    def __init__(
        self,
        path: Path,
        settings: ServerSettings,
        credentials: Credentials,
        *,
        name: str | None,
        sample: bool,
        trust: bool,
        most_episodes: int,
        say: Callable[[str], None],
    ) -> None:
        self._path, self._trust, self._say = path, trust, say
        self._stamp = _stamp(path)
        policies = ServedPolicies(self._load(), name, sample=sample)
        desk = self._desk = _CheckpointDesk(policies, most_episodes, settings.episode_timeout)
        self._server = Server(settings, credentials, desk.reader, self._on_calls, self._health)

        registry = self._server.registry
        self._rows = prometheus_client.Summary(
            "repertory_batch_rows", "Observations that were acted on together.", registry=registry
        )
        self._reloads = prometheus_client.Counter(
            "repertory_reloads", "Checkpoints that came after the first.", ["result"], registry=registry
        )
        self._abandoned = prometheus_client.Counter(
            "repertory_abandoned_episodes", "Episodes that timed out.", registry=registry
        )
        for key, meaning in (
            ("episodes", "Episodes in progress."),
            ("env_steps", "The env steps of the checkpoint that is served."),
        ):
            gauge = prometheus_client.Gauge(f"repertory_served_{key}", meaning, registry=registry)
            gauge.set_function(lambda key=key: self._health()[key])  # type: ignore[misc]

    def _load(self) -> LoadedCheckpoint:
        return LoadedCheckpoint(self._path, {}, trust=self._trust, with_env=False)

    def _health(self) -> dict[str, Any]:
        checkpoint = self._desk.policies.loaded.checkpoint
        return {
            "episodes": len(self._desk.episodes),
            "env_steps": checkpoint.env_steps,
            "updates": checkpoint.updates,
        }

    async def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serves until SIGINT or SIGTERM, and then finishes the requests that are under way."""
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await self._server.start(listener)
        on_ready()
        while not stopping.is_set():
            for episode in self._desk.abandoned():
                del self._desk.memories[episode]
                self._abandoned.inc()
            await self._follow_checkpoint()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _LOOK_SECONDS)
        await self._server.stop()

    def _on_calls(self, calls: list[Call]) -> None:
        desk = self._desk
        desk.waiting += calls
        while desk.waiting:
            if rows := desk.serve(desk.take()):
                self._rows.observe(rows)
        self._server.deliver(desk.answers())

    async def _follow_checkpoint(self) -> None:
        """Takes up a checkpoint that has changed. Another thread reads it, while requests are answered."""
        stamp = await asyncio.to_thread(_stamp, self._path)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            loaded = await asyncio.to_thread(self._load)
            self._desk.policies = self._desk.policies.succeeded_by(loaded)
        except Exception as error:  # Whatever is wrong with the new one, the old one still serves.
            self._reloads.labels("refused").inc()
            self._say(f"still serving the earlier checkpoint: {error}")
        else:
            self._reloads.labels("taken").inc()
            self._say(f"now serving the checkpoint of {loaded.checkpoint.env_steps:,} env steps")
