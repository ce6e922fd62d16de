"""What proposers that run a model have in common.

A draft pass is an ordinary decode with the ordinary sampler. So a draft token has the noise, the
filters, the penalties and the grammar that the target will have at that position. Only the logits
differ.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf
from time import perf_counter
from typing import NamedTuple

from engine.core.plan import Level
from engine.core.step import Chunk, Step
from engine.forward.model_forward import ModelForward
from engine.forward.pending_pass import PendingPass
from engine.planning.decode_estimate import expected_acceptance
from engine.speculation.draft import Draft
from engine.speculation.proposer import Proposer


class _RunningPass(NamedTuple):
    drafts: list[Draft]
    forward_pass: PendingPass


class ModelProposer(Proposer):
    """Its model runs on a stream of its own, one pass at a time."""

    model: ModelForward

    def __init__(self, level: Level, model: ModelForward) -> None:
        super().__init__(level)
        assert level.speculation is not None
        self.model = model
        self._prior_acceptance = expected_acceptance(level.speculation)
        self._running: _RunningPass | None = None
        self._drafts_to_extend: list[Draft] = []
        self._last_launch_deadline_s = 0.0

    def prior_acceptance(self, category: int) -> float:
        return self._prior_acceptance

    def propose(self, step: Step, drafts: Sequence[Draft]) -> None:
        self.num_passes = 0
        self.num_overlapped_passes = 0
        if not drafts:
            return
        for draft in drafts:
            self.estimate_acceptance(draft)
        for _ in range(self.length_policy.choose_num_passes(step, drafts)):
            start_s = perf_counter()
            num_sequences = self._launch_pass(drafts)
            if not num_sequences:
                break
            self._finish_pass()
            self.length_policy.draft_costs.record(num_sequences, perf_counter() - start_s)
            self.num_passes += 1
        if not self.num_passes:
            # A poor acceptance rate is slowly forgotten, so that drafting is tried again in time.
            self._stats_by_category[0].decay(1)
            for draft in drafts:
                draft.stats_by_category[0].decay(1)

    def before_verify(self, last_chunks: Sequence[Chunk], drafts: Sequence[Draft], pass_s: float) -> None:
        self._drafts_to_extend = []
        if self.length_policy.overlaps_drafting:
            self._drafts_to_extend = [draft for draft in drafts if len(draft.tokens) > draft.num_to_verify]
        if self._drafts_to_extend:
            draft_pass_s = self.length_policy.draft_costs.costs.time_s(len(self._drafts_to_extend))
            self._last_launch_deadline_s = perf_counter() + pass_s - draft_pass_s

    def draft_overlapped(self) -> bool:
        """Extends the drafts as if the target's pass will accept all that it verifies."""
        if not self._drafts_to_extend:
            return False
        if self._running and not self._running.forward_pass.end_event.query():
            return True
        self._finish_pass()
        if perf_counter() < self._last_launch_deadline_s and self._launch_pass(self._drafts_to_extend):
            self.num_overlapped_passes += 1
            return True
        self._drafts_to_extend = []
        return False

    def wait(self) -> None:
        self._drafts_to_extend = []
        self._finish_pass()

    def _launch_pass(self, drafts: Iterable[Draft]) -> int:
        """Queues one more token for each draft that has room for it. Returns how many drafts do."""
        growing = [
            draft
            for draft in drafts
            if not draft.is_finished and len(draft.tokens) <= draft.chunk.num_lookahead_slots
        ]
        if growing:
            chunks = self._within_vocabulary(draft.chunk_after(len(draft.tokens)) for draft in growing)
            with self.model.device.active():
                forward_pass = PendingPass(self.model, chunks, expected_s=inf)
                forward_pass.queue_sampling(with_logprobs=False)
            self._running = _RunningPass(growing, forward_pass)
        return len(growing)

    def _finish_pass(self) -> None:
        """Waits for the model's stream, and adds the tokens of any running pass to their drafts."""
        running = self._running
        self._running = None
        if running is None:
            self.model.device.synchronize()
            return
        for draft, tokens in zip(running.drafts, running.forward_pass.wait_for_tokens(), strict=True):
            if tokens and tokens[0].id < self.level.spec.vocabulary:
                draft.tokens.append(tokens[0].id)
                draft.is_finished = tokens[0].id in draft.chunk.request.stop_ids
            else:
                draft.is_finished = True

    def _within_vocabulary(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """A draft model may lack the target's last few ids, which are padding. Any id will do instead."""
        vocabulary = self.model.plan.spec.vocabulary
        return [
            replace(chunk, tokens=[token % vocabulary for token in chunk.tokens])
            if max(chunk.tokens) >= vocabulary
            else chunk
            for chunk in chunks
        ]
