"""Gives the layers of each window table their own KV slots and block tables."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, PassPlan, blocks_for
from engine.core.step import Chunk
from engine.device.base import Device
from engine.device.batch import Batch
from engine.planning.windows import window_input_sizes


class WindowInputs:
    """One flat buffer: slots as [table, token], table starts as [table, chunk], and the block tables.

    Only the blocks that a sequence still has are uploaded. So a table starts before its first entry,
    among those of other tables, and attention reads nothing there.
    """

    def __init__(self, plan: PassPlan, device: Device, buffer: Tensor) -> None:
        num_tables = plan.windows.num_tables
        num_slots, num_starts = window_input_sizes(plan.windows, plan.max_pass_tokens, plan.num_logit_rows)
        self._layers = plan.windows.layers
        self._device = device
        self._device_buffer = buffer
        self._host_buffer = np.zeros(len(buffer), np.int32)
        self._block_tables_start = num_slots + num_starts
        splits = [num_slots, self._block_tables_start]
        self._on_device = buffer.tensor_split(splits)
        slots, table_starts, self._block_tables = np.split(self._host_buffer, splits)
        self._slots = slots.reshape(num_tables, -1)
        self._table_starts = table_starts.reshape(num_tables, -1)

    def batches_by_layer(self, batch: Batch) -> dict[int, Batch]:
        """Returns the batch as the layers of the window tables see it."""
        slots, table_starts, block_tables = self._on_device
        slots = slots.view(len(self._layers), -1)
        table_starts = table_starts.view(len(self._layers), -1)
        batches: dict[int, Batch] = {}
        for table, layers in enumerate(self._layers):
            table_batch = replace(
                batch,
                slots=slots[table, : len(batch.slots)],
                table_starts=table_starts[table, : len(batch.table_starts)],
                block_tables=block_tables,
            )
            batches |= dict.fromkeys(layers, table_batch)
        return batches

    def upload(self, chunks: Sequence[Chunk], main_slots: np.ndarray, sequence_lengths: np.ndarray) -> None:
        """The two arrays are the padded batch's, and show where its padding is."""
        table_starts, tables_end = self._write_tables(chunks)
        self._table_starts[:, np.flatnonzero(sequence_lengths)] = table_starts

        kv_positions: list[int] = []
        for chunk in chunks:
            kv_positions += range(chunk.kv_start, chunk.kv_start + len(chunk.tokens))
        indexes, offsets = np.divmod(np.array(kv_positions, np.int32), BLOCK_TOKENS)
        token_table_starts = table_starts.repeat([len(chunk.tokens) for chunk in chunks], axis=1)
        blocks = self._block_tables[token_table_starts + indexes]
        self._slots[:, : len(main_slots)] = -1
        self._slots[:, np.flatnonzero(main_slots >= 0)] = blocks * BLOCK_TOKENS + offsets

        end = self._block_tables_start + tables_end
        self._device.upload(self._host_buffer[:end], self._device_buffer[:end])

    def _write_tables(self, chunks: Sequence[Chunk]) -> tuple[np.ndarray, int]:
        """Returns where each table starts, as [table, chunk], and where the last one ends."""
        num_tables = len(self._layers)
        first_table_starts = []
        table_lengths = []
        end = 0
        # The chunks of draft tokens follow their sequence's decode, and share its tables.
        for tables, group in groupby(chunks, key=lambda chunk: chunk.window_tables):
            assert tables is not None
            kv_ends = [chunk.kv_start + len(chunk.tokens) for chunk in group]
            blocks = tables.between(tables.start, blocks_for(max(kv_ends)))
            # No table may start before the buffer does.
            start = max(end, tables.start)
            end = start + len(blocks)
            self._block_tables[start:end] = np.array(blocks, np.int32).reshape(-1, num_tables).T.ravel()
            first_table_starts += [start - tables.start] * len(kv_ends)
            table_lengths += [len(blocks) // num_tables] * len(kv_ends)

        offsets = np.outer(np.arange(num_tables), np.array(table_lengths, np.int32))
        return np.array(first_table_starts, np.int32) + offsets, end
