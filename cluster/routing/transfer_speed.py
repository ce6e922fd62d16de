"""How long KV takes from one replica to another, once both have granted their leases."""

# As if one parcel had been timed at this rate.
_ASSUMED_BYTES_PER_S, _ASSUMED_BYTES = 1e9, 2**24
_ROUND_TRIPS_S = 0.02
_KEPT_BY_TRANSFER, _KEPT_BY_REQUEST = 0.8, 0.995


class TransferSpeed:
    def __init__(self) -> None:
        self._bytes = self._duration_s = 0.0

    def time_s(self, nbytes: int) -> float:
        duration_s = self._duration_s + _ASSUMED_BYTES / _ASSUMED_BYTES_PER_S
        return _ROUND_TRIPS_S + nbytes * duration_s / (self._bytes + _ASSUMED_BYTES)

    def record(self, nbytes: int, duration_s: float) -> None:
        self._bytes = _KEPT_BY_TRANSFER * self._bytes + nbytes
        self._duration_s = _KEPT_BY_TRANSFER * self._duration_s + duration_s

    def fade(self) -> None:
        """Call for each request. A bad spell would otherwise end all transfers, and never be corrected."""
        self._bytes *= _KEPT_BY_REQUEST
        self._duration_s *= _KEPT_BY_REQUEST
