"""A table and its pace, joined as on a head that has no other shard."""

import numpy as np

from repertory.core.replay import saving
from repertory.core.replay.pace import Pace
from repertory.core.replay.round_table import RoundTable
from repertory.core.replay.table import Table


class PacedTable:
    """It has the table's attributes too."""

    def __init__(self, spec):
        self.rng = np.random.default_rng(0)
        self.table = RoundTable(spec) if spec.ringless else Table(spec, self.rng)
        self.pace = Pace(spec)

    def __getattr__(self, name):
        return getattr(self.table, name)

    @property
    def counts(self):
        return self.pace.counts

    def _pace(self):
        self.table.drop_stale(self.pace.due())
        self.pace.stocks[0] = self.table.stock()
        return self.pace

    def admits(self, promised, wanted):
        return self._pace().admits(promised, wanted)

    def servable(self):
        return self._pace().servable()

    def insert(self, fragment, tails):
        self.pace.inserted(*self.table.insert(fragment, tails))

    def sample(self, batches, env_steps, out):
        self.pace.drawn(batches)
        return self.table.sample(batches, env_steps, out)

    def trained(self, draw, priorities):
        self.pace.trained(draw.batches)
        self.table.trained(draw, priorities)

    def bookkeeping(self):
        return self.table.bookkeeping(self.pace)

    def prepare_saving(self, path):
        return saving.prepare({"p": self.table}, {"p": self.pace}, self.rng, path)

    def restore_from(self, path):
        saving.restore({"p": self.table}, {"p": self.pace}, self.rng, path)
