"""One stream through transformers, with accelerate offloading what does not fit. Weights are synthetic."""

import json
from time import perf_counter

import torch
import typer
from accelerate import dispatch_model, infer_auto_device_map

from benchmarks.transformers_model import empty_model, fill
from engine.device.discovery import find_device


def main(
    model: str, dtype: str = "bfloat16", weights_vram: str = "14GiB", prompt_tokens: int = 64, passes: int = 4
) -> None:
    """--weights-vram leaves the context and activations out, so 14GiB suits a 16 GB card."""
    where = find_device("cuda")
    network = empty_model(model, getattr(torch, dtype))
    device_map = infer_auto_device_map(
        network,
        {where.index: weights_vram, "cpu": "1000GiB"},
        no_split_module_classes=network._no_split_modules,
    )
    offloaded = tuple(f"{module}." for module, device in device_map.items() if device == "cpu")
    fill(network, where, lambda name: torch.device("cpu") if name.startswith(offloaded) else where)
    network = dispatch_model(network, device_map)

    tokens, cache = torch.randint(network.config.vocab_size, (1, prompt_tokens), device=where), None
    ends_s = []
    with torch.inference_mode():
        for _ in range(passes + 2):  # the prefill and the first decode are not timed
            result = network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = (
                torch.tensor([[int(result.logits.argmax())]], device=where),
                result.past_key_values,
            )
            ends_s.append(perf_counter())
    pass_s = (ends_s[-1] - ends_s[1]) / passes
    print(json.dumps({"model": model, "weights": "synthetic", "pass_s": pass_s, "tokens_per_s": 1 / pass_s}))


if __name__ == "__main__":
    typer.run(main)
