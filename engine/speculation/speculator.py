"""Adds draft tokens to the target's forward pass, and keeps those that the pass confirms.

Each draft token enters the pass as one more decode of its sequence, which stores its KV and samples
the token after it. A draft token is accepted only if its parent's decode sampled that very token.
So every token returned is the target's own sample. Apart from the rounding of 16-bit types, which
depends on the batch, drafts change only the speed.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from time import perf_counter, time

from engine.core.events import DraftStats, Token
from engine.core.step import Chunk, Step, StepResult
from engine.forward.drafter_forward import KeptTokens
from engine.forward.model_forward import ModelForward
from engine.speculation.accepted_paths import AcceptedPaths
from engine.speculation.draft import Draft, Node
from engine.speculation.proposer import Proposer

Samples = Mapping[Node, list[Token] | None]
"""What the target sampled after a draft's root and after each verified node, as in `StepResult.tokens`."""


class Speculator:
    """Call `propose`, run the chunks that it returns, and give their result to `verify`."""

    def __init__(self, proposer: Proposer, target: ModelForward) -> None:
        self.proposer = proposer
        self._target = target
        self.drafts: dict[str, Draft] = {}
        """By request id."""
        # A draft from the target's own weights has no KV of its own.
        self._models_with_kv = [target]
        if proposer.model and proposer.level.draft and proposer.level.draft.is_separate_model:
            self._models_with_kv.append(proposer.model)
        self._ids_to_run_alone: set[str] = set()
        self._start_s = 0.0
        self._drafting_s = 0.0

    def propose(self, step: Step) -> list[Chunk]:
        """Returns the step's chunks, with each decode followed by a chunk for each of its draft tokens."""
        self._start_s = time()
        start_perf_s = perf_counter()
        policy = self.proposer.size_policy
        self.drafts = self._drafts_for(step)
        drafts = list(self.drafts.values())
        self.proposer.propose(step, drafts)
        choices = policy.choose_to_verify(step, drafts, spent_s=perf_counter() - start_perf_s)
        for draft, node in choices:
            if not node.slots:
                draft.give_slot(node)
            draft.to_verify[node] = draft.chunk_of(node)

        chunks = []
        for chunk in step.chunks:
            chunks.append(chunk)
            if chunk.request.id in self.drafts:
                chunks += self.drafts[chunk.request.id].to_verify.values()
        self.proposer.before_verify(
            step, drafts, policy.target_costs.costs.time_s(step.num_tokens + len(choices))
        )
        self._drafting_s = perf_counter() - start_perf_s
        return chunks

    def draft_overlapped(self) -> bool:
        """Call this while the host waits for the forward pass, until it returns False."""
        return self.proposer.draft_overlapped()

    def verify(self, step: Step, result: StepResult) -> StepResult:
        """Turns the result of the chunks from `propose` into the result of the step's own chunks."""
        proposer = self.proposer
        proposer.wait()
        self._ids_to_run_alone.clear()
        paths = AcceptedPaths()
        outputs = zip(result.tokens, self._target.first_rows, strict=True)
        tokens = []
        kept = []
        num_verified = {}
        for chunk in step.chunks:
            draft = self.drafts.get(chunk.request.id)
            if draft is None:
                new_tokens, first_row = next(outputs)
                kept.append(_kept_of_chunk(chunk, first_row, new_tokens or []))
            else:
                if draft.to_verify:
                    num_verified[chunk.request.id] = len(draft.to_verify)
                nodes = [draft.root, *draft.to_verify]
                samples, rows = zip(*islice(outputs, len(nodes)), strict=True)
                row_by_path = {node.tokens: row for node, row in zip(nodes, rows, strict=True)}
                new_tokens = self.accept(draft, dict(zip(nodes, samples, strict=True)), paths)
                ids = tuple(token.id for token in new_tokens or ())
                kept.append(KeptTokens(chunk, [row_by_path[ids[:depth]] for depth in range(len(ids))], ids))
            tokens.append(new_tokens)
        proposer.after_verify(kept)
        paths.apply(self._models_with_kv)

        if not self._target.last_pass_was_cold:
            num_pass_tokens = step.num_tokens + sum(num_verified.values())
            proposer.size_policy.target_costs.record(num_pass_tokens, result.times.duration_s)
        draft_stats = None
        if num_verified or proposer.model is not None:
            draft_stats = DraftStats(
                start_s=self._start_s,
                duration_s=self._drafting_s,
                num_passes=proposer.num_passes,
                num_overlapped_passes=proposer.num_overlapped_passes,
                verified=num_verified,
            )
        return replace(result, tokens=tokens, draft_stats=draft_stats)

    def accept(self, draft: Draft, samples: Samples, paths: AcceptedPaths) -> list[Token] | None:
        """Returns the sampled tokens along the tree, up to and including the first that was not verified.

        If a node has no sample, the next step computes that position again.
        """
        if samples[draft.root] is None:
            draft.clear()
            # A NaN in a draft token's row can reach the root's, so only a pass without drafts may fail it.
            self._ids_to_run_alone.add(draft.chunk.request.id)
            return [] if draft.to_verify else None

        tokens: list[Token] = []
        last_accepted = draft.chunk
        node: Node | None = draft.root
        while node and (sample := samples.get(node)):
            last_accepted = draft.to_verify.get(node, draft.chunk)
            tokens.append(sample[0])
            node = node.children.get(sample[0].id)
        self.proposer.learn(draft, [token.id for token in tokens])

        # A recurrent layer's tree states are relative to the root, so they cannot outlast it.
        later_slots = []
        can_continue = self.proposer.can_continue_drafts and not draft.chunk.state_blocks
        if can_continue and tokens and node and node.candidates and node not in samples:
            later_slots = draft.keep_subtree(node)
        else:
            draft.clear()
        paths.add(draft, last_accepted, later_slots)
        return tokens

    def reset(self) -> None:
        """Drops all drafts, after an interrupted step or before a change of level."""
        self.proposer.wait()
        self.drafts = {}

    def _drafts_for(self, step: Step) -> dict[str, Draft]:
        """Returns a draft for each decode that has room for one. It keeps what is left of the last step's."""
        if self.proposer.size_policy.num_spare_rows(step) <= 0:
            return {}
        model = self.proposer.model
        max_drafts = model.plan.max_sequences if model else None
        chunks = [
            chunk
            for chunk in step.chunks
            if chunk.num_lookahead_slots and chunk.request.id not in self._ids_to_run_alone
        ]
        drafts = {}
        num_state_rows = 0
        for chunk in chunks[:max_drafts]:
            draft = self.drafts.get(chunk.request.id)
            # A new request may have the id of one that has ended. A preempted one has new blocks.
            if draft is None or draft.chunk.block_table is not chunk.block_table:
                draft = Draft(chunk)
            draft.continue_from(chunk)
            draft.first_state_row = num_state_rows
            num_state_rows += chunk.num_lookahead_slots
            drafts[chunk.request.id] = draft
        return drafts


def _kept_of_chunk(chunk: Chunk, first_row: int, new_tokens: list[Token]) -> KeptTokens:
    """A chunk without a draft keeps all its tokens. It may be of a prompt, or of a response that resumes."""
    prompt = chunk.request.prompt
    if chunk.needs_sampling:
        following = [token.id for token in new_tokens]
    elif chunk.end < len(prompt):
        following = [prompt[chunk.end]]
    else:
        following = [chunk.output[chunk.end - len(prompt)]]
    return KeptTokens(chunk, range(first_row, first_row + len(chunk.tokens)), [*chunk.tokens[1:], *following])
