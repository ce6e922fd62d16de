"""Describes experts' matrices to the compiled code, and compiles the products of their formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.core.formats.packed import group_columns
from engine.device.cpu_experts.products.base import BATCH_INPUTS, MATRIX
from engine.device.cpu_experts.products.packed import packed_product
from engine.device.cpu_experts.products.quantised import input_order, quantised_product
from engine.device.cpu_experts.products.raw import raw_product
from engine.device.encoded import EncodedWeight
from engine.device.packed import Packed
from engine.device.quantised import Quantised


@dataclass(frozen=True, slots=True)
class CpuMatrix:
    """One matrix of all of a layer's experts."""

    record: np.void
    """It has the type `MATRIX`."""
    tensors: list[Tensor]
    """These keep the memory alive that the record points to."""


def describe_matrix(weight: Tensor | EncodedWeight, bias: Tensor | None) -> CpuMatrix:
    """The weight's planes are in host memory, with a first axis over the experts. The rest is copied."""
    record = np.zeros(1, MATRIX)[0]
    num_rows, num_columns = weight.shape[-2:]
    order = torch.arange(num_columns, dtype=torch.int32)
    tables = {} if bias is None else {"bias": bias.cpu().float()}

    planes: Sequence[Tensor]
    if isinstance(weight, Packed):
        assert weight.escapes is not None
        planes = weight.planes
        tables |= {"row_index": weight.row_index.cpu(), "escapes": weight.escapes.cpu()}
        products = _compile(
            packed_product, weight.format.bits, group_columns(num_columns), weight.escape_dtype
        )
    elif isinstance(weight, Quantised):
        planes = [weight.data]
        order = torch.from_numpy(input_order(weight.scheme, num_columns))
        if weight.column_orders is not None:
            order = weight.column_orders.cpu()[:, order].masked_fill(order < 0, -1).contiguous()
            record["input_order_stride"] = order[0].nbytes
        products = _compile(quantised_product, weight.scheme)
    else:
        assert isinstance(weight, Tensor), "this format's `can_hold_experts` should be False"
        planes = [weight]
        products = _compile(raw_product, weight.dtype)

    tables["input_order"] = order
    for name, table in tables.items():
        record[name] = table.data_ptr()
    for index, plane in enumerate(planes):
        record["planes"][index] = plane.data_ptr()
        record["plane_strides"][index] = plane.stride(0) * plane.element_size()
        record["row_bytes"][index] = plane[0, 0].nbytes
    record["num_rows"] = num_rows
    record["num_columns"] = num_columns
    record["num_positions"] = order.shape[-1]
    record["single_product"], record["batch_product"] = (product.address for product in products)
    return CpuMatrix(record, [*planes, *tables.values()])


@cache
def _compile(make_product: Any, *weight_format: object) -> tuple[Any, Any]:
    return make_product(*weight_format, 1), make_product(*weight_format, BATCH_INPUTS)
