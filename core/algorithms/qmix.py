"""QMIX (Rashid et al., 2018): VDN with a mixing network, whose weights come from the global state."""

from typing import Any, Literal

from repertory.core.algorithms.vdn import VDN, VDNSettings
from repertory.core.data.policy_spaces import ACTING, CENTRAL, Spaces
from repertory.core.settings.types import Count


class QMIXSettings(VDNSettings):
    """QMIX's keys under `policy`."""

    critic: Literal["auto", "state", "team"] = "auto"
    """What the mixer sees: the environment's global state with `state`, or the observations of all the
    team's agents with `team`. `auto` is `state` if the environment has one."""
    mixer_width: Count = 32
    """The width of the mixing network's hidden layer."""
    hyper_width: Count = 64
    """The width of the hidden layers of the networks that make the mixer's weights from the state."""


class QMIX(VDN):
    """Q-learning for a team whose value rises with each agent's, in a way that depends on the state.

    It is `VDN` with another `mix`. The mixer is the module `mixer`, which only training uses. The state is
    in the batch's column `info['central']`.
    """

    Settings = QMIXSettings
    settings: QMIXSettings

    def __init__(self, settings: QMIXSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.model = self.model.plus(modules=self._build_mixer)

    def _build_mixer(self) -> dict[str, Any]:
        from torch import nn

        (agents,), (state,) = (self.spaces.seen[name].shape for name in (ACTING, CENTRAL))
        width, hyper = self.settings.mixer_width, self.settings.hyper_width

        def mlp(hidden: int, outputs: int) -> Any:
            return nn.Sequential(nn.Linear(state, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        parts = {
            "first": mlp(hyper, agents * width),
            "first_bias": nn.Linear(state, width),
            "second": mlp(hyper, width),
            "second_bias": mlp(width, 1),
        }
        return {"mixer": nn.ModuleDict(parts)}

    def mix(self, network: Any, values: Any, central: Any) -> Any:
        """Passes the agents' values through two layers, whose weights are never negative."""
        import torch

        mixer = network["mixer"]
        first = mixer["first"](central).float().abs().reshape(len(values), values.shape[1], -1)
        hidden = torch.nn.functional.elu((values[:, :, None] * first).sum(1) + mixer["first_bias"](central))
        return (hidden * mixer["second"](central).abs()).sum(1) + mixer["second_bias"](central)[:, 0]
