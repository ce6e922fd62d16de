"""What proposers that run a model have in common. They grow each draft as a tree.

A draft pass expands nodes: it decodes each, and finds the candidates for the token after it. Those have
the noise, the filters, the penalties and the grammar that the target will have at that position. Only
the logits differ.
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
from engine.sampling.sampler import Candidate, CandidateSearch
from engine.speculation.confidence import Confidence
from engine.speculation.draft import Draft, Node
from engine.speculation.draft_size import MIN_CHANCE, Choice
from engine.speculation.proposer import Proposer

# The categories of acceptance: how often the target samples the best candidate, and any candidate.
_BEST_CANDIDATE = 0
_ANY_CANDIDATE = 1


class _RunningPass(NamedTuple):
    choices: list[Choice]
    search: CandidateSearch


class ModelProposer(Proposer):
    """Its model runs on a stream of its own, one pass at a time."""

    model: ModelForward

    def __init__(self, level: Level, model: ModelForward) -> None:
        super().__init__(level)
        assert level.speculation is not None
        self.model = model
        self._can_overlap_drafting = level.speculation.can_overlap_drafting
        self._prior_miss_rate = 1 - expected_acceptance(level.speculation)
        self._confidence = Confidence(self._prior_miss_rate)
        self._running: _RunningPass | None = None
        self._drafts_to_extend: list[Draft] = []
        self._last_launch_deadline_s = 0.0

    def prior_acceptance(self, category: int) -> float:
        if category == _BEST_CANDIDATE:
            return 1 - self._prior_miss_rate
        return 1 - self._prior_miss_rate**2

    def propose(self, step: Step, drafts: Sequence[Draft]) -> None:
        self.num_passes = 0
        self.num_overlapped_passes = 0
        if not drafts:
            return
        for draft in drafts:
            draft.first_choice_chance = self._acceptance_rate(draft, _BEST_CANDIDATE)

        policy = self.size_policy
        start_s = perf_counter()
        pass_start_s = start_s
        while choices := policy.choose_to_expand(step, drafts, self.num_passes, pass_start_s - start_s):
            self._launch_pass(choices)
            self._finish_pass()
            self.num_passes += 1
            pass_end_s = perf_counter()
            if not self.model.last_pass_was_cold:
                policy.draft_costs.record(len(choices), pass_end_s - pass_start_s)
            pass_start_s = pass_end_s

        if not self.num_passes:
            # A poor acceptance rate is slowly forgotten, so that drafting is tried again in time.
            for stats_by_category in (
                self._stats_by_category,
                *(draft.stats_by_category for draft in drafts),
            ):
                for stats in stats_by_category.values():
                    stats.decay(1)

    def before_verify(self, step: Step, drafts: Sequence[Draft], pass_s: float) -> None:
        # A pass with prompts leaves the device no idle time.
        if self._can_overlap_drafting and len(step.chunks) == step.num_decodes:
            self._drafts_to_extend = list(drafts)
            draft_pass_s = self.size_policy.draft_costs.costs.time_s(len(drafts))
            self._last_launch_deadline_s = perf_counter() + pass_s - draft_pass_s

    def draft_overlapped(self) -> bool:
        """Goes on growing the trees. The next step starts from the branch that the response takes."""
        if not self._drafts_to_extend:
            return False
        if self._running and not self._running.search.end_event.query():
            return True
        self._finish_pass()
        if perf_counter() < self._last_launch_deadline_s:
            choices = self.size_policy.choose_to_expand_during_pass(self._drafts_to_extend)
            if choices:
                self._launch_pass(choices)
                self.num_overlapped_passes += 1
                return True
        self._drafts_to_extend = []
        return False

    def wait(self) -> None:
        self._drafts_to_extend = []
        self._finish_pass()

    def learn(self, draft: Draft, new_ids: Sequence[int]) -> None:
        # With a fixed depth, a tree must not depend on earlier requests, or 16-bit results would too.
        if self.size_policy.fixed_depth:
            return
        node: Node | None = draft.root
        for token in new_ids:
            if node is None or not node.candidates:
                return
            tokens = [candidate.token for candidate in node.candidates]
            self._record(draft, _BEST_CANDIDATE, num_accepted=int(token == tokens[0]), num_drafted=1)
            self._record(draft, _ANY_CANDIDATE, num_accepted=int(token in tokens), num_drafted=1)
            if token in tokens:
                self._confidence.record(node.candidates, rank=tokens.index(token))
            node = node.children.get(token)

    def add_children(self, draft: Draft, node: Node, candidates: list[Candidate]) -> None:
        any_chance = self._acceptance_rate(draft, _ANY_CANDIDATE)
        for rank, chance in enumerate(self._confidence.chances(candidates)):
            if rank == 0 or node.chance * chance >= MIN_CHANCE:
                draft.add_child(node, candidates[rank].token, any_chance * chance)

    def _launch_pass(self, choices: list[Choice]) -> None:
        # A tree's rows must be consecutive.
        choices = sorted(choices, key=lambda choice: choice.draft.first_state_row)
        for draft, node in choices:
            # A leaf that the target is verifying gets another slot, so that only the target writes its own.
            if node is not draft.root:
                draft.give_slot(node)
        with self.model.device.active():
            self._running = _RunningPass(choices, self._queue_pass(choices))

    def _queue_pass(self, choices: list[Choice]) -> CandidateSearch:
        chunks = self._within_vocabulary(draft.chunk_of(node) for draft, node in choices)
        return PendingPass(self.model, chunks, expected_s=inf).queue_candidates()

    def _finish_pass(self) -> None:
        """Waits for the model's stream, and adds the candidates of any running pass to their trees."""
        running = self._running
        self._running = None
        if running is None:
            with self.model.device.active():
                self.model.device.synchronize()
            return
        for (draft, node), candidates in zip(running.choices, running.search.wait(), strict=True):
            # A draft model may have a few more ids than the target, which are padding.
            known = [each for each in candidates if each.token < self.level.spec.vocabulary]
            node.candidates = known
            self.add_children(draft, node, known)

    def _within_vocabulary(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """A draft model may lack the target's last few ids, which are padding. Any id will do instead."""
        vocabulary = self.model.plan.spec.vocabulary
        return [
            replace(chunk, tokens=[token % vocabulary for token in chunk.tokens])
            if max(chunk.tokens) >= vocabulary
            else chunk
            for chunk in chunks
        ]
