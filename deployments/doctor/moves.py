"""What memory moved in, to and within a replica while it was watched."""

from functools import partial

from deployments.doctor.readings import Readings
from engine.core.sizes import format_size

_TO_HOST = ("save", "save_ahead", "swap")
_PURPOSES = {"fetch": "fetched", "hand_over": "handed over", "drain": "left by a draining replica"}


def describe_moves(readings: Readings, replica: str) -> list[str]:
    """A line for each kind of move that there was."""
    growth, level = (partial(read, replica=replica) for read in (readings.growth, readings.level))

    def total(metric: str, *kinds: str) -> float:
        return sum(growth(f"kv_{metric}_total", kind=kind) for kind in kinds)

    lines = []
    if total("moves", "grow", "shrink"):
        lines.append(
            f"the KV pool grew {total('moves', 'grow'):.0f} and shrank {total('moves', 'shrink'):.0f} times, "
            f"pausing for {total('move_seconds', 'grow', 'shrink', 'compact'):.2f} s in all; it now has "
            f"{level('kv_cache_tokens'):,.0f} of at most {level('kv_cache_most_tokens'):,.0f} tokens"
        )
    if total("moves", "restore", *_TO_HOST):
        lines.append(
            f"{format_size(total('move_bytes', *_TO_HOST))} of KV went to host RAM, which is "
            f"{level('host_kv_usage_perc'):.0%} full, and {format_size(total('move_bytes', 'restore'))} came "
            f"back in {total('move_seconds', 'restore'):.2f} s"
        )
    for purpose, done in _PURPOSES.items():
        if count := growth("kv_transfers_total", purpose=purpose):
            nbytes, took_s = (
                growth(f"kv_transfer_{unit}_total", purpose=purpose) for unit in ("bytes", "seconds")
            )
            failed = growth("kv_transfers_total", purpose=purpose, outcome="failed")
            lines.append(
                f"{format_size(nbytes)} of KV was {done} in {took_s:.2f} s; "
                f"{failed:.0f} of {count:.0f} transfers failed"
            )
    return lines
