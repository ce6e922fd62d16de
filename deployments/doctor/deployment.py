"""Names each replica's limit, from where its time went while it was watched."""

from deployments.doctor.finding import Finding
from deployments.doctor.moves import describe_moves
from deployments.doctor.readings import Readings
from engine.core.errors import HeadraceError
from engine.core.sizes import format_size

_STATES = ("link", "compute", "vram", "moving", "host", "idle")
_KV_BLOCKED, _MOSTLY_IDLE, _HOST_HEAVY, _SLOW_LINK = 0.25, 0.5, 0.3, 0.7


def diagnose(readings: Readings) -> list[Finding]:
    replicas = readings.values_of("replica", "passes_total")
    if not replicas:
        raise HeadraceError("The deployment answers, but no replica is running. Its log says why.")
    return [_Replica(readings, name).finding() for name in replicas]


class _Replica:
    def __init__(self, readings: Readings, name: str) -> None:
        self._readings, self._name = readings, name
        self._spent_s = {s: readings.growth("engine_seconds_total", replica=name, state=s) for s in _STATES}
        self._life_s = sum(self._spent_s.values())
        self._busy_s = self._life_s - self._spent_s["idle"]
        self._passes = self._growth("passes_total")

    def finding(self) -> Finding:
        if self._life_s == 0:
            advice = "One pass outlasted the window. Raise --seconds."
            return self._say("unknown", [f"no pass ended in {self._readings.window_s:.1f} s"], advice)
        if self._blocked("kv") >= _KV_BLOCKED or self._growth("num_preemptions_total"):
            return self._kv()
        if self._spent_s["idle"] >= _MOSTLY_IDLE * self._life_s or not self._passes:
            return self._no_requests()
        if self._spent_s["host"] >= _HOST_HEAVY * self._busy_s:
            return self._no_cpu()
        bounds = {"link": self._link, "compute": self._compute, "vram": self._vram, "moving": self._moving}
        return bounds[max(bounds, key=self._spent_s.__getitem__)]()

    def _kv(self) -> Finding:
        evidence = [
            f"requests waited for KV {self._blocked('kv'):.0%} of the time",
            f"{self._level('kv_cache_usage_perc'):.0%} of {self._level('kv_cache_tokens'):,.0f} tokens of KV "
            f"are held, by {self._level('num_requests_running'):.0f} requests",
            f"{self._growth('num_preemptions_total'):.0f} preemptions, "
            f"of which {self._growth('num_swaps_total'):.0f} swapped to host RAM",
        ]
        advice = "Raise --replicas, or --kv-tokens, which streams more weights. --kv-dtype fp8 is lossy."
        return self._say("KV", evidence, advice)

    def _moving(self) -> Finding:
        evidence = [f"passes waited for KV or weights to move for {self._share('moving')}", *self._batch()]
        advice = "Prefixes take turns in the pool. Raise --kv-tokens so that they stay, or --replicas."
        return self._say("moving memory", evidence, advice)

    def _no_requests(self) -> Finding:
        evidence = [f"it had nothing to do {self._spent_s['idle'] / self._life_s:.0%} of the time"]
        advice = "Send more requests at once. If clients already do and wait, raise --ingress-replicas."
        return self._say("starved scheduler", evidence, advice)

    def _no_cpu(self) -> Finding:
        host_s = self._spent_s["host"]
        evidence = [
            f"the device waited for the host {host_s / self._busy_s:.0%} of its busy time",
            f"{1000 * host_s / self._passes:.1f} ms between passes",
        ]
        return self._say(
            "starved scheduler", evidence, "Give each replica two free cores, or lower --replicas."
        )

    def _link(self) -> Finding:
        streamed, link_s = self._growth("streamed_bytes_total"), self._growth("link_busy_seconds_total")
        rate, rated = streamed / max(link_s, 1e-9), self._level("link_rated_bytes_per_second")
        evidence = [
            f"compute waited for it {self._growth('stall_seconds_total') / self._busy_s:.0%} of the time",
            f"{format_size(streamed / self._passes)} streamed a pass, at {rate / 1e9:.1f} GB/s "
            f"of an expected {rated / 1e9:.1f}",
            *self._batch(),
        ]
        advice = (
            "Stream less: raise --vram or any --resident-layers, or lower --kv-tokens. "
            "More requests at once ride the same passes free."
        )
        if rate < _SLOW_LINK * rated:
            advice += " The link is slow, unless replicas share it: run `headrace doctor` on its host."
        if lookups := self._growth("expert_cache_queries_total"):
            evidence.append(
                f"{self._growth('expert_cache_hits_total') / lookups:.0%} of the experts were cached"
            )
            advice = "Cache more experts: raise --vram or any --expert-cache. --quantization is lossy."
        if disk_bytes := self._growth("disk_bytes_total"):
            evidence.append(
                f"{format_size(disk_bytes / self._passes)} a pass came from disk, at "
                f"{disk_bytes / self._busy_s / 1e9:.2f} GB/s"
            )
            advice = (
                "Add RAM or raise --host-ram, or put --disk-cache on a faster disk. --quantization is lossy."
            )
        return self._say("link", evidence, advice)

    def _compute(self) -> Finding:
        queries, hits = self._growth("prefix_cache_queries_total"), self._growth("prefix_cache_hits_total")
        evidence = [
            f"passes large enough to be bound by arithmetic took {self._share('compute')}",
            f"{queries / self._life_s:,.0f} prompt tokens a second, {hits / max(queries, 1):.0%} cached",
            *self._batch(),
        ]
        advice = (
            "Raise --replicas, or --host-kv to cache more prefixes. "
            "--max-itl or --prefill-replicas shield streams from prefill."
        )
        return self._say("compute", evidence, advice)

    def _vram(self) -> Finding:
        rate = (
            self._level("weight_bytes") * self._passes / (self._busy_s - self._growth("draft_seconds_total"))
        )
        evidence = [
            f"small passes that read every weight took {self._share('vram')}",
            f"weights were read at {rate / 1e9:,.1f} GB/s, of the device's "
            f"{self._level('vram_rated_bytes_per_second') / 1e9:,.0f}",
            *self._batch(),
        ]
        advice = "More requests at once share each read. For more, raise --replicas; use a 16-bit --dtype."
        return self._say("VRAM bandwidth", evidence, advice)

    def _batch(self) -> list[str]:
        tokens, drafting_s = self._growth("generation_tokens_total"), self._growth("draft_seconds_total")
        pass_ms = 1000 * (self._busy_s - drafting_s) / self._passes
        lines = [f"a pass took {pass_ms:,.1f} ms and generated {tokens / self._passes:.1f} tokens"]
        if drafted := self._growth("spec_decode_num_draft_tokens_total"):
            accepted = self._growth("spec_decode_num_accepted_tokens_total")
            lines.append(
                f"drafting took {drafting_s / self._busy_s:.0%} of its busy time, and "
                f"{accepted / drafted:.0%} of the drafted tokens were accepted"
            )
        return lines

    def _share(self, state: str) -> str:
        return f"{self._spent_s[state] / self._busy_s:.0%} of its busy time"

    def _blocked(self, cause: str) -> float:
        """By the ingress whose queue waited longest."""
        readings, metric = self._readings, "queue_blocked_seconds_total"
        waits_s = [
            readings.growth(metric, ingress=e, cause=cause) for e in readings.values_of("ingress", metric)
        ]
        return min(max(waits_s, default=0) / readings.window_s, 1)

    def _say(self, limit: str, evidence: list[str], advice: str) -> Finding:
        title = "Prefill replica" if self._level("prefill_only") else "Replica"
        return Finding(
            f"{title} {self._name}", limit, evidence + describe_moves(self._readings, self._name), advice
        )

    def _growth(self, metric: str) -> float:
        return self._readings.growth(metric, replica=self._name)

    def _level(self, metric: str) -> float:
        return self._readings.level(metric, replica=self._name)
