"""The form that a channel takes between hosts: the same messages, each with the slot that it names."""

from collections.abc import Sequence

from repertory.actors.planning.plan import Plan
from repertory.actors.planning.shared_layout import SLOTS, SharedViews
from repertory.actors.protocol.channel import ChannelMessage, Fragment, Infer, Outputs
from repertory.actors.protocol.wire import Block, WireError
from repertory.actors.remote.packing import Packer, unpack
from repertory.core.data.columns import Columns


class NetworkChannel:
    """One end of a channel that crosses the network. Both ends have the channel's slots in shared memory.

    Attributes:
        fragments: Its fragment slots, as [slot][policy].
        observations: [policy], what `Infer` names. There are none if inference runs in the collectors.
        outputs: [policy], what `Outputs` names.
    """

    def __init__(self, plan: Plan, shared: SharedViews, number: int) -> None:
        self._policies = plan.policies
        self.fragments = shared.fragments(number)
        inference_slots = shared.inference_slots(number) if plan.inference == "learner" else []
        self.observations = [slot.observation for slot in inference_slots]
        self.outputs = [slot.outputs for slot in inference_slots]
        self._packers: dict[tuple[type, int], Packer] = {}  # by the kind of message, and the policy

    def _named_by(self, message: ChannelMessage) -> list[tuple[Columns, int, tuple[str, ...]]]:
        """Returns each policy's columns that a message hands over, their rows, and their whole stacks."""
        policies = self._policies
        match message:
            case Fragment() if message.slot < SLOTS and len(message.rows) == len(policies):
                return [(*pair, ()) for pair in zip(self.fragments[message.slot], message.rows, strict=True)]
            case Fragment():
                raise WireError("it sent steps for another slot, or another number of policies")
            case Infer():
                pairs = zip(self.observations, policies, strict=False)
                return [(columns, policy.lanes, policy.stacked) for columns, policy in pairs]
            case Outputs():
                return [
                    (columns, policy.lanes, ())
                    for columns, policy in zip(self.outputs, policies, strict=False)
                ]
        return []

    def pack(self, message: ChannelMessage) -> list[Block]:
        """Returns the blocks that must travel with a message."""
        blocks = []
        for policy, (columns, rows, stacked) in enumerate(self._named_by(message)):
            if (type(message), policy) not in self._packers:
                self._packers[type(message), policy] = Packer(stacked)
            blocks.append(self._packers[type(message), policy].pack(columns, rows))
        return blocks

    def unpack(self, message: ChannelMessage, blocks: Sequence[Block]) -> None:
        """Writes the blocks that came with a message to the slot that it names.

        Raises:
            WireError: They do not match the message or the slot, which may then hold anything.
        """
        named = self._named_by(message)
        if [block.rows for block in blocks] != [rows for _, rows, _ in named]:
            raise WireError(f"the blocks of its {type(message).__name__} have other rows than they should")
        for block, (columns, _, stacked) in zip(blocks, named, strict=True):
            unpack(block, columns, stacked)
