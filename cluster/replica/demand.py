"""The signal for autoscaling: how many replicas the present load needs."""

from collections.abc import Collection
from math import ceil

from cluster.protocol import ReplicaInfo
from engine.core.events import SchedulerStats
from engine.scheduling.admission import backlog_limit, backlog_tokens

# Loading a model takes minutes, so another replica is requested before this one is full.
_TARGET_UTILISATION = 0.8
_MAX_DEMAND = 3.0


def replica_demand(info: ReplicaInfo, stats: SchedulerStats, num_queued: float) -> float:
    """Returns how many replicas this one's work needs. `num_queued` is its share of the ingresses' queues."""
    backlog_use = backlog_tokens(stats.prefills, 0, info.step_tokens) / backlog_limit(info.step_tokens)
    kv_use = stats.held_blocks / max(info.burst_blocks, info.level_blocks[stats.level])
    batch_use = stats.running / info.max_sequences
    demand = max(kv_use, batch_use, min(backlog_use, 1)) / _TARGET_UTILISATION

    num_waiting = num_queued + stats.waiting
    if num_waiting:
        demand = max(demand, 1 + num_waiting / max(stats.running, 1))
    return min(demand, _MAX_DEMAND)


def replicas_wanted(demands: Collection[float], num_running: int) -> int:
    """A replica that has not reported its demand yet is assumed to be like the others."""
    return ceil(sum(demands) / len(demands) * num_running)
