"""The timing of a burst: a set of streaming requests that are all sent at once."""

from collections import Counter
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True, slots=True)
class Arrival:
    """One server-sent event, as the client received it."""

    time_s: float
    """The time since the burst was sent."""
    num_tokens: int


@dataclass(frozen=True, slots=True)
class Throughput:
    num_tokens: float
    duration_s: float


@dataclass(frozen=True, slots=True)
class Burst:
    streams: list[list[Arrival]]
    prefill_counters: Counter[str]
    """How much the server's metrics grew until every stream had its first token."""
    decode_counters: Counter[str]
    """How much they grew from then until the first stream ended."""

    @property
    def median_first_token_s(self) -> float:
        return median(stream[0].time_s for stream in self.streams)

    @property
    def last_first_token_s(self) -> float:
        """The time at which the slowest stream received its first token."""
        return max(stream[0].time_s for stream in self.streams)

    def measure_steady_decode(self) -> Throughput:
        """Returns the throughput while all streams decode, until the first one ends.

        The events of one forward pass reach the streams at slightly different times. So
        each stream is timed between two of its own events, and the rates are added.
        """
        start_s = self.last_first_token_s
        end_s = min(stream[-1].time_s for stream in self.streams)

        total_tokens_per_s = 0.0
        durations_s = []
        for stream in self.streams:
            first = _find_nearest_arrival(stream, start_s)
            last = _find_nearest_arrival(stream, end_s)
            assert last > first, "a stream ended before the last began, so they never all decoded at once"

            num_tokens = sum(arrival.num_tokens for arrival in stream[first + 1 : last + 1])
            duration_s = stream[last].time_s - stream[first].time_s
            total_tokens_per_s += num_tokens / duration_s
            durations_s.append(duration_s)

        median_duration_s = median(durations_s)
        return Throughput(total_tokens_per_s * median_duration_s, median_duration_s)

    def measure_whole_decode(self) -> Throughput:
        """Returns the throughput from when all streams decode until the last one ends."""
        start_s = self.last_first_token_s
        arrivals = []
        for stream in self.streams:
            first = _find_nearest_arrival(stream, start_s)
            arrivals += stream[first + 1 :]

        num_tokens = sum(arrival.num_tokens for arrival in arrivals)
        end_s = max(arrival.time_s for arrival in arrivals)
        return Throughput(num_tokens, end_s - start_s)


def _find_nearest_arrival(stream: list[Arrival], time_s: float) -> int:
    """Returns the index of the arrival that is closest to `time_s`."""
    distances_s = [abs(arrival.time_s - time_s) for arrival in stream]
    return distances_s.index(min(distances_s))
