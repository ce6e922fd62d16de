"""Names that callers still import from here. They are moving to `engine.core.formats.quantised`."""

from engine.core.formats.quantised import FP8_MAX as LARGEST_FP8
from engine.core.formats.quantised import GROUP_COLUMNS, Quantisation, QuantScheme, scheme_for

__all__ = ["GROUP_COLUMNS", "LARGEST_FP8", "QuantScheme", "Quantisation", "fuses_quantised", "scheme_for"]


def fuses_quantised(tokens: int, item_bytes: int) -> bool:
    return QuantScheme("int8", 128).has_fused_matmul(tokens, 128, item_bytes)
