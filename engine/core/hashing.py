"""Block hashes that are the same in every process. Each covers all the tokens up to its block's end."""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b

from engine.core.plan import BLOCK_TOKENS, Plan
from engine.core.spec import ModelSpec

_DIGEST_BYTES = 16


def root_hash(model: str, salt: str | None) -> bytes:
    """The parent of a sequence's first block."""
    return blake2b(json.dumps([model, salt]).encode(), digest_size=_DIGEST_BYTES, person=b"root").digest()


def model_digest(spec: ModelSpec, revision: str) -> str:
    """Identifies a model by its weights and its config's arithmetic, however and wherever it is run."""
    # The name, the type and the weights' forms vary with the settings, so they are left out.
    arithmetic = replace(spec, name="", dtype=None, matrices=(), vectors=(), experts=(), surveyed_bits={})
    norm_offsets = [vector.parts[0].offset for vector in spec.vectors]
    facts = [revision, arithmetic, norm_offsets, spec.tied]
    return blake2b(repr(facts).encode(), digest_size=_DIGEST_BYTES).hexdigest()


def kv_fingerprint(plan: Plan, model_digests: Sequence[str]) -> str:
    """Engines with the same name can use each other's blocks. `model_digests` covers a draft model too."""
    long_rope = plan.max_model_len > plan.spec.exact_context
    facts = [model_digests, long_rope, plan.dtype, plan.block_bytes, plan.spec.quantisation]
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
