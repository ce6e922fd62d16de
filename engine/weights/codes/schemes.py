"""Chooses how a weight is held, given how the checkpoint stores its parts. This module needs no torch."""

from collections.abc import Iterable
from dataclasses import replace

from engine.core.formats.quantised import QuantScheme, scheme_for
from engine.core.quant_config import StoredFormat
from engine.core.spec import HEAD, ModelSpec, Part, Weight


def parts_by_matrix(spec: ModelSpec, weight: Weight) -> list[tuple[Part, ...]]:
    """Returns the parts of each expert in a stack of experts, or else all of the weight's parts as one."""
    if spec.moe is None or ".experts." not in weight.name:
        return [weight.parts]
    count = len(weight.parts) // spec.moe.experts
    return [weight.parts[start : start + count] for start in range(0, len(weight.parts), count)]


def stored_scheme(
    spec: ModelSpec, weight: Weight, formats: Iterable[StoredFormat | None]
) -> QuantScheme | None:
    """Returns the one scheme that holds all these formats, or None if the weight must be dequantised."""
    # Of the sensitive matrices, only a head of its own is large enough for its format to matter.
    if weight.sensitive and (weight.name != HEAD or spec.tied):
        return None
    schemes = set()
    for stored in set(formats):
        scheme = scheme_for(stored.kind, stored.group, weight.columns) if stored else None
        if stored and scheme and stored.has_scattered_groups:
            scheme = replace(scheme, rows_per_order=weight.rows // len(parts_by_matrix(spec, weight)))
        schemes.add(scheme)
    return schemes.pop() if len(schemes) == 1 else None
