"""The tensors that the ops on experts use."""

from dataclasses import dataclass

from torch import Tensor

from engine.device.encoded import EncodedWeight


@dataclass(frozen=True, slots=True)
class Routing:
    """Which experts each token uses.

    A pair is one token's use of one expert. Its index is `token * top_k + rank`.
    """

    topk_ids: Tensor
    """int32 [token, rank]: the expert, or -1 for a padding token."""
    topk_weights: Tensor
    """float32 [token, rank]."""
    pair_counts: Tensor
    """int32 [expert]: how many pairs each expert has."""
    pairs_by_expert: Tensor
    """int32 [expert, token]: the indexes of each expert's pairs, at the start of its row."""


@dataclass(frozen=True, slots=True)
class ExpertMatrices:
    """The `gate_up` matrices of one layer's experts, or their `down` matrices."""

    slots: Tensor | EncodedWeight
    """A view of the whole expert cache, with a first axis over its slots."""
    slot_of_expert: Tensor
    """int32 [expert]. The device leaves an expert with a negative slot to the CPU."""
    bias: Tensor | None = None
    """[expert, row]. It is always resident."""

    def of(self, expert: int) -> Tensor | EncodedWeight:
        slot = int(self.slot_of_expert[expert])
        if isinstance(self.slots, Tensor):
            return self.slots[slot]
        return self.slots.expert(expert, slot)
