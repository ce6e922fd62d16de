"""The disk cache: a start from it gives the same bits as one from the checkpoint, even after damage."""

import hashlib
import mmap
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from cluster.generation.text_processor import TextProcessor
from engine.core.errors import ModelError
from engine.core.formats.cells import CellFormat
from engine.core.progress import NoProgress
from engine.core.settings import EngineSettings
from engine.core.sizes import PAGE_BYTES, GiB
from engine.device.discovery import open_device
from engine.models.config import read_spec
from engine.runner.calibration import survey_cells
from engine.startup import load_engine, plan_here
from engine.weights import digest, stamp
from engine.weights.cache.entry import MAGIC, VERSION, entries_in
from engine.weights.checkpoint import Checkpoint
from tests.engine.test_families import edit_config
from tests.engine.test_quantisation import publish
from tests.support.disk_cache import flip, matrix_files, use_pieces_of
from tests.support.hostile_device import HostileDevice
from tests.support.models import (
    MIXTURE,
    WHERE,
    edit_tensors,
    load,
    logits_of_every_step,
    plan_of,
    prompt,
    request,
    save_tiny_model,
    start,
)

ONE = request("a", prompt(40), max_tokens=5)
SIZES = {"intermediate_size": 512, "vocab_size": 608}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen2", torch.bfloat16, **SIZES)


def logits(engine):
    return logits_of_every_step(engine, ONE)


def packed(folder, cache, **settings):
    return load(folder, resident_bits=8, disk_cache=str(cache), **settings)


@pytest.fixture(scope="module")
def expected(folder):
    return logits(load(folder, resident_bits=8))


@pytest.fixture
def stamps(monkeypatch):
    """Stamps are taken of files that were just written, wherever the tests keep them."""
    monkeypatch.setattr(stamp, "_MIN_AGE_NS", 0)
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="ext4")]
    )


@contextmanager
def no_matrix_is_read():
    """The embedding and the vectors always come from the checkpoint."""
    read = Checkpoint.read

    def refuse_matrices(self, part, *rest):
        assert "proj.weight" not in part.name, f"{part.name} was read from the checkpoint"
        read(self, part, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "read", refuse_matrices)
        patch.delattr(Checkpoint, "read_codes")
        yield


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ({"resident_bits": 12}, {"resident_bits": 6, "tile_bytes": 2**26}),
        ({"cell_bits": 4}, {"cell_bits": 6, "tile_bytes": 2**26}),
        ({"cell_bits": 6, "tile_bytes": 2**26}, {"cell_bits": 3, "kv_tokens": 64, "top_kv_tokens": 512}),
        ({"quantization": "int4"}, {"quantization": "int4", "resident_layers": 1, "tile_bytes": 2**26}),
    ],
    ids=str,
)
def test_one_plans_files_serve_another_plan_with_the_same_bits(folder, tmp_path, monkeypatch, writer, reader):
    use_pieces_of(PAGE_BYTES, monkeypatch)
    # The survey is kept too, so both plans get the writer's.
    plan = plan_of(folder, tile_bytes=writer.get("tile_bytes", 16384))
    device = open_device(WHERE, plan.hardware)
    survey = survey_cells(plan.base_level, Checkpoint(str(folder), plan.spec), device, None, NoProgress)
    monkeypatch.setattr("tests.support.models.survey_cells", lambda *arguments: survey)
    load(folder, disk_cache=str(tmp_path), **writer).close()
    from_checkpoint = load(folder, **reader)
    with no_matrix_is_read():
        from_cache = load(folder, disk_cache=str(tmp_path), **reader)

    for level in range(len(from_cache.plan.levels)):
        asked = request("a", prompt(40), max_tokens=3, cache_salt=str(level))
        for engine in (from_cache, from_checkpoint):
            engine.scheduler.kv_cache.set_level(level)
        assert torch.equal(*(logits_of_every_step(each, asked) for each in (from_cache, from_checkpoint)))


@pytest.mark.parametrize("expert_cache", [None, "300KiB"])
def test_experts_come_from_the_cache(tmp_path, expert_cache):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", **MIXTURE | {"moe_intermediate_size": 64})
    settings = {"quantization": "int8", "disk_cache": str(tmp_path)}
    expected = logits(start(model, **settings))
    with no_matrix_is_read():
        assert torch.equal(logits(start(model, expert_cache=expert_cache, **settings)), expected)


@pytest.mark.parametrize("uses_cells", [False, True])
def test_a_restart_neither_surveys_nor_packs_nor_hashes(folder, tmp_path, monkeypatch, stamps, uses_cells):
    monkeypatch.setattr(
        "engine.planning.candidates._packings", lambda builder: ["cells" if uses_cells else "all"]
    )
    settings = {"speculation": "planes", "draft_tokens": 2, "disk_cache": str(tmp_path)}
    first = start(folder, **settings)
    assert isinstance(first.plan.base_level.tiles[0].format, CellFormat) == uses_cells

    monkeypatch.delattr(digest, "_hash_tensor")
    with no_matrix_is_read():
        second = start(folder, **settings)
    assert second.plan.base_level.tiles == first.plan.base_level.tiles
    assert second.runner.model_digest == first.runner.model_digest
    assert torch.equal(logits(second), logits(first))


def test_a_copy_of_the_checkpoint_uses_the_same_files(folder, tmp_path, expected):
    packed(folder, tmp_path / "cache")
    with no_matrix_is_read():
        engine = packed(shutil.copytree(folder, tmp_path / "copy"), tmp_path / "cache")
    assert torch.equal(logits(engine), expected)


def test_raw_weights_and_a_cache_that_is_off_write_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(folder)
    start(folder, quantization="int8", disk_cache="off")
    start(folder, quantization="int8", synthetic=True)
    assert not list(tmp_path.iterdir())
    start(folder, quantization="int8")
    assert matrix_files(tmp_path / "headrace")


def mark_as_version(path, version):
    with path.open("r+b") as file:
        file.write(MAGIC + struct.pack("<I", version))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: mark_as_version(path, VERSION - 1), "is out of date"),
        (lambda path: flip(path, 0), "is damaged"),
        (lambda path: flip(path, 38), "is damaged"),
        (lambda path: flip(path, PAGE_BYTES), "is damaged"),
        (lambda path: flip(path, -PAGE_BYTES), "is damaged"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "is damaged"),
        (lambda path: shutil.copyfile(matrix_files(path.parents[1])[-2], path), "is out of date"),
        (lambda path: os.truncate(path, 2 * PAGE_BYTES), "has been cut short"),
        (lambda path: os.truncate(path, 0), "has been cut short"),
        (lambda path: path.chmod(0o644), "is open to other users"),
    ],
)
def test_a_damaged_file_is_rebuilt_and_the_others_are_kept(folder, tmp_path, expected, caplog, harm, cause):
    packed(folder, tmp_path).close()
    path, *others = matrix_files(tmp_path)
    inodes = [each.stat().st_ino for each in others]
    harm(path)
    assert torch.equal(logits(packed(folder, tmp_path)), expected)
    assert f"{path} {cause}, and is being rebuilt" in caplog.text
    assert [each.stat().st_ino for each in others] == inodes
    with no_matrix_is_read():
        assert torch.equal(logits(packed(folder, tmp_path)), expected)


def test_damaged_records_are_made_again(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.planning.candidates._packings", lambda builder: ["cells"])
    settings = {"speculation": "planes", "draft_tokens": 2, "disk_cache": str(tmp_path)}
    expected = logits(start(folder, **settings))
    (survey,) = tmp_path.glob("*/cells-survey.*")
    whole = survey.read_bytes()
    for record in (survey, survey.with_name("about")):
        flip(record, -30)
    assert torch.equal(logits(start(folder, **settings)), expected)
    assert survey.read_bytes() == whole


def test_cells_of_another_survey_are_rebuilt(folder, tmp_path, monkeypatch, caplog):
    expected = logits(load(folder, cell_bits=4, disk_cache=str(tmp_path)))
    monkeypatch.setattr("engine.runner.calibration._TEXT", "Another text gives other column scales.")
    assert torch.equal(logits(load(folder, cell_bits=4, disk_cache=str(tmp_path))), expected)
    assert "is out of date" in caplog.text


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


def test_weights_that_change_but_keep_their_size_and_time_replace_the_entry(folder, tmp_path, stamps):
    model, cache = shutil.copytree(folder, tmp_path / "model"), tmp_path / "cache"
    before = logits(start(model, quantization="int8", disk_cache=str(cache)))
    negate_last_rows_keeping_size_and_time(model)
    changed = logits(start(model, quantization="int8", disk_cache="off"))
    assert not torch.equal(changed, before)
    assert torch.equal(logits(start(model, quantization="int8", disk_cache=str(cache))), changed)
    assert len(list(cache.iterdir())) == 1


def test_a_write_through_an_open_memory_map_is_noticed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(stamp, "_MIN_AGE_NS", 0)
    model = shutil.copytree(folder, tmp_path / "model")
    settings = {"quantization": "int8", "disk_cache": str(tmp_path / "cache")}
    with (model / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        middle = slice(len(mapped) // 2, len(mapped) // 2 + 2048)
        mapped[middle] = mapped[middle]
        before = logits(start(model, **settings))
        mapped[middle] = bytes(2048)
    after = logits(start(model, **settings))
    assert torch.equal(after, logits(start(model, quantization="int8", disk_cache="off")))
    assert not torch.equal(after, before)


def test_files_that_could_change_unnoticed_get_no_stamp(folder, stamps, monkeypatch):
    path = folder / "model.safetensors"
    version = stamp.FileVersion.of(path)
    assert stamp.take_stamp({path: version}) is not None
    assert stamp.take_stamp({path: version._replace(ctime_ns=10**9)}) is None
    with monkeypatch.context() as patch:
        patch.setattr(stamp, "_MIN_AGE_NS", 10**15)
        assert stamp.take_stamp({path: version}) is None
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=folder, fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert stamp.take_stamp({path: version}) is None


def test_a_poor_survey_gives_way_to_a_better_one_and_not_back(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.planning.candidates._packings", lambda builder: ["cells"])
    tokenizer = TextProcessor(str(tiny_chat)).grammar_tokenizer(read_spec(str(tiny_chat)).vocabulary)

    def column_scales(cache, tokenizer, **flags):
        flags |= {"dtype": "bfloat16", "speculation": "planes", "kv_tokens": 512, "disk_cache": cache}
        settings = EngineSettings(model=str(tiny_chat), **flags)
        engine = load_engine(settings, plan_here(settings), grammar_tokenizer=tokenizer)
        return engine.plan.spec.surveyed_cells["0.down"].column_scales

    best = column_scales("off", tokenizer)
    assert column_scales(str(tmp_path), None) != best
    assert column_scales(str(tmp_path), tokenizer, max_model_len=8) != best
    assert column_scales(str(tmp_path), tokenizer) == best
    assert column_scales(str(tmp_path), None) == best


def test_a_cache_that_cannot_be_written_is_still_read(folder, tmp_path, expected, monkeypatch, caplog):
    packed(folder, tmp_path)

    def read_only(*arguments):
        raise OSError(30, os.strerror(30))

    monkeypatch.setattr(Path, "chmod", read_only)
    monkeypatch.setattr("engine.weights.cache.entry.open_lock", read_only)
    with no_matrix_is_read():
        assert torch.equal(logits(packed(folder, tmp_path)), expected)
    assert not caplog.messages


def test_a_cache_that_is_cleared_during_a_start_is_made_again(folder, tmp_path, expected, monkeypatch):
    read = Checkpoint.read

    def clear_and_read(self, part, *rest):
        if part.name == "model.norm.weight":
            (entry,) = entries_in(tmp_path)
            entry.remove()
        read(self, part, *rest)

    monkeypatch.setattr(Checkpoint, "read", clear_and_read)
    assert torch.equal(logits(packed(folder, tmp_path)), expected)
    (entry,) = entries_in(tmp_path)
    assert matrix_files(tmp_path) and entry.read_record("about")["model"] == str(folder)


def test_a_config_that_reads_the_same_bytes_otherwise_gets_other_files(tiny, tmp_path):
    model, _ = publish(tiny, tmp_path, "gptq")
    before = logits(start(model, disk_cache=str(tmp_path / "cache")))
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    edit_config(model, quantization_config=config)
    after = logits(start(model, disk_cache=str(tmp_path / "cache")))
    assert torch.equal(after, logits(start(model, disk_cache="off")))
    assert not torch.equal(after, before)


def test_weights_that_change_during_the_load_are_refused_and_not_kept(folder, tmp_path, monkeypatch):
    model = shutil.copytree(folder, tmp_path / "model")
    read = Checkpoint.read

    def read_and_change(self, part, *rest):
        if part.name == "model.norm.weight":
            negate_last_rows_keeping_size_and_time(model)
        read(self, part, *rest)

    monkeypatch.setattr(Checkpoint, "read", read_and_change)
    with pytest.raises(ModelError, match="changed while the model was loading"):
        packed(model, tmp_path)
    assert {path.name for path in tmp_path.glob("weights-*/*")} == {"about", "lock"}


KILLED_WHILE_WRITING = """
import os, signal, sys
from itertools import count
from engine.weights.cache.matrix_file import MatrixFile
from tests.support.models import load

folder, cache, last_write = sys.argv[1:]
writes, write_at = count(), MatrixFile._write_at

def write_or_die(self, offset, view):
    if next(writes) == int(last_write):
        write_at(self, offset, view[: len(view) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    write_at(self, offset, view)

MatrixFile._write_at = write_or_die
load(folder, resident_bits=8, disk_cache=cache)
"""


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_writes_leaves_nothing_wrong(folder, tmp_path, expected, caplog):
    for last_write in (3, 60):
        command = [sys.executable, "-c", KILLED_WHILE_WRITING, folder, tmp_path, str(last_write)]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
        assert list(tmp_path.glob("*/*.partial"))
    kept = {path: path.stat().st_ino for path in matrix_files(tmp_path)}

    assert torch.equal(logits(packed(folder, tmp_path)), expected)
    assert "rebuilt" not in caplog.text and not list(tmp_path.glob("*/*.partial"))
    assert kept and all(path.stat().st_ino == inode for path, inode in kept.items())
    with no_matrix_is_read():
        assert torch.equal(logits(packed(folder, tmp_path)), expected)


def test_a_load_that_is_interrupted_leaves_no_partial_file(folder, tmp_path, monkeypatch):
    read = Checkpoint.read

    def interrupted(self, part, *rest):
        if ".2." in part.name and "mlp" in part.name:
            raise KeyboardInterrupt
        read(self, part, *rest)

    monkeypatch.setattr(Checkpoint, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        packed(folder, tmp_path)
    assert not list(tmp_path.glob("*/*.partial"))


def test_replicas_that_start_together_pack_once(folder, tmp_path, monkeypatch, caplog):
    reads = []
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, *rest: (reads.append(rest[:2]), read(self, *rest)))
    with ThreadPoolExecutor(2) as pool:
        engines = list(pool.map(lambda _: packed(folder, tmp_path, on=HostileDevice("copies")), range(2)))
    matrix_reads = [(part, row) for part, row in reads if "proj.weight" in part.name]
    assert len(matrix_reads) == len(set(matrix_reads))
    assert torch.equal(*map(logits, engines)) and "rebuilt" not in caplog.text


def fill_the_disk(cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=100 * GiB, free=GiB))


def fill_the_disk_later(cache, monkeypatch):
    def no_space(*arguments):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "pwrite", no_space)


@pytest.mark.parametrize(
    ("hinder", "cause"),
    [
        (fill_the_disk, "with 5.00 GiB to spare, and 1.00 GiB is free"),
        (fill_the_disk_later, "No space left"),
        (lambda cache, monkeypatch: cache.touch(), "File exists"),
    ],
)
def test_a_disk_that_cannot_keep_the_weights_costs_one_line(
    folder, tmp_path, monkeypatch, caplog, hinder, cause
):
    settings = {"speculation": "planes", "draft_tokens": 2}
    expected = logits(start(folder, disk_cache="off", **settings))
    caplog.clear()
    hinder(tmp_path / "cache", monkeypatch)
    assert torch.equal(logits(start(folder, disk_cache=str(tmp_path / "cache"), **settings)), expected)
    (line,) = [each for each in caplog.messages if "not kept" in each]
    assert cause in line and "--disk-cache" in line
    assert not matrix_files(tmp_path / "cache") and not list(tmp_path.glob("cache/*/*.partial"))


def test_the_cache_is_private_under_any_umask(folder, tmp_path):
    umask = os.umask(0)
    try:
        start(folder, speculation="planes", disk_cache=str(tmp_path / "cache"))
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_links_in_the_cache_are_not_followed(folder, tmp_path, expected):
    cache, notes = tmp_path / "cache", tmp_path / "notes"
    packed(folder, cache)
    notes.write_text("kept")
    first = matrix_files(cache)[0]
    for path in (first, first.with_name("about"), first.with_name("lock")):
        path.unlink()
        path.symlink_to(notes)
        assert torch.equal(logits(packed(folder, cache)), expected)
    assert notes.read_text() == "kept"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the digests are of the CPU's encoders")
@pytest.mark.parametrize(
    ("form", "recorded"),
    [
        ({"resident_bits": 8}, "aef625b3de750abf"),
        ({"cell_bits": 4}, "a307e8b4c17ac12d"),
        ({"quantization": "int4"}, "1523c2a7340dad4b"),
    ],
    ids=str,
)
def test_the_version_changes_with_the_stored_bytes(tmp_path, monkeypatch, form, recorded):
    """If this fails, raise VERSION and record the new digests. An old file would be read as a new one."""

    def fill(tensors):
        for tensor in tensors.values():
            tensor.view(-1).copy_((torch.arange(tensor.numel()) * 7919 % 509 - 254) / 1024)

    model = save_tiny_model(tmp_path / "model", "qwen2", torch.bfloat16, num_hidden_layers=1)
    edit_tensors(model, fill)
    # These would vary with the CPU, and with what the memory held before.
    monkeypatch.setattr(
        "engine.weights.cell_survey.column_scales_for", lambda sizes, _: torch.ones_like(sizes)
    )
    monkeypatch.setattr(
        "engine.device.base.Device.allocate", lambda _, size: torch.zeros(size, dtype=torch.uint8)
    )
    load(model, disk_cache=str(tmp_path), **form)
    (path,) = tmp_path.glob("*/0.gate_up.*")
    assert (VERSION, hashlib.sha256(path.read_bytes()[PAGE_BYTES:]).hexdigest()[:16]) == (4, recorded)
