"""One replica as a router sees it: its latest report, plus the offers that it has not answered yet."""

from itertools import accumulate
from math import inf
from typing import NamedTuple

from cluster.protocol import ReplicaInfo, ReplicaLoad
from cluster.routing.ticket import Ticket
from engine.core.capacity import PassCosts, num_window_blocks_to_reserve
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.scheduling.admission import Refusal, backlog_limit, backlog_tokens

# A pass is overdue after this time, plus this many times its predicted duration.
_OVERDUE_S = 0.5
_OVERDUE_PASSES = 3
# Handing a prompt over from a prefill replica costs a few passes, so a shorter one is never worth it.
_MIN_HAND_OVER_TOKENS = 16 * BLOCK_TOKENS


class PendingOffer(NamedTuple):
    """What an offered request will take from the replica, if it is admitted."""

    uncached_tokens: int
    num_blocks: int
    is_reservation: bool = False


class ReplicaState:
    def __init__(self, name: str, bit: int, info: ReplicaInfo, load: ReplicaLoad) -> None:
        """`bit` stands for the replica in a `PrefixIndex`."""
        self.name = name
        self.bit = bit
        self.info = info
        self.load = load
        self.max_request_blocks = blocks_for(info.limits.max_model_len - 1)
        self.block_copy_s = info.block_bytes / info.hardware.link_bytes_per_s
        """The time to copy one block between host RAM and VRAM."""
        self.tickets: dict[str, Ticket] = {}
        """This router's requests that are offered to the replica, or run on it."""
        self.draining_since_s = inf
        """The replica takes no request that arrived after this."""
        self.version = 0
        """The router's version when this state last changed."""
        self.num_times_freed = 0
        """How many reports have shown more room than the one before."""
        self.last_new_prefix_version = 0
        """The router's version when it last sent the replica a prompt that it had not cached."""
        self._costs = load.costs
        self._pending_offers: dict[str, PendingOffer] = {}
        self._backlog_limit = backlog_limit(info.step_tokens)
        self._pass_start_s = 0.0
        self._update_totals()

    @property
    def is_draining(self) -> bool:
        return self.draining_since_s != inf

    @property
    def serves_other_ingresses(self) -> bool:
        return self.num_running > len(self.tickets)

    @property
    def command_delay_s(self) -> float:
        """How long a command waits for the current pass to end, on average."""
        return self._pass_s / 2

    @property
    def _predicted_costs(self) -> PassCosts:
        return self.info.level_costs[self.load.stats.level]

    def on_load(self, load: ReplicaLoad, now_s: float) -> None:
        if _has_more_room(load, self.load):
            self.num_times_freed += 1
        old_stats = self.load.stats
        if load.stats.totals.passes != old_stats.totals.passes or not old_stats.running:
            self._pass_start_s = now_s
        self.load = load
        self._costs = load.costs
        self._update_totals()

    def slowdown(self, num_tokens: int) -> float:
        """Returns the reported time of a pass divided by the time that the plan predicts."""
        return self.load.costs.time_s(num_tokens) / self._predicted_costs.time_s(num_tokens)

    def limit_slowdown_to(self, peer: "ReplicaState") -> None:
        """Assumes, until the next report, that this replica lags its plan no more than `peer` does."""
        sizes = self.load.costs.sizes
        times_s = []
        for size in sizes:
            slowdown = min(self.slowdown(size), peer.slowdown(size))
            times_s.append(slowdown * self._predicted_costs.time_s(size))
        # A larger pass never takes less time.
        self._costs = PassCosts(sizes, tuple(accumulate(times_s, max)))
        self._update_totals()

    def add_offer(self, request_id: str, offer: PendingOffer, now_s: float) -> None:
        if not self.num_running:
            self._pass_start_s = now_s
        self._pending_offers[request_id] = offer
        self._update_totals()

    def remove_offer(self, request_id: str) -> None:
        if self._pending_offers.pop(request_id, None):
            self._update_totals()

    def is_short_prompt(self, uncached_tokens: int) -> bool:
        """Returns whether the replica's decodes would hardly be slowed by such a prompt."""
        # `max_step_s=0` gives the largest pass that is at most 10% slower than one decode.
        cheap_tokens = self._costs.max_tokens_within(max_step_s=0, num_decodes=1)
        return uncached_tokens <= max(_MIN_HAND_OVER_TOKENS, cheap_tokens)

    def num_own_blocks(self, num_main_blocks: int, uncached_tokens: int) -> int:
        """Returns what a request takes beside its main table: any recurrent state or window tables."""
        info = self.info
        if not info.windows.num_tables:
            return info.state_blocks
        return num_window_blocks_to_reserve(
            info.windows,
            num_main_blocks=num_main_blocks,
            chunk_tokens=min(uncached_tokens, info.step_tokens),
            num_top_blocks=info.level_blocks[-1],
        )

    def predict_refusal(
        self, min_context: int, uncached_tokens: int, num_new_blocks: int, num_total_blocks: int
    ) -> Refusal | None:
        """Returns what the replica's scheduler would answer. None means that it would admit the request.

        Of the request's `num_total_blocks`, running requests already hold all but `num_new_blocks`.
        """
        info = self.info
        if min_context > info.limits.max_model_len:
            return "context"
        if self.num_running >= info.max_sequences:
            return "sequences"

        available_blocks = self.spare_blocks
        if num_total_blocks > info.burst_blocks:
            available_blocks += self.load.stats.long_request_blocks
        if num_new_blocks > available_blocks:
            return "kv"

        if self._prefill_tokens_after_this_pass:
            backlog = backlog_tokens(self._prefills, uncached_tokens, info.step_tokens)
            if backlog >= self._backlog_limit:
                return "backlog"
        # With room in its batch and its backlog, a replica's own waiting request can only lack KV.
        return "kv" if self.has_waiting else None

    def predict_first_token_s(self, uncached_tokens: int, now_s: float) -> float:
        """Returns the rest of the current pass, plus the passes for the prompts ahead and this one."""
        budget = self._prefill_budget
        current_tokens = self._prefill_tokens_in_this_pass
        tokens_ahead = 0
        if self._prefill_tokens_after_this_pass:
            backlog = backlog_tokens(self._prefills, uncached_tokens + current_tokens, budget)
            tokens_ahead = backlog - current_tokens
        num_full_passes = (tokens_ahead + uncached_tokens - 1) // budget
        # The longer prompts that this one overtakes fill up its last pass.
        total_tokens = self._prefill_tokens_after_this_pass + uncached_tokens
        last_tokens = min(total_tokens - num_full_passes * budget, budget)
        last_pass_s = self._costs.time_s(self._num_decodes + last_tokens)
        return self._rest_of_pass_s(now_s) + num_full_passes * self._full_pass_s + last_pass_s

    def prefill_work_s(self, uncached_tokens: int) -> float:
        """Returns how much of the replica's time these tokens take away from later requests."""
        return uncached_tokens / self._prefill_budget * self._full_pass_s

    def _rest_of_pass_s(self, now_s: float) -> float:
        if not self._pass_s:
            return 0.0
        elapsed_s = now_s - self._pass_start_s
        # A pass that is long overdue may take as long again.
        if elapsed_s >= _OVERDUE_S + _OVERDUE_PASSES * self._pass_s:
            return elapsed_s
        # Reports come less often than short passes, so several may have ended since the last.
        return self._pass_s - elapsed_s % self._pass_s

    def _update_totals(self) -> None:
        """Adds the pending offers to the latest report."""
        load = self.load
        stats = load.stats
        offers = self._pending_offers.values()
        self.num_running = stats.running + len(offers)
        self.spare_blocks = stats.spare_blocks - sum(offer.num_blocks for offer in offers)
        # While a request waits on a replica, the replica admits no other.
        self.has_waiting = load.num_waiting > 0 or any(offer.is_reservation for offer in offers)

        self._prefills = [*stats.prefills, *(offer.uncached_tokens for offer in offers)]
        self._num_decodes = stats.running - len(stats.prefills)
        self._prefill_budget = max(load.token_budget - self._num_decodes, 1)
        # An idle replica starts a pass as soon as the first offer reaches it.
        started_prefills = stats.prefills if stats.running else self._prefills[:1]
        self._prefill_tokens_in_this_pass = min(sum(started_prefills), self._prefill_budget)
        self._prefill_tokens_after_this_pass = sum(self._prefills) - self._prefill_tokens_in_this_pass

        self._pass_s = 0.0
        if self.num_running:
            self._pass_s = self._costs.time_s(self._num_decodes + self._prefill_tokens_in_this_pass)
        self._full_pass_s = self._costs.time_s(load.token_budget)


def _has_more_room(new: ReplicaLoad, old: ReplicaLoad) -> bool:
    return (
        new.stats.spare_blocks > old.stats.spare_blocks
        or new.num_waiting < old.num_waiting
        or new.stats.running + new.num_waiting < old.stats.running + old.num_waiting
        or _computed_prompt_tokens(new) > _computed_prompt_tokens(old)
    )


def _computed_prompt_tokens(load: ReplicaLoad) -> int:
    return load.stats.totals.prompt_tokens - sum(load.stats.prefills)
