"""Finds the method for a weight format."""

from engine.core.formats.base import WeightFormat
from engine.core.formats.cells import CellFormat
from engine.core.formats.packed import PackedFormat
from engine.core.formats.quantised import QuantScheme
from engine.core.formats.raw import RawFormat
from engine.core.plan import PassPlan
from engine.core.spec import Weight
from engine.device.reference import Ops
from engine.weights.arena import DeviceArena
from engine.weights.formats.base import WeightMethod
from engine.weights.formats.cells import CellMethod
from engine.weights.formats.packed import PackedMethod
from engine.weights.formats.quantised import QuantisedMethod
from engine.weights.formats.raw import RawMethod

METHODS: dict[type[WeightFormat], type[WeightMethod]] = {
    RawFormat: RawMethod,
    PackedFormat: PackedMethod,
    CellFormat: CellMethod,
    QuantScheme: QuantisedMethod,
}


def create_method(
    weight: Weight, weight_format: WeightFormat, arena: DeviceArena, plan: PassPlan, ops: Ops
) -> WeightMethod:
    """Takes the memory for the matrix's metadata from the arena."""
    buffers = weight_format.metadata_buffers(weight.rows, weight.columns)
    return METHODS[type(weight_format)](
        weight=weight,
        format=weight_format,
        metadata=tuple(arena.take(buffer) for buffer in buffers),
        plan=plan,
        ops=ops,
    )
