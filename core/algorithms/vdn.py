"""Value-decomposition networks (Sunehag et al., 2018): DQN on the joint steps of a team."""

from typing import Any

from repertory.core.algorithms.dqn import DQN, DQNSettings
from repertory.core.data.policy_spaces import ACTING, CENTRAL, Spaces
from repertory.core.data.rows import Rows
from repertory.core.errors import ConfigError
from repertory.core.models.spec import STATE
from repertory.core.replay.batches import Sequences
from repertory.core.settings.policy import TeamSettings
from repertory.native import STEP


class VDNSettings(DQNSettings, TeamSettings):
    """VDN's keys under `policy`."""


class VDN(DQN):
    """Q-learning for a team of agents that share a network and a reward, and whose values add up.

    Each agent acts by itself, as in `DQN`. A row of a batch is one step of the whole team, so its
    observation, action, mask and state have a second axis for the agents. The column `info['acting agents']`
    flags those that act. The loss returns `loss`, `priority` and the metric `q`.
    """

    Settings = VDNSettings
    settings: VDNSettings

    def __init__(self, settings: VDNSettings, spaces: Spaces) -> None:
        if settings.quantiles:
            raise ConfigError("a team's value has no quantiles; only dqn takes this key", "policy.quantiles")
        super().__init__(settings, spaces)

    def mix(self, network: Any, values: Any, central: Any) -> Any:
        """Computes the team's value from those of its agents, in PyTorch. By default it is their sum.

        It must not fall when an agent's value rises, or the agents' greedy actions are not the team's.

        Args:
            network: The model or its target, in which to find any modules that you have added.
            values: Each agent's value of its action, `[rows, agents]`. It is 0 for one that does not act.
            central: The global state, `[rows, features]`, if the settings have a `critic`, or else `None`.

        Returns:
            A tensor `[rows]`.
        """
        return values.sum(1)

    def loss(self, model: Any, batch: Any) -> dict[str, Any]:
        """Computes the importance-weighted Huber loss between the team's value and its n-step target."""
        import torch

        acting = batch[ACTING]
        own, own_next = self._taken_and_next(model, self._by_agent(batch))

        def following(name: str) -> Any:
            if name in batch and isinstance(self.wants, Sequences):
                return batch[name][self._next_rows(batch)]
            return batch.get(f"next_{name}")

        def by_team(values: Any, flags: Any) -> Any:
            return values.reshape(acting.shape[1], -1).T.where(flags, 0)

        q = self.mix(model, by_team(own, acting), batch.get(CENTRAL))
        with torch.no_grad():
            next_value = self.mix(model.target, by_team(own_next, following(ACTING)), following(CENTRAL))
        return self._regression_loss(batch, q, next_value)

    def _by_agent(self, batch: Rows) -> Rows:
        """Lays a batch out as DQN's, with all the rows of the first agent, then of the second, and so on."""
        import torch

        from repertory.core.models.custom import map_leaves

        agents = batch[ACTING].shape[1]

        def flat(column: Any) -> Any:
            return column.transpose(0, 1).flatten(0, 1)

        def shown(leaf: Any, acting: Any) -> Any:
            """A user's module need not cope with what an absent agent sees, so it gets a teammate's view."""
            if self.settings.model.custom:
                first = acting & (acting.long().cumsum(1) == 1)
                flags = (*acting.shape, *[1] * (leaf.ndim - 2))
                teammate = leaf.where(first.reshape(flags), 0).sum(1, keepdim=True).to(leaf.dtype)
                leaf = leaf.where((acting | ~acting.any(1, keepdim=True)).reshape(flags), teammate)
            return flat(leaf)

        shared = batch.keys() & {"discount", "mark", "ahead", "restart"}
        rows = {name: torch.cat([batch[name]] * agents) for name in sorted(shared)}
        rows |= {
            name: flat(batch[name])
            for name in ("action", str(self.mask), f"next_{self.mask}")
            if name in batch
        }
        rows["observation"] = map_leaves(lambda leaf: shown(leaf, batch[ACTING]), batch["observation"])
        if isinstance(self.wants, Sequences):
            # An agent's memory stands still while it does not act. One that joins on a closing row has none.
            acted = torch.cat([batch[ACTING][:1], batch[ACTING][:-1]])
            rows["restart"] = rows["restart"] | ~flat(acted)
            rows[STATE] = flat(batch[STATE]).where(rows["mark"][:, None] == STEP, 0)
        else:
            acting = batch[f"next_{ACTING}"]
            rows["next_observation"] = map_leaves(lambda leaf: shown(leaf, acting), batch["next_observation"])
        return type(batch)(rows)
