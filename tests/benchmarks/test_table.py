"""The code behind `python -m benchmarks.table`.

Whether the planner and the manual agree with the stored GPU results is not tested here.
`python -m benchmarks.table --check` checks that.
"""

import json
import runpy
import shutil
import sys
from collections import Counter
from dataclasses import astuple, replace

import pytest
from typer.testing import CliRunner

from benchmarks.table import cases, server_benchmark, storage
from benchmarks.table.burst import Arrival, Burst
from benchmarks.table.checks import check_page, check_predictions, check_readme
from benchmarks.table.page import TABLE_BUILDERS, fill_tables
from benchmarks.table.rows import build_decode_rows, build_first_token_rows, find_preset
from benchmarks.table.storage import load_result
from deployments.cli.main import app
from engine.core.errors import PlanError
from tests.support.models import save_tiny_model

EMPTY_PAGE = "".join(f"<!-- table: {name} -->\n<!-- end -->\n" for name in TABLE_BUILDERS)


@pytest.fixture
def only_7b_results(tmp_path, monkeypatch):
    """Redirects the stored results to a folder that has only those of the 7B server."""
    results_dir = tmp_path / "results"
    results_dir.mkdir()
    shutil.copy(storage.RESULTS_DIR / "7b.json", results_dir)
    monkeypatch.setattr(storage, "RESULTS_DIR", results_dir)


def test_the_predictions_are_those_that_the_plan_command_prints():
    case = cases.CASES["8b"]
    link_speed = f"{load_result('8b')['link_bytes_per_s'] / 1e9}GB/s"
    flags = ["--gpu", "h100", "--link-speed", link_speed, "--prompt-tokens", "512", "--json", *case.flags]
    printed = json.loads(CliRunner().invoke(app, ["plan", case.shape, *flags]).stdout)["predicted"]

    decode = {str(row.num_streams): row.predicted for row in build_decode_rows("8b")}
    first_token = {str(row.num_streams): row.predicted for row in build_first_token_rows("8b")[:3]}
    assert printed["decode_tokens_per_s"] == pytest.approx(decode)
    assert printed["first_token_s"] == pytest.approx(first_token)


def test_the_check_reports_predictions_that_are_over_15_percent_off():
    row = replace(build_decode_rows("7b")[0], measured=100)
    rows = [
        replace(row, predicted=114),
        replace(row, predicted=84),
        replace(row, predicted=200, depends_on_acceptance=True),
    ]
    (problem,) = check_predictions(rows, unit="tok/s")
    assert "predicts 84 tok/s" in problem


def test_the_check_reports_stale_and_missing_tables(only_7b_results):
    assert check_page(fill_tables(EMPTY_PAGE)) == []
    assert "out of date" in check_page(EMPTY_PAGE)[0]
    assert len(check_page("")) == len(TABLE_BUILDERS)


def test_the_check_reports_a_readme_that_differs_from_the_results(only_7b_results):
    result = {
        "streams": {"1": {"tokens_per_s": 170.4}, "32": {"tokens_per_s": 4055.2}},
        "long": {"last_first_s": 0.0667},
    }
    storage.save_result("7b", result)
    assert check_readme("| Qwen2.5-7B | 170 | 4,055 | 67 |") == []
    assert len(check_readme("| Qwen2.5-7B | 180 | 4,055 | 67 |")) == 1
    assert len(check_readme("| Qwen2.5-7B | 170 | | 67 |")) == 1
    assert len(check_readme("")) == 1


def test_a_preset_is_found_by_the_name_that_the_driver_gives():
    assert find_preset("NVIDIA GeForce RTX 4080 SUPER").name == "rtx-4080-super"
    with pytest.raises(PlanError, match="NVIDIA L40S"):
        find_preset("NVIDIA L40S")


def test_decode_is_timed_only_while_every_stream_decodes():
    early = [Arrival(1.0, 1), Arrival(2.0, 50), Arrival(3.0, 4), Arrival(4.0, 4)]
    late = [Arrival(2.01, 1), Arrival(3.01, 2), Arrival(4.01, 2), Arrival(9.0, 7)]
    burst = Burst([early, late], Counter(), Counter())
    assert burst.last_first_token_s == 2.01
    assert astuple(burst.measure_steady_decode()) == pytest.approx((12, 2))
    assert astuple(burst.measure_whole_decode()) == pytest.approx((19, 6.99))


@pytest.mark.slow
def test_the_command_runs_accelerate_and_its_figures_reach_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "RESULTS_DIR", shutil.copytree(storage.RESULTS_DIR, tmp_path / "results"))
    folder = str(save_tiny_model(tmp_path, "qwen2"))
    tiny_case = cases.Case("tiny", folder, stream_counts=(1,), has_accelerate_baseline=True)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
        patch.setitem(cases.CASES, "7b", tiny_case)
        patch.setattr(sys, "argv", ["table", "7b-accelerate", "--no-draw"])
        runpy.run_module("benchmarks.table", run_name="__main__", alter_sys=True)
    result = load_result("7b-accelerate")

    assert list(result["streams"]) == ["1"]
    assert build_decode_rows("7b")[0].baseline == result["streams"]["1"]["tokens_per_s"] > 0
    assert build_first_token_rows("7b")[-1].baseline == result["long"]["last_first_s"] > 0
    page = fill_tables(EMPTY_PAGE)
    assert f"| accelerate with qwen2.5-7b | none | {result['card']} |" in page
    assert page.count("| Predicted | accelerate |") == 2


@pytest.mark.slow
def test_a_server_with_replayed_drafts_is_measured_through_http(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "VRAM", "2GiB")
    monkeypatch.setattr(server_benchmark, "PROMPT_TOKENS", 16)
    monkeypatch.setattr(server_benchmark, "OUTPUT_TOKENS", 24)
    monkeypatch.setattr(server_benchmark, "LONG_PROMPT_TOKENS", 64)
    # A quantised model can draft only from cells, which are what the records are for.
    flags = ("--dtype", "bfloat16", "--quantization", "int8", "--speculation", "planes")
    flags += ("--draft-tokens", "3", "--kv-tokens", "1024")
    folder = str(save_tiny_model(tmp_path, "qwen2"))
    case = cases.Case(
        "tiny",
        folder,
        flags,
        has_replayed_drafts=True,
        stream_counts=(1, 2),
        long_contexts=(80,),
        num_replayed_requests=2,
    )

    result = server_benchmark.measure_server(case)

    one_stream = result["streams"]["1"]
    assert one_stream["tokens_per_s"] > 0
    assert result["long"]["prefill_counters"]["generation_tokens_total"] == 1
    counters = one_stream["prefill_counters"] | one_stream["decode_counters"]
    num_accepted = counters["spec_decode_num_accepted_tokens_total"]
    assert num_accepted > 2 * counters["spec_decode_num_drafts_total"]
    assert result["contexts"]["80"]["tokens_per_s"] > 0
