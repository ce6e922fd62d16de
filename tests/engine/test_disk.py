"""Tiles that stream from disk, and the file that holds them."""

import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from engine.core.errors import GenerationError, PlanError
from engine.core.settings import EngineSettings
from engine.core.sizes import PAGE_BYTES, GiB
from engine.models.config import read_spec
from engine.planning.host_memory import check_host_memory
from engine.planning.manifests import spill_to_disk
from engine.planning.planner import make_plan
from engine.planning.presets import preset
from engine.weights import tile_file
from engine.weights.checkpoint import Checkpoint
from tests.support.hostile_device import HostileDevice
from tests.support.models import load, logits_of_every_step, plan_of, prompt, request, save_tiny_model

ONE = request("a", prompt(40), max_tokens=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 512}
    return save_tiny_model(tmp_path_factory.mktemp("deep"), "qwen2", torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def expected(folder):
    return logits_of_every_step(load(folder), ONE)


def capped(folder, cache, **settings):
    half_bytes = (folder / "model.safetensors").stat().st_size // 2
    engine = load(folder, resident_layers=0, host_ram=half_bytes, disk_cache=str(cache), **settings)
    assert engine.plan.disk_bytes > 0 and engine.plan.host_bytes <= half_bytes
    return engine


def test_under_a_cap_of_half_the_model_logits_are_identical_and_reads_are_direct(folder, tmp_path, expected):
    engine = capped(folder, tmp_path)
    assert torch.equal(logits_of_every_step(engine, ONE), expected)
    assert engine.stats().totals.disk_bytes == 5 * engine.plan.disk_bytes
    assert any(note.startswith("Slow") for note in engine.plan.notes)
    (descriptor,) = engine.runner._weights[0].disk._file._descriptors
    assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
    engine.close()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)


@pytest.mark.parametrize("slow", ["copies", "compute"])
@pytest.mark.parametrize("form", [{}, {"resident_bits": 6}, {"quantization": "int8"}], ids=str)
def test_every_form_streams_from_a_new_file_and_a_kept_one_in_any_order_allowed(folder, tmp_path, slow, form):
    def spilt(plan):
        return replace(
            plan, manifest=spill_to_disk(plan, plan.streamed_bytes // 2), disk_folder=str(tmp_path)
        )

    settings = form if "resident_bits" in form else form | {"resident_layers": 0}
    expected, files = logits_of_every_step(load(folder, on=HostileDevice(slow), **settings), ONE), set()
    for _ in range(2):
        engine = load(folder, on=HostileDevice(slow), adjust=spilt, **settings)
        assert torch.equal(logits_of_every_step(engine, ONE), expected)
        status = tile_file.path_of(engine.plan).stat()
        files.add((status.st_ino, status.st_mtime_ns))
    assert len(files) == 1


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: flip(path, 0), "damaged"),
        (lambda path: flip(path, len(tile_file.MAGIC)), "another version"),
        (lambda path: flip(path, 90), "damaged"),
        (lambda path: flip(path, -PAGE_BYTES), "damaged"),
        (lambda path: os.truncate(path, 3 * PAGE_BYTES), "damaged"),
        (lambda path: os.truncate(path, 0), "damaged"),
    ],
)
def test_a_damaged_file_is_rebuilt(folder, tmp_path, expected, caplog, harm, cause):
    (first := capped(folder, tmp_path)).close()
    whole = (path := tile_file.path_of(first.plan)).read_bytes()
    harm(path)
    assert torch.equal(logits_of_every_step(capped(folder, tmp_path), ONE), expected)
    assert f"{cause}, and is being rebuilt" in caplog.text and path.read_bytes() == whole


def test_new_weights_or_a_new_plan_replace_the_file_while_its_old_reader_goes_on(folder, tmp_path, expected):
    model, cache = shutil.copytree(folder, tmp_path / "model"), tmp_path / "cache"
    old = capped(model, cache)
    with (model / "model.safetensors").open("r+b") as file:  # not among the first values of any tensor
        file.seek(-3000, os.SEEK_END)
        file.write(bytes(1000))
    changed = logits_of_every_step(load(model), ONE)
    assert not torch.equal(changed, expected)
    assert torch.equal(logits_of_every_step(capped(model, cache), ONE), changed)
    assert torch.equal(logits_of_every_step(capped(model, cache, host_kv="64KiB"), ONE), changed)
    assert torch.equal(logits_of_every_step(old, ONE), expected)
    assert len(list(cache.glob("*.tiles"))) == 1


def test_a_load_that_is_cut_short_leaves_no_file(folder, tmp_path, monkeypatch):
    read = Checkpoint.read

    def interrupted(self, part, *rest):
        if ".7." in part.name and "mlp" in part.name:
            raise KeyboardInterrupt
        read(self, part, *rest)

    monkeypatch.setattr(Checkpoint, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        capped(folder, tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


def test_replicas_that_start_together_share_one_file(folder, tmp_path, expected, caplog):
    with ThreadPoolExecutor(2) as pool:
        engines = list(pool.map(lambda _: capped(folder, tmp_path, on=HostileDevice("copies")), range(2)))
    first, second = (logits_of_every_step(engine, ONE) for engine in engines)
    assert torch.equal(first, second) and "rebuilt" not in caplog.text


def test_a_file_cut_short_while_serving_is_a_clear_error(folder, tmp_path):
    engine = capped(folder, tmp_path)
    os.truncate(tile_file.path_of(engine.plan), PAGE_BYTES)
    with pytest.raises(GenerationError, match="cut short"):
        logits_of_every_step(engine, ONE)


def test_what_cannot_work_is_refused_by_cause(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PlanError, match=r"Cannot keep .* --disk-cache"):
        capped(folder, tmp_path / "file" / "cache")
    with pytest.raises(PlanError, match="leave out --disk-cache off"):
        capped(folder, "off")
    with pytest.raises(PlanError, match=r"must pin .* Raise --host-ram"):
        plan_of(folder, resident_layers=0, host_ram="100KiB")
    assert "goes unused" in plan_of(folder, disk_cache=str(tmp_path)).notes[0]


def test_32b_in_bfloat16_runs_with_32_gb_of_ram_and_no_flag():
    settings, card = EngineSettings(model="qwen2.5-32b"), replace(preset("rtx-4080"), host_bytes=27 * GiB)
    plan = make_plan(read_spec(settings.model), card, settings)
    check_host_memory(plan, 29 * GiB, "this machine", replicas=1)
    assert plan.max_model_len == 8192 and 9 * GiB < plan.disk_bytes < 12 * GiB
    # The disk has work all through a pass.
    places = [n for n, tile in enumerate(plan.tiles) if tile.name in plan.manifest.filed]
    assert max(torch.tensor([0, *places, len(plan.tiles)]).diff()) <= 8
