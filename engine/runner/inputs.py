"""Turns a step's chunks into the integer tensors that the ops read."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, RUN_FIELDS, PassPlan, PassShape, input_sizes
from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import Batch


class StepInputs:
    """One flat buffer, laid out alike on the host and the device, so that a step needs one upload.

    It holds three arrays with an entry for each token, four with one for each chunk, any runs, then the
    block tables.
    """

    def __init__(self, plan: PassPlan, device: Device, buffer: Tensor) -> None:
        self._device = device
        self._buffer = buffer
        self._host = np.zeros(len(buffer), np.int32)
        sizes = input_sizes(plan.max_pass_tokens, plan.num_logit_rows, 0, plan.num_state_blocks)
        starts = list(accumulate(sizes[:-1]))
        self._fields = buffer.tensor_split(starts)
        self._host_fields = np.split(self._host, starts)
        self._tables_offset = starts[-1]
        self._recurs = plan.state is not None

    def batch(self, shape: PassShape, longest: int) -> Batch:
        """A view of whatever was, or will be, uploaded."""
        tokens, chunks, decodes = shape.num_tokens, shape.num_decodes + shape.num_prefills, shape.num_decodes
        token_ids, positions, slots, last_rows, counts, lengths, table_starts, runs, block_tables = (
            self._fields
        )
        return Batch(
            *(token_ids[:tokens], positions[:tokens], slots[:tokens]),
            *(last_rows[:chunks], counts[:chunks], lengths[:chunks], table_starts[:chunks]),
            *(block_tables, decodes, longest),
            runs=runs.view(-1, RUN_FIELDS)[:chunks] if self._recurs else None,
        )

    def upload(self, chunks: Sequence[Chunk], shape: PassShape) -> None:
        """Padding touches no KV. After the decodes it is chunks of one token; after the prefills, empty."""
        tokens, positions, slots, last_rows, counts, lengths, table_starts, runs, block_tables = (
            self._host_fields
        )
        decodes, rows, places = (
            shape.num_decodes,
            slice(shape.num_tokens),
            slice(shape.num_decodes + shape.num_prefills),
        )
        tokens[rows], positions[rows], slots[rows] = 0, 0, -1
        last_rows[places], counts[places], lengths[places] = 0, 0, 0
        last_rows[:decodes], counts[:decodes] = np.arange(decodes), 1
        index = row = table_start = table_end = 0
        blocks: list[int] = []
        fields: list[int] = []
        for chunk in chunks:
            count, end = len(chunk.tokens), chunk.end
            if count > 1 and index < decodes:
                index = row = decodes
            if chunk.blocks is not blocks:  # drafted tokens share their sequence's table
                blocks, table_start = chunk.blocks, table_end
                table_end += len(blocks)
                block_tables[table_start:table_end] = blocks
                if self._recurs:
                    fields += row, count, chunk.start, chunk.boundary, table_end
                    block_tables[table_end : table_end + len(chunk.state)] = chunk.state
                    table_end += len(chunk.state)
            elif self._recurs:
                fields[1 - RUN_FIELDS] += 1
            # Scalars are several times cheaper than arrays of one, and most chunks are decodes.
            if count == 1:
                tokens[row], positions[row] = chunk.tokens[0], chunk.start
                slots[row] = blocks[chunk.start // BLOCK_TOKENS] * BLOCK_TOKENS + chunk.start % BLOCK_TOKENS
            else:
                rows, span = slice(row, row + count), np.arange(chunk.start, end)
                tokens[rows], positions[rows] = chunk.tokens, span
                slots[rows] = (
                    block_tables[table_start + span // BLOCK_TOKENS] * BLOCK_TOKENS + span % BLOCK_TOKENS
                )
            row += count
            last_rows[index], counts[index] = row - 1, count
            lengths[index], table_starts[index] = end, table_start
            index += 1
        if self._recurs:
            runs[:], runs[: len(fields)] = 0, fields
        used = self._tables_offset + table_end
        self._device.upload(self._host[:used], self._buffer[:used])
