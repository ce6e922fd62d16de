"""Finds the reader of each quantised matrix. The tensors decide which matrices those are."""

import torch

from engine.core.formats.quantised import QuantScheme
from engine.core.quant_config import Packing, QuantConfig
from engine.core.spec import ModelSpec, Part, Weight
from engine.weights.codes.base import CodeReader
from engine.weights.codes.floats import FloatReader
from engine.weights.codes.integers import AwqGptqReader, IntQuantizedReader, PackQuantizedReader
from engine.weights.codes.schemes import parts_by_matrix, stored_scheme
from engine.weights.tensors import TensorReader

_READERS: dict[Packing, type[CodeReader]] = {
    "floats": FloatReader,
    "awq": AwqGptqReader,
    "gptq": AwqGptqReader,
    "pack-quantized": PackQuantizedReader,
    "int-quantized": IntQuantizedReader,
}


class CodeReaders:
    def __init__(self, tensors: TensorReader, config: QuantConfig | None) -> None:
        self._config = config
        formats = config.formats if config else []
        self._readers = [_READERS[each.packing](tensors, each) for each in formats]

    def of(self, part: Part) -> CodeReader | None:
        """Returns None if the part is not quantised."""
        if self._config is None or len(part.shape) != 2:
            return None
        readers = [reader for reader in self._readers if reader.holds(part)]
        if len(readers) > 1:
            configured = self._config.format_of(part.name)
            readers.sort(key=lambda reader: reader.format != configured)
        return readers[0] if readers else None

    def scheme_of(self, spec: ModelSpec, weight: Weight) -> QuantScheme | None:
        matrices = parts_by_matrix(spec, weight)
        formats = [reader.format if reader else None for reader in map(self.of, weight.parts)]
        scheme = stored_scheme(spec, weight, formats)
        if scheme and scheme.rows_per_order and not all(map(self._have_one_order, matrices)):
            return None
        return scheme

    def _have_one_order(self, parts: tuple[Part, ...]) -> bool:
        """Parts that have the same input nearly always do, since the order comes from that input."""
        orders = [reader.column_order(part) for part in parts if (reader := self.of(part))]
        first, *others = (order for order in orders if order is not None)
        return all(torch.equal(first, other) for other in others)
