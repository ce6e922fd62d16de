"""The policy for Serve's autoscaler. Serve itself applies the bounds and the delays."""

from typing import Any

from ray.serve.config import AutoscalingContext

from cluster.replica.demand import replicas_wanted


def scale_by_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Returns the number of replicas that the queues and KV pools call for, and no policy state."""
    metrics = context.aggregated_metrics or {}
    demand_by_replica = metrics.get("demand")
    if not demand_by_replica:
        return context.target_num_replicas, {}
    num_replicas = replicas_wanted(demand_by_replica.values(), context.current_num_replicas)
    return num_replicas, {}
