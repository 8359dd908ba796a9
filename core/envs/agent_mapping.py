"""Works out which policy plays which agent, and on which side."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from repertory.core import user_code
from repertory.core.data.columns import Array
from repertory.core.data.policy_spaces import ACTING, CENTRAL, FLAGS, Spaces
from repertory.core.data.spaces import Space
from repertory.core.envs.env_info import EnvInfo
from repertory.core.envs.interface import Lanes
from repertory.core.errors import ConfigError
from repertory.core.models import features
from repertory.core.settings.config import Config
from repertory.core.settings.policy import TeamSettings

_MOST_NAMES = 12  # of agents, in a message


@dataclass(frozen=True)
class AgentMapping:
    """Which policy plays which agent, and on which side.

    Attributes:
        agents: The agents of each policy, scripted policies included.
        spaces: The spaces of each policy.
        sides: The side, 0 or 1, of each agent and of each seat. It is empty unless the game has two sides.
        critics: What each policy with a centralised critic shows it: `state` or `team`.
        has_players: Whether `env.player` is set, so that seats and agents differ.
        has_teams: Whether `env.sides` gave the sides, and they were not just guessed from two seats.
        sides_in_training: The sides that have a policy in training.
        team_sees_masks: Whether a `team` critic sees masks too, as it does in a model of revision 1.
    """

    agents: dict[str, tuple[str, ...]]
    spaces: dict[str, Spaces]
    sides: dict[str, int] = field(default_factory=dict)
    critics: dict[str, str] = field(default_factory=dict)
    has_players: bool = False
    has_teams: bool = False
    sides_in_training: tuple[int, ...] = (0, 1)
    team_sees_masks: bool = False

    @property
    def by_agent(self) -> dict[str, Spaces]:
        """The spaces of each agent."""
        spaces: dict[str, Spaces] = {}
        for policy, agents in self.agents.items():
            spaces |= dict.fromkeys(agents, self.spaces[policy])
        return spaces

    def lanes(self, envs: int) -> dict[str, Lanes]:
        """Allocates each policy's lanes for so many environments: first environment 0's agents, and so on."""
        return {
            policy: Lanes(self.spaces[policy], envs * len(agents)) for policy, agents in self.agents.items()
        }

    def positions(self, names: Sequence[str]) -> dict[str, Array]:
        """Returns where each policy's agents are among these names of all agents."""
        position_of = {name: position for position, name in enumerate(names)}
        return {policy: np.array([position_of[each] for each in own]) for policy, own in self.agents.items()}

    def with_critic(self, kind: str) -> list[str]:
        """Returns the policies whose centralised critic is of this kind."""
        return [policy for policy, critic in self.critics.items() if critic == kind]

    def team_of(self, policy: str) -> Array:
        """Returns the team of each of a policy's agents. Without `env.sides`, all agents are team 0."""
        return np.array([self.sides[agent] if self.has_teams else 0 for agent in self.agents[policy]])

    def team_view(self, policy: str) -> Space:
        """Returns what a `team` critic sees of this policy's observations."""
        return _team_view(self.spaces[policy], self.team_sees_masks)

    def require_sides(self, key: str) -> None:
        """Raises a `ConfigError` about the setting `key` unless the game has two sides."""
        if not self.sides:
            agents = _listed(self.by_agent)
            raise ConfigError(f"{key} needs a game of two sides; divide {agents} with env.sides", key)


def map_agents(config: Config, facts: EnvInfo) -> AgentMapping:
    """Gives an environment's agents to a config's policies, and works out each policy's spaces."""
    agents = _agents_by_policy(config, list(facts.agents))
    team_sees_masks = any(
        getattr(entry.settings, "critic", None) == "team" and entry.settings.model.revision == 1
        for entry in config.all_policies.values()
    )
    spaces = {}
    critics = {}
    for policy, its_agents in agents.items():
        entry = config.entry(policy)
        spaces[policy] = _shared_spaces(policy, its_agents, facts)
        for key, shape in entry.settings.keep_info.items():
            spaces[policy] = _with_kept_info(spaces[policy], key, tuple(shape))
        if isinstance(entry.settings, TeamSettings) and not entry.script:
            _require_team(config, policy, its_agents, facts)
            flags = Space("MultiBinary", "bool", (len(its_agents),), low=(0,), high=(1,))
            spaces[policy] = spaces[policy].keeping("acting agents", flags)
        critic = getattr(entry.settings, "critic", "own")
        if critic == "auto":
            critic = "state" if facts.state_size else "team"
        if critic != "own" and not entry.script:
            size = _central_size(critic, facts, team_sees_masks)
            spaces[policy] = spaces[policy].keeping("central", _floats((size,)))
            critics[policy] = critic
    sides = _sides(config, facts)
    return AgentMapping(
        agents=agents,
        spaces=spaces,
        sides=sides,
        critics=critics,
        has_players=config.env.player is not None,
        has_teams=bool(config.env.sides),
        sides_in_training=_sides_in_training(config, agents, sides),
        team_sees_masks=team_sees_masks,
    )


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name equals one of the patterns, or matches it as a glob such as `red_*`."""
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _policy_of_each(config: Config, agents: list[str]) -> dict[str, str]:
    """Gives each agent to the entry of `policies` that `policy_map` names, or else the first that matches."""
    entries = config.all_policies
    policy_map = user_code.resolve(config.policy_map, "policy_map")
    policy_of = {}
    for agent in agents:
        policy = policy_map(agent) if policy_map else None
        if policy is not None and policy not in entries:
            message = f"policy_map gives {agent} to {policy!r}, not one of {', '.join(entries)}"
            raise ConfigError(message, "policy_map")
        if not policy:
            policy = next((name for name, entry in entries.items() if matches(agent, entry.agents)), None)
        if policy is not None:
            policy_of[agent] = policy
    if unmatched := [agent for agent in agents if agent not in policy_of]:
        raise ConfigError(f"no policy matches the agents {_listed(unmatched)}", "policies")
    return policy_of


def _agents_by_policy(config: Config, agents: list[str]) -> dict[str, tuple[str, ...]]:
    """Groups the agents by policy. An `independent` entry becomes one policy for each of its agents."""
    policy_of = _policy_of_each(config, agents)
    by_policy: dict[str, tuple[str, ...]] = {}
    for name, entry in config.all_policies.items():
        its_agents = tuple(agent for agent in agents if policy_of[agent] == name)
        if not its_agents:
            message = f"policy {name} gets no agent; the agents are {_listed(agents)}"
            raise ConfigError(message, f"policies.{name}")
        if entry.independent:
            for agent in its_agents:
                suffix = re.sub(r"[^A-Za-z0-9_-]", "_", agent)
                by_policy[f"{name}.{suffix}"] = (agent,)
        else:
            by_policy[name] = its_agents
    if sum(map(len, by_policy.values())) < len(agents):
        raise ConfigError("independent agents need names that differ in more than punctuation", "policies")
    return by_policy


def _shared_spaces(policy: str, agents: tuple[str, ...], env_info: EnvInfo) -> Spaces:
    """Returns the spaces of a policy's agents, which must all have the same."""
    first = agents[0]
    spaces = env_info.agents[first]
    if other := next((agent for agent in agents if env_info.agents[agent] != spaces), None):
        raise ConfigError(
            f"agents {first} and {other} have different spaces, so they cannot share a policy. Give each"
            f" kind its own, as in policies: {{first: {{agents: [{first}]}},"
            f" second: {{agents: [{other}]}}}}, or set independent: true on an entry of policies",
            f"policies.{policy}",
        )
    return spaces


def _require_team(config: Config, policy: str, agents: tuple[str, ...], env_info: EnvInfo) -> None:
    """Refuses joint steps for agents that cannot be one team."""
    name = user_code.name_of(config.entry(policy).settings.algorithm)
    if not env_info.seats:
        raise ConfigError(f"{name} trains a team, but there is only one agent; use dqn", "policy.algorithm")
    if config.env.sides or config.league.opponents:
        sides = _sides(config, env_info)
        if len({sides.get(agent) for agent in agents}) > 1:
            message = f"{name} trains its agents as one team, but {_listed(agents)} are on two sides"
            raise ConfigError(f"{message}; give each side an entry under policies", "policies")


def _with_kept_info(spaces: Spaces, key: str, shape: tuple[int, ...]) -> Spaces:
    """Adds the column for one entry of `policy.keep_info`."""
    if f"info[{key!r}]" in (ACTING, CENTRAL, FLAGS, *spaces.seen):
        raise ConfigError(f"policy.keep_info cannot have {key}, which is Repertory's own", "policy.keep_info")
    return spaces.keeping(key, _floats(shape))


def _floats(shape: tuple[int, ...]) -> Space:
    """Returns the space of a float32 column in `info`. Its bounds are only placeholders."""
    return Space("Box", "float32", shape, low=(0,), high=(0,))


def _team_view(spaces: Spaces, with_masks: bool) -> Space:
    if spaces.mask and not with_masks:
        return spaces.observation.unmasked
    return spaces.observation


def _central_size(critic: str, env_info: EnvInfo, team_sees_masks: bool) -> int:
    """Returns how many numbers a centralised critic sees beyond its agent's observation."""
    if not env_info.seats:
        raise ConfigError(f"policy.critic is {critic}, but there is only one agent", "policy.critic")
    if critic == "team":
        views = (_team_view(spaces, team_sees_masks) for spaces in env_info.agents.values())
        return sum(map(features.width, views))
    if not env_info.state_size:
        raise ConfigError("the environment has no state(); policy.critic can be team", "policy.critic")
    return env_info.state_size


def _sides(config: Config, env_info: EnvInfo) -> dict[str, int]:
    """Returns the side of each seat and of each agent, or nothing if the game does not have two sides."""
    seats = list(dict.fromkeys(env_info.seats.values()))
    patterns = config.env.sides
    if patterns is not None:
        matched = {}
        for seat in seats:
            matched[seat] = [side for side in (0, 1) if matches(seat, patterns[side])]
        if wrong := [seat for seat in seats if len(matched[seat]) != 1]:
            raise ConfigError(f"env.sides must put {_listed(wrong)} on exactly one side", "env.sides")
        by_seat = {seat: side for seat, (side,) in matched.items()}
        if set(by_seat.values()) != {0, 1}:
            raise ConfigError("env.sides leaves a side without agents", "env.sides")
    elif len(seats) == 2:
        by_seat = {seat: side for side, seat in enumerate(seats)}
    else:
        return {}
    return by_seat | {agent: by_seat[seat] for agent, seat in env_info.seats.items()}


def _sides_in_training(
    config: Config, agents: dict[str, tuple[str, ...]], sides: dict[str, int]
) -> tuple[int, ...]:
    """Returns the sides that have an agent whose policy is neither scripted nor frozen."""
    in_training: set[int] = set()
    for policy, its_agents in agents.items():
        entry = config.entry(policy)
        if not (entry.script or entry.frozen):
            in_training.update(sides.get(agent, 0) for agent in its_agents)
    return tuple(sorted(in_training))


def _listed(names: Iterable[str]) -> str:
    """Joins names for a message, and only counts those beyond the first few."""
    names = list(names)
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text
