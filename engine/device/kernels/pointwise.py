"""The fused residual add and RMS norm, the MLP's activation, the gated RMS norm, and the logits' soft cap.

All arithmetic is in float32, whatever the types of the tensors.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.core.spec import Activation, ClampedSwiGLU
from engine.device.kernels import pdl

_ACTIVATION_BLOCK_COLUMNS = 1024
_GATED_NORM_BLOCK_HEADS = 8
_SOFT_CAP_BLOCK_LOGITS = 2048


@triton.jit
def rms_normalise(x, epsilon, SIZE: tl.constexpr):
    """Returns a vector over its RMS. Elements past `SIZE` must be zero."""
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)


def warps_for_row(padded_size: int) -> int:
    """Returns the warps for a program that holds a whole row of the hidden size."""
    return 16 if padded_size > 2048 else 4


@triton.jit
def _add_rms_norm_kernel(
    residual_ptr,
    branch_ptr,
    weight_ptr,
    out_ptr,
    branch_weight_ptr,
    residual_scale_ptr,
    epsilon,
    branch_multiplier,
    NUM_NORMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    PADDED_HIDDEN_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Adds the branch to the residual in place, and writes the sum's RMS norm. A program handles one token.

    The residual and the branch are float32 [num_tokens, HIDDEN_SIZE], and the output is [NUM_NORMS,
    num_tokens, HIDDEN_SIZE], all contiguous. The branch is the output of an attention or MLP block, or
    None if there is nothing to add.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    columns = tl.arange(0, PADDED_HIDDEN_SIZE)
    mask = columns < HIDDEN_SIZE
    offsets = tl.program_id(0) * HIDDEN_SIZE + columns

    weight = tl.load(weight_ptr + columns, mask=mask).to(tl.float32)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if branch_ptr is not None:
        branch = tl.load(branch_ptr + offsets, mask=mask, other=0.0)
        if branch_weight_ptr is not None:
            branch_weight = tl.load(branch_weight_ptr + columns, mask=mask, other=0.0).to(tl.float32)
            branch = rms_normalise(branch, epsilon, HIDDEN_SIZE) * branch_weight
        x += branch * branch_multiplier
        if residual_scale_ptr is not None:
            x *= tl.load(residual_scale_ptr).to(tl.float32)
        tl.store(residual_ptr + offsets, x, mask=mask)

    normalised = rms_normalise(x, epsilon, HIDDEN_SIZE)
    tl.store(out_ptr + offsets, normalised * weight, mask=mask)
    for norm in tl.static_range(1, NUM_NORMS):
        weight = tl.load(weight_ptr + norm * HIDDEN_SIZE + columns, mask=mask).to(tl.float32)
        tl.store(out_ptr + norm * tl.num_programs(0) * HIDDEN_SIZE + offsets, normalised * weight, mask=mask)


def add_rms_norm(
    residual: Tensor,
    branch: Tensor | None,
    scale: Tensor,
    epsilon: float,
    out: Tensor,
    branch_norm: Tensor | None,
    branch_multiplier: float,
    residual_scale: Tensor | None,
) -> None:
    """Adds `branch` to `residual`, and writes the sum's RMS norm times `scale` to `out`."""
    num_tokens, hidden_size = residual.shape
    padded_hidden_size = triton.next_power_of_2(hidden_size)
    _add_rms_norm_kernel[(num_tokens,)](
        residual_ptr=residual,
        branch_ptr=branch,
        weight_ptr=scale,
        out_ptr=out,
        branch_weight_ptr=branch_norm,
        residual_scale_ptr=residual_scale,
        epsilon=epsilon,
        branch_multiplier=branch_multiplier,
        NUM_NORMS=len(scale) // hidden_size,
        HIDDEN_SIZE=hidden_size,
        PADDED_HIDDEN_SIZE=padded_hidden_size,
        num_warps=warps_for_row(padded_hidden_size),
        **pdl.launch_options(),
    )


@triton.jit(do_not_specialize=["num_logits"])
def _soft_cap_kernel(logits_ptr, num_logits, cap, BLOCK_LOGITS: tl.constexpr, USE_PDL: tl.constexpr):
    """Overwrites contiguous float32 logits with cap * tanh(logits / cap)."""
    pdl.wait_for_previous_kernel(USE_PDL)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_LOGITS + tl.arange(0, BLOCK_LOGITS)
    mask = offsets < num_logits
    logits = tl.load(logits_ptr + offsets, mask=mask)
    tanh = 2 * tl.sigmoid(2 * logits / cap) - 1
    tl.store(logits_ptr + offsets, cap * tanh, mask=mask)


def soft_cap(logits: Tensor, cap: float) -> None:
    _soft_cap_kernel[(triton.cdiv(logits.numel(), _SOFT_CAP_BLOCK_LOGITS),)](
        logits_ptr=logits,
        num_logits=logits.numel(),
        cap=float(cap),
        BLOCK_LOGITS=_SOFT_CAP_BLOCK_LOGITS,
        **pdl.launch_options(),
    )


@triton.jit
def _gelu(x):
    """Returns GELU in its tanh form: x * (1 + tanh(y)) / 2, with y = sqrt(2 / pi) * (x + 0.044715 * x**3).

    That equals x * sigmoid(2 * y). The first constant below is 2 * sqrt(2 / pi).
    """
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _act_and_mul_kernel(
    gate_up_ptr,
    swiglu_alpha,
    swiglu_limit,
    IS_GELU: tl.constexpr,
    INTERMEDIATE_SIZE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Overwrites the gate with activation(gate) * up. A program handles BLOCK_COLUMNS of one token.

    `gate_up_ptr` is contiguous [num_tokens, 2 * INTERMEDIATE_SIZE], with the gate in the first half.
    The alpha and the limit are a `ClampedSwiGLU`'s, or None.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    token = tl.program_id(0).to(tl.int64)
    gate_ptrs = gate_up_ptr + token * 2 * INTERMEDIATE_SIZE + columns
    mask = columns < INTERMEDIATE_SIZE

    x = tl.load(gate_ptrs, mask=mask).to(tl.float32)
    up = tl.load(gate_ptrs + INTERMEDIATE_SIZE, mask=mask).to(tl.float32)
    if swiglu_limit is not None:
        # These comparisons let NaN through, so that the logits still show it.
        x = tl.where(x > swiglu_limit, swiglu_limit, x)
        up = tl.where(up > swiglu_limit, swiglu_limit, up)
        up = tl.where(up < -swiglu_limit, -swiglu_limit, up) + 1
        activated = x * tl.sigmoid(swiglu_alpha * x)
    elif IS_GELU:
        activated = _gelu(x)
    else:
        activated = x * tl.sigmoid(x)
    tl.store(gate_ptrs, activated * up, mask=mask)


def act_and_mul(gate_up: Tensor, activation: Activation) -> None:
    """Replaces the first half of each row with activation(first half) * second half."""
    num_tokens = len(gate_up)
    intermediate_size = gate_up.shape[1] // 2
    grid = (num_tokens, triton.cdiv(intermediate_size, _ACTIVATION_BLOCK_COLUMNS))
    clamped = activation if isinstance(activation, ClampedSwiGLU) else None
    _act_and_mul_kernel[grid](
        gate_up_ptr=gate_up,
        swiglu_alpha=clamped.alpha if clamped else None,
        swiglu_limit=clamped.limit if clamped else None,
        IS_GELU=activation == "gelu",
        INTERMEDIATE_SIZE=intermediate_size,
        BLOCK_COLUMNS=_ACTIVATION_BLOCK_COLUMNS,
        **pdl.launch_options(),
    )


@triton.jit
def _gated_rms_norm_kernel(
    x_ptr,
    gates_ptr,
    weight_ptr,
    gates_stride,
    epsilon,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Overwrites each head with rms_norm(head) * silu(gates). A program handles BLOCK_HEADS of one token.

    `x_ptr` is contiguous [num_tokens, NUM_HEADS, HEAD_SIZE]. The gates have the same shape, and their own
    stride between tokens.
    """
    pdl.wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, HEAD_SIZE)[None, :]
    x_ptrs = x_ptr + (token * NUM_HEADS + heads) * HEAD_SIZE + dims
    mask = heads < NUM_HEADS

    x = tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)
    gate_ptrs = gates_ptr + token * gates_stride + heads * HEAD_SIZE + dims
    gates = tl.load(gate_ptrs, mask=mask).to(tl.float32)

    mean_square = tl.sum(x * x, axis=1, keep_dims=True) / HEAD_SIZE
    x *= tl.rsqrt(mean_square + epsilon) * tl.load(weight_ptr + dims)
    tl.store(x_ptrs, x * gates * tl.sigmoid(gates), mask=mask)


def gated_rms_norm(x: Tensor, gates: Tensor, scale: Tensor, epsilon: float) -> None:
    """Replaces each head of `x` with its RMS norm times silu(gates), as a gated delta layer ends."""
    head_size = len(scale)
    num_heads = x.shape[1] // head_size
    grid = (len(x), triton.cdiv(num_heads, _GATED_NORM_BLOCK_HEADS))
    _gated_rms_norm_kernel[grid](
        x_ptr=x,
        gates_ptr=gates,
        weight_ptr=scale,
        gates_stride=gates.stride(0),
        epsilon=epsilon,
        NUM_HEADS=num_heads,
        HEAD_SIZE=head_size,
        BLOCK_HEADS=_GATED_NORM_BLOCK_HEADS,
        **pdl.launch_options(),
    )
