"""What the kernels of the quantised formats share. `engine.device.quantised` has the layout.

Conversions from integers to floats are slow, and few GPUs convert small floats at all. So these kernels
place a code's bits into a wider float's. A small float then reads as its value times a power of two.
"""

import triton
import triton.language as tl

from engine.core.formats import quantised as quant_format
from engine.core.formats.quantised import QuantScheme
from engine.device import quantised

CHUNK_WORDS = tl.constexpr(quant_format.CHUNK_BYTES // 4)
ZERO_POINT_MASK = tl.constexpr(quantised.ZERO_POINT_MASK)
# The bits of the float32 2**23. With a small integer n in its mantissa, it is 2**23 + n.
_TWO_TO_THE_23 = tl.constexpr(0x4B000000)
# An e8m0 of 0 is 2**-127, which is this subnormal float32.
_SMALLEST_E8M0 = tl.constexpr(0x00400000)


def format_arguments(scheme: QuantScheme) -> dict[str, int | str]:
    """Returns the compile-time arguments that describe the format to a kernel."""
    return {"KIND": scheme.kind, "GROUP_SIZE": scheme.group}


@triton.constexpr_function
def code_bits(kind):
    return quant_format.CODE_BITS[kind]


@triton.constexpr_function
def is_integer(kind):
    return kind in ("int4", "int8")


@triton.constexpr_function
def has_byte_scales(kind):
    return kind in quant_format.BLOCK_SCALED_GROUPS


@triton.constexpr_function
def float_unit(bits, exponent_bits=8):
    """Returns what an e2m1 or e4m3 of 1 reads as, in a float with this many exponent bits."""
    return 2.0 ** (2 ** (bits // 2 - 1) - 2 ** (exponent_bits - 1))


@triton.jit
def place_float(words, FIRST_BIT: tl.constexpr, BITS: tl.constexpr):
    """Reads a field of each int32 as an e2m1 or e4m3. Returns its value times `float_unit`, as float32."""
    EXPONENT_BITS: tl.constexpr = BITS // 2
    GAP: tl.constexpr = 8 - EXPONENT_BITS
    MAGNITUDE_MASK: tl.constexpr = (2 ** (BITS - 1) - 1) * 2 ** (32 - BITS - GAP)
    # The second shift copies the sign across the gap.
    shifted = (words << (32 - BITS - FIRST_BIT)) >> GAP
    return (shifted & (MAGNITUDE_MASK - 2**31)).to(tl.float32, bitcast=True)


@triton.jit
def small_integer_to_float(integers):
    return (integers | _TWO_TO_THE_23).to(tl.float32, bitcast=True) - 2.0**23


@triton.jit
def load_scale_bits(row_ptrs, groups, NUM_COLUMNS: tl.constexpr, KIND: tl.constexpr):
    """Returns each group's word or byte, as int32. `row_ptrs` point to int32."""
    START: tl.constexpr = NUM_COLUMNS * code_bits(KIND) // 8 + (4 if KIND == "nvfp4" else 0)
    if has_byte_scales(KIND):
        bits = tl.load(row_ptrs.to(tl.pointer_type(tl.uint8)) + START + groups).to(tl.int32)
    else:
        bits = tl.load(row_ptrs + START // 4 + groups)
    return bits


@triton.jit
def scales_of(scale_bits, KIND: tl.constexpr):
    if is_integer(KIND):
        scales = (scale_bits & ~ZERO_POINT_MASK).to(tl.float32, bitcast=True)
    elif KIND == "fp8":
        scales = scale_bits.to(tl.float32, bitcast=True)
    elif KIND == "nvfp4":
        scales = place_float(scale_bits, 0, 8) * (1 / float_unit(8))
    else:
        scales = tl.maximum(scale_bits << 23, _SMALLEST_E8M0).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def times_tensor_scales(values, row_ptrs, NUM_COLUMNS: tl.constexpr, KIND: tl.constexpr):
    if KIND == "nvfp4":
        values *= tl.load(row_ptrs + NUM_COLUMNS // 8).to(tl.float32, bitcast=True)
    return values
