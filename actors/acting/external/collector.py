"""The collector of a run with `env.external`. It serves clients, and stands in for the evaluator too."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Mapping

import numpy as np

from repertory.actors.acting.collector import Collector, Group
from repertory.actors.acting.external.client_envs import ClientEnvs, Players
from repertory.actors.acting.external.scores import ClientScores
from repertory.actors.acting.external.server_thread import ServerThread
from repertory.actors.planning.shared_layout import Subscription
from repertory.actors.protocol.link import Dismiss
from repertory.actors.protocol.messages import Evaluate, PlayedOff, PlayOff
from repertory.actors.runtime.actor import handles
from repertory.actors.runtime.messages import Address
from repertory.actors.serving.calls import Call
from repertory.actors.serving.encodings import Refusal
from repertory.core.algorithms.context import Explorer
from repertory.core.backends.select import make_network
from repertory.core.checkpoints.file_format import CheckpointFolder
from repertory.core.data.columns import Array
from repertory.core.playing.opponents import PolicyByAgent
from repertory.core.playing.policy import NetworkPolicy

_LOOK_SECONDS = 0.02  # between two looks at the calls that are held back, and at the clocks
_FRAGMENT_SECONDS = 1  # Steps that come slowly are sent after so long, however few they are.
_FAREWELL_SECONDS = 0.5  # At the end of a run, clients are told so for this long.
_NOISE_TICKS = 16


class ExternalCollector(Collector):
    """A collector whose ticks are set going by clients' calls.

    Few lanes act at one tick, so a grant counts as the env steps that its ticks would have had with all.
    Without a grant it holds calls back for as long as their episodes allow. Then it answers them all the
    same, and logs their steps for as long as its log has room.
    """

    watches = ("replay", "learner")
    _server: ServerThread | None = None  # set here, since `close` runs even if `prepare` fails

    def _add_group(self, index: int) -> None:
        plan = self.plan
        self._scores = ClientScores(plan.config, self.notify)
        self._candidates = [
            Subscription(
                make_network(algorithm.wiring.acting(), policy.acting),
                self.shared.buffer("candidate", policy.name),
            )
            for algorithm, policy in zip(self._algorithms, plan.policies, strict=True)
        ]
        players = Players(self._scripts, self._greedy(self._candidates), self._greedy(self._models))
        self._envs = ClientEnvs(plan, players, self._scores)
        self._group = group = Group(plan.channel(0, index), self._envs)
        self._groups = (group,)
        owners = self._envs.leased.owners
        group.writers = [
            self._make_writer(at, group, owners[policy.name]) for at, policy in enumerate(plan.policies)
        ]
        group.fragment_slots = self.shared.fragments(group.channel)

    def _greedy(self, models: list[Subscription]) -> PolicyByAgent:
        """Returns what plays every agent greedily with these networks, or by its script."""
        players = dict(self._scripts)
        for algorithm, policy, model in zip(self._algorithms, self.plan.policies, models, strict=True):
            players |= dict.fromkeys(policy.agents, NetworkPolicy(algorithm, model.network, self._explorer))  # type: ignore[arg-type]
        return players

    def prepare(self) -> None:
        super().prepare()
        self._changed = False  # whether another tick might do something
        self._ended = False
        self._fragment_due = math.inf
        self._explorer = Explorer(self._explorer.rng, self.counters.env_steps, updates=self.counters.updates)
        settings = self.plan.config.env.external
        assert settings and self.port.given is not None
        self._server = ServerThread(
            settings, self._envs.reader, self.port.given, self._on_calls, self._health
        )
        self.port.watch(self._server)
        self.port.every(_LOOK_SECONDS, lambda: self._on_calls([]))

    def _health(self) -> dict[str, int]:
        return {
            "episodes": len(self._envs.episodes),
            "env_steps": self.counters.env_steps,
            "updates": self.counters.updates,
        }

    @handles(Dismiss)
    def _on_dismiss(self, supervisor: Address, message: Dismiss) -> None:
        self._ended = True

    def finish(self) -> None:
        if self._ended and self._server:
            self._server.refuse_all(Refusal(410, None, "the run has ended"))
            time.sleep(_FAREWELL_SECONDS)

    def close(self) -> None:
        if self._server:
            self._server.close()

    # Scores.

    @handles(Evaluate)
    def _on_evaluate(self, learner: Address, message: Evaluate) -> None:
        for candidate in self._candidates:
            candidate.refresh()
        bar = message.bar
        if bar is None:  # `best` cannot play again, so it has only the score that it was saved with.
            with contextlib.suppress(OSError):
                bar = CheckpointFolder(self.plan.current_run_dir()).best_score(self.live.config.resolved())
        self._scores.begin(-math.inf if bar is None else bar, functools.partial(self.port.send, learner))

    @handles(PlayOff)
    def _on_play_off(self, learner: Address, message: PlayOff) -> None:
        self.port.send(learner, PlayedOff(won=False))

    def left(self, peer: Address) -> None:
        super().left(peer)
        if peer.role == "learner":
            self._scores.cancel()

    # Ticks.

    def _on_calls(self, calls: list[Call]) -> None:
        self._envs.waiting += calls
        self._changed = True

    def _begin(self, group: Group) -> None:
        group.begun = True

    def _request_inference(self, group: Group) -> None:
        """Notes that a grant or a peer has come. The networks run here, so there is nothing to request."""
        self._changed = True

    @property
    def runnable(self) -> bool:
        return self._changed

    @property
    def waiting_on(self) -> str | None:
        return "clients" if self._group.grants else "replay for a grant"

    def work(self) -> None:
        assert self._server
        envs = self._envs
        self._follow_changes()
        self._changed = self._take_weights()
        for _ in self.port.turn():
            if not self._changed:
                return
            self._send_if_due()
            envs.has_room = not any(writer.recorder.full for writer in self._group.writers)
            envs.behind_since = math.inf if self._group.grants else min(envs.behind_since, time.monotonic())
            if self.counters.env_steps >= (self.plan.config.stop.env_steps or math.inf):
                envs.behind_since = -math.inf  # No grant will come, and the last score needs new episodes.
            envs.waiting += self._server.arrived()
            self._group.env_steps += envs.step(self._act() if envs.asking else {})
            answers = envs.answers()
            self._server.deliver(answers)
            self._record()
            self._changed = bool(envs.asking or (answers and envs.waiting))

    def _take_weights(self) -> bool:
        """Takes the newest weights. Returns whether a learner has published any yet."""
        try:
            self._refresh_weights(self._group, within_fragment=self._group.env_steps > 0)
        except LookupError:
            return False
        return True

    def _act(self) -> dict[str, Array]:
        """Returns each policy's actions, of which only those of the acting lanes are new."""
        envs = self._envs
        actions = {}
        writers = {writer.plan.name: writer for writer in self._group.writers}
        for model, (name, writer) in zip(self._models, writers.items(), strict=True):
            if len(rows := np.flatnonzero(envs.lanes[name].acting)):
                call = writer.prepare(self._explorer, _NOISE_TICKS)
                actions[name] = writer.batch_policy.act_in(rows, model.network, *call)
        envs.opponent_lanes.act(actions)
        for asked, lease in envs.asking:
            for agent, own in asked.own_actions.items():
                name, row = envs.leased.row(lease, agent)
                if name in writers:
                    writers[name].batch_policy.replace_action(row, own)
        self.has_worked = True
        return actions

    def _record(self) -> None:
        self._envs.opponent_lanes.stepped()
        for writer, version in zip(self._group.writers, self._versions, strict=True):
            with writer.batch_policy.memory_kept(self._envs.leased.cut[writer.plan.name]):
                writer.record(version)
        self._measure_episodes(self._group)

    def _send_if_due(self) -> None:
        """Answers the oldest grant, if its steps are in, or the log is full, or the first step has waited."""
        group, now = self._group, time.monotonic()
        full = any(writer.recorder.full for writer in group.writers)
        if group.env_steps:
            self._fragment_due = min(self._fragment_due, now + _FRAGMENT_SECONDS)
        if group.grants and (
            full or now >= self._fragment_due or group.env_steps >= group.grants[0].ticks * self.plan.envs
        ):
            self._fragment_due = math.inf
            self._send_fragment(group)

    def gauges(self) -> Mapping[str, float]:
        envs = self._envs
        if envs.unlogged:
            self.measure("collector/unlogged", statistics.fmean(envs.unlogged), len(envs.unlogged))
            envs.unlogged.clear()
        return {**super().gauges(), "collector/episodes": len(envs.episodes)}
