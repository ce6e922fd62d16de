"""The cost model's part for missed experts: the link, the CPU beside it, and the disk behind that."""

from math import exp, factorial, floor

from engine.core.expert_cache import CPU_WORK_PER_EXPERT, ExpertCache
from engine.core.hardware import Hardware
from engine.core.plan import PassPlan

# What one thread reads from RAM, what it decodes, and what all of them read. See docs/performance.md.
_THREAD_BYTES_PER_S = 7.5e9
_THREAD_WEIGHTS_PER_S = 12e9
_RAM_BYTES_PER_S = 60e9
# The kernel that fetches experts reaches this share of the link's speed, beside compute and the CPU's reads.
_FETCH_EFFICIENCY = 0.85
# CUDA copies memory that is not pinned through a buffer of its own, on one thread.
_UNPINNED_COPY_BYTES_PER_S = 8e9
# The kernels that look a layer's experts up, even if all are cached.
_LOOKUP_S = 5e-6
# The way of a job to the CPU and back.
_CPU_JOB_S = 15e-6
# Above this mean, a layer's misses vary too little to matter.
_MAX_POISSON_MISSES = 16


def cpu_expert_s(cache: ExpertCache, hardware: Hardware, num_pairs: float = 1) -> float:
    """Returns the time that the CPU's threads take for one expert."""
    num_threads = hardware.cpu_threads
    read_s = cache.record_bytes / min(num_threads * _THREAD_BYTES_PER_S, _RAM_BYTES_PER_S)
    decode_s = sum(tile.num_weights for tile in cache.tiles) / (num_threads * _THREAD_WEIGHTS_PER_S)
    return max(read_s, decode_s) * (CPU_WORK_PER_EXPERT + num_pairs) / (CPU_WORK_PER_EXPERT + 1)


def missed_experts_s(plan: PassPlan, cache: ExpertCache, num_tokens: int, compute_s: float) -> float:
    """Returns what misses add to a pass. `compute_s` is the device's time for one expert."""
    if cache.is_resident:
        return 0
    hardware = plan.hardware
    num_layers = len(cache.layers)
    num_mapped_layers = len(plan.manifest.mapped_layers.intersection(cache.layers))
    num_misses = cache.expected_misses(num_tokens)
    fetch_s = cache.record_bytes / (_FETCH_EFFICIENCY * hardware.link_bytes_per_s)
    # Long prompts sweep the page cache, so it is not assumed to hold the popular experts.
    mapped_share = num_mapped_layers / num_layers
    disk_bytes = num_misses * mapped_share * (1 - plan.manifest.mapped_share_in_ram) * cache.record_bytes
    fixed_s = num_layers * _LOOKUP_S + disk_bytes / hardware.disk_bytes_per_s
    if num_misses == 0 or not cache.uses_cpu_for(num_tokens):
        mapped_copy_s = max(fetch_s, cache.record_bytes / _UNPINNED_COPY_BYTES_PER_S)
        return num_misses * ((1 - mapped_share) * fetch_s + mapped_share * mapped_copy_s) + fixed_s

    num_missed_pairs = num_tokens * cache.expected_misses(1)
    cpu_s = cpu_expert_s(cache, hardware, num_pairs=num_missed_pairs / num_misses)
    num_used = cache.expected_lookups(num_tokens) / num_layers

    def delay_s(layer_misses: float, num_fetched: float) -> float:
        num_for_cpu = layer_misses - num_fetched
        device_s = num_fetched * fetch_s + (num_used - num_for_cpu) * compute_s
        job_s = _CPU_JOB_S + num_for_cpu * cpu_s if num_for_cpu else 0
        return max(max(device_s, job_s) - num_used * compute_s, 0)

    total_s = fixed_s
    for layer_misses, probability in _distribution(num_misses / num_layers):
        # Both sides would end together with this many fetched.
        balanced = (layer_misses * (cpu_s + compute_s) - num_used * compute_s) / (fetch_s + cpu_s + compute_s)
        fewer = max(floor(balanced), 0)
        split_s = min(delay_s(layer_misses, fewer), delay_s(layer_misses, min(fewer + 1, layer_misses)))
        total_s += probability * (num_layers - num_mapped_layers) * split_s
        total_s += probability * num_mapped_layers * delay_s(layer_misses, num_fetched=0)
    return total_s


def _distribution(mean_misses: float) -> list[tuple[float, float]]:
    """Returns the numbers of misses that a layer may have, each with its probability."""
    if mean_misses > _MAX_POISSON_MISSES:
        return [(mean_misses, 1)]
    counts = range(int(2 * mean_misses) + 6)
    return [(count, exp(-mean_misses) * mean_misses**count / factorial(count)) for count in counts]
