"""The same loads through transformers, with accelerate offloading what does not fit. There is no server."""

from time import perf_counter
from typing import Any

import psutil
import torch
from accelerate import dispatch_model, infer_auto_device_map

from benchmarks.table.cases import LONG_PROMPT_TOKENS, PROMPT_TOKENS, Case
from benchmarks.transformers_model import empty_model, fill
from deployments.bench.peaks import MemoryPeaks
from engine.core.sizes import GiB
from engine.device import probe
from engine.device.discovery import describe, find_device, open_device

# KV and activations come on top, so its larger batches take more VRAM than Headrace is allowed.
_WEIGHTS_VRAM_BYTES = int(14.5 * GiB)
_PATIENCE_S, _MIN_PASSES = 1, 2


def measure_accelerate(case: Case) -> dict[str, Any]:
    where = find_device("auto")
    # cuDNN's attention builds a plan for each new length of KV, which would slow every decode pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with MemoryPeaks(where, lambda: [psutil.Process()]) as peaks:
        began_s = perf_counter()
        network = _load(case, where)
        ready_s = perf_counter() - began_s
        loads = _give_loads(case, network, where)
    hardware = describe(where, 1)
    return {
        "card": hardware.name,
        "torch": torch.__version__,
        "ready_s": ready_s,
        "peak_vram_bytes": peaks.vram_bytes,
        "peak_host_bytes": peaks.host_bytes,
        "link_bytes_per_s": probe.link_bytes_per_s(open_device(where, hardware)),
        **loads,
    }


def _load(case: Case, where: torch.device) -> Any:
    dtype = case.settings.dtype
    network = empty_model(case.shape, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype))
    if network.get_memory_footprint() <= _WEIGHTS_VRAM_BYTES:
        fill(network, where, lambda name: where)
        return network.to(where)
    device_map = infer_auto_device_map(
        network,
        {where.index: _WEIGHTS_VRAM_BYTES, "cpu": 1000 * GiB},
        no_split_module_classes=network._no_split_modules,
    )
    offloaded = tuple(f"{module}." for module, device in device_map.items() if device == "cpu")
    fill(network, where, lambda name: torch.device("cpu") if name.startswith(offloaded) else where)
    return dispatch_model(network, device_map)


def _give_loads(case: Case, network: Any, where: torch.device) -> dict[str, Any]:
    def forward(tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any, float]:
        began_s = perf_counter()
        result = network(tokens.to(where), past_key_values=cache, use_cache=True, logits_to_keep=1)
        return result.logits.argmax(-1).cpu(), result.past_key_values, perf_counter() - began_s

    def prefill(streams: int, length: int) -> tuple[torch.Tensor, Any, float]:
        """A quick one is run again, since the first of a shape also chooses its kernels."""
        prompts = torch.randint(network.config.vocab_size, (streams, length))
        return first if (first := forward(prompts))[2] > _PATIENCE_S * 2 else forward(prompts)

    def burst(streams: int) -> dict[str, float]:
        tokens, cache, first_s = prefill(streams, PROMPT_TOKENS)
        passes_s: list[float] = []
        while len(passes_s) < _MIN_PASSES or sum(passes_s) < _PATIENCE_S:
            tokens, cache, pass_s = forward(tokens, cache)
            passes_s.append(pass_s)
        return {"last_first_s": first_s, "tokens_per_s": streams / min(passes_s)}

    with torch.inference_mode():
        forward(*forward(torch.zeros(1, 16, dtype=torch.int64))[:2])
        rows = {str(streams): burst(streams) for streams in case.streams}
        return {"streams": rows, "long": {"last_first_s": prefill(1, LONG_PROMPT_TOKENS)[2]}}
