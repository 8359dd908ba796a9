"""Lets a collector take many ticks in one native call."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from repertory.actors.acting.fragment_writer import FragmentWriter
from repertory.core.algorithms.acting import Way
from repertory.core.backends.interface import Network
from repertory.core.data.columns import Columns
from repertory.core.envs.interface import EnvGroup
from repertory.core.playing.policy import Calls
from repertory.native.steps.ticks import take_ticks


class Prepared(NamedTuple):
    """One policy in a group, with the network's call that has been prepared for the next tick."""

    writer: FragmentWriter
    network: Network
    version: int
    call: tuple[Way, Columns]


class Ticked(NamedTuple):
    """What a run of ticks came to.

    Attributes:
        env_seconds: The time that the environments took.
        stuck: Whether the next tick has been prepared, and must be taken in the general way.
    """

    ticks: int = 0
    env_steps: int = 0
    env_seconds: float = 0
    stuck: bool = True


def run_ticks(policies: Sequence[Prepared], envs: EnvGroup, most: int, seconds: float) -> Ticked:
    """Takes up to `most` ticks, for up to `seconds`, until a log is full.

    It takes none unless every network has a program that chooses the actions. It also stops where a program
    does not hold, or gives NaN. Python then runs only in the parts that are written in it, such as a
    Gymnasium environment.
    """
    prepare: Calls = []
    choose: Calls = []
    act: Calls = []
    stepped: Calls = []
    record: Calls = []
    actions = {}
    for writer, network, version, call in policies:
        in_place = writer.batch_policy.in_place
        program = network.bound(*call, in_place.results) if in_place else None
        if not (in_place and program):
            return Ticked()
        prepare += in_place.prepare
        choose += [program, in_place.valid]
        act += in_place.act
        actions[writer.plan.name] = in_place.actions
        stepped += writer.after_step
        record.append(functools.partial(writer.recorder.record, version))
        writer.version = version
    return Ticked(*take_ticks(prepare, choose, act, envs.bound_step(actions), stepped, record, most, seconds))
