"""The performance page's tables: how they are measured, and that the page and the plan agree with them."""

import json
import re
import runpy
import shutil
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

from benchmarks.table import cases, measure, rows
from benchmarks.table.burst import Burst
from benchmarks.table.page import PAGE, with_tables
from benchmarks.table.rows import decode_rows, first_token_rows, measured_cases, preset_for, stored
from deployments.cli.main import app
from engine.core.errors import PlanError
from tests.support.models import save_tiny_model


@pytest.mark.parametrize("case", measured_cases())
def test_the_plan_is_within_15_percent_of_every_row_that_does_not_depend_on_acceptance(case):
    held = [row for row in decode_rows(case) + first_token_rows(case) if not row.depends_on_acceptance]
    assert held and [row for row in held if abs(row.error) > 0.15] == []


def test_the_predictions_are_those_that_the_command_prints():
    case, link = cases.CASES["8b"], f"{stored('8b')['link_bytes_per_s'] / 1e9}GB/s"
    flags = ["--gpu", "h100", "--link-speed", link, "--prompt-tokens", "512", "--json", *case.flags]
    predicted = json.loads(CliRunner().invoke(app, ["plan", case.shape, *flags]).stdout)["predicted"]
    for key, shown in (
        ("decode_tokens_per_s", decode_rows("8b")),
        ("first_token_s", first_token_rows("8b")[:3]),
    ):
        assert predicted[key] == pytest.approx({str(row.streams): row.predicted for row in shown})


def test_the_page_shows_the_stored_results_and_todays_predictions():
    page = PAGE.read_text()
    assert page.count("<!-- table:") == 4
    assert with_tables(page) == page, "run: python -m benchmarks.table --no-run"


def test_the_readme_repeats_the_stored_results():
    lines = re.findall(
        r"^\| (?:Qwen|Llama)[^|]*\|(.*)\|$", (PAGE.parents[1] / "README.md").read_text(), re.MULTILINE
    )
    for line, case in zip(lines, measured_cases(), strict=True):
        loads, long = stored(case)["streams"], stored(case)["long"]
        figures = [
            *(loads[n]["tokens_per_s"] for n in ("1", "32") if n in loads),
            1000 * long["last_first_s"],
        ]
        assert [float(each) for each in line.replace(",", "").replace("|", "").split()] == pytest.approx(
            figures, rel=0.03
        )


def test_a_card_is_known_by_its_drivers_name():
    assert preset_for("NVIDIA GeForce RTX 4080 SUPER").name == "rtx-4080-super"
    with pytest.raises(PlanError, match="NVIDIA L4"):
        preset_for("NVIDIA L4")


def test_decoding_is_timed_only_while_every_stream_decodes():
    early = [(1.0, 1), (2.0, 50), (3.0, 4), (4.0, 4)]
    late = [(2.01, 1), (3.01, 2), (4.01, 2), (9.0, 7)]
    burst = Burst([early, late], Counter(), Counter())
    assert burst.last_first_s == 2.01
    assert burst.while_all_decode() == pytest.approx((12, 2))
    assert burst.until_the_last_ends() == pytest.approx((19, 6.99))


@pytest.mark.slow
def test_the_command_runs_accelerate_and_its_figures_reach_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "RESULTS", shutil.copytree(cases.RESULTS, tmp_path / "results"))
    tiny = cases.Case(
        "tiny", str(save_tiny_model(tmp_path, "qwen2")), (), streams=(1,), against_accelerate=True
    )
    with monkeypatch.context() as command, pytest.raises(SystemExit, match=r"^0$"):
        command.setattr(cases, "RESULTS", rows.RESULTS)
        command.setitem(cases.CASES, "7b", tiny)
        command.setattr(sys, "argv", ["table", "7b-accelerate", "--no-draw"])
        runpy.run_module("benchmarks.table", run_name="__main__", alter_sys=True)
    result = stored("7b-accelerate")

    assert list(result["streams"]) == ["1"]
    assert decode_rows("7b")[0].accelerate == result["streams"]["1"]["tokens_per_s"] > 0
    assert first_token_rows("7b")[-1].accelerate == result["long"]["last_first_s"] > 0
    page = with_tables(PAGE.read_text())
    assert f"| accelerate with qwen2.5-7b | none | {result['card']} |" in page
    assert page.count("| Predicted | accelerate |") == 2


@pytest.mark.slow
def test_a_server_with_replayed_drafts_is_measured_through_http(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "VRAM", "2GiB")
    for name, tokens in (("PROMPT_TOKENS", 16), ("REPLY_TOKENS", 24), ("LONG_PROMPT_TOKENS", 64)):
        monkeypatch.setattr(measure, name, tokens)
    monkeypatch.setattr(measure, "recorded", lambda bits: (bits, "." * 40))  # which makes it one round
    flags = ("--dtype", "bfloat16", "--speculation", "planes", "--draft-tokens", "3", "--kv-tokens", "1024")
    folder = str(save_tiny_model(tmp_path, "qwen2"))
    result = measure.measure(cases.Case("tiny", folder, flags, "replayed_drafts", streams=(1, 2)))
    one = result["streams"]["1"]
    counters = one["prefill_counters"] | one["decode_counters"]
    assert one["tokens_per_s"] > 0 and result["long"]["prefill_counters"]["generation_tokens_total"] == 1
    assert (
        counters["spec_decode_num_accepted_tokens_total"]
        > 0.7 * counters["spec_decode_num_draft_tokens_total"]
    )
