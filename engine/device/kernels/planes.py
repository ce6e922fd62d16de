"""Products straight from bit planes, and unpacking for cuBLAS.

Layout: `engine.device.packed` has the planes, index and escapes. Here a word is two lanes, so each integer
operation serves four weights. `x` is [token, columns] and `out` [token, rows], each with its own row stride.

A program owns a few rows and walks along them a group at a time, so a matrix gives the same bits whole as
tile by tile. It multiplies by the codes, applies each row's scale to the sum, and then adds the escapes.
A draft need not give the same bits, so where its programs are too few to fill the card, they share each row.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.planes import BAND_ROWS, PLANE_WIDTHS, group_columns
from engine.device.packed import Packed

_BAND = tl.constexpr(BAND_ROWS)
_MAX_PARTS = 4
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _width(plane):
    return PLANE_WIDTHS[plane]


@triton.constexpr_function
def _bits_above(plane):
    return sum(PLANE_WIDTHS[:plane])


@triton.jit
def _load_strips(planes, row, group, groups, WORDS: tl.constexpr):
    """One group's words for these rows: strip i holds bit i, from the top, of the planes laid end to end."""
    run = row // _BAND * groups + group
    within = row % _BAND * WORDS + tl.arange(0, WORDS)[None, :]
    strips = ()
    for plane in tl.static_range(len(planes)):
        words = planes[plane].to(tl.pointer_type(tl.uint32))
        for strip in tl.static_range(_width(plane)):
            at = (run * _width(plane) + strip) * (_BAND * WORDS) + within
            strips += (tl.load(words + at),)  # type: ignore[assignment]
    return strips


@triton.jit
def _shift_left(words, BY: tl.constexpr):
    return words << BY if BY >= 0 else words >> -BY


@triton.jit
def _blend(chosen, others, MASK: tl.constexpr):
    """The mask's bits of one and the rest of the other. Left alone, the compiler takes two instructions."""
    mask = tl.full(chosen.shape, MASK, tl.uint32)
    if _INTERPRETED:
        result = chosen & mask | others & (mask ^ 0xFFFFFFFF)
    else:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [chosen, others, mask], tl.uint32, True, 1
        )
    return result


@triton.jit
def _field(strips, PAIR: tl.constexpr, WIDTH: tl.constexpr, ABOVE: tl.constexpr):
    return _shift_left(strips[ABOVE + PAIR * WIDTH // 8], PAIR * WIDTH % 8 - ABOVE % 8)


@triton.jit
def _byte(strips, PAIR: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr):
    """One byte of four codes, from the planes that make it up. Any bits below those are left over."""
    result = _field(strips, PAIR, _width(FIRST), _bits_above(FIRST))
    for plane in tl.static_range(FIRST + 1, END):
        field = _field(strips, PAIR, _width(plane), _bits_above(plane))
        result = _blend(field, result, (0xFF >> _bits_above(plane) % 8) * 0x01010101)
    return result


@triton.jit
def _decode(strips, SLOT: tl.constexpr, PLANES: tl.constexpr, DRAFT: tl.constexpr, DTYPE: tl.constexpr):
    """A slot's weights before their row's scale, as [row, lane] in a 16-bit type."""
    GAP: tl.constexpr = 4 if DTYPE == tl.bfloat16 else 1  # noqa: SIM300 (the exponent bits that codes lack)
    LAST_BIT: tl.constexpr = 0x10000 >> _bits_above(PLANES) + GAP
    FILL: tl.constexpr = LAST_BIT // 2 if DRAFT else 0
    top = _byte(strips, SLOT // 2, 0, min(PLANES, 4))
    pair = _blend(top << 8 * (1 - SLOT % 2), _shift_left(top, 8 * (1 - SLOT % 2) - GAP), 0x80008000)
    if PLANES > 4:
        pair = _blend(
            _byte(strips, SLOT // 2, 4, PLANES) >> 8 * (SLOT % 2) + GAP, pair, (0xFF >> GAP) * 0x10001
        )
    fill = tl.full(pair.shape, FILL * 0x10001, tl.uint32)
    pair = _blend(pair, fill, (0x8000 + (0x8000 >> GAP) - LAST_BIT) * 0x10001)
    halves = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16))
    values = tl.reshape(halves, [pair.shape[0], 2 * pair.shape[1]]).to(DTYPE, bitcast=True)
    if GAP == 4:
        values *= tl.full([], 2.0**112, DTYPE)  # the difference of the two types' exponent biases
    return values


@triton.jit
def _scale_of(entry):
    return ((entry & 0xFF) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _escape(escapes, at, present, STORED: tl.constexpr):
    entry = tl.load(escapes + at, mask=present, other=0)
    return entry & 0xFFFF, (entry >> 16).to(tl.int16).to(STORED, bitcast=True)


@triton.jit
def _sum_tokens(inputs, real, planes, row, span, groups, DRAFT: tl.constexpr, GROUP: tl.constexpr):
    LANES: tl.constexpr = GROUP // 16
    result = tl.zeros([row.shape[0], inputs.shape[1]], tl.float32)
    for group in range(span[0], span[1]):
        strips = _load_strips(planes, row, group, groups, LANES // 2)
        for slot in tl.static_range(16):
            column = group * GROUP + slot * LANES + tl.arange(0, LANES)[:, None]
            values = _decode(strips, slot, len(planes), DRAFT, inputs.dtype.element_ty)
            result = tl.dot(values, tl.load(inputs + column, mask=real, other=0.0), result)
    return result


@triton.jit
def _sum_one_token(inputs, planes, row, span, groups, DRAFT: tl.constexpr, GROUP: tl.constexpr):
    """A product is eight tokens wide, so eight slots of the one token take their places and share a load.

    Slot s adds to sum s % 8, of which only column s % 8 means anything.
    """
    LANES: tl.constexpr = GROUP // 16
    place = tl.arange(0, 8)[None, :]
    sums = (tl.zeros([row.shape[0], 8], tl.float32),) * 8
    for group in range(span[0], span[1]):
        strips = _load_strips(planes, row, group, groups, LANES // 2)
        for half in tl.static_range(2):
            slots = tl.load(
                inputs + group * GROUP + (8 * half + place) * LANES + tl.arange(0, LANES)[:, None]
            )
            added = ()
            for slot in tl.static_range(8):
                values = _decode(strips, 8 * half + slot, len(planes), DRAFT, inputs.dtype.element_ty)
                added += (tl.dot(values, slots, sums[slot]),)  # type: ignore[assignment]
            sums = added  # type: ignore[assignment]
    result = sums[0]
    for slot in tl.static_range(1, 8):
        result = tl.where(place == slot, sums[slot], result)
    return tl.sum(result, axis=1, keep_dims=True)


@triton.jit
def product(inputs, real, planes, index, escapes, row, span, groups, GROUP: tl.constexpr):
    """[row, token], where `inputs` is [1, token] and points to each that is `real`.

    `span` is the first and the end of the groups to sum. Only a draft's may leave any out.
    """
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    entry = tl.load(index + row)
    if inputs.shape[1] == 1:
        result = _sum_one_token(inputs, planes, row, span, groups, escapes is None, GROUP)
    else:
        result = _sum_tokens(inputs, real, planes, row, span, groups, escapes is None, GROUP)
    result *= _scale_of(entry)

    if escapes is not None:
        first = entry >> 8
        count = (tl.load(index + row + 1) >> 8) - first
        for done in range(0, tl.max(count), 4):
            for more in tl.static_range(4):  # unrolled, so that their loads overlap
                present = done + more < count
                place, value = _escape(escapes, first + done + more, present, DTYPE)
                factor = tl.load(inputs + place, mask=present & real, other=0.0)
                result += value.to(tl.float32) * factor.to(tl.float32)
    return result


@triton.jit(do_not_specialize=["tokens", "rows", "groups"])
def _multiply_planes(
    x,
    planes,
    index,
    escapes,
    bias,
    out,
    tokens,
    rows,
    groups,
    x_stride,
    out_stride,
    GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Blocks of tokens are axis 0, so that those which share weights run together and find them in cache.

    Axis 2 splits the columns. Each part writes its own `tokens` rows of `out`, and the first adds the bias.
    """
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    wanted = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row = wanted % rows
    part, parts = tl.program_id(2), tl.num_programs(2)
    span = groups * part // parts, groups * (part + 1) // parts
    result = product(x + token * x_stride, token < tokens, planes, index, escapes, row, span, groups, GROUP)
    if bias is not None:
        result += tl.where(part == 0, tl.load(bias + row).to(tl.float32), 0.0)
    at = out + (part * tokens + token) * out_stride + wanted
    tl.store(at, result, mask=(wanted < rows) & (token < tokens))


@triton.jit(do_not_specialize=["parts"])
def _add_parts(partial, out, parts, rows, out_stride, BLOCK: tl.constexpr, MAX_PARTS: tl.constexpr):
    """`partial` is contiguous [part, token, rows]."""
    token, tokens = tl.program_id(0), tl.num_programs(0)
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    result = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(MAX_PARTS):
        present = row < tl.where(part < parts, rows, 0)
        result += tl.load(partial + (part * tokens + token) * rows + row, mask=present, other=0.0)
    tl.store(out + token * out_stride + row, result, mask=row < rows)


@triton.jit
def _unpack_planes(planes, index, escapes, out, GROUP: tl.constexpr, STORED: tl.constexpr):
    """A program writes one group of one band. `out` is contiguous."""
    LANES: tl.constexpr = GROUP // 16
    group, groups = tl.program_id(0), tl.num_programs(0)
    row = tl.program_id(1) * _BAND + tl.arange(0, _BAND)[:, None]
    lines = out + row * groups * GROUP
    entry = tl.load(index + row)
    strips = _load_strips(planes, row, group, groups, LANES // 2)
    for slot in tl.static_range(16):
        values = _decode(strips, slot, len(planes), escapes is None, tl.float16).to(tl.float32)
        tl.store(
            lines + group * GROUP + slot * LANES + tl.arange(0, LANES)[None, :], values * _scale_of(entry)
        )

    if escapes is not None:
        first = entry >> 8
        count = (tl.load(index + row + 1) >> 8) - first
        tl.debug_barrier()  # another thread wrote the zero that an escape replaces
        for done in range(0, tl.max(count), 8):
            nth = done + tl.arange(0, 8)[None, :]
            place, value = _escape(escapes, first + nth, nth < count, STORED)
            tl.store(lines + place, value, mask=(nth < count) & (place // GROUP == group))


def _blocks(tokens: int, is_draft: bool) -> tuple[int, int, int]:
    """A program's tokens, rows and pipeline stages: the fastest on an H100 in 99 KiB of shared memory."""
    if tokens == 1:
        return 1, 16, 4 if is_draft else 3
    if tokens <= 8:
        return (8, 32, 4) if is_draft else (8, 16, 3)
    if tokens <= 16:
        return 16, 64 if is_draft else 32, 3
    return 32, 64, 2


def multiply(x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, multiprocessors: int) -> None:
    tokens, (rows, columns), is_draft = len(x), weight.shape, weight.escapes is None
    group = group_columns(columns)
    block_tokens, block_rows, stages = _blocks(tokens, is_draft)
    grid, parts = (-(-tokens // block_tokens), -(-rows // block_rows)), 1
    if is_draft and block_rows > BAND_ROWS:
        parts = max(min(2 * multiprocessors // prod(grid), columns // group, _MAX_PARTS), 1)
    into = out if parts == 1 else out.new_empty((parts * tokens, rows), dtype=torch.float32)
    _multiply_planes[(*grid, parts)](
        *(x, weight.planes, weight.index, weight.escapes, bias, into),
        *(tokens, rows, columns // group, x.stride(0), into.stride(0)),
        *(group, block_tokens, block_rows),
        num_warps=block_rows // BAND_ROWS,
        num_stages=stages,
    )
    if parts > 1:
        _add_parts[(tokens, -(-rows // 512))](into, out, parts, rows, out.stride(0), 512, _MAX_PARTS)


def unpack(weight: Packed, out: Tensor) -> None:
    rows, columns = out.shape
    group = group_columns(columns)
    stored = tl.bfloat16 if weight.stored == torch.bfloat16 else tl.float16
    _unpack_planes[(columns // group, rows // BAND_ROWS)](
        weight.planes, weight.index, weight.escapes, out, group, stored, num_warps=2
    )
