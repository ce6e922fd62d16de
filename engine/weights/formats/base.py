"""The interface through which the loader and the weight store use any weight format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.core.formats.base import WeightFormat
from engine.core.formats.packed import escape_dtype
from engine.core.plan import PassPlan, Plan
from engine.core.spec import Weight
from engine.core.tile import Tile
from engine.device.encoded import EncodedWeight
from engine.device.reference import Ops
from engine.weights.source import WeightSource


def value_dtype_of(plan: Plan | PassPlan) -> torch.dtype:
    """Returns the narrowest float type that holds the weights as they are used."""
    dtype: torch.dtype = getattr(torch, escape_dtype(plan.spec, plan.dtype) or plan.dtype)
    return dtype


@dataclass(kw_only=True)
class WeightMethod(ABC):
    """One matrix in one format. It does not own the planes, which may be resident or streamed."""

    weight: Weight
    format: WeightFormat
    metadata: tuple[Tensor, ...]
    """The tensors for `format.metadata_buffers`, in VRAM."""
    plan: PassPlan
    ops: Ops

    @abstractmethod
    def load_tile(self, tile: Tile, planes: Sequence[Tensor], source: WeightSource, scratch: Tensor) -> None:
        """Fills the tile's planes, and its part of the metadata. Tiles are loaded in order.

        `scratch` is on the device, and holds `tile.matmul_weights` values of the compute type.
        """

    @abstractmethod
    def view(self, planes: tuple[Tensor, ...], first_row: int = 0) -> Tensor | EncodedWeight:
        """Returns what the ops multiply by, given planes that start at this row of the matrix."""

    def for_draft(self, draft_format: WeightFormat) -> Self:
        """Returns the method whose `view` takes only the top planes, as a draft pass reads them."""
        return self
