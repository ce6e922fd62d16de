"""`headrace bench`"""

import asyncio
import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from deployments.bench.traffic import Pattern, Traffic
from deployments.cli import options
from deployments.cli.engine_flags import takes_engine_flags
from deployments.cli.tables import console, print_benchmark, print_load, print_plan
from engine.core.errors import HeadraceError
from engine.core.request import SamplingParams
from engine.core.settings import EngineSettings
from engine.planning.summary import summarise

_STREAMS, _PREFILL_TOKENS = (1, 8, 32), 1024
_ONLY_WITH_URL = ("workload", "requests", "rate", "prefixes", "api_key")
_NEVER_WITH_URL = (*EngineSettings.model_fields.keys() - {"model"}, "prefill_tokens")


def _served(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Loading a server", **more)


@takes_engine_flags
def bench(
    model: options.OptionalModel = None,
    synthetic: options.Synthetic = False,
    streams: Annotated[
        list[int] | None,
        Option(min=1, help="Replies at once; repeat for several. Default: 1, 8 and 32; with --url, 8."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Each prompt. Default: 64; with --url, up to 1024.")
    ] = None,
    output_tokens: Annotated[
        int | None,
        Option(
            min=4,
            help="Each reply; with --url, their mean. Default: 32, or 128 for an engine that speculates.",
        ),
    ] = None,
    prefill_tokens: Annotated[
        int | None,
        Option(
            min=0, help="Time the most streams again with this chunk in each pass. Default: 1024, as fits."
        ),
    ] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Applies above temperature 0.")] = 1.0,
    output: Annotated[Path, Option(dir_okay=False, help="Where to write the JSON.")] = Path("bench.json"),
    url: Annotated[str | None, _served("Load this OpenAI server instead of an engine here.")] = None,
    workload: Annotated[list[Pattern] | None, _served("Repeat for several. Default: all.")] = None,
    requests: Annotated[int | None, _served("For each workload. Default: 64.", min=1)] = None,
    rate: Annotated[float | None, _served("Requests a second, in place of --streams.", min=0.001)] = None,
    prefixes: Annotated[int | None, _served("How many are shared. Default: 8.", min=1, max=10**6)] = None,
    api_key: Annotated[str | None, _served("Sent as a Bearer token.")] = None,
    **engine: Any,
) -> None:
    """Measure the link, VRAM bandwidth and the engine in one run, or load a running server."""
    given = locals() | engine
    for name in _ONLY_WITH_URL if url is None else _NEVER_WITH_URL:
        if given[name] is not None and given[name] is not False and given[name] != "auto":
            problem = "needs --url" if url is None else "is for an engine here, so it cannot go with --url"
            raise BadParameter(problem, param_hint=options.flag(name))
    if rate and streams:
        raise BadParameter("give either --rate or --streams", param_hint="--rate")
    SamplingParams(temperature=temperature, top_p=top_p)  # refuses a bad value before the long load
    if not output.parent.is_dir():
        raise BadParameter(f"the folder {output.parent} does not exist", param_hint="--output")

    if url is not None:
        from deployments.bench.load import Run, load_server

        shapes = [
            Traffic(each, prompt_tokens or 1024, output_tokens or 32, prefixes or 8)
            for each in workload or Pattern
        ]
        counts = [None] if rate else [*sorted(streams or [8])]
        runs = [Run(each, requests or 64, n, rate, temperature, top_p) for each, n in product(shapes, counts)]
        result = asyncio.run(load_server(options.http_url(url, "--url"), model, api_key, runs))
        print_load(result)
    elif model is None:
        raise BadParameter("give a model, or --url", param_hint="MODEL")
    else:
        lengths = {"prompt_tokens": prompt_tokens or 64, "output_tokens": output_tokens}
        shape = lengths | {"temperature": temperature, "top_p": top_p}
        result = _bench_engine(options.checked(EngineSettings, given), shape, streams, prefill_tokens)
    output.write_text(json.dumps(result, indent=2) + "\n")
    console.print(f"Wrote {output}", soft_wrap=True)
    if error := next((row["first_error"] for row in result["workloads"] if row.get("failed")), None):
        raise HeadraceError(f"Some requests failed. The first: {error}")


def _bench_engine(
    settings: EngineSettings, shape: dict[str, Any], streams: list[int] | None, prefill_tokens: int | None
) -> dict[str, Any]:
    from deployments.bench.run import run_benchmark
    from deployments.bench.workloads import Workload
    from engine.startup import plan_here

    plan = plan_here(settings)
    print_plan(summarise(plan))
    # With speculation, a short reply may take too few passes to time.
    output_tokens = (
        min(128, plan.max_model_len - shape["prompt_tokens"]) if plan.base_level.speculation else 0
    )
    one = Workload(1, **(shape | {"output_tokens": shape["output_tokens"] or max(output_tokens, 32)}))
    workloads = [replace(one, streams=count) for count in sorted(streams or _STREAMS)]
    if not streams:
        workloads = [each for each in workloads if each.prefill_room(plan) >= 0] or [one]
    if prefill_tokens is None:
        prefill_tokens = min(_PREFILL_TOKENS, workloads[-1].prefill_room(plan))
    if prefill_tokens > 0:
        workloads.append(replace(workloads[-1], prefill_tokens=prefill_tokens))
    result = run_benchmark(settings, plan, workloads)
    print_benchmark(result)
    return result
