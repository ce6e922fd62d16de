"""Block hashes that are the same in every process. Each covers all the tokens up to its block's end."""

import json
import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b

from engine.core.plan import BLOCK_TOKENS, Plan

_DIGEST_BYTES = 16


def root_hash(model: str, salt: str | None) -> bytes:
    """The parent of a sequence's first block."""
    return blake2b(json.dumps([model, salt]).encode(), digest_size=_DIGEST_BYTES, person=b"root").digest()


def kv_name(plan: Plan, revisions: Sequence[str]) -> str:
    """Engines with the same name can use each other's blocks. `revisions` covers a draft model too."""
    spec = plan.spec
    long_rope = plan.max_model_len > spec.exact_context
    facts = [revisions, spec.ropes, long_rope, spec.norm_epsilon, spec.layers, plan.dtype, plan.block_bytes]
    facts += [spec.quantisation, spec.mixture, spec.attention_scale]
    return f"{blake2b(repr(facts).encode(), digest_size=8).hexdigest()}-{plan.kv_dtype}"


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    return _chain(parent, _pack(tokens))


def prefix_hashes(root: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The hashes of the blocks that a cache could supply. The last token is always computed."""
    packed, stride, hashes = _pack(tokens), 4 * BLOCK_TOKENS, [root]
    for start in range(0, len(packed) - stride, stride):
        hashes.append(_chain(hashes[-1], packed[start : start + stride]))
    return hashes[1:]


def state_hashes(prefix: bytes, blocks: int) -> Iterator[bytes]:
    """For the blocks of the recurrent state that follows a prefix, given the hash of that."""
    number = int.from_bytes(prefix)
    return ((number + 1 + index).to_bytes(_DIGEST_BYTES + 1) for index in range(blocks))


def _pack(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def _chain(parent: bytes, packed: bytes) -> bytes:
    return blake2b(parent + packed, digest_size=_DIGEST_BYTES).digest()
