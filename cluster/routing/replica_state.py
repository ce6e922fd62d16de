"""One replica as a router sees it: its last report, plus the offers that it has not answered yet."""

from math import inf
from typing import NamedTuple

from cluster.protocol import ReplicaInfo, ReplicaLoad
from cluster.routing.ticket import Ticket
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.scheduling.admission import Refusal, backlog_limit, backlog_tokens

_OVERDUE_S = 0.5
# A hand-over costs a few passes, so fewer tokens than this are never worth one.
_SHORT_TOKENS = 16 * BLOCK_TOKENS


class Claim(NamedTuple):
    """What a request will take from the replica."""

    uncached_tokens: int
    blocks: int
    hold: bool = False


class ReplicaState:
    def __init__(self, name: str, bit: int, info: ReplicaInfo, load: ReplicaLoad) -> None:
        self.name, self.bit, self.info, self.load = name, bit, info, load
        self.context_blocks = blocks_for(info.limits.max_model_len - 1)
        self.block_s = info.block_bytes / info.hardware.link_bytes_per_s
        self.tickets: dict[str, Ticket] = {}
        """This router's requests here, offered or running."""
        self.closed_s = inf
        """When it began to drain. It takes no request that arrived later."""
        self.version = 0
        """The router's, when this last changed."""
        self.eased = 0
        """Counts the reports that showed more room."""
        self.chosen = 0
        """The router's version when it last placed a new prefix here."""
        self._claims: dict[str, Claim] = {}
        self._backlog_limit = backlog_limit(info.step_tokens)
        self._pass_began_s = 0.0
        self._add_up()

    @property
    def is_open(self) -> bool:
        return self.closed_s == inf

    @property
    def is_shared(self) -> bool:
        """Whether it also runs requests of another ingress."""
        return self.running > len(self.tickets)

    def observe(self, load: ReplicaLoad, now_s: float) -> None:
        old, new = self.load.stats, load.stats
        self.eased += (
            new.spare_blocks > old.spare_blocks
            or new.running + new.waiting + load.has_reservation
            < old.running + old.waiting + self.load.has_reservation
            or new.totals.prompt_tokens - sum(new.prefills) > old.totals.prompt_tokens - sum(old.prefills)
            or new.waiting + load.has_reservation < old.waiting + self.load.has_reservation
        )
        if new.totals.passes != old.totals.passes or not old.running:
            self._pass_began_s = now_s
        self.load = load
        self._add_up()

    def claim(self, request_id: str, claim: Claim, now_s: float) -> None:
        if not self.running:
            self._pass_began_s = now_s
        self._claims[request_id] = claim
        self._add_up()

    def settle(self, request_id: str) -> None:
        if self._claims.pop(request_id, None):
            self._add_up()

    @property
    def boundary_s(self) -> float:
        """How long an order waits for the pass under way to end, on average."""
        return self._pass_s / 2

    def is_short(self, uncached_tokens: int) -> bool:
        """Whether its streams would hardly notice such a prompt."""
        return uncached_tokens <= max(_SHORT_TOKENS, self.load.costs.tokens_within(0, 1))

    def refusal(self, context: int, uncached_tokens: int, blocks: int, all_blocks: int) -> Refusal | None:
        """Its scheduler's answer. Of `all_blocks`, the request shares all but `blocks`."""
        info = self.info
        if context > info.limits.max_model_len:
            return "context"
        if self.running >= info.max_sequences:
            return "sequences"
        reserve_blocks = self.load.stats.reserve_blocks if all_blocks > info.burst_blocks else 0
        if self.is_blocked or blocks > self.spare_blocks + reserve_blocks:
            return "kv"
        if (
            self._left
            and backlog_tokens(self._prefills, uncached_tokens, info.step_tokens) >= self._backlog_limit
        ):
            return "backlog"
        return None

    def first_token_s(self, uncached_tokens: int, now_s: float) -> float:
        """The rest of the pass under way, then passes until the prompts ahead and this one are done."""
        wait_s = now_s - self._pass_began_s if self._pass_s else 0.0
        # Reports come less often than short passes. But a pass that is long overdue may take as long again.
        if self._pass_s and wait_s < _OVERDUE_S + 3 * self._pass_s:
            wait_s = self._pass_s - wait_s % self._pass_s
        ahead, room = 0, self._room
        if self._left:
            ahead = backlog_tokens(self._prefills, uncached_tokens + self._under_way, room) - self._under_way
        full_passes = (ahead + uncached_tokens - 1) // room
        # The prompts that it overtook fill up its last pass.
        last_tokens = min(self._left + uncached_tokens - full_passes * room, room)
        return wait_s + full_passes * self._full_pass_s + self.load.costs.time_s(self._decodes + last_tokens)

    def work_s(self, uncached_tokens: int) -> float:
        """The replica's time that these tokens use up, which later requests cannot have."""
        return uncached_tokens / self._room * self._full_pass_s

    def _add_up(self) -> None:
        load, stats, claims = self.load, self.load.stats, self._claims.values()
        self.running = stats.running + len(claims)
        self.spare_blocks = stats.spare_blocks - sum(claim.blocks for claim in claims)
        self.is_blocked = bool(stats.waiting) or load.has_reservation or any(claim.hold for claim in claims)
        self._prefills = [*stats.prefills, *(claim.uncached_tokens for claim in claims)]
        self._decodes = stats.running - len(stats.prefills)
        self._room = max(load.chunk_tokens - self._decodes, 1)
        # An idle replica starts a pass as soon as the first offer reaches it.
        self._under_way = min(sum(stats.prefills if stats.running else self._prefills[:1]), self._room)
        self._left = sum(self._prefills) - self._under_way
        self._pass_s = load.costs.time_s(self._decodes + self._under_way) if self.running else 0.0
        self._full_pass_s = load.costs.time_s(load.chunk_tokens)
