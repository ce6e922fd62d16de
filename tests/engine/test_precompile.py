"""Compiling a plan's kernels ahead, in other processes. No GPU is needed for that."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from engine.core.settings import EngineSettings
from engine.core.sizes import GiB
from engine.models.config import SHAPES
from engine.planning.presets import preset
from engine.precompile.process import Precompiler
from engine.startup import plan_for
from tests.support.http import wait_until
from tests.support.models import save_tiny_model

CARD = replace(preset("rtx-4080"), compute_capability=89, multiprocessors=76, host_bytes=100 * GiB)
NAMES_OF_KERNELS = """
import json, pickle, sys
from engine.precompile.discovery import find_kernels
for plan in pickle.load(sys.stdin.buffer):
    print(json.dumps([kernel.source.name for kernel in find_kernels(plan)]))
"""


@pytest.fixture(autouse=True)
def kernel_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture(scope="module")
def small_plan(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), "llama", torch.bfloat16, num_hidden_layers=1)
    return plan_for(EngineSettings(model=str(folder), speculation="off", packing="off", kv_tokens=16), CARD)


@pytest.mark.slow
def test_large_plans_name_their_kernels_without_their_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3.5-27b"] | {"mtp_num_hidden_layers": 1}))
    with_mtp_head = {"model": str(tmp_path), "quantization": "int4", "speculation": "mtp"}
    cases = [
        ({"model": "qwen2.5-14b", "dtype": "float16"}, {"_find_cells_kernel", "_cell_matmul_kernel"}),
        ({"model": "qwen3.5-27b", "host_ram": "16GiB"}, {"_gated_delta_rule_kernel"}),
        ({"model": "qwen3-30b-a3b"}, {"_grouped_matmul_kernel", "_packed_matmul_kernel"}),
        (with_mtp_head, {"_quantised_gemv_kernel", "_quantised_matmul_kernel", "_dequantise_kernel"}),
    ]
    plans = [plan_for(EngineSettings(**settings), CARD) for settings, _ in cases]
    assert plans[1].disk_bytes > 0
    printed = subprocess.check_output([sys.executable, "-c", NAMES_OF_KERNELS], input=pickle.dumps(plans))
    for line, (_, expected) in zip(printed.splitlines(), cases, strict=True):
        assert expected <= set(json.loads(line))


@pytest.mark.slow
def test_the_kernels_reach_tritons_cache_for_the_plans_card(small_plan, kernel_cache, caplog):
    Precompiler.start(small_plan).thread.join()
    assert not caplog.messages
    compiled = {path.stem for path in kernel_cache.glob("*/*.cubin")}
    assert {"_paged_attention_kernel", "_gemv_kernel", "_gumbel_max_kernel"} <= compiled
    assert all("sm_89" in path.read_text() for path in kernel_cache.glob("*/*.ptx"))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["parent", "leader"])
def test_no_compiler_outlives_a_process_that_is_killed(small_plan, victim):
    script = "import pickle, sys; from engine.precompile.process import Precompiler;"
    script += "Precompiler.start(pickle.load(sys.stdin.buffer)).thread.join()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        parent.stdin.write(pickle.dumps(small_plan))
        parent.stdin.flush()
        wait_until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) > 1, timeout_s=120)
        descendants = psutil.Process(parent.pid).children(recursive=True)
        (parent if victim == "parent" else psutil.Process(parent.pid).children()[0]).kill()
    _, alive = psutil.wait_procs(descendants, timeout=3)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_failure_costs_one_line(small_plan, caplog):
    Precompiler("no plan", num_workers=1).thread.join()
    (line,) = caplog.messages
    assert "one at a time" in line and "AttributeError" in line


def test_nothing_starts_without_kernels_or_spare_ram(small_plan):
    for change in ({"fused": False}, {"host_bytes": small_plan.host_bytes + GiB}):
        assert Precompiler.start(small_plan.replace_in_levels(hardware=replace(CARD, **change))) is None


KEYS_OF_KERNELS = """
import sys
from engine.device.fused import FusedOps
from engine.device.kernels import cell_encoding, cell_matmul, cell_rebuild
FusedOps(multiprocessors=1)
kernels = [cell_encoding._find_cells_kernel, cell_rebuild._rebuild_kernel, cell_matmul._cell_matmul_kernel]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""


@pytest.mark.slow
def test_a_kernels_cache_key_does_not_depend_on_the_order_of_launches():
    keys = {subprocess.check_output([sys.executable, "-c", KEYS_OF_KERNELS, step]) for step in ("1", "-1")}
    assert len(keys) == 1
