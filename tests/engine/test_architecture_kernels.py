"""The kernels for hybrids, experts and quantised weights, each against its reference op."""

from dataclasses import astuple, replace

import pytest
import torch

from engine.core.formats.quantised import BLOCK_SCALED_GROUPS, GROUP_COLUMNS, QuantScheme
from engine.core.spec import GatedDeltaConfig
from engine.core.state import StateLayout
from engine.device.batch import Batch
from engine.device.delta import DeltaLayer
from engine.device.experts import ExpertMatrices, Routing
from engine.device.packed import pack
from engine.device.quantised import Quantised, quantise
from tests.engine.test_kernels import DTYPES, FUSED, HALVES, REFERENCE, TOLERANCE, integers, poisoned, random
from tests.support.models import WHERE

ON_GPU = WHERE.type == "cuda"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, theirs, dtype):
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 2, 16, 32)] + [(2, 6, 128, 128)] * ON_GPU)
def test_the_delta_rule_over_prefills_decodes_and_rejected_drafts(dtype, sizes):
    shape = GatedDeltaConfig(*sizes, taps=4)
    layout = StateLayout(shape, str(dtype).removeprefix("torch."), num_layers=2, block_bytes=1792)
    pages = layout.end_page
    tables = integers(torch.randperm(2 * pages).tolist())
    taps, decay = (
        random(shape.channels, 4),
        torch.cat([random(shape.value_heads) - 2, random(shape.value_heads)]),
    )
    pools = torch.full((2, 2 * pages, layout.block_bytes), 0xFF, dtype=torch.uint8, device=WHERE)
    # For each pass, each sequence's count, start and boundary.
    for first, second in [
        ((1, 0, 0), (45, 0, 32)),
        ((30, 1, 0), (1, 45, 32)),
        ((1, 17, 16), (18, 46, 32)),
        ((37, 18, 48), (1, 64, 64)),
        ((1, 48, 48), (0, 0, 0)),
    ]:
        tokens = first[0] + second[0]
        batch = Batch(*[None] * 7, tables, 0, 0, integers([(0, *first, 0), (first[0], *second, pages)]))
        inputs = random(tokens, 16 + layout.replay_columns, dtype=dtype)[:, 16:]
        outs = poisoned(2, tokens, shape.values, dtype=dtype)
        for ops, pool, out in zip((FUSED, REFERENCE), pools, outs, strict=True):
            ops.gated_delta_rule(
                inputs, DeltaLayer(pool, layout, layout.offset_bytes(1), taps, decay), batch, out
            )
        assert_close(*outs, dtype)


def quantised(values, kind, group, num_orders=0):
    scheme = QuantScheme(kind, group)
    columns = values.shape[1]
    orders = integers([torch.randperm(columns).tolist() for _ in range(num_orders)]) if num_orders else None
    return Quantised(quantise(values, scheme).to_bytes(scheme), scheme, columns, orders)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("kind", "group", "num_orders"),
    [
        *((kind, group, 0) for kind in GROUP_COLUMNS for group in (32, 64, 128)[:: 1 if ON_GPU else 2]),
        *((kind, group, 0) for kind, group in BLOCK_SCALED_GROUPS.items()),
        ("int4", 128, 1),
    ],
)
def test_quantised_rows_unpack_and_multiply_as_the_reference_reads_them(dtype, kind, group, num_orders):
    weight = quantised(random(40, 1152) / 32, kind, group, num_orders)
    ours, values = poisoned(2, 40, 1152, dtype=dtype)
    FUSED.unpack(weight, ours)
    REFERENCE.unpack(weight, values)
    assert torch.equal(ours, values)
    for tokens in (1, 5, 35):
        x, bias = random(tokens, 2304, dtype=dtype)[:, :1152], random(40, dtype=dtype)
        whole, tiled = poisoned(2, tokens, 40, dtype=torch.float32)
        FUSED.linear_encoded(x, weight, bias, whole, None, 40)
        for rows in (slice(0, 32), slice(32, 40)):
            FUSED.linear_encoded(x, weight.rows(rows), bias[rows], tiled[:, rows], None, 40)
        assert_close(whole, x.float() @ values.float().T + bias, dtype)
        assert torch.equal(tiled, whole)


def routed(ops, scores, slots, experts, active, normalised=True):
    tokens = len(scores)
    zeros = [integers([0]).repeat(shape) for shape in ((tokens, active), (experts,), (experts, tokens))]
    routing = Routing(zeros[0], poisoned(tokens, active, dtype=torch.float32), *zeros[1:])
    ops.route(scores, slots, normalised, routing)
    return routing


@pytest.mark.parametrize("normalised", [False, True])
def test_routing_and_combining(normalised):
    scores, slots = random(9, 13), integers([0, 1, -1, 2, 3, 4, 5, -1, 6])
    scores[0, :4] = 5  # ties go to the first
    ours, theirs = (routed(ops, scores, slots, 12, 3, normalised) for ops in (FUSED, REFERENCE))
    torch.testing.assert_close(astuple(ours), astuple(theirs))
    results = random(27, 600, dtype=torch.float16)
    results[6:9] = torch.nan
    for gates in (None, scores[:, -1]):
        outs = random(9, 600).repeat(2, 1, 1)
        FUSED.combine_experts(results, ours, gates, outs[0])
        REFERENCE.combine_experts(results, ours, gates, outs[1])
        assert_close(*outs, torch.float32)

    scores[1] = torch.nan
    chosen = routed(FUSED, scores, slots, 12, 3).topk_ids[1].tolist()
    assert len(set(chosen)) == 3 and set(chosen) <= set(range(12))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    ("kind", "group", "is_ordered"),
    [
        ("mxfp4", 32, False),
        ("nvfp4", 16, False),
        ("mxfp8", 32, False),
        ("int8", 32, False),
        ("int4", 32, True),
    ],
)
@pytest.mark.parametrize("tokens", [2, 9])
def test_quantised_experts_with_biases_and_rows_of_an_odd_number_of_chunks(
    dtype, kind, group, is_ordered, tokens
):
    experts, rows, columns = 8, 12, 160
    places = integers(torch.randperm(experts).tolist())
    whole = quantised(random(experts * rows, columns) / 16, kind, group, experts if is_ordered else 0)
    slots = replace(whole, data=whole.data.view(experts, rows, -1)[places.argsort()])
    matrices = ExpertMatrices(slots, places, bias=random(experts, rows, dtype=dtype))
    routing = routed(REFERENCE, random(tokens, experts), integers([0, -1, 0] * 3)[:tokens], experts, 2)
    x = random(tokens, columns, dtype=dtype)
    outs = torch.zeros(2, tokens * 2, rows, dtype=dtype, device=WHERE)
    for ops, out in zip((FUSED, REFERENCE), outs, strict=True):
        ops.linear_experts(x, matrices, routing, out)
    assert_close(*outs, dtype)
    assert outs[0, 0].any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", ["raw", "packed", "int4"])
@pytest.mark.parametrize(("tokens", "by_pair"), [(1, False), (5, True), (70, False)])
def test_the_grouped_product(dtype, form, tokens, by_pair):
    experts, rows, columns = 4, 48, 512
    values = (random(experts * rows, columns) / 16).bfloat16().to(dtype)
    values[::7, 5] *= 2.0**-16  # escapes
    places = integers([2, 0, 3, 1])

    def in_slots(plane):
        return plane.view(experts, rows, -1)[places.argsort()]

    slots = in_slots(values)
    if form == "packed":
        whole = pack(values, 12, dtype)
        records = torch.cat([in_slots(plane).flatten(1) for plane in whole.planes], dim=1)
        planes = records.split([plane.numel() // experts for plane in whole.planes], dim=1)
        slots = replace(whole, planes=tuple(plane.view(experts, rows, -1) for plane in planes))
    elif form == "int4":
        whole = quantised(values, "int4", 64)
        slots = replace(whole, data=in_slots(whole.data))
    routing = routed(REFERENCE, random(tokens, experts), integers([0, 0, -1] * 24)[:tokens], experts, 2)
    x = random(tokens * (1 + by_pair), 2 * columns, dtype=dtype)[:, :columns]
    outs = torch.zeros(2, tokens * 2, rows, dtype=dtype, device=WHERE)
    for ops, out in zip((FUSED, REFERENCE), outs, strict=True):
        ops.linear_experts(x, ExpertMatrices(slots, places), routing, out)
    assert_close(*outs, dtype)
    assert outs[0, 0].any()
