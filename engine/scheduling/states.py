"""Recurrent states in the pool, and their checkpoints.

Cached KV is of use to a hybrid only up to a checkpoint: a state's blocks, cached like any others under hashes
that follow from the prefix. A sequence leaves one near its prompt's end, one where it leaves an earlier
prompt, and its own state when it ends or is preempted.
"""

from engine.core.hashing import state_hashes
from engine.core.plan import BLOCK_TOKENS, blocks_for
from engine.core.state import REPLAY_BUFFER_TOKENS
from engine.core.step import Chunk, Copy
from engine.scheduling.sequence import MIN_CHECKPOINT_TOKENS, Sequence
from engine.scheduling.tiers import TieredPool

# A checkpoint there cuts a chunk short, which may cost a pass.
_MIN_JUNCTION_TOKENS = 256


class States:
    def __init__(self, pool: TieredPool, blocks: int) -> None:
        self._pool, self._blocks = pool, blocks

    def find(self, sequence: Sequence) -> int:
        """How many blocks precede the furthest checkpoint ahead of it, or 0. Also notes any junction."""
        pool, done = self._pool, sequence.computed // BLOCK_TOKENS
        reach = found = done + pool.reach(sequence.uncomputed_hashes())[0]
        while found > done and pool.reach(self._hashes(sequence, found))[0] < self._blocks:
            found -= 1
        if (reach - found) * BLOCK_TOKENS >= _MIN_JUNCTION_TOKENS:
            sequence.junction = reach * BLOCK_TOKENS
        return found if found > done else 0

    def resume(self, sequence: Sequence, blocks: int) -> int:
        """Give it a state and its KV blocks, from the checkpoint after so many. Returns those restored."""
        pool, request_id = self._pool, sequence.request.id
        pool.release([*sequence.blocks, *sequence.state])
        prefix = list(map(sequence.hash_of, range(blocks)))
        checkpoint = self._hashes(sequence, blocks) if blocks else []
        # Hold every source first, or making room for one could evict another.
        in_vram = {
            digest: block for digest in prefix + checkpoint if (block := pool.find(digest)) is not None
        }
        _, slots = pool.reach(prefix + checkpoint)
        in_host = dict(
            zip((digest for digest in prefix + checkpoint if digest not in in_vram), slots, strict=True)
        )
        pool.share(list(in_vram.values()))
        pool.host.share(slots)

        sources = [in_vram[digest] for digest in checkpoint if digest in in_vram]
        if pool.available >= self._blocks:
            sequence.state = [pool.allocate() for _ in range(self._blocks)]
            pairs = zip(checkpoint, sequence.state, strict=False)
            pool.moves += [Copy("fork", in_vram[d], block, request_id) for d, block in pairs if d in in_vram]
            pool.release(sources)
        else:  # it takes the checkpoint itself
            pool.withdraw(sources)
            sequence.state = [in_vram[d] if d in in_vram else pool.allocate() for d in checkpoint]
        sequence.blocks = [in_vram[digest] if digest in in_vram else pool.allocate() for digest in prefix]
        for digest, block in zip(prefix + checkpoint, sequence.blocks + sequence.state, strict=False):
            if digest in in_host:
                pool.moves.append(Copy("restore", in_host[digest], block, request_id))
        for digest, block in zip(prefix, sequence.blocks, strict=True):
            pool.publish(block, digest)
        sequence.blocks += [pool.allocate() for _ in range(blocks, blocks_for(sequence.length))]
        sequence.boundary = blocks * BLOCK_TOKENS
        pool.host.release(slots)
        return sum(digest in in_host for digest in prefix)

    def shape(self, sequence: Sequence, chunk: Chunk) -> None:
        """Fit a chunk to its sequence's state, which is in doubt from now until `commit`."""
        assert sequence.boundary is not None
        if sequence.boundary < sequence.junction < sequence.mark and chunk.start <= sequence.junction:
            del chunk.tokens[sequence.junction + BLOCK_TOKENS - chunk.start :]
        # The last token may run again, and what follows it may be rejected.
        boundary = (chunk.end - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        chunk.boundary = max(boundary if sequence.output else min(boundary, sequence.mark), sequence.boundary)
        chunk.state, chunk.room = (
            sequence.state,
            min(chunk.room, chunk.boundary + REPLAY_BUFFER_TOKENS - chunk.end),
        )
        sequence.boundary = None

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """Call once the chunk's blocks have been published."""
        pool, sequence.boundary = self._pool, chunk.boundary
        # It had to compute again what was cached beyond its checkpoint. Holding the first copy keeps that.
        for index in range(chunk.start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            if (block := pool.find(sequence.hash_of(index))) not in (None, sequence.blocks[index]):
                pool.share([block])
                pool.release([sequence.blocks[index]])
                sequence.blocks[index] = block

    def checkpoint(self, sequence: Sequence, chunk: Chunk, spare_blocks: int) -> None:
        """Copy the state if the chunk has brought it to a place for that: within VRAM if there is room."""
        pool, boundary, request_id = self._pool, chunk.boundary, sequence.request.id
        is_due = boundary in (sequence.mark, sequence.junction) and chunk.start <= boundary
        if not is_due or boundary - sequence.supplied < MIN_CHECKPOINT_TOKENS:
            return
        named = zip(sequence.state, self._hashes(sequence, boundary // BLOCK_TOKENS), strict=True)
        missing = [(block, digest) for block, digest in named if pool.find(digest) is None]
        if len(missing) <= min(spare_blocks, pool.available):
            targets = [pool.allocate() for _ in missing]
            for (block, digest), target in zip(missing, targets, strict=True):
                pool.moves.append(Copy("fork", block, target, request_id))
                pool.publish(target, digest)
            pool.release(targets)
        elif len(missing) <= pool.host.available:
            slots = [pool.save(block, digest, "save", request_id) for block, digest in missing]
            pool.host.release([slot for slot in slots if slot is not None])

    def donate(self, sequence: Sequence) -> list[tuple[int, bytes]]:
        """Make a checkpoint of a state that is about to be released. Returns its blocks and hashes."""
        if not sequence.boundary:
            return []
        named = list(
            zip(sequence.state, self._hashes(sequence, sequence.boundary // BLOCK_TOKENS), strict=True)
        )
        for block, digest in named:
            self._pool.publish(block, digest)
        return named

    def _hashes(self, sequence: Sequence, blocks: int) -> list[bytes]:
        return list(state_hashes(sequence.hash_of(blocks - 1), self._blocks))
