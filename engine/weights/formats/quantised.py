"""Loads quantised weights: with the checkpoint's own codes if it has them, or else by rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.formats.base import max_slice_weights
from engine.core.formats.quantised import QuantScheme
from engine.core.spec import Part
from engine.core.tile import Tile
from engine.device.quantised import QuantCodes, Quantised, quantise
from engine.weights.formats.base import WeightMethod
from engine.weights.source import WeightSource, parts_of_rows


@dataclass(kw_only=True)
class QuantisedMethod(WeightMethod):
    format: QuantScheme

    def load_tile(self, tile: Tile, planes: Sequence[Tensor], source: WeightSource, scratch: Tensor) -> None:
        slice_rows = max(max_slice_weights(scratch.is_cpu) // tile.columns, 1)
        for start in range(0, tile.rows, slice_rows):
            out = planes[0][start : start + slice_rows]
            for part, part_rows, out_rows in parts_of_rows(self.weight, tile.first_row + start, len(out)):
                codes = read_codes(source, part, part_rows, self.format, scratch.device)
                out[out_rows].copy_(codes.to_bytes(self.format))
                if self.format.rows_per_order:
                    self._store_column_order(tile.first_row + start + out_rows.start, codes.column_order)

    def view(self, planes: tuple[Tensor, ...], first_row: int = 0) -> Quantised:
        return Quantised(
            data=planes[0],
            scheme=self.format,
            columns=self.weight.columns,
            column_orders=self.metadata[0] if self.format.rows_per_order else None,
            matrix_rows=self.weight.rows,
        )

    def _store_column_order(self, row: int, order: Tensor | None) -> None:
        """Synthetic weights have no order of their own."""
        out = self.metadata[0][row // self.format.rows_per_order]
        out.copy_(torch.arange(len(out)) if order is None else order)


def read_codes(
    source: WeightSource, part: Part, rows: range, scheme: QuantScheme, where: torch.device
) -> QuantCodes:
    codes = source.read_codes(part, rows, scheme, where)
    if codes is None:
        values = torch.empty(len(rows), part.shape[1], device=where)
        source.read(part, rows.start, out=values)
        codes = quantise(values, scheme)
    scales = codes.scales if codes.tensor_scales is None else codes.scales * codes.tensor_scales[:, :, None]
    if not scales.isfinite().all():
        raise ModelError(f"{part.name} holds values that are not finite, so it cannot be quantised.")
    return codes
