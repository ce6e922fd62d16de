"""The gated delta rule with its convolution, a block of 16 positions at a time.

Layout: `engine.core.state` has a state, which is found through a table of its blocks. `floats` and `tape` are
the pool's bytes, as float32 and in the type of the inputs. `inputs` has rows like the tape's, with its own
stride, and `out` is contiguous [token, value heads * size]. `runs` is described in `Batch`.

A program carries some columns of one head's matrix from the state's boundary to the run's end. Within a
block, the updates depend on each other through a triangular system, which it solves with matrix products.
Blocks start at multiples of 16 whatever the chunk, so prefills, decodes and drafts are computed alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.core.plan import BLOCK_TOKENS, RUN_FIELDS
from engine.device.batch import Batch
from engine.device.delta import LENGTH_EPSILON, DeltaLayer

_SPAN, _RUN_FIELDS, _EPSILON = map(tl.constexpr, (BLOCK_TOKENS, RUN_FIELDS, LENGTH_EPSILON))


@triton.jit
def _place(table, offset, PAGES: tl.constexpr):
    """Where a state's value lies in the pool. PAGES is how many of its type a page and a block hold."""
    return tl.load(table + offset // PAGES[0]).to(tl.int64) * PAGES[1] + offset % PAGES[0]


@triton.jit
def _lines(run, position, column, TAPE: tl.constexpr):
    """For each position, a pointer to this column of its inputs: in the run, or before it on the tape."""
    inputs, stride, start, _, tape, table, tape_offset = run
    offset = tape_offset + tl.maximum(position, 0) % TAPE[2] * TAPE[3] + column
    taped = tape + _place(table, offset, TAPE)
    return tl.where(position >= start, inputs + (position - start) * stride + column, taped)


@triton.jit
def _convolved(run, position, taps, column, WIDTH: tl.constexpr, TAPS: tl.constexpr, TAPE: tl.constexpr):
    within = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros([_SPAN, WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        seen = position - (TAPS - 1 - tap)
        lines = tl.multiple_of(_lines(run, seen, column, TAPE), 16)[:, None]
        x = tl.load(lines + within, mask=((seen >= 0) & (position < run[3]))[:, None], other=0.0)
        total += x.to(tl.float32) * tl.load(taps + (column + within) * TAPS + tap)
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + _EPSILON)


@triton.jit
def _inverse(below, PRECISION: tl.constexpr):
    """Of the identity plus a strictly lower matrix, by doubling the size of its diagonal's blocks."""
    row, column = tl.arange(0, _SPAN)[:, None], tl.arange(0, _SPAN)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -below, 0.0))
    for level in tl.static_range(1, 4):
        corner = tl.where((row ^ column) >> level == 1, below, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit(do_not_specialize=["offset", "tape_offset"])
def _recall(
    inputs,
    floats,
    tape,
    taps,
    decay,
    runs,
    block_tables,
    out,
    stride,
    offset,
    tape_offset,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    TAPE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    fields = runs + tl.program_id(2) * _RUN_FIELDS
    row, count, start, boundary = (
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
    )
    if count == 0:
        return
    table, end = block_tables + tl.load(fields + 4), start + count
    run = (inputs + row * stride, stride, start, end, tape, table, tape_offset)
    head, first_value = tl.program_id(1), tl.program_id(0) * BLOCK
    query_at, value_at = head // (HEADS // KEY_HEADS) * KEY, head * VALUE + first_value
    rate_at = 2 * KEY_HEADS * KEY + HEADS * VALUE + head
    nth, value_column = tl.arange(0, _SPAN), tl.arange(0, BLOCK)[None, :]

    first = tl.load(floats + _place(table, offset + HEADS * KEY * VALUE, FLOATS), mask=start > 0, other=0.0)
    first = first.to(tl.int32)
    lines = _place(table, offset + (head * KEY + tl.arange(0, KEY)) * VALUE + first_value, FLOATS)
    stored = floats + tl.multiple_of(lines, 16)[:, None] + value_column
    matrix = tl.where(first > 0, tl.load(stored), 0.0)
    scale, bias = tl.exp(tl.load(decay + head)), tl.load(decay + HEADS + head)

    for begin in range(first, end, _SPAN):
        position = begin + nth
        query = _unit(_convolved(run, position, taps, query_at, KEY, TAPS, TAPE)) * KEY**-0.5
        key = _unit(_convolved(run, position, taps, KEY_HEADS * KEY + query_at, KEY, TAPS, TAPE))
        value = _convolved(run, position, taps, 2 * KEY_HEADS * KEY + value_at, BLOCK, TAPS, TAPE)
        real = position < end
        writing = tl.load(_lines(run, position, rate_at, TAPE), mask=real, other=0.0).to(tl.float32)
        rate = (
            tl.load(_lines(run, position, rate_at + HEADS, TAPE), mask=real, other=0.0).to(tl.float32) + bias
        )
        writing = tl.where(real, tl.sigmoid(writing), 0.0)[:, None]
        # Softplus. A series keeps the digits of a slow decay, which adding one would lose.
        small = tl.exp(-tl.abs(rate))
        rate = tl.maximum(rate, 0.0) + tl.where(small < 0.01, small - small * small / 2, tl.log(1 + small))
        logs = tl.where(real, -scale * rate, 0.0)
        faded, all_faded = tl.cumsum(logs, 0), tl.sum(logs)
        ordered = nth[:, None] >= nth[None, :]
        between = tl.exp(tl.where(ordered, faded[:, None] - faded[None, :], float("-inf")))
        remains = tl.exp(faded)[:, None]

        overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION) * between * writing
        inverse = _inverse(tl.where(nth[:, None] > nth[None, :], overlaps, 0.0), PRECISION)
        surprise = writing * (value - remains * tl.dot(key, matrix, input_precision=PRECISION))
        updates = tl.dot(inverse, surprise, input_precision=PRECISION)
        matches = tl.dot(query, tl.trans(key), input_precision=PRECISION) * between
        result = remains * tl.dot(query, matrix, input_precision=PRECISION)
        result = tl.dot(matches, updates, result, input_precision=PRECISION)
        target = out + (row + position - start)[:, None] * (HEADS * VALUE) + value_at + value_column
        tl.store(target, result, mask=(real & (position >= start))[:, None])

        lasting = tl.trans(key * tl.exp(all_faded - faded)[:, None])
        matrix = tl.dot(lasting, updates, matrix * tl.exp(all_faded), input_precision=PRECISION)
        if begin + _SPAN == boundary:
            tl.store(stored, matrix)


@triton.jit(do_not_specialize=["position_offset", "tape_offset"])
def _record(
    inputs,
    floats,
    tape,
    runs,
    block_tables,
    stride,
    position_offset,
    tape_offset,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    TAPE: tl.constexpr,
    LINE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Runs once every program of `_recall` has read the tape and the position that it replaces."""
    fields = runs + tl.program_id(1) * _RUN_FIELDS
    row, count, start, boundary = (
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
    )
    if count == 0:
        return
    table, column, within = block_tables + tl.load(fields + 4), tl.program_id(0) * LINE, tl.arange(0, LINE)
    for begin in range(tl.maximum(start, boundary - TAPS + 1), start + count, BLOCK_ROWS):
        position = begin + tl.arange(0, BLOCK_ROWS)[:, None]
        real = position < start + count
        values = tl.load(inputs + (row + position - start) * stride + column + within[None, :], mask=real)
        lines = _place(table, tape_offset + position % TAPE[2] * TAPE[3] + column, TAPE)
        tl.store(tape + lines + within[None, :], values, mask=real)
    if column == 0:
        tl.store(floats + _place(table, position_offset, FLOATS), boundary.to(tl.float32))


def gated_delta_rule(inputs: Tensor, layer: DeltaLayer, batch: Batch, out: Tensor) -> None:
    layout, shape, runs, item_bytes = layer.layout, layer.layout.shape, batch.runs, inputs.element_size()
    assert runs is not None
    pool = layer.blocks.view(torch.float32), layer.blocks.view(inputs.dtype)
    floats = layout.page_bytes // 4, pool[0].stride(0)
    tape = layout.page_bytes // item_bytes, pool[1].stride(0), layout.replay_rows, layout.replay_columns
    tape_offset = (layer.offset_bytes + layout.replay_offset_bytes) // item_bytes
    block = min(shape.value_size, 32 if batch.longest > 1 else 64)  # a prompt has few runs to spread
    _recall[(shape.value_size // block, shape.value_heads, len(runs))](
        *(inputs, *pool, layer.taps, layer.decay, runs, batch.block_tables, out),
        *(inputs.stride(0), layer.offset_bytes // 4, tape_offset),
        *(
            shape.key_heads,
            shape.value_heads,
            shape.key_size,
            shape.value_size,
            shape.taps,
            floats,
            tape,
            block,
        ),
        "ieee" if item_bytes == 4 else "tf32",
        num_warps=4,
        num_stages=1,
    )
    position_offset = (layer.offset_bytes + layout.position_offset_bytes) // 4
    _record[(layout.replay_columns // layout.line, len(runs))](
        *(inputs, *pool, runs, batch.block_tables, inputs.stride(0), position_offset, tape_offset),
        *(shape.taps, floats, tape, layout.line, 4),
        num_warps=1,
    )
