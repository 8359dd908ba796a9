"""The spaces that one policy works with: its observation, its action, and what it keeps of `info`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from repertory.core.data.columns import Columns, Fields
from repertory.core.data.masks import INFO_KEYS, MaskReader
from repertory.core.data.spaces import MASK, Space
from repertory.native.steps.stepper import Writer

FLAGS = f"info[{MASK!r}]"  # the column of a mask that is not simply one flat leaf of the observation
CENTRAL = "info['central']"  # the column of what a centralised critic sees; no environment's `info` holds it
ACTING = "info['acting agents']"  # the column of a team's joint step that has a flag for each agent


@dataclass(frozen=True)
class Spaces:
    """The spaces of one policy, which an algorithm is given when it is built.

    Attributes:
        observation: The observation space of each agent that the policy plays.
        action: The action space of each of those agents.
        info: A Dict space of what is stored beside each observation, or None if nothing is. It holds the
            entries of `policy.keep_info`, a centralised critic's input, a team's flags of who acts, and an
            action mask that is not one flat leaf of the observation.
    """

    observation: Space
    action: Space
    info: Space | None = None

    def to_json(self) -> list[dict[str, Any]]:
        """Returns the spaces as data that JSON can hold."""
        return [dataclasses.asdict(space) for space in (self.observation, self.action, self.info) if space]

    @classmethod
    def from_json(cls, data: Iterable[Mapping[str, Any]]) -> "Spaces":
        """Builds the spaces again from their JSON form.

        Args:
            data: What `to_json` returned.
        """
        return cls(*map(Space.from_json, data))

    def difference(self, expected: "Spaces", *, exactly: bool = False) -> str | None:
        """Says how these spaces, which an environment has, differ from those that a policy expects.

        Args:
            expected: The policy's spaces.
            exactly: Whether bounds and masks must be the same too. If not, a Box's bounds may differ, since
                they change no shape, and the environment may have a mask that the policy was not given.

        Returns:
            A sentence about the first difference, or None if there is none.
        """
        for name in ("observation", "action"):
            found = getattr(self, name)
            wanted = getattr(expected, name)
            if found.fields() != wanted.fields() or str(found) != str(wanted):
                return f"the environment's {name} space is {found}, not {wanted}"
            if _leaves_differ(found, wanted, boxes_too=exactly):
                # Gymnasium's description shows the bounds, which ours leaves out.
                found, wanted = found.to_gymnasium(), wanted.to_gymnasium()
                return f"the environment's {name} space is {found}, not {wanted}"
        mask_is_lost = expected.mask and not self.mask
        if mask_is_lost or (exactly and self.mask != expected.mask):
            return f"the environment's mask is {self.mask or 'absent'}, not {expected.mask or 'absent'}"
        return None

    @property
    def seen(self) -> Fields:
        """The dtype and shape of each column that an agent is shown at a step, `info`'s included."""
        fields = self.observation.fields()
        if self.info:
            fields |= self.info.fields("info")
        return fields

    @property
    def mask(self) -> str | None:
        """The name of the column that has a flag for each choice, or None if there is no action mask."""
        if not self.action.groups:
            return None
        for name in (FLAGS, f"observation[{MASK!r}]"):
            if name in self.seen:
                return name
        return None

    @property
    def team(self) -> int:
        """The number of agents in each stored step, if steps are a team's joint ones, and otherwise 0."""
        return self.seen[ACTING].shape[0] if ACTING in self.seen else 0

    @property
    def mask_in_info(self) -> bool:
        """Whether there is an action mask that the observation does not show."""
        return self.mask == FLAGS and not self.observation.mask

    def with_flags(self) -> "Spaces":
        """Returns these spaces with a column for an action mask that comes in `info`, or in parts."""
        choices = sum(self.action.groups)
        return self.keeping(MASK, Space("MultiBinary", "bool", (choices,), low=(0,), high=(1,)))

    def for_acting(self) -> "Spaces":
        """Returns these spaces without what only training is shown, so that `info` has at most the mask."""
        bare = Spaces(self.observation, self.action)
        return bare.with_flags() if self.mask == FLAGS else bare

    def keeping(self, key: str, space: Space) -> "Spaces":
        """Returns these spaces with one more entry in `info`.

        Args:
            key: The entry's key.
            space: The entry's space.
        """
        parts = self.info.parts if self.info else ()
        return dataclasses.replace(self, info=Space("Dict", parts=(*parts, (key, space))))

    def blank(self, rows: int) -> Columns:
        """Allocates the columns of `seen`, with values that a network can take.

        Args:
            rows: The number of rows in each column.
        """
        columns = self.observation.blank(rows)
        if self.info:
            columns |= self.info.blank(rows, "info")
        return columns

    def writers(self, columns: Columns, *, batched: bool = False, final: bool = False) -> list[Writer]:
        """Makes the writers that check an observation and its `info`, and copy them into columns.

        An entry that `info` lacks is written as 0, but a mask that it lacks is an error.

        Args:
            columns: The columns to write to, as `blank` gives them.
            batched: Whether each write brings a batch for all rows. A batch may lack some rows' masks,
                since only the caller knows which rows are to act.
            final: Whether the observations are the last of their episodes, which need no mask.
        """
        writers = self.observation.writers(columns, batched=batched)
        if self.action.groups and not self.mask:
            # A mask that first appears after launch must be an error, or it would be ignored.
            writers[0].unexpected = INFO_KEYS
        if not self.info:
            return writers
        for name, path, _ in self.info.leaves("info"):
            if name in (CENTRAL, ACTING):
                continue
            column = columns[name][None] if batched else columns[name]
            if name == self.mask:
                reader = MaskReader(self.action, bool(self.observation.mask), required=not (final or batched))
                writer = Writer(name, (), column)
                writer.read = functools.partial(reader.batch, column.shape[1]) if batched else reader
            else:
                writer = Writer(name, path, column, from_info=True, missing=np.zeros_like(column[0]))
            writers.append(writer)
        return writers


def _leaves_differ(found: Space, wanted: Space, *, boxes_too: bool) -> bool:
    """Whether two spaces of the same structure differ in a leaf. Boxes are compared only on request."""
    for found_leaf, wanted_leaf in zip(found.leaves(), wanted.leaves(), strict=True):
        compared = boxes_too or found_leaf.space.kind != "Box"
        if compared and found_leaf.space != wanted_leaf.space:
            return True
    return False
