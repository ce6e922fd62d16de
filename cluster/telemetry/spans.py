"""One reply's spans, written after the fact from the times that its replica measured.

However long the prompt and the reply, their number is bounded: late chunks share a span, each decode span
covers twice the passes of the one before and shows one pass's drafts, only two passes show transfers,
and only the first few moves of each kind show.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import time

from opentelemetry.trace import INVALID_SPAN, Span, Tracer, set_span_in_context
from opentelemetry.util.types import AttributeValue

from cluster.protocol import PassRecord
from cluster.routing.router import Placement
from cluster.telemetry.carriage import Carriage
from engine.core.events import Move, Transfer
from engine.scheduling.admission import Refusal

_MAX_ROUTES, _MAX_CHUNKS, _MAX_TRANSFERS, _MAX_MOVES = 8, 32, 32, 8


@dataclass(slots=True)
class _Run:
    """Consecutive passes that will make one span."""

    name: str
    first: PassRecord
    start_s: float
    position: int | None
    end_s: float = 0
    passes: int = 0
    tokens: int = 0
    batch_tokens: int = 0
    streamed_bytes: int = 0
    disk_bytes: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    stall_s: float = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafted: tuple[PassRecord, int, int] | None = None
    """The first pass that verified drafts, with how many it took and accepted."""


class ResponseTrace:
    def __init__(self, tracer: Tracer, parent: Span, index: int | None = None) -> None:
        """`index` is the prompt's, in a batch."""
        self._tracer, self._parent = tracer, parent
        self._common: dict[str, AttributeValue] = {} if index is None else {"prompt_index": index}
        self._queued_s: float | None = None
        self._placement: Placement | None = None
        self._placed_s = 0.0
        self._run: _Run | None = None
        self._written = {"route": 0, "prefill": 0, "decode": 0}
        self._moves: Counter[str] = Counter()

    def queued(self) -> None:
        self._queued_s = time()

    def routed(self, placement: Placement) -> None:
        self._placement, self._placed_s = placement, time()

    def answered(self, refusal: Refusal | None, waited_for: Refusal | None) -> None:
        """`route` lasts from an offer to its verdict, and `queue` until the offer that was taken."""
        placement = self._placement
        assert placement is not None and self._queued_s is not None
        if refusal is None:
            self._common["replica"] = placement.replica
            self._write("queue", self._queued_s, self._placed_s, waited_for=waited_for or "nothing")
            self._queued_s = None
        if refusal is None or self._written["route"] < _MAX_ROUTES:
            self._written["route"] += 1
            self._write(
                "route",
                self._placed_s,
                time(),
                replica=placement.replica,
                reason=placement.reason,
                cached_tokens=placement.cached_tokens,
                predicted_first_token_ms=_ms(placement.first_token_s),
                verdict=refusal or "admitted",
            )

    def passed(self, one: PassRecord, request_id: str) -> None:
        for move in one.moves:
            if move.request_id in (request_id, None):
                self._write_move(move)
        if request_id not in one.prefills and request_id not in one.decodes:
            return
        positions, drafting = one.prefills.get(request_id), one.drafting
        name = "decode" if positions is None else "prefill"
        if self._run is not None and self._run.name != name:
            self._close_run()
        start_s = drafting.start_s if drafting and positions is None else one.times.start_s
        run = self._run = self._run or _Run(
            name, one, start_s, None if positions is None else positions.start
        )
        run.end_s = one.times.start_s + one.times.duration_s
        run.passes += 1
        run.tokens += one.decodes[request_id] if positions is None else len(positions)
        if drafting and (verified := drafting.verified.get(request_id)):
            accepted = max(one.decodes[request_id] - 1, 0)
            run.draft_tokens += verified
            run.accepted_tokens += accepted
            run.drafted = run.drafted or (one, verified, accepted)
        run.batch_tokens += one.num_tokens
        run.streamed_bytes += one.times.streamed_bytes
        run.disk_bytes += one.times.disk_bytes
        run.expert_hits += one.times.experts.hits
        run.expert_misses += one.times.experts.misses
        run.stall_s += one.times.stall_s
        written = self._written[name]
        if written < _MAX_CHUNKS if name == "prefill" else run.passes >= 2**written:
            self._close_run()

    def carried(self, carriage: Carriage) -> None:
        self._write("kv_transfer", carriage.start_s, carriage.end_s, **carriage.facts)

    def left(self) -> None:
        """The reply goes on at another replica."""
        self._close_run()
        self._common.pop("replica", None)

    def lost(self, replica: str) -> None:
        self.left()
        self._parent.add_event("replica_lost", {"headrace.replica": replica})

    def end(self) -> None:
        self._close_run()
        if self._queued_s is not None:  # it was rejected, or its client left
            self._write("queue", self._queued_s, time())

    def _close_run(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        more: dict[str, AttributeValue] = {} if run.position is None else {"position": run.position}
        if run.drafted:
            more |= {"draft_tokens": run.draft_tokens, "accepted_tokens": run.accepted_tokens}
        if run.disk_bytes:
            more["disk_bytes"] = run.disk_bytes
        if lookups := run.expert_hits + run.expert_misses:
            more |= {
                "expert_misses": run.expert_misses,
                "expert_hit_rate": round(run.expert_hits / lookups, 3),
            }
        span = self._write(
            run.name,
            run.start_s,
            run.end_s,
            passes=run.passes,
            tokens=run.tokens,
            mean_batch_tokens=round(run.batch_tokens / run.passes, 1),
            streamed_bytes=run.streamed_bytes,
            stall_ms=_ms(run.stall_s),
            **more,
        )
        if run.drafted:
            self._write_speculation(span, *run.drafted)
        if not self._written[run.name]:
            transfers = run.first.times.transfers
            for transfer in transfers[:_MAX_TRANSFERS]:
                self._write_transfers(span, [transfer])
                end_s = transfer.used_s + transfer.compute_s
                self._write("compute", transfer.used_s, end_s, span, tensor=transfer.tile)
            if rest := transfers[_MAX_TRANSFERS:]:
                self._write_transfers(span, rest)
        self._written[run.name] += 1

    def _write_move(self, move: Move) -> None:
        self._moves[move.kind] += 1
        if self._moves[move.kind] <= _MAX_MOVES:
            end_s = move.start_s + move.duration_s
            self._write(f"kv_{move.kind}", move.start_s, end_s, bytes=move.nbytes, tokens=move.tokens)

    def _write_speculation(self, parent: Span, one: PassRecord, verified: int, accepted: int) -> None:
        drafting, times = one.drafting, one.times
        assert drafting is not None
        self._write(
            "draft", drafting.start_s, drafting.start_s + drafting.duration_s, parent, steps=drafting.steps
        )
        self._write(
            "verify",
            times.start_s,
            times.start_s + times.duration_s,
            parent,
            draft_tokens=verified,
            accepted_tokens=accepted,
            draft_steps_meanwhile=drafting.steps_ahead,
        )

    def _write_transfers(self, parent: Span, transfers: list[Transfer]) -> None:
        first, last = transfers[0], transfers[-1]
        nbytes, busy_s = sum(each.nbytes for each in transfers), sum(each.duration_s for each in transfers)
        self._write(
            "layer_transfer",
            first.start_s,
            last.start_s + last.duration_s,
            parent,
            tensor=first.tile if first is last else f"{first.tile} and {len(transfers) - 1} more",
            bytes=nbytes,
            gb_per_s=round(nbytes / max(busy_s, 1e-9) / 1e9, 2),
            compute_waited_ms=_ms(sum(each.wait_s for each in transfers)),
        )

    def _write(
        self, name: str, start_s: float, end_s: float, parent: Span | None = None, /, **facts: AttributeValue
    ) -> Span:
        return _span(self._tracer, name, start_s, end_s, parent or self._parent, self._common | facts)


def write_drain(tracer: Tracer, replica: str, carriages: Sequence[Carriage]) -> None:
    """A trace of its own, for the prefixes that a replica handed over as it left."""
    if carriages:
        root = _span(tracer, "drain", carriages[0].start_s, time(), INVALID_SPAN, {"replica": replica})
        for each in carriages:
            _span(tracer, "kv_transfer", each.start_s, each.end_s, root, each.facts)


def _span(
    tracer: Tracer, name: str, start_s: float, end_s: float, parent: Span, facts: Mapping[str, AttributeValue]
) -> Span:
    attributes = {f"headrace.{key}": value for key, value in facts.items()}
    context = set_span_in_context(parent)
    span = tracer.start_span(name, context, attributes=attributes, start_time=int(start_s * 1e9))
    span.end(int(end_s * 1e9))
    return span


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
