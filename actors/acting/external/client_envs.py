"""Clients' episodes as a group of environments: which calls a tick takes, and who plays and logs each."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repertory.actors.acting.external.leased_lanes import Lease, LeasedLanes
from repertory.actors.acting.external.scores import ClientScores
from repertory.actors.planning.plan import Plan
from repertory.actors.serving.calls import Call, CallReader
from repertory.actors.serving.desk import Desk, Episode
from repertory.actors.serving.encodings import Refusal
from repertory.core.data.columns import Array
from repertory.core.envs.interface import EnvGroup
from repertory.core.playing.opponents import OpponentLanes, PolicyByAgent
from repertory.core.settings import env as env_settings
from repertory.core.user_code import name_of


class Players(NamedTuple):
    """What plays the agents, where the policies in training do not.

    Attributes:
        training: In an episode that is trained on. These are the scripts.
        candidate: In an episode that counts towards a score.
        latest: In any other episode that a client has marked for scoring.
    """

    training: PolicyByAgent
    candidate: PolicyByAgent
    latest: PolicyByAgent


@dataclass(eq=False)
class _Terms:
    """What a client asked for at an episode's start, and what it got."""

    lease: Lease
    max_wait: float
    resumed: bool
    marked: bool  # for scoring, by the client
    scoring: bool


class ClientEnvs(Desk, EnvGroup):
    """A `step` answers the calls that the last one took, and takes those that are due next. It never waits.

    Attributes:
        behind_since: When the collector ran out of grants, or infinity while it has one.
        has_room: Whether the collector's logs have room for another tick.
        opponent_lanes: Chooses the actions of the lanes that `Players` play.
        unlogged: For each call to act in training since this was cleared, whether it found no room.
    """

    def __init__(self, plan: Plan, players: Players, scores: ClientScores) -> None:
        settings, mapping = plan.config.env.external, plan.agent_mapping
        assert settings
        Desk.__init__(self, plan.envs, settings.episode_timeout)
        EnvGroup.__init__(self, plan.envs)
        self.reader = CallReader(
            mapping.by_agent, by_agent=bool(settings.agents), state_size=settings.state_size, bounded=True
        )
        self.leased = LeasedLanes(mapping, plan.envs)
        self.lanes = self.leased.lanes
        self.opponent_lanes = OpponentLanes(self.lanes, mapping)
        self.behind_since = time.monotonic()
        self.has_room = True
        self.unlogged: list[bool] = []
        self._plan, self._settings, self._players, self._scores = plan, settings, players, scores
        self._terms: dict[Episode, _Terms] = {}
        self._asking: list[tuple[Call, Episode]] = []
        self._next_sweep = 0.0
        # An algorithm can learn from another's action if it replays steps, and records nothing of choosing.
        self._own_actions_only = {
            agent: name_of(policy.settings.algorithm)
            for policy in plan.policies
            if not (
                policy.frozen
                or (policy.table.wants.replayed and set(policy.algorithm().choice) == {"action"})
            )
            for agent in policy.agents
        }

    @property
    def asking(self) -> list[tuple[Call, Lease]]:
        """The calls that the next `step` answers."""
        return [(call, self._terms[episode].lease) for call, episode in self._asking]

    # The desk's decisions.

    def begin(self, episode: Episode, call: Call) -> bool:
        body = call.body
        counted = body.score is not False and not body.resumed and self._scores.enlist(episode)
        max_wait = self._settings.max_wait if body.max_wait is None else body.max_wait
        terms = _Terms(
            self.leased.lease(), max_wait, bool(body.resumed), bool(body.score), counted or bool(body.score)
        )
        self._terms[episode] = terms
        players = self._players
        self.opponent_lanes.assign(
            terms.lease.env,
            players.candidate if counted else players.latest if body.score else players.training,
        )
        return terms.scoring

    def admits(self, call: Call, episode: Episode | None) -> bool:
        if not episode:
            raise Refusal(422, "episode", "it is missing; a run learns from episodes, so start one first")
        terms = self._terms[episode]
        for agent in call.own_actions:
            field = f"action{self.reader.suffix(agent)}"
            if algorithm := self._own_actions_only.get(agent):
                raise Refusal(
                    422,
                    field,
                    f"{algorithm} learns only from its own actions; dqn, sac and td3 can use yours",
                )
            if terms.marked:
                raise Refusal(
                    422, field, "an episode that is marked for scoring must take the policy's actions"
                )
        needs_state = self._settings.state_size and self._plan.agent_mapping.with_critic("state")
        if needs_state and call.seen and call.body.state is None:
            raise Refusal(422, "state", "it is missing, and a critic sees it")
        needs_grant = not terms.scoring and (terms.lease.logged or call.kind == "act")
        return (
            not needs_grant
            or self.behind_since == math.inf
            or time.monotonic() >= self.behind_since + terms.max_wait
        )

    def rewarded(self, episode: Episode, rewards: dict[str, float]) -> None:
        self._terms[episode].lease.earn(rewards)

    # The ticks.

    def step(self, chosen: Mapping[str, Array]) -> int:
        for call, asker in self._asking:
            actions = self.leased.actions(self._terms[asker].lease, call, chosen)
            self.answer(call, asker, self.reader.action_answer(actions))
        self._asking.clear()

        self.leased.clear()
        steps = 0
        for call, episode in self.take():
            assert episode
            steps += self._write(call, episode)
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + min(self._settings.episode_timeout / 4, 1)
            for episode in self.abandoned():
                self.leased.lose(self._terms.pop(episode).lease)
                self._scores.fail(episode, "they were silent for longer than env.external.episode_timeout")
        self.leased.complete()
        return steps

    def _write(self, call: Call, episode: Episode) -> bool:
        """Writes a call that has been taken into its lanes. Returns whether that stores a step."""
        terms = self._terms[episode]
        too_long = call.kind == "act" and episode.length > self._plan.config.evaluator.max_steps
        if terms.scoring and (too_long or call.own_actions):
            if too_long:  # It is scored as it stands.
                self._scores.finish(episode, self._measures(episode, call) | {"length": episode.length - 1})
            self._scores.withdraw(episode)
            if not terms.marked:
                terms.scoring = False
                self.opponent_lanes.assign(terms.lease.env, self._players.training)
        stored = self.leased.write(terms.lease, call, logged=self.has_room and not terms.scoring)
        if call.kind == "act":
            self._asking.append((call, episode))
            if not terms.scoring:
                self.unlogged.append(not self.has_room)
            return stored

        measures = self._measures(episode, call)
        played = episode.length and not call.body.abandoned
        if played:
            self._scores.finish(episode, measures)
        else:
            self._scores.fail(episode, "their clients abandoned them")
        if played and not (terms.scoring or terms.resumed):
            self.finished.singles.append(
                (terms.lease.env, measures.pop("return"), int(measures.pop("length")), measures)
            )
        del self._terms[episode]
        self.end(call, episode)
        return stored

    def _measures(self, episode: Episode, call: Call) -> dict[str, float]:
        """Returns an episode's measures so far, by the names that `evaluator.metric` has for them."""
        measures = {"return": episode.mean_return, "length": episode.length}
        policies = self._plan.agent_mapping.agents
        for policy, agents in policies.items() if len(policies) > 1 else ():
            if returns := [episode.returns[agent] for agent in agents if agent in episode.returns]:
                measures[f"return/{policy}"] = sum(returns) / len(returns)
        return measures | call.measures

    # Clients build, reset and close their own environments.

    def reset(self) -> None:
        """Does nothing."""

    def follow(self, settings: env_settings.EnvSettings, calls: Sequence[env_settings.Call]) -> None:
        """Does nothing, since an external run has no calls and no curriculum."""

    def rebuild(self) -> None:
        raise NotImplementedError("an external run has no curriculum")

    def close(self) -> None:
        """Does nothing."""
