"""The interface to the tensors of one stored format, and what its readers share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from engine.core.quant_config import StoredFormat
from engine.core.spec import Part
from engine.device.quantised import QuantCodes
from engine.weights.tensors import TensorReader

FLOAT_TYPES = ("F16", "BF16", "F32")


class CodeReader(ABC):
    def __init__(self, tensors: TensorReader, stored_format: StoredFormat) -> None:
        self._tensors = tensors
        self.format = stored_format

    @abstractmethod
    def holds(self, part: Part) -> bool:
        """Returns whether the checkpoint has the tensor that would hold the matrix's codes."""

    @abstractmethod
    def check(self, part: Part) -> list[str]:
        """Returns the names of the part's tensors. Raises ModelError if they do not match the format."""

    @abstractmethod
    def read(self, part: Part, rows: range, group: int, where: torch.device) -> QuantCodes:
        """Returns the rows with a scale for every `group` columns, which divides the checkpoint's group."""

    def column_order(self, part: Part) -> Tensor | None:
        """Returns the columns sorted by their groups, if those are scattered."""
        return None

    def _has(self, name: str, dtype: str) -> bool:
        return name in self._tensors.stored and self._tensors.stored[name].dtype == dtype

    def _count_groups(self, part: Part) -> int:
        columns = part.shape[1]
        return -(-columns // (self.format.group or columns))

    def _check_scales(self, part: Part, name: str, dtypes: tuple[str, ...]) -> None:
        """Checks scales that have a row for each block of rows, or that are one for the whole tensor."""
        blocks = -(-part.shape[0] // self.format.block_rows)
        groups = self._count_groups(part)
        # ModelOpt keeps the axes that it reduced, or drops those of length one.
        shapes: list[tuple[int, ...]] = [(blocks, groups), (blocks, 1, groups, 1)]
        if not self.format.group:
            shapes += [(), (1,), (1, 1), (blocks,)]
        self._tensors.check(name, dtypes, *shapes)

    def _read_scales(self, part: Part, name: str, rows: range, where: torch.device) -> Tensor:
        """Returns such scales as [row, the checkpoint's group], in their stored type."""
        shape = self._tensors.stored[name].shape
        if shape in ((), (1,), (1, 1)):
            return self._tensors.whole(name).to(where).view(1, 1).expand(len(rows), 1)
        block_rows = self.format.block_rows
        blocks = range(rows.start // block_rows, (rows.stop - 1) // block_rows + 1)
        scales = self._tensors.rows(name, blocks).to(where).reshape(len(blocks), -1)
        first = rows.start % block_rows
        return scales[:, None].expand(-1, block_rows, -1).flatten(0, 1)[first : first + len(rows)]

    def _for_each_group(self, values: Tensor, part: Part, group: int) -> Tensor:
        """Turns [row, the checkpoint's group] into [row, run of `group` columns, 1]."""
        columns = part.shape[1]
        groups = torch.arange(0, columns, group, device=values.device) // (self.format.group or columns)
        return values[:, groups, None]
