"""A prefill replica and a decode replica behind real Ray Serve, with KV through its object store."""

import time

import pytest

from headrace import LLM, SamplingParams
from tests.support.http import Stream, complete, metric_by, metrics, wait_until
from tests.support.models import save_tiny_chat_model
from tests.support.server import Server

PROMPT_TOKENS, TOKEN_BYTES = 1024, 32 * 2 * 8 * 128 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its KV is as large as a real model's, so that a transfer takes many parcels and some time."""
    shape = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    return save_tiny_chat_model(tmp_path_factory.mktemp("deep"), spread=0.05, **shape)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = ("--device", "cpu", "--prefill-replicas", 1, "--kv-tokens", 1280, "--host-kv", "1GiB")
    with Server(tmp_path_factory.mktemp("user"), folder, *flags) as server:
        server.wait_for_url()
        wait_until(lambda: len(metric_by(server.url, "prefill_only")) == 2)
        yield server


def ask(number):
    return {"prompt": list(range(number, number + PROMPT_TOKENS)), "max_tokens": 8, "seed": 5}


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, device="cpu", kv_tokens=1280, host_kv=0) as llm:
        sampling = SamplingParams(max_tokens=8, seed=5, ignore_eos=True)
        return {number: llm.generate(ask(number)["prompt"], sampling)[0].text for number in (10, 20)}


def test_a_long_prompt_is_handed_over_whole_and_gives_the_reply_of_one_engine(server, expected):
    assert complete(server.url, **ask(10))["choices"][0]["text"] == expected[10]
    page = metrics(server.url, purpose="hand_over")
    assert page["kv_transfer_bytes_total"] == PROMPT_TOKENS * TOKEN_BYTES
    assert metric_by(server.url, "kv_transfers_total", "outcome") == {"done": 1}
    assert sorted(metric_by(server.url, "generation_tokens_total").values()) == [1, 7]


def test_killing_the_source_in_mid_transfer_loses_no_request(server, expected):
    roles = {role: name for name, role in metric_by(server.url, "prefill_only").items()}
    target, source = (server.replica_process(roles[role]) for role in (0, 1))
    before = metrics(server.url)["kv_transfer_bytes_total"]
    whole = PROMPT_TOKENS * TOKEN_BYTES

    def private_bytes():
        memory = target.memory_info()
        return memory.rss - memory.shared

    # On the CPU the host tier takes up RAM as it is first written.
    touched, stream = private_bytes(), Stream(server.url, **ask(20))
    while private_bytes() < touched + 0.4 * whole:
        assert stream.is_alive()
        time.sleep(0.002)
    source.kill()
    assert "".join(stream.result()) == expected[20]
    assert metric_by(server.url, "kv_transfers_total", "outcome")["failed"] == 1
    assert 0 < metrics(server.url)["kv_transfer_bytes_total"] - before < whole
    wait_until(lambda: len(metric_by(server.url, "prefill_only").keys() - {roles[1]}) == 2, timeout_s=180)
