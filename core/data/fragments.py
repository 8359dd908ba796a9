"""The one format in which steps travel from collectors to replay.

A *lane* is one agent, or one team, in one environment. A *fragment* is columns of rows for one policy, made
of *segments*: n consecutive steps of one lane in one episode, then a closing row that holds only the
observation they led to. So a step's next observation is always the next row's. The `mark` column
tells steps from closing rows, and says how each segment ended (see `repertory.native`).

Each step also records the `version` of the weights that chose its action.
"""

import math
from collections.abc import Collection

from repertory.core.data.columns import Field, Fields, merged
from repertory.core.data.frame_stacks import flag_fields
from repertory.core.data.policy_spaces import ACTING, CENTRAL

RUNNING_RETURN = "running_return"  # a column: the episode's discounted rewards so far, if they are normalised

_VERSION = {"version": Field("int64", role="version")}
_COUNT_BITS = 40  # the low bits of a version, which count batches


def step_fields(observation: Fields, choice: Fields) -> Fields:
    """Returns the fields that replay keeps of a step. `choice` is what the algorithm records when it acts.

    In a team's joint step, whatever an agent has of its own gets a first axis for the agents.
    """
    agents = observation[ACTING].shape if ACTING in observation else ()
    seen = {name: field._replace(role="observation") for name, field in observation.items()}
    step = {
        name: field if name in (ACTING, CENTRAL) else field._replace(shape=(*agents, *field.shape))
        for name, field in merged(seen, choice).items()
    }
    return merged(step, {"reward": Field("float32", role="reward")}, _VERSION)


def gradient_fields(weights: Fields) -> Fields:
    """Returns the fields that replay keeps in place of a whole fragment, if collectors compute gradients."""
    size = sum(math.prod(field.shape) for field in weights.values())
    return {"gradient": Field("float32", (size,))} | _VERSION


def fragment_fields(step: Fields, stacked: Collection[str] = ()) -> Fields:
    """Returns the fields of a fragment's row: those of a step, with its mark and its lane.

    The `stacked` columns are packed, as `frame_stacks` describes.
    """
    return merged(step, {"mark": Field("int8"), "lane": Field("int64")}, flag_fields(stacked))


def fragment_rows(lanes: int, ticks: int, held: int = 0) -> int:
    """Returns how many rows to allocate for a fragment.

    Each lane gets room for `ticks` new steps, for `held` steps that have waited for their episode to end,
    and for the closing rows of episodes that last four steps or more. With shorter episodes the fragment
    can fill up, and is then sent early.
    """
    return lanes * (held + ticks + ticks // 4 + 3)


def first_version(incarnation: int) -> int:
    """Returns the version at which one incarnation of the learner starts to number its weights.

    A version has the learner's incarnation in its high bits, and counts the batches trained on in its low
    bits. So versions only grow, even when a restarted learner goes back to a checkpoint.
    """
    return incarnation << _COUNT_BITS


def lineage_start(version: int) -> int:
    """Returns the first version of the learner's incarnation that published `version`."""
    return first_version(version >> _COUNT_BITS)
