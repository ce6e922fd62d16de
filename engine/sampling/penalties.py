"""Describes to the device how single logits change before sampling: penalties, `logit_bias` and `min_tokens`.

All the rows of a sequence share one table of tokens. The device counts each row's own draft tokens.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import Penalties


def upload_penalties(device: Device, chunks: Sequence[Chunk]) -> Penalties | None:
    """Chunk i has row i of the logits. Returns None if no logit changes."""
    rows = [row for row, chunk in enumerate(chunks) if _has_penalties(chunk) and chunk.needs_sampling]
    if not rows:
        return None

    tables = []
    row_fields = []
    strengths = []
    num_entries = 0
    for _, group in groupby(rows, key=lambda row: chunks[row].request.id):
        sequence_rows = list(group)
        first = chunks[sequence_rows[0]]
        params = first.request.sampling
        drafted = set[int]().union(*(chunks[row].draft_tokens for row in sequence_rows))
        table = first.penalty_table.entries(first.request, first.output, drafted)
        row_fields += [(row, num_entries, len(table), _bans_stop_ids(chunks[row])) for row in sequence_rows]
        strengths += [
            (params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty)
        ] * len(sequence_rows)
        tables.append(table)
        num_entries += len(table)
    if not num_entries:
        return None

    max_depth = max(len(chunks[row].draft_tokens) for row in rows)
    draft_tokens = np.full((len(rows), max(max_depth, 1)), -1, np.int32)
    for tokens, row in zip(draft_tokens, rows, strict=True):
        tokens[: len(chunks[row].draft_tokens)] = chunks[row].draft_tokens
    return Penalties(
        entries=device.upload(np.concatenate(tables)),
        rows=device.upload(np.array(row_fields, np.int32)),
        strengths=device.upload(np.array(strengths, np.float32)),
        draft_tokens=device.upload(draft_tokens),
        max_entries=max(map(len, tables)),
    )


def _has_penalties(chunk: Chunk) -> bool:
    params = chunk.request.sampling
    if params.presence_penalty or params.frequency_penalty or params.logit_bias:
        return True
    return params.repetition_penalty not in (None, 1) or _bans_stop_ids(chunk)


def _bans_stop_ids(chunk: Chunk) -> bool:
    return len(chunk.output) + len(chunk.draft_tokens) < chunk.request.sampling.min_tokens
