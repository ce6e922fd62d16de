"""Streamed weights give the same bits as resident ones, however copies and compute interleave."""

import time
from dataclasses import replace

import pytest
import torch

from engine.core.sizes import ITEM_BYTES
from engine.device.cpu import CpuDevice
from engine.planning import manifests
from tests.support.hostile_device import HostileDevice, QueueEvent
from tests.support.models import last_logits, load, logits_of_every_step, prompt, request, save_tiny_model


def workload(engine):
    lengths = (37, 5, 90)
    requests = [request(str(n), prompt(n, seed=n), max_tokens=4 + index) for index, n in enumerate(lengths)]
    return logits_of_every_step(engine, *requests)


def staggered(engine):
    """Prompts join while others decode, two at a time."""
    steps = []
    for index in range(12):
        engine.add(request(f"s{index}", prompt(3 + index, seed=100 + index), max_tokens=7 + index))
        if index % 2:
            steps.append(last_logits(engine, len(engine.step().outputs)))
    return torch.cat([*steps, logits_of_every_step(engine)])


def cpu(slow=None, **options):
    if slow:
        return HostileDevice(slow, **options)
    device = CpuDevice()
    device.captures = False
    return device


def streaming(count):
    """Rewrites a plan that has a ring so that `count` tiles stream, the head's last among them."""

    def adjust(plan):
        chosen = {
            plan.base_level.tiles[-1],
            *plan.base_level.tiles[:: len(plan.base_level.tiles) // count][: count - 1],
        }
        tiles = tuple(
            replace(tile, num_resident_planes=int(tile not in chosen)) for tile in plan.base_level.tiles
        )
        resident = (
            plan.base_level.memory.resident_bytes + plan.streamed_bytes - sum(tile.nbytes for tile in chosen)
        )
        return plan.replace_in_levels(
            tiles=tiles,
            memory=replace(plan.base_level.memory, resident_bytes=resident),
            manifest=manifests.lay_out_host(plan.spec, ITEM_BYTES[plan.dtype], tiles, None),
        )

    return adjust


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("tied", [False, True])
def test_streamed_logits_equal_resident_ones(tmp_path, dtype, tied):
    folder = save_tiny_model(tmp_path, "qwen2", tie_word_embeddings=tied)
    resident = workload(load(folder, dtype=dtype))
    for adjust in (
        lambda plan: plan,
        lambda plan: plan.replace_in_levels(uses_cuda_graphs=False),
        streaming(7),
    ):
        engine = load(folder, dtype=dtype, resident_layers=0, adjust=adjust)
        assert torch.equal(workload(engine), resident)
        totals = engine.stats().totals
        assert totals.streamed_bytes == totals.passes * engine.plan.streamed_bytes > 0


@pytest.mark.parametrize("slow", ["copies", "compute"])
@pytest.mark.parametrize("slots", [2, 3])
@pytest.mark.parametrize("tiles", [1, 5, 7])
def test_the_ring_is_exact_for_any_count_of_tiles_and_slots(tiny, slow, slots, tiles):
    engine = load(tiny, on=cpu(slow), resident_layers=0, ring_slots=slots, adjust=streaming(tiles))
    assert sum(tile.is_streamed for tile in engine.plan.base_level.tiles) == tiles
    assert torch.equal(workload(engine), workload(load(tiny, on=cpu())))


class SkipsWaitingForCopies(HostileDevice):
    def wait_event(self, event):
        pass


class SkipsWaitingForReaders(HostileDevice):
    def copy(self, source, target, after):
        return super().copy(source, target, QueueEvent(after.queue, 0))


@pytest.mark.parametrize("faulty", [SkipsWaitingForCopies("copies"), SkipsWaitingForReaders("compute")])
def test_the_hostile_device_exposes_a_missing_wait(tiny, faulty):
    engine = load(tiny, on=faulty, resident_layers=0)
    assert not torch.equal(workload(engine), workload(load(tiny, on=cpu())))


@pytest.mark.parametrize("graphs", [False, True])
def test_passes_are_padded_with_or_without_graphs_and_that_changes_no_logits(tiny, graphs, monkeypatch):
    device = cpu("copies", captures=True)
    engine = load(
        tiny,
        on=device,
        resident_layers=1,
        kv_tokens=1024,
        adjust=lambda plan: plan.replace_in_levels(uses_cuda_graphs=graphs),
    )
    gate, heights = device.ops.act_and_mul, set()
    monkeypatch.setattr(
        device.ops, "act_and_mul", lambda x, activation: heights.add(len(x)) or gate(x, activation)
    )
    plain = load(tiny, on=cpu())
    torch.testing.assert_close(workload(engine), workload(plain), atol=1e-5, rtol=1e-5)
    assert heights == {256, 4, 2, 1}
    torch.testing.assert_close(staggered(engine), staggered(plain), atol=1e-5, rtol=1e-5)
    assert heights == {256, 128, 16, 8, 4, 2, 1}


@pytest.mark.parametrize("slow", ["copies", "compute"])
@pytest.mark.parametrize("pinnable_bytes", [140_000, 500_000])
def test_weights_that_cannot_be_pinned_go_through_staging(tiny, slow, pinnable_bytes, caplog, monkeypatch):
    monkeypatch.setattr(manifests, "_REGION_BYTES", 130_000)
    device = cpu(slow, pinnable_bytes=pinnable_bytes)
    engine = load(tiny, on=device, resident_layers=0)
    assert "could be pinned" in caplog.text
    assert torch.equal(workload(engine), workload(load(tiny, on=cpu())))
    engine.close()
    assert not device.pinned


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replayed_passes_that_mix_prompts_and_decodes_equal_plain_ones(tiny):
    replayed = staggered(load(tiny))
    assert torch.equal(staggered(load(tiny, resident_layers=1)), replayed)
    assert torch.equal(
        staggered(load(tiny, adjust=lambda plan: plan.replace_in_levels(uses_cuda_graphs=False))), replayed
    )
    torch.testing.assert_close(replayed, staggered(load(tiny, on=cpu())), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_refuses_to_pin_still_gives_the_same_logits(tiny, caplog, monkeypatch):
    resident = workload(load(tiny))
    runtime = torch.cuda.cudart()
    register = runtime.cudaHostRegister

    def refuse_large(address, nbytes, flags):
        return register(address, nbytes, flags if nbytes < 100_000 else 0xFFFF)

    monkeypatch.setattr(runtime, "cudaHostRegister", refuse_large)
    assert torch.equal(workload(load(tiny, resident_layers=0)), resident)
    assert "could be pinned" in caplog.text


def test_a_step_reports_each_transfer_in_wall_time(tiny):
    began_s = time.time()
    engine = load(tiny, resident_layers=1)
    engine.add(request("a", prompt(9)))
    engine.step()
    times = engine.step().times
    assert [(each.tile, each.nbytes) for each in times.transfers] == [
        (tile.name, tile.nbytes) for tile in engine.plan.base_level.tiles if tile.is_streamed
    ]
    for each in times.transfers:
        assert began_s < each.start_s < each.start_s + each.duration_s <= each.compute_start_s + 1e-5
        assert times.start_s <= each.compute_start_s < each.compute_start_s + each.compute_s < time.time()
