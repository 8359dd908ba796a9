"""The `data` section of a config."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from repertory.core import files
from repertory.core.settings.policy import PolicySettings
from repertory.core.settings.types import Auto, Count, Positive, Section, Text


def _path_or_id(source: str) -> str:
    """Makes a path absolute, so that the resolved config works from any folder."""
    path = files.absolute(source)
    is_id = re.fullmatch(r"\w[-\w/]*-v\d+", source) and not Path(source).exists()
    return source if is_id else str(path)


class DataSettings(Section):
    """The `data` section names recorded episodes to learn from, in Minari's format."""

    source: Annotated[Text, AfterValidator(_path_or_id)] | None = None
    """The run learns from this data set, which is a folder or the id of one that Minari has on this
    machine. It needs the `data` extra."""
    share: Annotated[Positive, Field(le=1)] = 0.25
    """This share of each batch comes from the data set, and the rest from the run's own steps. With 1 the
    run is offline, and has no collectors. That is the default for BC and IQL."""
    capacity: Count | Auto = "auto"
    """This many steps of the data set are held in memory. A larger one is streamed, in a random order of
    its episodes. `auto` holds as many as fit in a quarter of the machine's memory."""
    reuse: Positive = 8
    """While a data set is streamed, one more step is read for every so many that are drawn."""

    @property
    def offline(self) -> bool:
        """Whether the run learns from the data set alone."""
        return self.source is not None and self.share == 1


class OfflineSettings(PolicySettings):
    """The settings of an algorithm that needs `data.source`, and by default learns from that alone."""
