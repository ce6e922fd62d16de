"""Plans and benchmark results, for people."""

from typing import Any

from rich.console import Console
from rich.table import Table

from engine.core.sizes import format_size

# Model names and paths are text, never markup.
console = Console(markup=False, highlight=False, emoji=False)

_BAR_CELLS = 30
_MEMORY_ROWS = {
    "resident_bytes": "Resident weights",
    "expert_bytes": "Experts",
    "ring_bytes": "Streaming ring",
    "kv_bytes": "KV cache",
    "activation_bytes": "Activations",
    "draft_bytes": "DraftStats",
    "scratch_bytes": "Scratch",
    "runtime_bytes": "CUDA runtime",
}


def print_plan(plan: dict[str, Any]) -> None:
    """`plan` comes from `engine.planning.summary`."""
    hardware, predicted, budget_bytes = plan["hardware"], plan["predicted"], plan["budget_bytes"]
    on_cpu = hardware["vram_bytes"] is None
    kind = f"{plan['quantization']} (lossy)" if plan["quantization"] else plan["dtype"]
    console.print(f"{plan['model']} in {kind} on {hardware['name']}", style="bold", soft_wrap=True)

    memory = Table(box=None)
    memory.add_column("Device pool" if on_cpu else "VRAM")
    memory.add_column(format_size(budget_bytes), justify="right")
    memory.add_column()
    sizes = {label: plan[key] for key, label in _MEMORY_ROWS.items()}
    for label, nbytes in (sizes | {"Unused": budget_bytes - sum(sizes.values())}).items():
        if nbytes:
            memory.add_row(label, format_size(nbytes), "#" * round(_BAR_CELLS * nbytes / budget_bytes))
    console.print(memory)

    streamed = "nothing"
    if plan["streamed_bytes"]:
        tiles = f"{plan['streamed_tiles']} of {plan['tiles']} tiles"
        link = f"{hardware['link_bytes_per_s'] / 1e9:.1f} GB/s"
        streamed = f"{format_size(plan['streamed_bytes'])} a pass ({tiles}), at {link}"
    decode = ", ".join(f"{rate:,.1f} with {n}" for n, rate in predicted["decode_tokens_per_s"].items())
    facts = Table(box=None, show_header=False)
    if plan["packed_bits"]:
        facts.add_row(
            "Packed",
            f"{plan['packed_share']:.0%} of the weights, into {plan['packed_bits']:.3g} bits without loss",
        )
    if plan["experts"]:
        facts.add_row("Experts", _describe_experts(plan["experts"]))
    if plan["streamed_bytes"] or not plan["experts"]:
        facts.add_row("Streamed", streamed)
    if plan["disk_bytes"]:
        facts.add_row("From disk", f"{format_size(plan['disk_bytes'])} of that")
    weights, server = plan["host_bytes"] - plan["host_kv_bytes"], plan["server_host_bytes"]
    facts.add_row("Host RAM", f"{format_size(weights)} for weights; {format_size(server)} to serve")
    fp8 = " in fp8" * (plan["kv_dtype"] == "fp8")
    facts.add_row("KV", f"{plan['kv_tokens']:,} tokens{fp8}; context of {plan['max_model_len']:,}")
    if plan["state_bytes"]:
        facts.add_row("State", f"{format_size(plan['state_bytes'])} of the KV cache for each sequence")
    if len(plan["levels"]) > 1:
        facts.add_row("KV grows", _describe_growth(plan["levels"][-1], plan["burst_kv_tokens"]))
    if plan["host_kv_bytes"]:
        facts.add_row("Host KV", f"{plan['host_kv_tokens']:,} tokens in {format_size(plan['host_kv_bytes'])}")
    facts.add_row(
        "Concurrency",
        f"{plan['max_sequences']} sequences, or {plan['full_context_sequences']} at full context",
    )
    if plan["speculation"]:
        facts.add_row("Speculation", _describe_speculation(plan["speculation"], predicted))
    facts.add_row("Decode", f"predicted tok/s: {decode} streams")
    firsts = ", ".join(f"{time_s:,.2f} with {n}" for n, time_s in predicted["first_token_s"].items())
    facts.add_row("First token", f"predicted s: {firsts} prompts of {predicted['context_tokens']:,}")
    facts.add_row(
        "Prefill",
        f"predicted {predicted['prefill_tokens_per_s']:,.0f} tok/s, in chunks of {plan['step_tokens']:,}",
    )
    console.print()
    console.print(facts)
    for note in plan["notes"] + ["CPU speeds are rough; `headrace bench` measures them."] * on_cpu:
        console.print(f"Note: {note}", style="yellow", soft_wrap=True)


def _describe_experts(experts: dict[str, Any]) -> str:
    each = f"{format_size(experts['each_bytes'])} each{', packed without loss' * experts['packed']}"
    if experts["resident"]:
        return f"all {experts['count']:,} resident ({each})"
    hits = f"{experts['predicted_hit_rate']:.0%} hit if routing is even"
    return f"{experts['slots']:,} of {experts['count']:,} cached ({each}); {hits}"


def _describe_growth(top: dict[str, Any], burst_tokens: int) -> str:
    burst = f" ({burst_tokens:,} for a burst)" if burst_tokens < top["kv_tokens"] else ""
    cost = f"{format_size(top['streamed_bytes'])} stream"
    if top["expert_slots"] and not top["streamed_bytes"]:
        cost = f"{top['expert_slots']:,} experts are cached"
    return (
        f"to {top['kv_tokens']:,}{burst}, where {cost} and one "
        f"stream gets {top['predicted_tokens_per_s']:,.1f} tok/s"
    )


def _describe_speculation(speculation: dict[str, Any], predicted: dict[str, Any]) -> str:
    if speculation["source"] == "ngram":
        return "from n-grams, which gain only where text repeats and are not predicted"
    source = speculation["draft_model"] or f"the top {speculation['draft_bits']:.2g} bits of each weight"
    return (
        f"from {source}; {predicted['tokens_per_pass']['1']:.1f} tokens a pass if "
        f"{speculation['assumed_acceptance']:.0%} are accepted"
    )


def print_benchmark(result: dict[str, Any]) -> None:
    """`result` comes from `deployments.bench.run`."""
    console.print(
        f"\nMeasured with {result['weights']} weights: link {result['link_bytes_per_s'] / 1e9:.1f} GB/s, "
        f"VRAM {result['vram_bytes_per_s'] / 1e9:,.0f} GB/s",
        style="bold",
    )
    drafted = any(row["draft_tokens"] for row in result["workloads"])
    cached = any(row["expert_hit_rate"] is not None for row in result["workloads"])
    table = Table(box=None, collapse_padding=drafted or cached)
    titles = ["Streams", "Prefill", "tok/s", "Pass ms", "Predicted", "Limit ms", "Pass / limit"]
    for title in titles + ["Draft ms", "Tokens a pass"] * drafted + ["Expert hits"] * cached:
        table.add_column(title, justify="right")
    for row in result["workloads"]:
        table.add_row(
            str(row["streams"]),
            str(row["prefill_tokens"]),
            f"{row['decode_tokens_per_s']:,.1f}",
            f"{row['pass_s'] * 1000:.2f}",
            f"{row['predicted_s'] * 1000:.2f}",
            f"{row['limit']} {row['limit_s'] * 1000:.2f}",
            f"{row['pass_over_limit']:.3f}",
            *[f"{row['draft_s'] * 1000:.2f}", f"{row['tokens_per_pass']:.2f}"] * drafted,
            *[f"{row['expert_hit_rate'] or 0:.0%}"] * cached,
        )
    console.print(table)
    if drafted and result["weights"] == "synthetic":
        console.print("Note: synthetic weights accept drafts differently from real ones.", style="yellow")
    peaks = f"{format_size(result['peak_host_bytes'])} of host RAM"
    if result["peak_vram_bytes"]:
        peaks += f", {format_size(result['peak_vram_bytes'])} of VRAM"
    console.print(f"Loaded in {result['load_s']:.1f} s. Peak: {peaks}.")


def print_load(result: dict[str, Any]) -> None:
    """`result` comes from `deployments.bench.load`."""
    console.print(f"{result['model']}; times in ms as p50/p95/p99", style="bold", soft_wrap=True)
    table = Table("Workload", box=None, pad_edge=False, collapse_padding=True)
    for title in ("Load", "OK/429/error", "First token", "Between tokens", "tok/s", "Cached"):
        table.add_column(title, justify="right", overflow="fold")
    for row in result["workloads"]:
        table.add_row(
            row["traffic"]["pattern"],
            f"{row['rate']:g}/s" if row["rate"] else str(row["streams"]),
            f"{row['served']}/{row['rejected']}/{row['failed']}",
            *(
                "/".join(f"{s * 1000:.0f}" for s in row[key].values())
                for key in ("first_token_s", "inter_token_s")
            ),
            f"{row['output_tokens_per_s']:,.1f}",
            f"{row['cached_share']:.0%}",
        )
    console.print(table)
    if not result["fixed_lengths"]:
        console.print("Note: the server refuses ignore_eos, so replies may be shorter.", style="yellow")
