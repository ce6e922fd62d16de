"""FP8 e4m3 in plain bytes, because sm_86 has no such type.

A byte is a sign, four exponent bits and three mantissa bits. Placed below a float16's sign and top
exponent bit, those seven bits read as 1/256 of the value. That holds for subnormals too.
"""

import triton
import triton.language as tl


@triton.jit
def to_fp8(values):
    """Rounds to nearest, with ties to even. Values that are too large saturate."""
    halves = (tl.clamp(values, -448.0, 448.0) / 256).to(tl.float16)
    bits = halves.to(tl.uint16, bitcast=True).to(tl.int32)
    last_kept_bit = (bits >> 7) & 1
    magnitude = ((bits & 0x7FFF) + 0x3F + last_kept_bit) >> 7
    sign = (bits >> 8) & 0x80
    return (magnitude | sign).to(tl.uint8)


@triton.jit
def from_fp8(codes, DTYPE: tl.constexpr):
    bits = codes.to(tl.int32)
    half_bits = ((bits & 0x7F) << 7) | ((bits & 0x80) << 8)
    halves = half_bits.to(tl.uint16).to(tl.float16, bitcast=True)
    return (halves.to(tl.float32) * 256).to(DTYPE)
