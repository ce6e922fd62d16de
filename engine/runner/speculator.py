"""Speculation around an exact pass: propose tokens before it, and keep those that it confirms.

Each drafted token enters the pass as one more decode of its sequence, which rewrites its KV and samples what
follows it. A token is accepted only if the decode before it sampled that very token. Every token returned
is therefore the exact model's own sample, and a draft can change the speed but never the reply.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from time import perf_counter, time

from engine.core.events import DraftStats, PassTimes, Token
from engine.core.plan import Level
from engine.core.step import Chunk, Step, StepResult
from engine.device.base import Work
from engine.planning.decode_estimate import expected_acceptance
from engine.runner.depth import DraftLengthPolicy
from engine.runner.drafter import Drafter
from engine.runner.guess import AcceptanceStats, Draft
from engine.runner.ngrams import MATCH_PRIORS, look_back

Sampled = list[Token] | None


class Speculator:
    """Call `propose`, run its chunks with `draft_ahead` called whenever the host waits, then `settle`."""

    def __init__(self, plan: Level, drafter: Drafter | None) -> None:
        assert plan.speculation is not None
        self.guesses: dict[str, Draft] = {}
        self._plan, self._drafter, self._depths = plan, drafter, DraftLengthPolicy(plan)
        self._rows = plan.speculation.max_verified_rows
        self._priors = {0: expected_acceptance(plan.speculation)} | MATCH_PRIORS
        self._tallies: dict[int, AcceptanceStats] = defaultdict(AcceptanceStats)
        self._start_s = self._drafted_s = self._ahead_until_s = 0.0
        self._steps = self._steps_ahead = 0
        self._ahead: list[Draft] = []

    def propose(self, step: Step, meanwhile: Work) -> list[Chunk]:
        """The step's chunks, with each decode followed by those of its drafted tokens."""
        self._start_s, began_s = time(), perf_counter()
        self._steps = self._steps_ahead = 0
        guesses = self._resume(step)
        if self._drafter is None:
            for guess in guesses:
                look_back(guess)
            guesses = [guess for guess in guesses if guess.tokens]
        for guess in guesses:
            shared = self._tallies[guess.kind].rate(self._priors[guess.kind])
            guess.acceptance = guess.tallies.setdefault(guess.kind, AcceptanceStats()).rate(shared)
        if self._drafter is not None and guesses:
            self._draft(self._drafter, guesses, self._depths.steps(step, guesses), meanwhile)
        self._depths.choose_verified(step, guesses, perf_counter() - began_s)

        runs = [self._rows_of(chunk) for chunk in step.chunks]
        chunks = [row for run in runs for row in run]
        if self._drafter is not None:
            self._drafter.follow(run[-1] for run in runs)
        self._drafted_s = perf_counter() - began_s
        self._ahead = [g for g in guesses if self._depths.overlaps and len(g.tokens) > g.verified]
        if self._ahead:
            pass_s = self._depths.passes.costs.time_s(step.token_count + len(chunks) - len(runs))
            step_s = self._depths.draft_steps.costs.time_s(len(self._ahead))
            self._ahead_until_s = perf_counter() + pass_s - step_s
        return chunks

    def draft_ahead(self) -> bool:
        """Keep the drafter at work during the pass, as if all will be accepted. False once it has stopped."""
        drafter = self._drafter
        if drafter is None or not self._ahead:
            return False
        if not drafter.is_busy:
            drafter.finish(self._plan.spec.vocabulary)
            if perf_counter() < self._ahead_until_s and drafter.launch(self._ahead):
                self._steps_ahead += 1
            else:
                self._ahead = []
        return bool(self._ahead)

    def settle(self, step: Step, sampled: Sequence[Sampled], times: PassTimes) -> StepResult:
        """`sampled` has an entry for each chunk that `propose` returned."""
        if self._drafter is not None:
            self._drafter.finish(self._plan.spec.vocabulary)
        rows, tokens, verified = iter(sampled), [], {}
        for chunk in step.chunks:
            guess = self.guesses.get(chunk.request.id)
            if guess is None or not guess.tokens:
                tokens.append(next(rows))
                continue
            if guess.verified:
                verified[chunk.request.id] = guess.verified
            tokens.append(kept := _accepted(guess.tokens, list(islice(rows, guess.verified + 1))))
            self._advance(guess, [token.id for token in kept or ()])
        self._depths.passes.record(step.token_count + sum(verified.values()), times.duration_s)
        if not verified and self._drafter is None:
            return StepResult(tokens, times)
        drafting = DraftStats(self._start_s, self._drafted_s, self._steps, self._steps_ahead, verified)
        return StepResult(tokens, times, drafting)

    def forget(self) -> None:
        """After a step that was cut short."""
        if self._drafter is not None:
            self._drafter.finish(self._plan.spec.vocabulary)
        self.guesses, self._ahead = {}, []

    def _resume(self, step: Step) -> list[Draft]:
        """A guess for each decode that can be drafted for. One that the last step left keeps its tokens."""
        earlier, self.guesses = self.guesses, {}
        if len(step.chunks) >= self._rows:
            return []
        most = self._plan.draft.max_sequences if self._plan.draft else None
        for chunk in islice((each for each in step.chunks if each.room), most):
            guess = earlier.get(chunk.request.id)
            if guess is None or guess.chunk.request is not chunk.request:
                guess = Draft(chunk)
            guess.chunk, guess.verified = chunk, 0
            guess.closed &= bool(guess.tokens)
            self.guesses[chunk.request.id] = guess
        return list(self.guesses.values())

    def _draft(self, drafter: Drafter, guesses: list[Draft], steps: int, meanwhile: Work) -> None:
        for _ in range(steps):
            began_s = perf_counter()
            if not (sequences := drafter.launch(guesses)):
                break
            meanwhile()
            drafter.finish(self._plan.spec.vocabulary)
            self._depths.draft_steps.record(sequences, perf_counter() - began_s)
            self._steps += 1
        if not self._steps:
            # A poor record fades while nothing is drafted, so that drafting is tried again in time.
            for tally in (self._tallies[0], *(guess.tallies[0] for guess in guesses)):
                tally.fade(1)

    def _rows_of(self, chunk: Chunk) -> list[Chunk]:
        guess = self.guesses.get(chunk.request.id)
        return [chunk, *map(guess.row, range(1, guess.verified + 1))] if guess and guess.verified else [chunk]

    def _advance(self, guess: Draft, ids: list[int]) -> None:
        """Score the guess against the tokens that came, verified or not, and keep what still follows them."""
        outcomes = [guessed == token for guessed, token in zip(guess.tokens, ids, strict=False)]
        for tally in (self._tallies[guess.kind], guess.tallies[guess.kind]):
            tally.add(sum(outcomes), len(outcomes))
        guess.tokens = guess.tokens[len(ids) :] if all(outcomes) else []


def _accepted(guessed: list[int], rows: list[Sampled]) -> Sampled:
    """The samples up to the first that differs from its guess. A row that failed is met again next step."""
    kept: list[Token] = []
    for row, expected in zip(rows, [*guessed, None], strict=False):
        if not row:
            break
        kept += row
        if row[0].id != expected:
            break
    return None if rows[0] is None else kept
