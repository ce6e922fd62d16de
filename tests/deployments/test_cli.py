"""The commands that need no Ray."""

import json
import signal
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest

from deployments.cli.main import main
from engine.core.sizes import GiB
from engine.models.config import SHAPES


@pytest.fixture
def headrace(monkeypatch, capsys):
    """Runs a command, and returns its exit code and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["headrace", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)  # the test process keeps its own handlers
        monkeypatch.setenv("COLUMNS", "200")
        with pytest.raises(SystemExit) as ended:
            main()
        printed, code = capsys.readouterr(), ended.value.code
        return (1, code) if isinstance(code, str) else (code, printed.err if code else printed.out)

    return run


def test_plan_needs_only_config_json(headrace, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen2.5-14b"]))
    code, printed = headrace("plan", tmp_path, "--gpu", "rtx-5060-ti", "--kv-tokens", 4096, "--json")
    plan = json.loads(printed)
    assert (code, plan["kv_tokens"]) == (0, 4096)
    assert plan["resident_bytes"] < 15.5 * GiB and plan["streamed_bytes"] < plan["host_bytes"]
    assert plan["resident_bytes"] + plan["streamed_bytes"] == pytest.approx(
        2 * (14.77e9 - 152064 * 5120), rel=1e-3
    )


def test_plan_shows_a_memory_map_capacity_and_speed(headrace):
    _, printed = headrace("plan", "qwen2.5-14b", "--gpu", "RTX 4080", "--link-speed", "14.7")
    for text in ("Resident weights", "KV cache", "Concurrency", "predicted", "14.7 GB/s"):
        assert text in printed


def test_plans_flags_reach_the_cost_model(headrace):
    flags = ("--link-speed", "14.7GB/s", "--no-overlap", "--kernel-efficiency", 1, "--resident-layers", 24)
    _, printed = headrace("plan", "qwen2.5-7b", "--gpu", "rtx-5060-ti", "--json", *flags)
    assert json.loads(printed)["predicted"]["decode_tokens_per_s"]["1"] == pytest.approx(6.40, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "qwen2.5-7b", "--vram", "lots"], "--vram"),
        (["plan", "qwen2.5-7b", "--vram", "15.5"], "give a unit"),
        (["plan", "qwen2.5-7b", "--link-speed", "128Gb/s"], "--link-speed"),
        (["plan", __file__], "is a file"),
        (["plan", "qwen2.5-7b", "--dtype", "int4"], "--dtype"),
        (["plan", "qwen2.5-7b", "--kv-tokens", "0"], "--kv-tokens"),
        (["plan", "qwen2.5-7b", "--gpu", "voodoo"], "rtx-5060-ti"),
        (["plan", "qwen2.5-7b", "--link-speed", "fast"], "--link-speed"),
        (["plan", "/no/such/folder"], "neither a folder"),
        (["serve", "qwen2.5-7b"], "--synthetic"),
        (["serve", "qwen2.5-7b", "--synthetic", "--device", "cuda:99"], "--device is cuda:99"),
        (["serve", "qwen2.5-7b", "--synthetic", "--vram", "1MiB"], "Raise --vram"),
    ],
)
def test_a_bad_argument_is_refused_by_name(headrace, arguments, cause):
    code, printed = headrace(*arguments, *["--port", 0] * (arguments[0] == "serve"))
    assert code != 0 and cause in printed


def test_plan_warns_of_host_ram_that_serve_refuses(headrace, tiny_chat, monkeypatch):
    # Enough for the engine alone, but not for the server's processes.
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=GiB))
    code, refusal = headrace("serve", tiny_chat, "--device", "cpu", "--port", 0)
    _, printed = headrace("plan", tiny_chat, "--device", "cpu", "--json")
    assert code == 1 and "of host RAM" in refusal
    assert json.loads(printed)["notes"][-1].endswith(refusal.removeprefix("Error: "))


def test_a_port_in_use_is_refused_before_anything_loads(headrace, tiny_chat):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, printed = headrace("serve", tiny_chat, "--port", taken.getsockname()[1])
    assert code == 1 and "--port" in printed


def test_bench_needs_no_weights_or_tokenizer_and_writes_its_ratios(headrace, tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    output = tmp_path / "result.json"
    code, printed = headrace("bench", tmp_path, "--synthetic", "--resident-layers", 1, "--output", output)
    result = json.loads(output.read_text())
    assert code == 0 and "synthetic weights" in printed
    rows = result["workloads"]
    assert [(row["streams"], row["prefill_tokens"]) for row in rows] == [(1, 0), (8, 0), (32, 0), (32, 1024)]
    for row in rows:
        assert row["limit_s"] >= result["plan"]["streamed_bytes"] / result["link_bytes_per_s"] > 0
        assert row["pass_over_limit"] == pytest.approx(row["pass_s"] / row["limit_s"])
