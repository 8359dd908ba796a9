"""Runs a trained policy's network in PyTorch, for its values, its probabilities and its module."""

import functools
from typing import Any

import torch

from repertory.core.data.columns import Array
from repertory.core.models import running_moments
from repertory.core.models.modules import Model
from repertory.core.models.spec import STATE
from repertory.core.playing.policy import BatchPolicy, NetworkPolicy
from repertory.core.seeds import Seeds


class Inspector:
    """Answers `Policy`'s questions about the first row that a `BatchPolicy` has observed."""

    def __init__(self, policy: NetworkPolicy) -> None:
        self._algorithm = policy.algorithm
        self._weights = policy.network.weights.arrays
        self._model = self._build()

    def _build(self) -> Model:
        model = Model(self._algorithm.model, Seeds(0))
        model.load_state_dict({name: torch.tensor(array) for name, array in self._weights.items()})
        return model.eval()

    @functools.cached_property
    def module(self) -> torch.nn.Module:
        """A copy of the network, or of the user's whole model, that takes raw observations."""
        model = self._build()
        module = model.module if model.whole else model
        if model.spec.standardized:
            module.register_forward_pre_hook(functools.partial(_standardize, self._model))
        return module

    def value(self, batch_policy: BatchPolicy) -> float:
        """Returns the state's value, in the environment's own rewards."""
        with torch.no_grad():
            value = float(self._algorithm._state_value(*self._arguments(batch_policy))[0])
        if "moments.returns" in self._weights:
            value /= running_moments.scale(self._weights["moments.returns"]).item()
        return value

    def probabilities(self, batch_policy: BatchPolicy) -> list[Array]:
        """Returns the probabilities in each choice group, or none if the policy has only a greedy action."""
        with torch.no_grad():
            groups = self._algorithm._choice_probabilities(*self._arguments(batch_policy))
        return [group[0].numpy() for group in groups]

    def _arguments(self, batch_policy: BatchPolicy) -> tuple[Any, ...]:
        """Returns the model, the observation, the state and the mask, as `Algorithm.act` takes them."""
        columns = {name: torch.tensor(column) for name, column in batch_policy.seen.items()}
        mask = None if batch_policy.mask is None else torch.tensor(batch_policy.mask).flatten(1) != 0
        return self._model, self._model.batch(columns)["observation"], columns.get(STATE), mask


def _standardize(model: Model, _: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    observation, *others = arguments
    columns = {
        name: functools.reduce(lambda part, key: part[key], path, observation)
        for name, path, _ in model.spec.observation.leaves()
    }
    return model.batch(columns)["observation"], *others
