"""Two replicas behind real Ray Serve, started as a user starts them."""

import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest

from tests.support.http import (
    Stream,
    complete,
    fetch,
    is_up,
    metric_by,
    metrics,
    open_completion,
    samples,
    wait_until,
)
from tests.support.server import HEADRACE, Server, doctor, signal_each, sustained

pytestmark = pytest.mark.slow

KV_TOKENS, QUEUE = 4096, 8
DASHBOARD = Path(__file__).parents[2] / "k8s/base/grafana-dashboard.json"


@pytest.fixture(scope="module")
def server(tiny_chat, tmp_path_factory):
    flags = ("--replicas", 2, "--ingress-replicas", 2, "--kv-tokens", KV_TOKENS, "--max-queue", QUEUE)
    with Server(tmp_path_factory.mktemp("user"), tiny_chat, "--device", "cpu", *flags) as server:
        server.wait_for_url()
        wait_for_both(server)
        yield server


def wait_for_both(server, without=None):
    """Until both ingresses, which take turns at random, see two replicas."""

    def sees_both():
        names = metric_by(server.url, "passes_total")
        return len(names) == 2 and without not in names

    wait_until(lambda: all(sees_both() for _ in range(12)), timeout_s=180)


def wait_until_nothing_is_held(server):
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    wait_until(lambda: not any(map(metrics(server.url).get, gauges)))


def mixed_streams(server, max_tokens):
    samplings = [{"temperature": 0}, {"seed": 7, "top_p": 0.9}, {"seed": 8, "frequency_penalty": 0.5}] * 2
    return [
        Stream(server.url, prompt=[30 + n] * 40, max_tokens=max_tokens, **s) for n, s in enumerate(samplings)
    ]


def busiest(server):
    running = metric_by(server.url, "num_requests_running")
    return max(running, key=running.get)


def test_repeated_prefixes_hit_while_both_replicas_and_both_ingresses_share_the_load(server):
    random = Random(0)
    prefixes = [random.choices(range(5, 40000), k=480) for _ in range(6)]

    def cached(prefix):
        reply = complete(server.url, prompt=prefix + random.choices(range(5, 40000), k=12), max_tokens=4)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(prefix)

    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(cached, prefixes))
        hits = list(pool.map(cached, random.choices(prefixes, k=200)))
    assert sum(hits) >= 0.95 * len(hits)
    for label in ("replica", "ingress"):
        served = metric_by(server.url, "request_success_total", label)
        assert len(served) == 2 and sum(served.values()) == 206 and min(served.values()) >= 206 / 4


def test_a_burst_of_ten_times_capacity_ends_in_200s_and_429s_with_nothing_left_held(server):
    capacity = 2 * (KV_TOKENS // 1000)
    streams = [Stream(server.url, prompt=[100 + n] * 900, max_tokens=100) for n in range(10 * capacity)]
    peak = 0
    while any(stream.is_alive() for stream in streams):
        assert max(metric_by(server.url, "kv_cache_usage_perc").values()) <= 1
        peak = max(peak, *metric_by(server.url, "num_requests_running").values())
        assert max(metric_by(server.url, "num_requests_waiting", "ingress").values()) <= QUEUE
    served, refused = ([each for each in streams if each.status == status] for status in (200, 429))
    assert len(served) >= capacity and refused and len(served) + len(refused) == len(streams)
    assert peak == capacity / 2 and {len(each.result()) for each in served} == {100}
    assert all(int(each.headers["Retry-After"]) >= 1 for each in refused)
    wait_until_nothing_is_held(server)
    assert metrics(server.url)["rejected_total"] == len(refused)


def test_doctor_names_the_limit_that_each_load_runs_into(server):
    def verdicts(streams, length, max_tokens):
        ask = {"prompt": [5] * length, "max_tokens": max_tokens}
        with sustained(lambda n: complete(server.url, cache_salt=str(n), **ask), streams):
            return {finding["verdict"] for finding in doctor(server.url)}

    assert verdicts(streams=8, length=1800, max_tokens=200) == {"KV"}
    # A replica's KV holds two of these. So both replicas have work, even if a busy host has made
    # one measure itself slow, and no request waits.
    assert verdicts(streams=3, length=1400, max_tokens=300) == {"RAM bandwidth"}


def test_bench_loads_the_server_with_every_workload(server, tmp_path):
    flags = ["--requests", "12", "--streams", "3", "--prefixes", "2", "--prompt-tokens", "512"]
    command = [HEADRACE, "bench", "--url", server.url, *flags, "--output-tokens", "8"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    rows = {
        row["traffic"]["pattern"]: row
        for row in json.loads((tmp_path / "bench.json").read_text())["workloads"]
    }
    assert list(rows) == ["shared-prefix", "multi-turn", "mixed-length"] and all(
        name in printed for name in rows
    )
    for row in rows.values():
        assert (row["served"], row["rejected"], row["failed"]) == (12, 0, 0) and row[
            "output_tokens_per_s"
        ] > 0
        assert all(0 < row[key]["p50"] <= row[key]["p99"] for key in ("first_token_s", "inter_token_s"))
    assert rows["mixed-length"]["cached_share"] < min(rows[name]["cached_share"] for name in list(rows)[:2])


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_replica_that_dies_or_freezes_under_load_loses_no_reply_and_is_replaced(server, fault):
    expected = [stream.result() for stream in mixed_streams(server, 400)]
    resumed = metrics(server.url)["resumed_total"]
    streams = mixed_streams(server, 400)
    wait_until(lambda: all(stream.tokens for stream in streams))
    victim = busiest(server)
    getattr(server.replica_process(victim), fault)()
    assert [stream.result() for stream in streams] == expected
    assert metrics(server.url)["resumed_total"] > resumed
    wait_for_both(server, without=victim)
    wait_until_nothing_is_held(server)


def test_the_page_has_vllms_names_and_all_that_the_dashboard_asks_for(server):
    """After the tests above, which have made every kind of event happen."""
    page = {sample.name.removeprefix("headrace_") for sample in samples(server.url)}
    latencies = ("time_to_first_token", "inter_token_latency", "e2e_request_latency", "request_queue_time")
    counts = ("prompt_tokens", "generation_tokens", "prefix_cache_hits", "prefix_cache_queries")
    assert page >= {f"{name}_seconds_bucket" for name in latencies}
    assert page >= {f"{name}_total" for name in (*counts, "num_preemptions", "request_success")}
    assert page >= set(re.findall(r"headrace_(\w+)", json.dumps(json.loads(DASHBOARD.read_text()))))


def test_replicas_drop_the_requests_of_an_ingress_that_dies(server):
    """Its feeds must end too, or the replicas could not drain in the next test."""
    ingresses = [each for each in server.processes() if "headrace:ingress" in each.cmdline()[0]]
    assert len(ingresses) == 2
    before = metrics(server.url)["generation_tokens_total"]
    with open_completion(server.url, prompt=[5], max_tokens=2000, ignore_eos=True):
        wait_until(lambda: metrics(server.url)["num_requests_running"])
        for ingress in ingresses:
            ingress.kill()
        wait_until(lambda: is_up(f"{server.url}/health"), timeout_s=180)
    wait_for_both(server)
    wait_until_nothing_is_held(server)
    assert metrics(server.url)["generation_tokens_total"] - before < 2000


def test_sigterm_lets_streams_finish_and_takes_no_new_ones(server):
    """This ends the module's server."""
    streams = mixed_streams(server, 1500)
    wait_until(lambda: all(stream.tokens for stream in streams))
    signal_each(server.processes(), signal.SIGTERM)  # as systemd does; `kill %1` reaches most of them
    time.sleep(0.1)
    server.process.terminate()  # as `make` forwards the one that it got
    wait_until(lambda: fetch(f"{server.url}/health")[0] != 200)
    assert not any(stream.finish for stream in streams)
    assert {len(stream.result()) for stream in streams} == {1500}
    assert server.process.wait(60) == 0 and server.processes() == []


def test_replicas_are_added_under_pressure_and_drained_after_it(tiny_chat, tmp_path):
    flags = ("--max-replicas", 2, "--scale-up-delay", "1s", "--scale-down-delay", "1s", "--kv-tokens", 8192)
    with Server(tmp_path, tiny_chat, "--device", "cpu", *flags) as server:
        url = server.wait_for_url()
        assert len(metric_by(url, "passes_total")) == 1
        with sustained(lambda n: complete(url, prompt=[5] * 1800, cache_salt=str(n), max_tokens=100), 8):
            wait_until(lambda: len(metric_by(url, "request_success_total")) == 2, timeout_s=180)
        # Too light a load for two replicas, but there is always a stream on each.
        with sustained(lambda n: Stream(url, prompt=[5], max_tokens=600).result(), 4):
            wait_until(lambda: min(metric_by(url, "num_requests_running").values()) > 0)
            wait_until(lambda: len(metric_by(url, "passes_total")) == 1, timeout_s=180)
        assert metrics(url)["resumed_total"] == 0
        assert metrics(url, purpose="drain")["kv_transfer_bytes_total"] > 0
