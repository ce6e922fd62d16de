"""The residual add with its RMS norm, and the gates.

Layout: contiguous [token, width]. The residual and branch are float32, and so is all arithmetic.
`gate_up` is [token, 2 * width], gates first. The gates of a gated-delta layer have their own row stride.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.core.spec import Activation

_GATE_BLOCK = 1024


@triton.jit
def _add_norm(residual, branch, scale, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    weight = tl.load(scale + column, mask=inside).to(tl.float32)
    x = tl.load(residual + at, mask=inside, other=0.0)
    if branch is not None:
        x += tl.load(branch + at, mask=inside, other=0.0)
        tl.store(residual + at, x, mask=inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weight, mask=inside)


def add_norm(residual: Tensor, branch: Tensor | None, scale: Tensor, epsilon: float, out: Tensor) -> None:
    tokens, width = residual.shape
    block = triton.next_power_of_2(width)
    _add_norm[(tokens,)](
        residual, branch, scale, out, epsilon, width, block, num_warps=16 if block > 2048 else 4
    )


@triton.jit
def _gate(gate_up, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = gate_up + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    x = tl.load(at, mask=column < WIDTH).to(tl.float32)
    up = tl.load(at + WIDTH, mask=column < WIDTH).to(tl.float32)
    # (1 + tanh(y)) / 2 is the sigmoid of 2y.
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(at, x * tl.sigmoid(opening) * up, mask=column < WIDTH)


def gate(gate_up: Tensor, activation: Activation) -> None:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    _gate[(tokens, triton.cdiv(width, _GATE_BLOCK))](gate_up, activation == "gelu", width, _GATE_BLOCK)


@triton.jit
def _norm_and_gate(
    heads, gates, scale, stride, epsilon, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, SIZE)[None, :]
    at = heads + (token * HEADS + head) * SIZE + column
    x = tl.load(at, mask=head < HEADS, other=0.0).to(tl.float32)
    opening = tl.load(gates + token * stride + head * SIZE + column, mask=head < HEADS).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + epsilon) * tl.load(scale + column)
    tl.store(at, x * opening * tl.sigmoid(opening), mask=head < HEADS)


def norm_and_gate(x: Tensor, gates: Tensor, scale: Tensor, epsilon: float) -> None:
    heads = x.shape[1] // len(scale)
    _norm_and_gate[(len(x), triton.cdiv(heads, 8))](
        x, gates, scale, gates.stride(0), epsilon, heads, len(scale), 8
    )
