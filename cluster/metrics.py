"""An engine's stats in Prometheus' text format. Where vLLM has the same metric, the name is its."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine.core.events import Stats


@dataclass(frozen=True)
class _Snapshot:
    stats: Stats

    def collect(self) -> Iterator[Metric]:
        stats, totals = self.stats, self.stats.totals
        for name, meaning, count in (
            ("passes", "Exact forward passes.", totals.passes),
            ("streamed_bytes", "Bytes of weights that passes took over the link.", totals.streamed_bytes),
            ("prompt_tokens", "Prompt tokens admitted.", totals.prompt_tokens),
            ("generation_tokens", "Tokens generated.", totals.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", totals.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
            ("num_preemptions", "Times that a request gave up its KV blocks.", totals.preemptions),
        ):
            yield CounterMetricFamily(f"headrace_{name}", meaning, count)
        for name, meaning, level in (
            ("num_requests_running", "Requests that hold KV blocks.", stats.running),
            ("num_requests_waiting", "Requests waiting for admission.", stats.waiting),
            ("kv_cache_usage_perc", "The share of KV blocks held by requests, from 0 to 1.", stats.kv_usage),
        ):
            yield GaugeMetricFamily(f"headrace_{name}", meaning, level)


def render_metrics(stats: Stats) -> bytes:
    return generate_latest(_Snapshot(stats))
