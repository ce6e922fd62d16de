"""The kernels of the expert cache and of the mailbox, each against its reference op."""

from dataclasses import astuple, fields, replace

import pytest
import torch

from engine.core.routing_skew import ROUTING_SKEW
from engine.device import slot_table
from engine.device.experts import Routing
from engine.device.mailbox import HAS_TIMED_OUT, POSTED, WAIT_NS
from engine.device.slot_table import ExpertSlotTable, Paths
from tests.engine.test_kernels import FUSED, REFERENCE, integers
from tests.support.cpu_experts import (
    new_mailbox,
    random_matrices,
    random_routing,
    reference_outputs,
    start_pool,
)
from tests.support.models import WHERE

ON_GPU = WHERE.type == "cuda"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def new_table(num_layers, num_experts, num_slots):
    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=WHERE)

    table = ExpertSlotTable(
        slot_of_expert=zeros(num_layers, num_experts),
        expert_in_slot=zeros(num_slots),
        scores=zeros(num_layers, num_experts, dtype=torch.float32),
        counters=zeros(5, dtype=torch.int64),
        to_fetch=zeros(1 + num_experts),
        promotions=zeros(64, 2),
        costs=zeros(4, dtype=torch.float32),
    )
    REFERENCE.clear_slots(table, 2)
    return table


@pytest.mark.parametrize(("num_layers", "num_experts", "num_slots"), [(4, 6, 15)] + [(12, 128, 600)] * ON_GPU)
def test_misses_are_fetched_promoted_or_left_as_the_reference_decides(num_layers, num_experts, num_slots):
    records = torch.randint(256, (num_layers, num_experts, 40000), dtype=torch.uint8)
    records = records.pin_memory() if ON_GPU else records
    slots = torch.zeros(num_slots, 40000, dtype=torch.uint8, device=WHERE)
    ours = new_table(num_layers, num_experts, num_slots)
    ours.costs.copy_(torch.tensor([1.25, 0.0625, 0.25, 2]))
    # With these costs and scores, no decision depends on rounding.
    ours.scores.uniform_(0, 1 / num_experts)
    totals = torch.zeros_like(ours.counters)
    both = Paths.LINK | Paths.CPU

    for paths in (both, Paths.CPU, Paths.LINK, None, both, both, Paths.CPU, both):
        for layer in range(num_layers):
            theirs = ExpertSlotTable(*astuple(ours))
            counts = integers((torch.randint(4, (num_experts,)) * torch.randint(2, (num_experts,))).tolist())
            for ops, table in [(FUSED, ours), (REFERENCE, theirs)]:
                ops.assign_slots(table, layer, counts if paths else None, 0.43, paths or Paths.LINK)
            torch.testing.assert_close(astuple(ours), astuple(theirs))

            FUSED.fetch_experts(ours, layer, records[layer], slots)
            is_cached = ours.slot_of_expert.cpu() >= 0
            assert torch.equal(slots[ours.slot_of_expert[is_cached]].cpu(), records[is_cached])
            if paths in (None, Paths.LINK):
                assert is_cached[layer][counts.cpu() > 0].all()

        for expert_id, slot in ours.promotions[: ours.counters[slot_table.PROMOTIONS]].tolist():
            slots[slot] = records.flatten(0, 1)[expert_id]
            ours.slot_of_expert.view(-1)[expert_id] = slot
        totals += ours.counters
        ours.counters.zero_()
    assert totals.min() > 3 and totals[slot_table.FETCHES] < totals[slot_table.MISSES]
    assert not slots[:2].any()


@pytest.mark.parametrize(
    ("fetch_s", "fetched", "promoted"), [(0.5, [4, 3, 2, 1], []), (5, [4, 3], [2]), (99, [], [4])]
)
def test_the_link_gets_the_most_popular_misses_for_which_it_has_time(fetch_s, fetched, promoted):
    table = new_table(1, 6, 8)
    table.costs.copy_(torch.tensor([fetch_s, 0, 1, 1]))
    FUSED.assign_slots(table, 0, integers([0, 1, 2, 3, 4, 0]), 0.5, Paths.LINK | Paths.CPU)
    num_fetched, *to_fetch = table.to_fetch.tolist()
    assert to_fetch[:num_fetched] == fetched
    assert table.promotions[: table.counters[slot_table.PROMOTIONS], 0].tolist() == promoted


def on_device(routing):
    return Routing(*(getattr(routing, field.name).to(WHERE) for field in fields(routing)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_device_and_the_cpu_each_compute_their_own_experts(dtype):
    layer = (random_matrices(dtype, 256, 160), random_matrices(dtype, 160, 128))
    mailbox = new_mailbox(160, WHERE)
    pool = start_pool(mailbox, layer)
    for num_tokens, slots, job_number in [(6, [0, -1, 2, -2], 1), (3, [0, 1, 2, 3], 1), (1, [-1] * 4, 2)]:
        routing = random_routing(num_tokens)
        x = torch.randn(num_tokens, 160).to(dtype)
        expected = reference_outputs(layer, "silu", x.float(), routing)

        slot_of_expert = integers(slots)
        gate_up, down = (
            replace(each, slots=each.slots.to(WHERE), slot_of_expert=slot_of_expert, bias=each.bias.to(WHERE))
            for each in layer
        )
        routing = on_device(routing)
        x = x.to(WHERE)
        hidden = x.new_zeros(len(expected), 256)
        out = x.new_zeros(expected.shape)
        FUSED.post_cpu_job(mailbox, 3, x, routing, slot_of_expert)
        FUSED.linear_experts(x, gate_up, routing, hidden)
        FUSED.act_and_mul(hidden, "silu")
        FUSED.linear_experts(hidden[:, :128], down, routing, out)
        assert not out[slot_of_expert[routing.topk_ids.flatten()] < 0].any()
        FUSED.receive_cpu_outputs(mailbox, routing, slot_of_expert, out)

        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(out.float().cpu(), expected, atol=tolerance, rtol=tolerance)
        assert mailbox.header[POSTED] == job_number
    pool.close()


def test_the_device_gives_up_on_a_cpu_that_does_not_answer_and_posts_no_more():
    mailbox = new_mailbox(128, WHERE, timeout_s=0.05)
    routing = on_device(random_routing(1))
    x = torch.ones(1, 128, device=WHERE)
    no_slots = integers([-1] * 4)
    for _ in range(2):
        FUSED.post_cpu_job(mailbox, 3, x, routing, no_slots)
        FUSED.receive_cpu_outputs(mailbox, routing, no_slots, x.repeat(2, 1))
    assert mailbox.device_state[HAS_TIMED_OUT] and mailbox.device_state[WAIT_NS] > 0
    assert mailbox.header[POSTED] == 1


@pytest.mark.parametrize("ops", [FUSED, REFERENCE], ids=["fused", "reference"])
def test_simulated_logits_are_a_bias_of_each_expert_plus_unit_noise(ops):
    logits = torch.zeros(2, 40, 501, device=WHERE)
    for layer in range(2):
        ops.simulate_routing(
            logits[layer, :, :500], integers([7, 8] * 20), integers([0, 0, *range(38)]), layer
        )
    assert not logits[:, :, 500].any()
    logits = logits[:, :, :500]
    assert torch.equal(logits[:, 0], logits[:, 2])
    biases = logits.mean(1)
    assert biases.std().item() == pytest.approx(ROUTING_SKEW, rel=0.08)
    assert logits.std(1).mean().item() == pytest.approx(1, rel=0.03)
    assert abs(biases.corrcoef()[0, 1]) < 0.15
