"""Which shards make up each group of learners."""

from repertory.actors.learning.group.roster import ANSWER_SECONDS, Roster
from repertory.actors.protocol.training import Present


class Called(Roster):
    """A roster for three hosts, at its first roll call."""

    def __init__(self, least=0):
        self.now = 0
        super().__init__(0, first=2, least=least, most=2, rest_seconds=30, clock=lambda: self.now)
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


def test_the_newest_shard_is_set_aside_for_a_while_if_the_same_ones_cannot_connect_twice():
    roster = Called()
    roster.form(1, 2)
    assert roster.failed_to_form() is None and roster.failed_to_form().host == "host2"
    assert roster.form(1, 2) == [1] and not roster.can_grow
    roster.now += 30
    assert roster.can_grow
