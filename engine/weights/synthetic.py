"""Seeded Gaussian weights, for measuring speed without a download."""

from zlib import crc32

import torch
from torch import Tensor

from engine.core.quantisation import QuantScheme
from engine.core.spec import Part

_STANDARD_DEVIATION = 0.02
# Each run of rows has its own seed, so a value does not depend on how its tensor is tiled.
_RUN_ROWS = 1024


class SyntheticWeights:
    """The same on every run with one kind of device, which generates them."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        self.revision = f"synthetic on {device.type}"

    def check_unchanged(self) -> None:
        """They have no files that could change."""

    def quant_config(self, part: Part, rows: range, scheme: QuantScheme, where: torch.device) -> None:
        return None

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        mean = 1.0 - part.offset if part.name.endswith("norm.weight") else 0.0
        end_row = first_row + len(out)
        for start in range(first_row - first_row % _RUN_ROWS, end_row, _RUN_ROWS):
            # Drawn in bfloat16, like a published checkpoint, whatever type they are then used in.
            run = torch.empty(_RUN_ROWS, *part.shape[1:], dtype=torch.bfloat16, device=self._generator.device)
            self._generator.manual_seed(crc32(f"{part.name}:{start}".encode()))
            run.normal_(mean, _STANDARD_DEVIATION, generator=self._generator)
            low, high = max(start, first_row), min(start + _RUN_ROWS, end_row)
            out[low - first_row : high - first_row].copy_(run[low - start : high - start])
