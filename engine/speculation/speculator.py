"""Adds draft tokens to the target's forward pass, and keeps those that the pass confirms.

Each draft token enters the pass as one more decode of its sequence, which stores its KV and samples
the token after it. A draft token is accepted only if the decode before it sampled that very token.
So every token returned is the target's own sample. Apart from the rounding of 16-bit types, which
depends on the batch, drafts change only the speed.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from time import perf_counter, time

from engine.core.events import DraftStats, Token
from engine.core.step import Chunk, Step, StepResult
from engine.speculation.draft import Draft
from engine.speculation.proposer import Proposer


class Speculator:
    """Call `propose`, run the chunks that it returns, and give their result to `verify`."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        self.drafts: dict[str, Draft] = {}
        """By request id."""
        self._start_s = 0.0
        self._drafting_s = 0.0

    def propose(self, step: Step) -> list[Chunk]:
        """Returns the step's chunks, with each decode followed by a chunk for each of its draft tokens."""
        self._start_s = time()
        start_perf_s = perf_counter()
        policy = self.proposer.length_policy
        self.drafts = self._drafts_for(step)
        drafts = list(self.drafts.values())
        self.proposer.propose(step, drafts)
        policy.choose_num_to_verify(step, drafts, spent_s=perf_counter() - start_perf_s)

        chunks = []
        last_chunks = []
        for chunk in step.chunks:
            chunks.append(chunk)
            if draft := self.drafts.get(chunk.request.id):
                chunks += [draft.chunk_after(count) for count in range(1, draft.num_to_verify + 1)]
            last_chunks.append(chunks[-1])

        num_draft_tokens = len(chunks) - len(step.chunks)
        pass_s = policy.target_costs.costs.time_s(step.num_tokens + num_draft_tokens)
        self.proposer.before_verify(last_chunks, drafts, pass_s)
        self._drafting_s = perf_counter() - start_perf_s
        return chunks

    def draft_overlapped(self) -> bool:
        """Call this while the host waits for the forward pass, until it returns False."""
        return self.proposer.draft_overlapped()

    def verify(self, step: Step, result: StepResult) -> StepResult:
        """Turns the result of the chunks from `propose` into the result of the step's own chunks."""
        proposer = self.proposer
        proposer.wait()
        rows = iter(result.tokens)
        tokens = []
        num_to_verify = {}
        for chunk in step.chunks:
            draft = self.drafts.get(chunk.request.id)
            if draft is None or not draft.tokens:
                tokens.append(next(rows))
                continue
            if draft.num_to_verify:
                num_to_verify[chunk.request.id] = draft.num_to_verify
            new_tokens = _accept(draft.tokens, list(islice(rows, draft.num_to_verify + 1)))
            self._advance(draft, [token.id for token in new_tokens or []])
            tokens.append(new_tokens)

        num_pass_tokens = step.num_tokens + sum(num_to_verify.values())
        proposer.length_policy.target_costs.record(num_pass_tokens, result.times.duration_s)
        draft_stats = None
        if num_to_verify or proposer.model is not None:
            draft_stats = DraftStats(
                start_s=self._start_s,
                duration_s=self._drafting_s,
                num_passes=proposer.num_passes,
                num_overlapped_passes=proposer.num_overlapped_passes,
                verified=num_to_verify,
            )
        return replace(result, tokens=tokens, draft_stats=draft_stats)

    def reset(self) -> None:
        """Drops all drafts, after an interrupted step or before a change of level."""
        self.proposer.wait()
        self.drafts = {}

    def _drafts_for(self, step: Step) -> dict[str, Draft]:
        """Returns a draft for each decode that has room for one. It keeps tokens from the last step."""
        if self.proposer.length_policy.num_spare_rows(step) <= 0:
            return {}
        model = self.proposer.model
        max_drafts = model.plan.max_sequences if model else None
        drafts = {}
        for chunk in [chunk for chunk in step.chunks if chunk.num_lookahead_slots][:max_drafts]:
            draft = self.drafts.get(chunk.request.id)
            # A new request may have the id of one that has ended.
            if draft is None or draft.chunk.request is not chunk.request:
                draft = Draft(chunk)
            draft.chunk = chunk
            draft.num_to_verify = 0
            if not draft.tokens:
                draft.is_finished = False
            drafts[chunk.request.id] = draft
        return drafts

    def _advance(self, draft: Draft, new_ids: list[int]) -> None:
        """Compares a draft with the sequence's new tokens, and keeps the part that still follows them."""
        matches = [drafted == actual for drafted, actual in zip(draft.tokens, new_ids, strict=False)]
        self.proposer.record_acceptance(draft, num_accepted=sum(matches), num_drafted=len(matches))
        draft.tokens = draft.tokens[len(new_ids) :] if all(matches) else []


def _accept(draft_tokens: list[int], rows: Sequence[list[Token] | None]) -> list[Token] | None:
    """Returns the sampled tokens, up to and including the first that differs from the draft.

    `rows` has the sample of the decode, and then that of each verified draft token. If a later row
    has no sample, the next step computes that position again.
    """
    if rows[0] is None:
        return None
    tokens = []
    for row, draft_token in zip(rows, [*draft_tokens, None], strict=False):
        if not row:
            break
        tokens.append(row[0])
        if row[0].id != draft_token:
            break
    return tokens
