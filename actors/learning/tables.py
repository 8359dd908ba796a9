"""Builds the table that a policy's plan describes, with its data set and its goals."""

import functools
from typing import Any

import numpy as np

from repertory.actors.planning.plan import PolicyPlan
from repertory.core.datasets.reading import DataSet
from repertory.core.replay.base_table import BaseTable
from repertory.core.replay.batches import Transitions
from repertory.core.replay.hindsight import Hindsight
from repertory.core.replay.recorded import MixedTable, RecordedTable
from repertory.core.replay.round_table import RoundTable
from repertory.core.replay.table import Table
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config


def make_table(
    config: Config,
    policy: PolicyPlan,
    rng: np.random.Generator,
    seeds: Seeds,
    goals: list[Any],
) -> BaseTable:
    """Returns the table, which draws with `rng`. Any `GoalFunctions` that it asks are added to `goals`."""
    spec = policy.table
    if spec.ringless:
        return RoundTable(spec)

    relabel = None
    if spec.settings.her:
        from repertory.core.envs.goals import GoalFunctions  # which imports Gymnasium

        assert isinstance(spec.wants, Transitions)
        goals.append(GoalFunctions(config.env, policy.spaces, seeds))
        relabel = Hindsight(spec.settings.her, spec.wants, goals[-1], policy.reward_clip, rng)
    if policy.frozen or not config.data.source:
        return Table(spec, rng, relabel)

    data_set = DataSet(config.data.source)
    read = functools.partial(
        data_set.fragments, algorithm=policy.algorithm(), step=spec.step, reward_clip=policy.reward_clip
    )
    recorded = RecordedTable(spec.recorded or spec, rng, relabel, data_set.episodes, read)
    return MixedTable(spec, rng, relabel, recorded) if spec.recorded else recorded
