"""`headrace bench`"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from deployments.cli import options
from deployments.cli.tables import console, print_benchmark, print_plan
from engine.core.request import SamplingParams
from engine.core.settings import EngineSettings
from engine.planning.summary import summarise

_STREAMS, _PREFILL_TOKENS = (1, 8, 32), 1024


def bench(
    model: options.Model,
    synthetic: options.Synthetic = False,
    device: options.Device = "auto",
    dtype: options.DType = "auto",
    vram: options.Vram = None,
    max_model_len: options.MaxModelLen = None,
    kv_tokens: options.KvTokens = None,
    resident_layers: options.ResidentLayers = None,
    streams: Annotated[
        list[int] | None,
        Option(
            min=1, help="Sequences decoding at once; repeat for several. Default: 1, 8 and 32, as they fit."
        ),
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Each stream's prompt.")] = 64,
    output_tokens: Annotated[int, Option(min=4, help="Each stream's reply.")] = 32,
    prefill_tokens: Annotated[
        int | None,
        Option(
            min=0, help="Time the most streams again with this chunk in each pass. Default: 1024, as fits."
        ),
    ] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Applies above temperature 0.")] = 1.0,
    output: Annotated[Path, Option(dir_okay=False, help="Where to write the JSON.")] = Path("bench.json"),
) -> None:
    """Measure the link, VRAM bandwidth and the engine in one run."""
    settings = options.checked(EngineSettings, locals())
    SamplingParams(temperature=temperature, top_p=top_p)  # refuses a bad value before the long load
    if not output.parent.is_dir():
        raise BadParameter(f"the folder {output.parent} does not exist", param_hint="--output")

    from deployments.bench.run import run_benchmark
    from deployments.bench.workloads import Workload
    from engine.startup import plan_here

    plan = plan_here(settings)
    print_plan(summarise(plan))
    one = Workload(1, prompt_tokens, output_tokens, temperature=temperature, top_p=top_p)
    workloads = [replace(one, streams=count) for count in sorted(streams or _STREAMS)]
    if not streams:
        workloads = [each for each in workloads if each.prefill_room(plan) >= 0] or [one]
    if prefill_tokens is None:
        prefill_tokens = min(_PREFILL_TOKENS, workloads[-1].prefill_room(plan))
    if prefill_tokens > 0:
        workloads.append(replace(workloads[-1], prefill_tokens=prefill_tokens))

    result = run_benchmark(settings, plan, workloads)
    print_benchmark(result)
    output.write_text(json.dumps(result, indent=2) + "\n")
    console.print(f"Wrote {output}", soft_wrap=True)
