"""KV between real engines, by fetch, hand-over and drain, and how each move is shown."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from deployments.doctor.moves import describe_moves
from deployments.doctor.readings import Readings, read_metrics
from engine.core.errors import GenerationError
from tests.support.http import Stream, complete, fetch, metric_by, metrics, open_completion, wait_until
from tests.support.in_process import serve
from tests.support.models import save_tiny_chat_model

PROMPT = list(range(100, 500))
CACHEABLE = 384
ASK = {"prompt": PROMPT, "max_tokens": 12, "seed": 3, "frequency_penalty": 0.5, "logprobs": 2}
HOST = {"host_kv": "2MiB"}
PREFILL = {"adjust": lambda plan: replace(plan, prefill_only=True), "resident_layers": 3}


@pytest.fixture(autouse=True)
def slow_prefill_and_small_parcels(monkeypatch):
    """As for a large model, where a fetch beats recomputing and takes many parcels."""
    monkeypatch.setattr(
        "cluster.routing.replica_state.ReplicaState.prefill_work_s", lambda view, tokens: tokens / 100
    )
    monkeypatch.setattr("cluster.kv_transfer._PAYLOAD_BYTES", 1)


@pytest.fixture(scope="module")
def expected(tiny_chat):
    with serve(tiny_chat) as served:
        return tokens_of(complete(served.url, **ASK))


def tokens_of(reply):
    return reply["choices"][0]["logprobs"]["tokens"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def spans(served, exporter, name):
    wait_until(lambda: not served.gateway.requests)
    served.tracing.flush()
    found = [span for span in exporter.get_finished_spans() if span.name == name]
    return [{key.removeprefix("headrace."): value for key, value in s.attributes.items()} for s in found]


def doctors_lines(served, replica):
    return "\n".join(describe_moves(Readings({}, read_metrics(served.url, None), 1), replica))


def wait_until_nothing_is_held(*replicas):
    pools = [
        pool
        for each in replicas
        for pool in (each.engine.scheduler.kv_cache.pool, each.engine.scheduler.kv_cache.pool.host)
    ]
    wait_until(lambda: all(pool.num_free_blocks == pool.num_blocks for pool in pools))


@contextmanager
def only_r0_has_the_prompt_and_is_full(folder, **more):
    with serve(folder, replicas=2, **({"engine": HOST} | more)) as served:
        served.keep("r0")
        wait_until(lambda: list(served.gateway.replicas) == ["r0"])
        complete(served.url, **ASK)
        served.keep("r0", "r1")
        wait_until(lambda: len(served.gateway.replicas) == 2)
        served.gateway.replicas["r0"].predict_refusal = lambda *arguments: "kv"
        yield served


def stall_reads(replica, after, then):
    """So many parcels leave. Later ones wait until `then` is set, and fail. Returns when the first does."""
    read, stalled, count = replica.read, Event(), iter(range(after))

    async def stalling(lease_id, hashes):
        if next(count, None) is not None:
            return await read(lease_id, hashes)
        stalled.set()
        while not then.is_set():
            await asyncio.sleep(0.01)
        raise GenerationError("the wire was cut")

    replica.read = stalling
    return stalled


def test_a_prefix_is_fetched_once_for_all_who_want_it_and_gives_the_same_reply(tiny_chat, expected):
    exporter = InMemorySpanExporter()
    with only_r0_has_the_prompt_and_is_full(tiny_chat, exporters=[exporter]) as served:
        reply = complete(served.url, **ASK | {"prompt": [PROMPT, PROMPT], "max_tokens": 12})
        assert tokens_of(reply) == expected and cached(reply) == 2 * CACHEABLE
        nbytes = CACHEABLE * served.r0.engine.plan.base_level.kv_bytes_per_token
        (transfer,) = spans(served, exporter, "kv_transfer")
        facts = {"purpose": "fetch", "source": "r0", "replica": "r1", "tokens": CACHEABLE, "bytes": nbytes}
        assert transfer.items() >= facts.items() and "failure" not in transfer
        assert [each["bytes"] for each in spans(served, exporter, "kv_restore")] == [nbytes]
        assert metric_by(served.url, "kv_transfer_bytes_total") == {"r1": nbytes}
        assert metrics(served.url, reason="fetched_prefix")["routed_total"] == 1
        assert "was fetched" in doctors_lines(served, "r1") and "0 of 1 transfers" in doctors_lines(
            served, "r1"
        )
        wait_until_nothing_is_held(served.r0, served.r1)


@pytest.mark.parametrize("other", [{"kv_dtype": "fp8"}, {"host_kv": 0}])
def test_nothing_is_fetched_into_another_format_or_without_a_host_tier(tiny_chat, other):
    with only_r0_has_the_prompt_and_is_full(tiny_chat, other_engines=other) as served:
        assert cached(complete(served.url, **ASK)) == 0
        assert not metric_by(served.url, "kv_transfers_total")


@pytest.mark.parametrize("fault", ["cut", "source lost", "too slow"])
def test_a_transfer_that_fails_half_way_keeps_what_came_and_computes_the_rest(
    tiny_chat, expected, fault, monkeypatch
):
    monkeypatch.setattr("cluster.kv_transfer._MIN_TIMEOUT_S", 1 if fault == "too slow" else 600)
    with only_r0_has_the_prompt_and_is_full(tiny_chat) as served:
        cut = Event()
        stalled = stall_reads(served.r0.replica, 10, cut)
        stream = Stream(served.url, **ASK)
        assert stalled.wait(60)
        if fault == "cut":
            cut.set()
        elif fault == "source lost":
            served.r0.replica.thread.failure = "it died"
        assert stream.result() == expected
        assert metrics(served.url, replica="r1")["prefix_cache_host_hits_total"] == 160
        assert metric_by(served.url, "kv_transfers_total", "outcome") == {"failed": 1}
        wait_until_nothing_is_held(served.r0, served.r1)


def test_a_client_that_leaves_in_mid_transfer_leaves_nothing_held(tiny_chat, expected):
    with only_r0_has_the_prompt_and_is_full(tiny_chat) as served:
        read, stalled = served.r0.replica.read, stall_reads(served.r0.replica, 10, Event())
        with open_completion(served.url, **ASK):
            assert stalled.wait(60)
        wait_until(lambda: not served.gateway.requests)
        wait_until_nothing_is_held(served.r0, served.r1)
        assert served.r1.requests == []
        served.r0.replica.read = read
        assert tokens_of(complete(served.url, **ASK)) == expected


def test_a_draining_replica_hands_over_the_prefixes_that_only_it_has(tiny_chat, expected):
    exporter = InMemorySpanExporter()
    with only_r0_has_the_prompt_and_is_full(tiny_chat, exporters=[exporter]) as served:
        served.keep("r1")
        wait_until(lambda: list(served.gateway.replica_set.clients) == ["r1"])
        reply = complete(served.url, **ASK)
        assert tokens_of(reply) == expected and cached(reply) == CACHEABLE
        assert [each["purpose"] for each in spans(served, exporter, "kv_transfer")] == ["drain"]
        assert spans(served, exporter, "drain") == [{"replica": "r0"}]
        assert "left by a draining replica" in doctors_lines(served, "r1")


@contextmanager
def pools(folder, prefillers=1, prefill=None, **more):
    """r0 decodes and the others prefill."""
    others = PREFILL | (prefill or {})
    with serve(folder, replicas=1 + prefillers, engine=HOST, other_engines=others, **more) as served:
        for view in served.gateway.replicas.values():
            view.is_short_prompt = lambda tokens: tokens <= 256
        yield served


def test_a_long_prompt_is_computed_in_the_prefill_pool_and_a_short_one_is_not(tiny_chat, expected):
    exporter = InMemorySpanExporter()
    with pools(tiny_chat, exporters=[exporter]) as served:
        reply = complete(served.url, **ASK)
        assert tokens_of(reply) == expected and cached(reply) == 0
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 12)
        assert metric_by(served.url, "generation_tokens_total") == {"r0": 11, "r1": 1}
        page = metrics(served.url)
        assert (page["prompt_tokens_total"], page["prefix_cache_hits_total"]) == (400, 0)
        assert {each["replica"] for each in spans(served, exporter, "prefill")} == {"r1"}
        assert {each["replica"] for each in spans(served, exporter, "decode")} == {"r0"}
        assert [(s["purpose"], s["tokens"]) for s in spans(served, exporter, "kv_transfer")] == [
            ("hand_over", 400)
        ]
        assert "handed over" in doctors_lines(served, "r0")

        for prompt in ([7] * 200, PROMPT + [7] * 50):  # short, or short once what is cached is left out
            complete(served.url, prompt=prompt, max_tokens=3)
        assert len(served.r1.requests) == 1
        wait_until_nothing_is_held(served.r0, served.r1)


def test_scores_grammars_and_stops_come_out_the_same_with_pools(tiny_chat):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["an oak tree", "an ash tree"]}}}
    asks = [
        {"echo": True, "logprobs": 0, "max_tokens": 3},
        {"max_tokens": 1},
        {"max_tokens": 30, "response_format": schema, "ignore_eos": False},
        {"max_tokens": 9, "logit_bias": {"2": 100}, "ignore_eos": False},
        {"max_tokens": 9, "logit_bias": {"2": 100}, "ignore_eos": False, "min_tokens": 4},
    ]

    def replies(served):
        texts = [
            complete(served.url, prompt=PROMPT, seed=1, cache_salt=json.dumps(ask), **ask) for ask in asks
        ]
        return [(r["choices"][0]["text"], r["choices"][0]["finish_reason"], r["usage"]) for r in texts]

    with serve(tiny_chat) as alone, pools(tiny_chat) as served:
        assert replies(served) == replies(alone)
        assert (len(served.r1.requests), len(served.r0.requests)) == (5, 3)
        wait_until_nothing_is_held(served.r0, served.r1)


@pytest.mark.parametrize("moment", ["before the first token", "in mid-transfer"])
def test_losing_the_prefill_replica_loses_no_reply(tiny_chat, expected, moment):
    with pools(tiny_chat) as served:
        stalled = stall_reads(served.r1.replica, 10, Event())
        if moment == "before the first token":
            served.r1.before_step = lambda: stalled.set() or 1 / 0
        stream = Stream(served.url, **ASK)
        assert stalled.wait(60)
        served.r1.replica.thread.failure = "it died"
        assert stream.result() == expected
        wait_until_nothing_is_held(served.r0)


def test_losing_the_target_in_mid_transfer_moves_the_whole_reply_elsewhere(tiny_chat, expected):
    with pools(tiny_chat, prefillers=2) as served:
        views = served.gateway.replicas
        views["r2"].predict_refusal = lambda *arguments: "kv"
        complete(served.url, **ASK | {"max_tokens": 1})
        del views["r2"].predict_refusal
        views["r1"].predict_refusal = lambda *arguments: "kv" if "r2" in views else None
        views["r0"].is_short = lambda tokens: False
        read, stalled = served.r1.replica.read, stall_reads(served.r1.replica, 10, Event())
        stream = Stream(served.url, **ASK)
        assert stalled.wait(60)
        served.r1.replica.read, served.r2.replica.thread.failure = read, "it died"
        assert stream.result() == expected
        wait_until_nothing_is_held(served.r0, served.r1)


@pytest.mark.parametrize("unfit", [{"kv_dtype": "fp8"}, {"kv_tokens": 320}])
def test_a_prefill_replica_with_another_format_or_a_shorter_context_is_passed_over(
    tiny_chat, expected, unfit
):
    with pools(tiny_chat, prefill=unfit) as served:
        assert tokens_of(complete(served.url, **ASK)) == expected and served.r1.requests == []


def test_a_prefill_pool_alone_is_not_healthy(tiny_chat):
    with pools(tiny_chat, queue_timeout="300ms") as served:
        served.keep("r1")
        wait_until(lambda: fetch(f"{served.url}/health")[0] == 503)
        assert Stream(served.url, **ASK).ended().status == 503


def test_resizes_swaps_and_restores_show_in_traces_metrics_and_the_doctor(tiny_chat, monkeypatch):
    monkeypatch.setattr("engine.scheduling.kv_cache_manager.is_swap_faster", lambda *args, **kwargs: True)
    monkeypatch.setattr("engine.scheduling.level_policy._ROUND_TRIP_OVERHEAD_S", 0)
    monkeypatch.setattr("engine.scheduling.kv_cache_manager.IDLE_SHRINK_S", 0.1)
    exporter, engine = (
        InMemorySpanExporter(),
        HOST | {"kv_tokens": 192, "top_kv_tokens": 400, "resident_layers": 3},
    )
    engine |= {"tile_bytes": 2**14, "adjust": lambda plan: replace(plan, burst_level_index=0)}
    with serve(tiny_chat, exporters=[exporter], engine=engine) as served:
        top = served.r0.engine.plan.top_level.kv_tokens
        assert [model.max_model_len for model in served.client.models.list()] == [400]
        complete(served.url, prompt=[[5] * 20, [6] * 20], max_tokens=170)
        complete(served.url, prompt=[7] * 390, max_tokens=5)
        # A step's moves are counted in the report after the one that shows the pool's new size.
        wait_until(lambda: metrics(served.url, kind="shrink")["kv_moves_total"])
        wait_until(lambda: metrics(served.url)["kv_cache_tokens"] == 192)
        moves = metric_by(served.url, "kv_moves_total", "kind")
        assert all(moves[kind] for kind in ("grow", "shrink", "swap", "restore")), moves
        page = metrics(served.url)
        assert page["num_swaps_total"] == page["num_preemptions_total"] > 0
        assert page["kv_cache_most_tokens"] == top and 0 < page["host_kv_usage_perc"] <= 1
        assert spans(served, exporter, "kv_grow")[-1]["tokens"] >= 400
        assert spans(served, exporter, "kv_swap") and spans(served, exporter, "kv_restore")
        lines = doctors_lines(served, "r0")
        assert "the KV pool grew" in lines and "went to host RAM" in lines


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A model with two window tables of three blocks each, and its reply."""
    folder = save_tiny_chat_model(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=40)
    with serve(folder) as served:
        return folder, tokens_of(complete(served.url, **ASK))


@pytest.mark.parametrize("purpose", ["fetch", "drain", "hand_over"])
def test_a_transfer_carries_the_main_table_and_the_last_sliding_window(windowed, purpose):
    folder, expected = windowed
    exporter = InMemorySpanExporter()
    cluster = pools if purpose == "hand_over" else only_r0_has_the_prompt_and_is_full
    with cluster(folder, exporters=[exporter]) as served:
        if purpose == "drain":
            served.keep("r1")
            wait_until(lambda: list(served.gateway.replica_set.clients) == ["r1"])
        assert tokens_of(complete(served.url, **ASK)) == expected

        target, num_tokens = (served.r0, len(PROMPT)) if purpose == "hand_over" else (served.r1, CACHEABLE)
        (transfer,) = spans(served, exporter, "kv_transfer")
        assert (transfer["purpose"], transfer["tokens"]) == (purpose, num_tokens)
        assert transfer["bytes"] == (num_tokens // 16 + 2 * 3) * target.engine.plan.block_bytes
        assert sum(each["bytes"] for each in spans(served, exporter, "kv_restore")) == transfer["bytes"]
        wait_until_nothing_is_held(served.r0, served.r1)
