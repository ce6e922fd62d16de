"""The interface through which the planner and the loader learn about a weight format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from engine.core.sizes import KiB, MiB

if TYPE_CHECKING:
    from engine.core.buffers import Buffer

_CPU_SLICE_WEIGHTS = 256 * KiB
_GPU_SLICE_WEIGHTS = 2 * MiB


class WeightFormat(ABC):
    """How one matrix is held in memory. Each subclass is a frozen dataclass.

    A format divides every weight among one or more planes, most significant first. A plane
    is a 2-D array with a row for each row of the matrix, and it is either resident or
    streamed. A format may also have metadata for the whole matrix, which is always resident.
    """

    is_raw: ClassVar[bool] = False
    """Whether the only plane holds the weights in the compute type, as cuBLAS reads them."""
    is_lossy: ClassVar[bool] = False
    """Whether the weights are quantised, either at load or by the checkpoint's makers."""

    @property
    def is_packed(self) -> bool:
        """Whether the format compresses the weights without loss."""
        return not self.is_raw and not self.is_lossy

    @property
    @abstractmethod
    def plane_bits(self) -> tuple[int, ...]:
        """How many bits of a weight each plane holds, not counting scales."""

    @property
    def num_planes(self) -> int:
        return len(self.plane_bits)

    @property
    def bits(self) -> int:
        """How many bits of a weight all planes hold together, not counting scales."""
        return sum(self.plane_bits)

    @abstractmethod
    def plane_row_bytes(self, columns: int) -> tuple[int, ...]:
        """Returns the size of one row in each plane, with any scales and padding."""

    @abstractmethod
    def plane_dtype(self, compute_dtype: str) -> str:
        """Returns the name of the planes' element type."""

    def metadata_buffers(self, rows: int, columns: int) -> tuple[Buffer, ...]:
        """Returns the resident tensors that a matrix of this shape needs beside its planes."""
        return ()

    def scale_bytes(self, rows: int, columns: int) -> int:
        """Returns how much metadata every matmul reads beside the planes, if that is worth counting."""
        return 0

    def has_fused_matmul(self, num_tokens: int, columns: int, item_bytes: int) -> bool:
        """Returns whether a Triton kernel multiplies this input straight from the planes.

        If none does, the weights are unpacked to the compute type and multiplied as raw ones.
        `item_bytes` is the size of the compute type.
        """
        return False

    def unpack_clocks(self, rows: int, columns: int, num_tokens: int) -> float:
        """Returns the multiprocessor clocks that the fused matmul spends on unpacking weights."""
        return 0

    def rebuild_clocks(self, rows: int, columns: int) -> float:
        """Returns the multiprocessor clocks that a kernel spends on writing the weights out for cuBLAS."""
        return 0

    def can_hold_experts(self, rows: int, columns: int, item_bytes: int) -> bool:
        """Returns whether the grouped matmul kernel can read an expert's matrix of this shape."""
        return True

    @property
    def min_draft_bits(self) -> int:
        """How many bits of each weight must be resident for a draft pass to read the matrix."""
        return self.bits

    @property
    def max_draft_bits(self) -> int:
        """How many bits of each weight a draft pass reads at most."""
        return self.bits

    def draft_format(self, num_resident_planes: int) -> WeightFormat | None:
        """Returns the format of the top planes that a draft pass reads, or None if too few are resident."""
        if num_resident_planes < self.num_planes:
            return None
        return self

    @property
    def draft_miss_rate(self) -> float:
        """How often a draft pass that reads all matrices in this format differs from the model."""
        return 0


def max_slice_weights(on_cpu: bool) -> int:
    """Returns how many weights torch ops convert at a time, which bounds their temporaries."""
    return _CPU_SLICE_WEIGHTS if on_cpu else _GPU_SLICE_WEIGHTS
