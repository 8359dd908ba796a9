"""Which shards make up each group of learners."""

import pytest

from repertory.actors.learning.group.roster import ANSWER_SECONDS, Roster
from repertory.actors.protocol.training import Present


class Called(Roster):
    """A roster for three hosts, at its first roll call."""

    def __init__(self, least=0, most=2, first=2):
        self.now = 0
        super().__init__(0, first=first, least=least, most=most, rest_seconds=30, clock=lambda: self.now)
        self.call()

    def answer(self, *shards):
        return [self.hear(shard, Present(self.generation, f"host{shard}", "")) for shard in shards]

    def form(self, *shards):
        self.call()
        self.answer(*shards)
        members = self.close_call()
        self.formed()
        return members


def test_the_first_group_waits_for_all_and_a_later_one_goes_on_without_the_silent():
    roster = Called()
    roster.answer(1)
    roster.now = 1000
    assert roster.close_call() is None and roster.missing == 1
    assert roster.form(1, 2) == [1, 2]

    assert roster.call() == [1, 2]
    roster.answer(2)
    assert roster.close_call() is None
    roster.now += ANSWER_SECONDS
    assert roster.close_call() == [2] and not roster.can_grow
    assert roster.answer(1) == [False] and roster.can_grow  # It is late, which breaks nothing.
    assert roster.answer(2) == [True]


def test_with_too_few_left_the_rest_wait_and_a_spare_takes_a_lost_shards_place():
    roster = Called(least=2)
    assert roster.form(1, 2, 3) == [1, 2] and not roster.can_grow
    assert roster.lose(1) and roster.form(2, 3) == [2, 3]
    assert roster.lose(2) and roster.form(3) is None and roster.missing == 1


@pytest.mark.parametrize(("shards", "bad"), [(1, 1), (3, 1), (3, 3), (7, 3)])
def test_a_shard_that_the_others_cannot_work_with_is_found_and_costs_little_time(shards, bad):
    roster, lost, blamed, members = Called(most=shards, first=0), 0, set(), None
    while roster.now < 3600:
        if members is None or roster.can_grow:
            members = roster.form(*range(1, shards + 1))
        if bad in members:
            lost, roster.now, members = lost + 10, roster.now + 10, None
            blamed.add(getattr(roster.failed(), "host", None))
        else:
            roster.worked()
            roster.now += 1
    assert blamed == {None, f"host{bad}"} and len(members) == shards - 1 and lost < 0.06 * 3600
