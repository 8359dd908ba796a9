"""`repertory.Policy`: a trained policy as users' programs call it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.core.data import masks
from repertory.core.data.columns import Array
from repertory.core.envs.interface import Lanes
from repertory.core.errors import UsageError
from repertory.core.playing.policy import BatchPolicy, NetworkPolicy, draw

Members = Sequence[tuple[float, NetworkPolicy]]  # networks, each with its share of the episodes


class _Rows:
    """Acts with one network on a fixed number of observations, and keeps the recurrent state of each."""

    def __init__(self, member: NetworkPolicy, count: int) -> None:
        self.member = member
        spaces = member.algorithm.spaces
        self.lanes = Lanes(spaces, count)
        self.lanes.acting[:] = True
        self.batch_policy = BatchPolicy(member.algorithm, self.lanes, whole=member.network.native)
        self._writers = spaces.writers(self.lanes.observation, final=True)
        self._batch_writers = spaces.observation.writers(self.lanes.observation, batched=True)

    def observe(self, observations: Sequence[Any], given_masks: Sequence[Any] | None) -> None:
        """Writes a list of single observations to the rows."""
        for writer in self._writers:
            for row, observation in enumerate(observations):
                writer.write(observation, row)
        self._set_masks(given_masks)

    def observe_batch(self, observations: Any, given_masks: Sequence[Any] | None) -> None:
        """Writes observations whose arrays each have a row for all."""
        if self.lanes.spaces.observation.mask:  # Only the writers of single rows turn that into flags.
            self.observe([masks.row_of(observations, row) for row in range(self.lanes.count)], given_masks)
            return
        for writer in self._batch_writers:
            writer.write(observations, 0)
        self._set_masks(given_masks)

    def _set_masks(self, given: Sequence[Any] | None) -> None:
        lanes, actions = self.lanes, self.lanes.actions
        self.batch_policy.mask = lanes.mask
        if given is None:
            if lanes.spaces.mask_in_info:
                raise ValueError(
                    "this policy was trained with a mask, and has not learned to avoid what that"
                    " forbids; pass"
                    ' mask=info["action_mask"], or mask=env.action_masks()'
                )
            return
        self.member.algorithm.wiring.require_maskable()
        if len(given) != lanes.count:
            raise ValueError(f"mask must have a row for each of the {lanes.count} observations")
        try:
            flags = np.array([masks.flags(actions.space, mask, "this one") for mask in given], np.bool_)
        except ValueError as error:
            raise ValueError(f"mask must have a flag for each choice: {error}") from None
        if lanes.mask is not None and not lanes.spaces.mask_in_info:
            flags &= lanes.mask.reshape(flags.shape) != 0
        if not np.logical_or.reduceat(flags, actions.starts, axis=1).all():
            raise ValueError("mask must allow at least one action, and one that the observation allows")
        self.batch_policy.mask = flags

    def act(self, deterministic: bool) -> Array:
        """Returns the chosen action of each row, and moves any recurrent state on."""
        member = self.member
        outputs = member.network(*self.batch_policy.prepare(None if deterministic else member.explorer))
        return self.batch_policy.act(outputs)


class Policy:
    """A trained policy, which chooses actions for one observation, a batch, or all of a game's agents.

    Get one from `repertory.load_policy`, rather than building it yourself:

    ```python
    policy = repertory.load_policy("runs/my-run")
    observation, info = env.reset()
    policy.reset()
    action = policy.act(observation)
    ```

    A policy holds the state of the episodes that it is playing, and is not thread-safe.

    Args:
        members: By the name of each policy, the networks that may play an episode. There are several only
            after PSRO.
        agents: The name of the policy that plays each agent.
        checkpoint: The checkpoint that it came from.
    """

    def __init__(
        self, members: Mapping[str, Members], agents: Mapping[str, str] = {}, checkpoint: Any = None
    ) -> None:
        self._members = members
        self._agents = agents
        self._checkpoint = checkpoint
        self._inspectors: dict[NetworkPolicy, Any] = {}
        self.reset()

    def reset(self, ended: Any = None) -> None:
        """Starts a new episode. Call it before each episode's first `act`.

        A recurrent policy clears its memory, and a PSRO mixture draws the member that plays the episode.
        For any other policy, it makes no difference.

        Args:
            ended: With `act_batch`, a flag for each row that says whether its episode has ended. Only the
                memory of those rows is then cleared.
        """
        if ended is not None:
            if self._batch:
                self._batch.batch_policy.forget(np.asarray(ended, np.bool_))
            return
        first = next(iter(self._members.values()))  # All policies of a snapshot have the same shares.
        self._drawn = draw([share for share, _ in first], first[0][1].explorer.rng)
        self._singles: dict[str | None, _Rows] = {}  # by agent, or under None for a lone observation
        self._batch: _Rows | None = None

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """Chooses the action for one observation, or for each agent in a dict of their observations.

        A recurrent policy also updates its memory, so call this once for each step, in order.

        Args:
            observation: One observation as the environment gives it, without a batch axis. For several
                agents it may be a dict of them by agent, as a parallel PettingZoo environment gives.
            mask: Flags for the choices that are allowed, in any form that an environment may give, such as
                `info["action_mask"]`, or for several agents a dict of those. It is required if training had a
                mask from outside the observation. A mask inside the observation is always obeyed.
            deterministic: If true, the action is the greedy one. If false, it is drawn as a collector would
                draw it.

        Returns:
            The action as the environment's `step` takes it, or a dict of them by agent.

        Raises:
            ValueError: If `mask` is required and missing, does not fit the action space, or allows no action.
        """
        return self._for_each(
            observation, mask, lambda rows: rows.lanes.actions.each(rows.act(deterministic))[0]
        )

    def act_batch(self, observations: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """Chooses the actions for many observations, in one pass of the network.

        A recurrent policy keeps a memory for each row, so give it the same episodes in the same order at
        each step, and `reset` the rows that end.

        Args:
            observations: A batch as a vector environment gives it, or a list of single observations.
            mask: A mask as for `act`, for each row.
            deterministic: As for `act`.

        Returns:
            The actions with a first axis of rows, as a vector environment's `step` takes them.

        Raises:
            ValueError: The batch is empty or has the wrong shape, or a mask is wrong as for `act`.
        """
        member = self._member(None)
        count = _batch_size(observations, member)
        if not self._batch or self._batch.lanes.count != count:
            if self._batch and member.algorithm.model.memory:
                raise ValueError(
                    f"this policy remembers {self._batch.lanes.count} episodes, and was given {count}"
                    " observations; call reset() first"
                )
            self._batch = _Rows(member, count)
        if isinstance(observations, list):
            self._batch.observe(observations, mask)
        else:
            self._batch.observe_batch(observations, mask)
        return self._batch.lanes.actions.batched(self._batch.act(deterministic))

    def probabilities(self, observation: Any, *, mask: Any = None) -> Any:
        """Returns the probability of each discrete choice. It leaves a recurrent policy's memory as it is.

        A policy that has only a greedy action, as DQN does, gives that action the probability 1.

        Args:
            observation: One observation, or a dict of them by agent, as for `act`. A dict gets a dict back.
            mask: As for `act`. A forbidden choice has the probability 0.

        Returns:
            An array with an entry for each choice. If the action has several discrete parts, as a
                `MultiDiscrete` does, it is a list with such an array for each.

        Raises:
            ValueError: The action has no discrete part.
        """
        return self._for_each(observation, mask, self._probabilities, looking=True)

    def _probabilities(self, rows: _Rows) -> Any:
        layout = rows.lanes.actions
        if not layout.groups:
            raise UsageError(
                f"the actions of {layout.space} are continuous; `module` gives their distribution's"
                " parameters"
            )
        groups = self._inspector(rows.member).probabilities(rows.batch_policy)
        if not groups:
            with rows.batch_policy.memory_kept():
                choices, _ = layout.split(rows.act(deterministic=True))
            groups = [
                (np.arange(size) == choice).astype(np.float32)
                for size, choice in zip(layout.sizes, np.ravel(choices), strict=True)
            ]
        return groups[0] if len(groups) == 1 else groups

    def value(self, observation: Any, *, mask: Any = None) -> Any:
        """Returns the discounted return that the policy expects.

        It leaves a recurrent policy's memory as it is.

        That is the critic's value for PPO and its kin, the largest allowed Q-value for DQN, and the lower
        Q-value of the greedy action for SAC. It is in the environment's own rewards, even if training
        normalised them.

        Args:
            observation: One observation, or a dict of them by agent, as for `act`. A dict gets a dict back.
            mask: As for `act`.

        Raises:
            ValueError: The policy has no critic, or one that needs more than the observation.
        """
        return self._for_each(
            observation,
            mask,
            lambda rows: self._inspector(rows.member).value(rows.batch_policy),
            looking=True,
        )

    @property
    def module(self) -> Any:
        """The trained network, as a `torch.nn.Module` in eval mode.

        If you gave `model`, it is an instance of your own module. Otherwise it returns a dict with a tensor
        for each head. It takes a batch of raw observations, and standardises them if training did, by a hook
        whose statistics are not in its state dict. It is a copy, so changing it does not change how this
        policy acts.
        """
        return self._inspector(self._member(None)).module

    def _is_by_agent(self, observation: Any) -> bool:
        """Says whether a dict has agents for its keys, rather than being one observation of a Dict space."""
        if not (isinstance(observation, Mapping) and self._agents):
            return False
        space = next(iter(self._members.values()))[0][1].algorithm.spaces.observation
        own_keys = {key for key, _ in space.parts} if space.kind == "Dict" else set()
        return len(self._members) > 1 or not (own_keys and own_keys <= observation.keys())

    def _member(self, agent: str | None) -> NetworkPolicy:
        """Returns the network that plays an agent in this episode, or for None the only one."""
        names = list(self._members)
        if len(names) == 1 and (agent is None or agent not in self._agents or self._agents[agent] in names):
            return self._members[names[0]][self._drawn][1]
        if agent is None:
            raise UsageError(f"this takes one policy; load one of {', '.join(names)} with name=")
        if self._agents.get(agent) not in names:
            played = [each for each, name in self._agents.items() if name in names]
            raise UsageError(f"this policy does not play {agent!r:.60}, only {', '.join(played)}")
        return self._members[self._agents[agent]][self._drawn][1]

    def _observed(self, agent: str | None, observation: Any, mask: Any) -> _Rows:
        if agent not in self._singles:
            self._singles[agent] = _Rows(self._member(agent), 1)
        rows = self._singles[agent]
        rows.observe((observation,), None if mask is None else (mask,))
        return rows

    def _for_each(
        self, observation: Any, mask: Any, answer: Callable[[_Rows], Any], looking: bool = False
    ) -> Any:
        """Returns the answer for one observation, or a dict of those for each agent's."""
        if self._is_by_agent(observation):
            given = mask or {}
            return {
                agent: answer(self._observed(str(agent), each, given.get(agent)))
                for agent, each in observation.items()
            }
        remembers_others = None not in self._singles and (self._singles or self._batch)
        if looking and remembers_others and self._member(None).algorithm.model.memory:
            raise UsageError(
                "this recurrent policy remembers agents or rows; give it a dict by agent, or reset() it"
            )
        return answer(self._observed(None, observation, mask))

    def _inspector(self, member: NetworkPolicy) -> Any:
        from repertory.core.playing.inspector import Inspector  # which imports PyTorch

        if member not in self._inspectors:
            self._inspectors[member] = Inspector(member)
        return self._inspectors[member]


def _batch_size(observations: Any, member: NetworkPolicy) -> int:
    """Returns the number of observations in a list or a batch."""
    name, path, leaf = member.algorithm.spaces.observation.leaves()[0]
    if isinstance(observations, list):
        shape = (len(observations), *leaf.shape)
    else:
        shape = np.shape(functools.reduce(lambda part, key: part[key], path, observations))
    if len(shape) != len(leaf.shape) + 1 or not shape[0]:
        wanted = ", ".join(["rows", *map(str, leaf.shape)])
        raise ValueError(
            f"a batch's {name} must have the shape [{wanted}] with at least one row, not {list(shape)}"
        )
    return int(shape[0])
