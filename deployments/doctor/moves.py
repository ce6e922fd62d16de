"""Describes how a replica's KV cache was resized, offloaded and transferred during a window."""

from deployments.doctor.readings import Readings
from engine.core.sizes import format_size

# The values of the `kind` label for copies from VRAM to host RAM.
_OFFLOAD_KINDS = ("save", "save_ahead", "swap")

# The wording for each value of the `purpose` label of transfers between replicas.
_TRANSFER_VERBS = {
    "fetch": "fetched",
    "hand_over": "handed over",
    "drain": "left by a draining replica",
}


def describe_moves(readings: Readings, replica: str) -> list[str]:
    """Returns a line of evidence for each kind of KV movement that took place."""
    lines = [_describe_resizes(readings, replica), _describe_offloading(readings, replica)]
    for purpose in _TRANSFER_VERBS:
        lines.append(_describe_transfers(readings, replica, purpose))
    return [line for line in lines if line is not None]


def _describe_resizes(readings: Readings, replica: str) -> str | None:
    num_grows = readings.growth("kv_moves_total", replica=replica, kind="grow")
    num_shrinks = readings.growth("kv_moves_total", replica=replica, kind="shrink")
    if not num_grows and not num_shrinks:
        return None

    paused_s = _sum_over_kinds(readings, "kv_move_seconds_total", replica, ("grow", "shrink", "compact"))
    pool_tokens = readings.level("kv_cache_tokens", replica=replica)
    max_pool_tokens = readings.level("kv_cache_most_tokens", replica=replica)
    return (
        f"the KV pool grew {num_grows:.0f} and shrank {num_shrinks:.0f} times, "
        f"pausing for {paused_s:.2f} s in all; "
        f"it now has {pool_tokens:,.0f} of at most {max_pool_tokens:,.0f} tokens"
    )


def _describe_offloading(readings: Readings, replica: str) -> str | None:
    num_offloads = _sum_over_kinds(readings, "kv_moves_total", replica, _OFFLOAD_KINDS)
    num_restores = readings.growth("kv_moves_total", replica=replica, kind="restore")
    if not num_offloads and not num_restores:
        return None

    offloaded_bytes = _sum_over_kinds(readings, "kv_move_bytes_total", replica, _OFFLOAD_KINDS)
    host_usage = readings.level("host_kv_usage_perc", replica=replica)
    restored_bytes = readings.growth("kv_move_bytes_total", replica=replica, kind="restore")
    restore_s = readings.growth("kv_move_seconds_total", replica=replica, kind="restore")
    return (
        f"{format_size(offloaded_bytes)} of KV went to host RAM, which is {host_usage:.0%} full, "
        f"and {format_size(restored_bytes)} came back in {restore_s:.2f} s"
    )


def _describe_transfers(readings: Readings, replica: str, purpose: str) -> str | None:
    labels = {"replica": replica, "purpose": purpose}
    num_transfers = readings.growth("kv_transfers_total", **labels)
    if not num_transfers:
        return None

    num_failed = readings.growth("kv_transfers_total", outcome="failed", **labels)
    nbytes = readings.growth("kv_transfer_bytes_total", **labels)
    duration_s = readings.growth("kv_transfer_seconds_total", **labels)
    return (
        f"{format_size(nbytes)} of KV was {_TRANSFER_VERBS[purpose]} in {duration_s:.2f} s; "
        f"{num_failed:.0f} of {num_transfers:.0f} transfers failed"
    )


def _sum_over_kinds(readings: Readings, metric: str, replica: str, kinds: tuple[str, ...]) -> float:
    return sum(readings.growth(metric, replica=replica, kind=kind) for kind in kinds)
