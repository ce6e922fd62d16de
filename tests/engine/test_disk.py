"""Tiles that stream from disk, and the file that holds them."""

import fcntl
import os
import shutil
import stat
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from engine.core.errors import GenerationError, ModelError, PlanError
from engine.core.settings import EngineSettings
from engine.core.sizes import PAGE_BYTES, GiB, KiB
from engine.models.config import read_spec
from engine.planning.host_memory import check_host_memory
from engine.planning.manifests import spill_to_disk
from engine.planning.planner import make_plan
from engine.planning.presets import preset
from engine.weights import tile_file
from engine.weights.checkpoint import Checkpoint
from tests.engine.test_families import edit_config
from tests.engine.test_quantisation import publish
from tests.support.hostile_device import HostileDevice
from tests.support.models import (
    edit_tensors,
    load,
    logits_of_every_step,
    plan_of,
    prompt,
    request,
    save_tiny_model,
)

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
    (descriptor,) = engine.runner._loaded.weights.disk._file._descriptors
    assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
    engine.close()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)


@pytest.mark.parametrize("slow", ["copies", "compute"])
@pytest.mark.parametrize("form", [{}, {"resident_bits": 6}, {"quantization": "int8"}], ids=str)
def test_every_form_streams_from_a_new_file_and_a_kept_one_in_any_order_allowed(folder, tmp_path, slow, form):
    def spilt(plan):
        return spill_to_disk(plan, plan.streamed_bytes // 2, str(tmp_path))

    settings = form if "resident_bits" in form else form | {"resident_layers": 0}
    expected, files = logits_of_every_step(load(folder, on=HostileDevice(slow), **settings), ONE), set()
    for _ in range(2):
        engine = load(folder, on=HostileDevice(slow), adjust=spilt, **settings)
        assert torch.equal(logits_of_every_step(engine, ONE), expected)
        status = tile_file.tile_file_path(engine.plan.base_level).stat()
        files.add((status.st_ino, status.st_mtime_ns))
    assert len(files) == 1


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def mark_as_version_1(path):
    with path.open("r+b") as file:
        file.write(tile_file.MAGIC + struct.pack("<I", 1))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (mark_as_version_1, "another version"),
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
    whole = (path := tile_file.tile_file_path(first.plan.base_level)).read_bytes()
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


def negate_last_rows_keeping_size_and_time(model):
    path = model / "model.safetensors"
    before = path.stat()

    def negate(tensors):
        for name, tensor in tensors.items():
            if "mlp" in name:
                tensor[-1].neg_()

    edit_tensors(model, negate)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_weights_that_change_but_keep_their_size_and_time_replace_the_file(folder, tmp_path, expected):
    model = shutil.copytree(folder, tmp_path / "model")
    capped(model, tmp_path).close()
    negate_last_rows_keeping_size_and_time(model)
    changed = logits_of_every_step(load(model), ONE)
    assert not torch.equal(changed, expected)
    assert torch.equal(logits_of_every_step(capped(model, tmp_path), ONE), changed)


def test_a_config_that_reads_the_same_bytes_otherwise_replaces_the_file(tiny, tmp_path):
    def spill(plan):
        return spill_to_disk(plan, plan.streamed_bytes // 2, str(tmp_path))

    model, _ = publish(tiny, tmp_path, "gptq")
    load(model, resident_layers=0, adjust=spill).close()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    edit_config(model, quantization_config=config)
    from_disk = logits_of_every_step(load(model, resident_layers=0, adjust=spill), ONE)
    assert torch.equal(from_disk, logits_of_every_step(load(model), ONE))


def test_weights_that_change_during_the_load_are_refused_and_leave_no_file(folder, tmp_path, monkeypatch):
    model = shutil.copytree(folder, tmp_path / "model")
    read = Checkpoint.read

    def read_and_change(self, part, *rest):
        if part.name == "model.norm.weight":
            negate_last_rows_keeping_size_and_time(model)
        read(self, part, *rest)

    monkeypatch.setattr(Checkpoint, "read", read_and_change)
    with pytest.raises(ModelError, match="changed while the model was loading"):
        capped(model, tmp_path)
    assert not list(tmp_path.glob("*.tiles"))


@pytest.mark.parametrize("piece_bytes", [PAGE_BYTES, GiB])
def test_damage_while_serving_is_an_error_and_the_next_start_repairs_it(
    folder, tmp_path, expected, monkeypatch, piece_bytes
):
    monkeypatch.setattr(tile_file, "_PIECE_BYTES", piece_bytes)
    engine = capped(folder, tmp_path)
    path = tile_file.tile_file_path(engine.plan.base_level)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64 * KiB))
    for _ in range(2):  # a caller that tries again gets no tokens either
        with pytest.raises(GenerationError, match="is damaged"):
            logits_of_every_step(engine, ONE)
        engine.abort(ONE.id)
    assert torch.equal(logits_of_every_step(capped(folder, tmp_path), ONE), expected)


def modes_in(cache):
    return {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir()}


def test_the_cache_is_private_under_any_umask(folder, tmp_path):
    umask = os.umask(0)
    try:
        capped(folder, tmp_path / "cache")
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700
    assert modes_in(tmp_path / "cache") == {".tiles": 0o600, ".lock": 0o600}


def test_a_default_folder_that_others_can_read_is_made_private(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = tmp_path / "headrace"
    half_bytes = (folder / "model.safetensors").stat().st_size // 2
    load(folder, resident_layers=0, host_ram=half_bytes).close()
    for path in (cache, *cache.iterdir()):
        path.chmod(0o755)
    load(folder, resident_layers=0, host_ram=half_bytes).close()
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert modes_in(cache) == {".tiles": 0o600, ".lock": 0o600}


def test_a_link_in_place_of_the_lock_is_not_followed(folder, tmp_path):
    lock = tile_file.tile_file_path(capped(folder, tmp_path).plan.base_level).with_suffix(".lock")
    notes = tmp_path / "notes"
    notes.write_text("kept")
    lock.unlink()
    lock.symlink_to(notes)
    with pytest.raises(PlanError, match="--disk-cache"):
        capped(folder, tmp_path)
    assert notes.read_text() == "kept"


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
    os.truncate(tile_file.tile_file_path(engine.plan.base_level), PAGE_BYTES)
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
    places = [
        n for n, tile in enumerate(plan.base_level.tiles) if tile.name in plan.base_level.manifest.on_disk
    ]
    assert max(torch.tensor([0, *places, len(plan.base_level.tiles)]).diff()) <= 8
