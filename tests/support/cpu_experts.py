"""One layer of random experts in any format, and a mailbox for it."""

from dataclasses import replace

import torch

from engine.core.formats.quantised import QuantScheme
from engine.device.cpu_experts.matrices import describe_matrix
from engine.device.cpu_experts.pool import CpuPool
from engine.device.experts import ExpertMatrices, Routing
from engine.device.mailbox import Mailbox
from engine.device.packed import pack
from engine.device.quantised import Quantised, quantise
from engine.device.reference import Ops

NUM_EXPERTS = 4
TOP_K = 2
MAX_TOKENS = 16


def random_matrices(form, rows, columns):
    """`form` is a raw type, ("packed", bits, type), or (kind, group size, whether groups are scattered)."""
    values = torch.randn(NUM_EXPERTS * rows, columns) / columns**0.5
    values *= 2.0 ** torch.randint(-2, 2, (len(values), columns // 16)).repeat_interleave(16, dim=1)

    def by_expert(plane):
        return plane.view(NUM_EXPERTS, rows, -1)

    if isinstance(form, torch.dtype):
        weight = by_expert(values.to(form))
    elif form[0] == "packed":
        _, code_bits, dtype = form
        values = values.bfloat16().to(dtype) if code_bits == 12 else values.to(dtype)
        # These make escapes that are large enough to matter: of the outliers, or of the weights beside them.
        values[::5, 7] = 2.0**17 if dtype == torch.bfloat16 else 2.0**4
        packed = pack(values, code_bits, dtype)
        assert len(packed.escapes)
        weight = replace(packed, planes=tuple(map(by_expert, packed.planes)))
    else:
        kind, group, is_scattered = form
        scheme = QuantScheme(kind, group)
        orders = torch.rand(NUM_EXPERTS, columns).argsort().int() if is_scattered else None
        weight = Quantised(by_expert(quantise(values, scheme).to_bytes(scheme)), scheme, columns, orders)
    return ExpertMatrices(
        weight, torch.arange(NUM_EXPERTS, dtype=torch.int32), torch.randn(NUM_EXPERTS, rows)
    )


def random_routing(num_tokens):
    """The second token is padding."""
    routing = Routing(
        topk_ids=torch.empty(num_tokens, TOP_K, dtype=torch.int32),
        topk_weights=torch.empty(num_tokens, TOP_K),
        pair_counts=torch.empty(NUM_EXPERTS, dtype=torch.int32),
        pairs_by_expert=torch.empty(NUM_EXPERTS, num_tokens, dtype=torch.int32),
    )
    kv_slots = torch.where(torch.arange(num_tokens) == 1, -1, 0)
    Ops().route(torch.randn(num_tokens, NUM_EXPERTS), kv_slots, True, routing)
    return routing


def reference_outputs(layer, activation, x, routing):
    """In float32, and zero for padding."""
    gate_up, down = (
        replace(each, slots=each.slots.float()) if torch.is_tensor(each.slots) else each for each in layer
    )
    ops = Ops()
    hidden = torch.zeros(routing.topk_ids.numel(), gate_up.bias.shape[1])
    out = torch.zeros(len(hidden), x.shape[1])
    ops.linear_experts(x, gate_up, routing, hidden)
    ops.act_and_mul(hidden, activation)
    ops.linear_experts(hidden.chunk(2, dim=1)[0], down, routing, out)
    return out


def new_mailbox(hidden_size, where="cpu", timeout_s=10):
    def on_host(*shape, dtype):
        return torch.zeros(shape, dtype=dtype, pin_memory=torch.device(where).type == "cuda")

    return Mailbox(
        header=on_host(32, dtype=torch.int32),
        expert_of_pair=on_host(MAX_TOKENS * TOP_K, dtype=torch.int32),
        inputs=on_host(MAX_TOKENS, hidden_size, dtype=torch.float32),
        outputs=on_host(MAX_TOKENS * TOP_K, hidden_size, dtype=torch.float32),
        device_state=torch.zeros(4, dtype=torch.int64, device=where),
        timeout_s=timeout_s,
    )


def start_pool(mailbox, layer, activation="silu", num_threads=2):
    """The layer's index is 3."""
    matrices = tuple(describe_matrix(each.slots, each.bias) for each in layer)
    return CpuPool(mailbox, {3: matrices}, activation, num_threads)
