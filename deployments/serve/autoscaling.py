"""Serve's autoscaler, steered by queue and KV pressure. Serve applies the bounds and the delays."""

from typing import Any

from ray.serve.config import AutoscalingContext

from cluster.replica.pressure import replicas_wanted


def follow_pressure(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    pressures = (context.aggregated_metrics or {}).get("pressure", {})
    if not pressures:
        return context.target_num_replicas, {}
    return replicas_wanted(pressures.values(), context.current_num_replicas), {}
