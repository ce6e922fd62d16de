"""How many replicas the present demand calls for."""

from collections.abc import Collection
from math import ceil

from cluster.protocol import ReplicaInfo
from engine.core.events import SchedulerStats
from engine.scheduling.admission import backlog_limit, backlog_tokens

# Loading takes minutes, so another replica is called for before this one is full.
_TARGET_USE = 0.8
_MAX_PRESSURE = 3.0


def pressure(info: ReplicaInfo, stats: SchedulerStats, queued: float) -> float:
    """The replicas' worth of work that is this one's. `queued` is its share of what waits at ingresses."""
    backlog = backlog_tokens(stats.prefills, 0, info.step_tokens) / backlog_limit(info.step_tokens)
    kv_use = stats.held_blocks / max(info.burst_blocks, info.level_blocks[stats.level])
    use = max(kv_use, stats.running / info.max_sequences, min(backlog, 1)) / _TARGET_USE
    if waiting := queued + stats.waiting:
        use = max(use, 1 + waiting / max(stats.running, 1))
    return min(use, _MAX_PRESSURE)


def replicas_wanted(pressures: Collection[float], running: int) -> int:
    """A replica that has not reported yet is taken to be like the others."""
    return ceil(sum(pressures) / len(pressures) * running)
