"""Which replicas have which blocks."""

from collections.abc import Iterable, Sequence


class PrefixIndex:
    """A replica is one bit, so a prompt is matched against all of them in one walk. Blocks are counted."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._counts: dict[int, dict[bytes, int]] = {}

    def add(self, bit: int, hashes: Iterable[bytes]) -> None:
        counts, holders = self._counts.setdefault(bit, {}), self._holders
        for digest in hashes:
            counts[digest] = counts.get(digest, 0) + 1
            holders[digest] = holders.get(digest, 0) | bit

    def remove(self, bit: int, hashes: Iterable[bytes]) -> None:
        counts = self._counts.setdefault(bit, {})
        for digest in hashes:
            counts[digest] -= 1
            if counts[digest] == 0:
                del counts[digest]
                self._clear(bit, digest)

    def drop(self, bit: int) -> None:
        for digest in self._counts.pop(bit, ()):
            self._clear(bit, digest)

    def match(self, hashes: Sequence[bytes], among: int) -> dict[int, int]:
        """For each of the replicas that has any, how many of the leading blocks it has."""
        lengths, previous = {}, among
        for length, holders in enumerate(map(self._holders.get, (*hashes, b""))):
            if holders == previous:
                continue
            lost, previous = among & ~(holders or 0), holders or 0
            among ^= lost
            while lost and length:
                lengths[lost & -lost] = length
                lost &= lost - 1
            if not among:
                break
        return lengths

    def _clear(self, bit: int, digest: bytes) -> None:
        if others := self._holders.pop(digest) & ~bit:
            self._holders[digest] = others
