"""Drafts with a separate, small model that stays in VRAM.

Each block of the main table holds the draft model's KV after the target's. So the prefix cache, swaps
and KV transfers cover both models.
"""

from collections.abc import Sequence
from typing import Self

from engine.core.plan import BLOCK_TOKENS
from engine.core.sizes import ITEM_BYTES
from engine.core.step import Step
from engine.forward.model_forward import ModelForward, take_buffers
from engine.speculation.draft import Draft
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposer import ProposerResources, Target
from engine.weights.arena import DeviceArena
from engine.weights.layout import lay_out_weights
from engine.weights.residency import LoadedWeights


class DraftModelProposer(ModelProposer):
    @classmethod
    def create(cls, targets: Sequence[Target], resources: ProposerResources) -> list[Self]:
        """Loads the draft model once, for all levels."""
        base_level = targets[0].level
        plan = base_level.draft
        assert plan is not None
        assert resources.draft_model_loader is not None
        arena = DeviceArena(resources.memory)
        buffers = take_buffers(plan, arena)
        layout = lay_out_weights([plan], resources.device, arena, buffers["unpacked"])
        weights = LoadedWeights(layout.store, disk=resources.draft_model_loader.load(layout))
        resources.cleanup.callback(weights.close)
        target_values, *_ = base_level.windows.values_by_table(base_level.spec)
        model = ModelForward(
            plan,
            weights.store_for(plan),
            buffers,
            resources.kv_blocks,
            kv_offset_bytes=BLOCK_TOKENS * target_values * ITEM_BYTES[base_level.kv_dtype],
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
