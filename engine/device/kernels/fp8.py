"""Float8 e4m3 in plain bytes, since sm_86 has no such type.

Layout: a byte is a sign, four exponent bits and three mantissa bits. Below a float16's sign and top exponent
bit, the same seven bits spell a 256th of the value, subnormals included.
"""

import triton
import triton.language as tl


@triton.jit
def to_fp8(values):
    """Rounds to the nearest, ties to even. What is too large saturates."""
    bits = (tl.clamp(values, -448.0, 448.0) / 256).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    magnitude = ((bits & 0x7FFF) + 0x3F + ((bits >> 7) & 1)) >> 7
    return (magnitude | ((bits >> 8) & 0x80)).to(tl.uint8)


@triton.jit
def from_fp8(codes, DTYPE: tl.constexpr):
    bits = codes.to(tl.int32)
    halves = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return (halves.to(tl.float32) * 256).to(DTYPE)
