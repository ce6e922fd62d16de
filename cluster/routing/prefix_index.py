"""Records which replicas have which KV blocks, by block hash."""

from collections.abc import Iterable, Sequence


class PrefixIndex:
    """Each replica is one bit of a mask, so one walk matches a prompt against all replicas."""

    def __init__(self) -> None:
        self._mask_by_hash: dict[bytes, int] = {}
        # A replica may add the same block several times, and then has it until it removes them all.
        self._counts_by_replica: dict[int, dict[bytes, int]] = {}

    def add(self, replica_bit: int, hashes: Iterable[bytes]) -> None:
        counts = self._counts_by_replica.setdefault(replica_bit, {})
        masks = self._mask_by_hash
        for block_hash in hashes:
            counts[block_hash] = counts.get(block_hash, 0) + 1
            masks[block_hash] = masks.get(block_hash, 0) | replica_bit

    def remove(self, replica_bit: int, hashes: Iterable[bytes]) -> None:
        counts = self._counts_by_replica.setdefault(replica_bit, {})
        for block_hash in hashes:
            counts[block_hash] -= 1
            if counts[block_hash] == 0:
                del counts[block_hash]
                self._clear_bit(replica_bit, block_hash)

    def remove_replica(self, replica_bit: int) -> None:
        for block_hash in self._counts_by_replica.pop(replica_bit, ()):
            self._clear_bit(replica_bit, block_hash)

    def has(self, replica_bit: int, block_hash: bytes) -> bool:
        return bool(self._mask_by_hash.get(block_hash, 0) & replica_bit)

    def match(self, hashes: Sequence[bytes], replica_mask: int) -> dict[int, int]:
        """Returns how many leading blocks each of these replicas has, by its bit, if it has any."""
        num_blocks_by_bit = {}
        matching = replica_mask
        previous_holders: int | None = replica_mask
        # No replica has the empty hash, so it ends every match.
        for num_blocks, holders in enumerate(map(self._mask_by_hash.get, (*hashes, b""))):
            if holders == previous_holders:
                continue
            previous_holders = holders
            ended = matching & ~(holders or 0)
            matching ^= ended
            while ended and num_blocks > 0:
                lowest_bit = ended & -ended
                num_blocks_by_bit[lowest_bit] = num_blocks
                ended ^= lowest_bit
            if not matching:
                break
        return num_blocks_by_bit

    def _clear_bit(self, replica_bit: int, block_hash: bytes) -> None:
        other_holders = self._mask_by_hash.pop(block_hash) & ~replica_bit
        if other_holders:
            self._mask_by_hash[block_hash] = other_holders
