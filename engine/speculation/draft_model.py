"""Drafts with a separate, small model that stays in VRAM.

Each block of the main table holds the draft model's KV after the target's. So the prefix cache, swaps
and KV transfers cover both models.
"""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from engine.core.plan import PassPlan
from engine.core.step import Step
from engine.forward.model_forward import ModelForward, take_buffers
from engine.models.kv_layout import draft_kv_offset_bytes
from engine.speculation.draft import Draft
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposer import ProposerResources, Target
from engine.weights.arena import DeviceArena
from engine.weights.layout import lay_out_weights
from engine.weights.residency import LoadedWeights
from engine.weights.store import WeightStore


def load_draft_weights(plan: PassPlan, resources: ProposerResources) -> tuple[WeightStore, dict[str, Tensor]]:
    """Divides the memory for drafting between a draft's buffers and its own weights. Returns both."""
    assert resources.draft_model_loader is not None
    arena = DeviceArena(resources.memory)
    buffers = take_buffers(plan, arena)
    layout = lay_out_weights([plan], resources.device, arena, buffers["unpacked"])
    weights = LoadedWeights(layout.store, disk=resources.draft_model_loader.load(layout))
    resources.cleanup.callback(weights.close)
    return weights.store_for(plan), buffers


class DraftModelProposer(ModelProposer):
    @classmethod
    def create(cls, targets: Sequence[Target], resources: ProposerResources) -> list[Self]:
        """Loads the draft model once, for all levels."""
        base_level = targets[0].level
        assert base_level.draft is not None
        weights, buffers = load_draft_weights(base_level.draft, resources)
        model = ModelForward(
            base_level.draft, weights, buffers, resources.kv_blocks, draft_kv_offset_bytes(base_level)
        )
        return [cls(target.level, model) for target in targets]

    def before_verify(self, step: Step, drafts: Sequence[Draft], pass_s: float) -> None:
        """Also stores the draft model's KV for the tokens that it has not seen, such as a prompt's."""
        draft_by_id = {draft.chunk.request.id: draft for draft in drafts}
        chunks = []
        for chunk in step.chunks:
            draft = draft_by_id.get(chunk.request.id)
            if draft is None or draft.root.candidates is None:
                chunks.append(chunk)
            else:
                chunks += [leaf for node, leaf in draft.to_verify.items() if node.candidates is None]
        if chunks:
            with self.model.device.active():
                self.model.run(self._within_vocabulary(chunks))
        super().before_verify(step, drafts, pass_s)
