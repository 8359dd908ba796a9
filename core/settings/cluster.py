"""The `cluster` section of a config."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from repertory.core.settings.endpoint import Endpoint
from repertory.core.settings.types import (
    UNSET,
    Auto,
    Count,
    File,
    Flag,
    NonNegative,
    Number,
    Section,
    Text,
    Whole,
)


def _whole_above_one(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("should be a fraction of one GPU, or a whole number")
    return gpus


Gpus = Annotated[NonNegative, AfterValidator(_whole_above_one)]


class RaySettings(Section):
    """The `cluster.ray` section says what a run reserves on a Ray cluster."""

    groups: Annotated[Whole, Field(le=4096)] = 1
    """Ray starts this many groups of collectors, and spreads them over its nodes."""
    collectors: Annotated[Count, Field(le=1024)] = 2
    """Each Ray group has this many collectors."""
    cpus: NonNegative | Auto = "auto"
    """Each Ray group reserves this many CPUs. `auto` is one for each of its collectors."""
    gpus: Gpus = 0
    """Each Ray group reserves this many GPUs for its environments. Give a fraction of one GPU, or a whole
    number."""
    head_cpus: NonNegative | Auto = "auto"
    """The head reserves this many CPUs, and plans its threads within them. `auto` is one for each learner
    and one for each of the head's own collectors. With `learner.hosts`, each shard reserves as many."""
    head_gpus: Gpus | Auto = "auto"
    """The head reserves this many GPUs. `auto` is one for each learner if `learner.device` is `cuda` or
    `cuda:N`, and otherwise none. With `learner.hosts`, each shard reserves as many."""
    autoscale: Flag = False
    """If true, a run whose groups the present Ray nodes cannot hold waits for more nodes, instead of being
    refused."""


class ClusterSettings(Section):
    """The `cluster` section says where a run's actors go, and how other hosts reach them."""

    mode: Literal["processes", "serial", "ray"] = "processes"
    """This says how the actors are run. `processes` runs them in processes on this machine, and `ray`
    places them on a Ray cluster. `serial` runs them all in one thread, where a run repeats to the bit and
    `breakpoint()` works."""
    listen: Text | None = None
    """The head listens at this address, `tcp://HOST:PORT`, so that other hosts can attach to it. Port
    0 picks a free port."""
    key: File | None = None
    """This is the path of a key file for attaching hosts that lasts from run to run. The file is made if
    it does not exist. By default, each new run makes its own key."""
    max_attached: Annotated[Count, Field(le=16384)] | Auto = "auto"
    """Memory is reserved for this many attached collectors, and no more can attach. `auto` is as many as
    fit in 1 GiB, from 16 to 1,024, and never fewer than Ray starts."""
    timeout: Annotated[Number, Field(ge=2)] = 10
    """The head and an attached host each give up their connection after this many seconds of silence from
    the other. A learner waits this long for those of other hosts."""
    ray: RaySettings = UNSET
    """This section says what the run reserves on Ray. It applies only with `cluster.mode: ray`."""

    @property
    def ray_collectors(self) -> int:
        """The number of collectors that Ray attaches to the head."""
        return self.ray.groups * self.ray.collectors if self.mode == "ray" else 0

    @field_validator("listen")
    @classmethod
    def _normalize_endpoint(cls, value: str | None) -> str | None:
        return str(Endpoint.parse(value)) if value else value
