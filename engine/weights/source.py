"""What weights are read from: a checkpoint, or synthetic ones."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.core.quantisation import QuantScheme
from engine.core.spec import Part, Weight
from engine.device.quantised import Codes

Progress = Callable[..., Any]
"""Makes a progress bar: `tqdm`, or anything called like it."""


class WeightSource(Protocol):
    @property
    def revision(self) -> str:
        """Differs if any byte of the weights does."""

    def check_unchanged(self) -> None:
        """Raises ModelError unless all that has been read so far is of that revision."""

    def quant_config(self, part: Part, rows: range, scheme: QuantScheme, where: torch.device) -> Codes | None:
        """The rows as their makers quantised them, if they did."""

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        """Fill `out`, on any device and in any float type, with the part's rows from `first_row` on."""


def pieces(weight: Weight, first_row: int, count: int) -> Iterator[tuple[Part, range, slice]]:
    """Each part that has some of these rows of the weight: its own numbers for them, and their places."""
    start = -first_row
    for part in weight.parts:
        rows = part.rows[max(-start, 0) : count - start]
        if rows:
            yield part, rows, slice(max(start, 0), max(start, 0) + len(rows))
        if (start := start + len(part.rows)) >= count:
            return


def read_rows(source: WeightSource, weight: Weight, first_row: int, out: Tensor) -> None:
    """Fill `out` with rows of the weight, which may come from several parts."""
    for part, rows, place in pieces(weight, first_row, len(out)):
        source.read(part, rows.start, out[place])
        if part.offset:
            out[place] += part.offset
