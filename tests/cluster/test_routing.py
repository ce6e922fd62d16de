"""The router and the queue, against real schedulers in simulated time."""

from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulation.__main__ import plan_for, workloads
from benchmarks.simulation.clock import Clock
from benchmarks.simulation.policies import BASELINES, Headrace
from benchmarks.simulation.replica import CostModel
from benchmarks.simulation.trial import Scenario, Trial, saturated_requests_per_s
from cluster.kv_transfer import KVTransferSpeed
from cluster.protocol import Abort, Offer
from cluster.replica.demand import replica_demand, replicas_wanted
from cluster.routing.fair_queue import FairQueue
from cluster.routing.prefix_index import PrefixIndex
from cluster.routing.ticket import Ticket
from engine.core.capacity import PassCosts
from engine.core.settings import EngineSettings
from engine.core.sizes import GiB
from engine.core.spec import LayerSpec
from engine.models.config import read_spec
from engine.planning.cost import predicted_costs
from engine.planning.meter import CostMeter
from engine.planning.planner import make_plan
from engine.planning.presets import preset
from engine.scheduling.scheduler import Scheduler
from tests.support.models import request

plan_for = cache(plan_for)


class Cluster:
    def __init__(self, replicas, model="qwen2.5-14b", plan=None, cost_models=None):
        self.clock, self.first_token_s, self.last = Clock(), {}, {}
        self.cost_models = cost_models or [CostModel(plan or plan_for(model))] * replicas
        self.policy = Headrace(self.cost_models, self.clock, self._on_output)
        self.replicas, self.placements = self.policy.dispatcher.router.replicas, {}
        dispatch = self.policy.dispatcher.dispatch

        def watched_dispatch(now_s):
            placements, shed = dispatch(now_s)
            self.placements |= {each.ticket.id: each for each in placements}
            return placements, shed

        self.policy.dispatcher.dispatch = watched_dispatch

    def submit(self, name, prompt, max_tokens=4, **more):
        self.policy.submit(request(name, prompt, max_tokens=max_tokens, **more), client=name)
        return self.placements.get(name)

    def finish(self, *names):
        self.clock.run(until=lambda: self.last.keys() >= set(names))

    def _on_output(self, update):
        self.first_token_s.setdefault(update.request_id, self.clock.now_s)
        if update.is_last:
            self.last[update.request_id] = update


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=70), st.lists(st.integers(0, 2))
)
def test_the_index_finds_each_replicas_longest_prefix(holdings, prompt):
    def hashes(tokens):
        return [bytes(tokens[: n + 1]) for n in range(len(tokens))]

    index = PrefixIndex()
    for n, tokens in enumerate(holdings):
        index.add(1 << n, hashes(tokens) + hashes(prompt))
        index.remove(1 << n, hashes(prompt))
    index.remove_replica(1)
    common = {
        1 << n: len(set(hashes(tokens)) & set(hashes(prompt))) for n, tokens in enumerate(holdings) if n
    }
    assert index.match(hashes(prompt), 2 ** len(holdings) - 1) == {bit: n for bit, n in common.items() if n}


def test_a_prefix_goes_back_to_its_replica_even_before_that_has_reported_it():
    cluster = Cluster(4)
    firsts = [cluster.submit(f"first{n}", [n] * 600) for n in range(4)]
    seconds = [cluster.submit(f"second{n}", [n] * 600 + [9] * 20) for n in range(4)]
    assert len({each.replica for each in firsts}) == 4
    assert [(each.replica, each.reason) for each in seconds] == [(e.replica, "cached_prefix") for e in firsts]
    cluster.finish(*cluster.placements)
    assert cluster.submit("later", [2] * 600).cached_tokens == 592
    assert cluster.submit("salted", [2] * 600, cache_salt="x").cached_tokens == 0


def test_the_router_predicts_the_hits_and_the_blocks_of_a_model_with_sliding_windows():
    layers = (LayerSpec(window=128), LayerSpec()) * 14
    spec = replace(read_spec("qwen2.5-7b"), layers=layers)
    settings = EngineSettings(model=spec.name, speculation="off", packing="off", kv_tokens=4096)
    cluster = Cluster(1, plan=make_plan(spec, preset("rtx-5060-ti"), settings))
    first = list(range(7000))
    # The last one leaves the first where the main table is cached, but the window has been evicted.
    prompts = {"first": first, "next turn": first + [1] * 50, "branch": first[:3000] + [1] * 50}
    hits = []
    for name, prompt in prompts.items():
        replica = cluster.replicas["0"]
        hits.append(cluster.submit(name, prompt).cached_tokens)
        predicted_spare_blocks = replica.spare_blocks
        scheduler = Scheduler(spec.name, cluster.policy.replicas[0].engine.capacity)
        if not hits[-1]:
            assert scheduler.try_add(request(name, prompt, max_tokens=4)) is None
            assert scheduler.stats().spare_blocks == predicted_spare_blocks
        cluster.finish(name)
    assert hits == [cluster.last[name].cached_tokens for name in prompts]
    assert hits[:2] == [0, 6992]
    assert hits[2] < 1000


def test_a_shared_chat_template_does_not_draw_every_request_to_one_replica():
    cluster = Cluster(2)
    for n in range(8):
        cluster.submit(str(n), [1] * 32 + [n + 2] * 20)
        cluster.finish(str(n))
    assert sorted(each.replica for each in cluster.placements.values()) == ["0"] * 4 + ["1"] * 4


@pytest.mark.parametrize(("prefix", "reason"), [(160, "spill"), (3200, "cached_prefix")])
def test_a_prefix_spills_only_when_waiting_would_cost_more_than_recomputing(prefix, reason):
    cluster = Cluster(2, "qwen2.5-7b")
    home = cluster.submit("first", [1] * prefix).replica
    cluster.finish("first")
    cluster.policy.replicas[int(home)].engine.try_add(request("a backlog, only there", [5] * 2000))
    cluster.policy.replicas[int(home)].call_between_steps(lambda: None)
    cluster.clock.run(until=lambda: cluster.replicas[home].num_running)
    assert cluster.submit("again", [1] * prefix + [2] * 8).reason == reason


def test_a_replica_that_measures_itself_slow_is_passed_over():
    cluster = Cluster(2)
    slow, costs = cluster.replicas["0"], cluster.replicas["0"].load.costs
    slow.on_load(replace(slow.load, costs=replace(costs, times_s=tuple(4 * t for t in costs.times_s))), 0)
    assert {cluster.submit(str(n), [n] * 50).replica for n in range(4)} == {"1"}


class SlowedCostModel(CostModel):
    slowdown = 1

    def sample_pass_s(self, level, step):
        return self.slowdown * super().sample_pass_s(level, step)


class SlowedCluster(Cluster):
    """Two replicas, whose passes take a given multiple of the predicted time."""

    def __init__(self, *slowdowns, plans=None):
        plans = plans or [plan_for("qwen2.5-14b")] * 2
        super().__init__(2, cost_models=[SlowedCostModel(plan) for plan in plans])
        self.set_slowdowns(*slowdowns)

    def set_slowdowns(self, *slowdowns):
        for cost_model, slowdown in zip(self.cost_models, slowdowns, strict=True):
            cost_model.slowdown = slowdown

    def serve(self, *prompts):
        """The replica of each of these prompts, which arrive together."""
        replicas = [self.submit(str(len(self.placements)), each, max_tokens=8).replica for each in prompts]
        self.finish(*self.placements)
        return replicas

    def share_of_first_replica(self):
        """How many of four new prompts it gets."""
        return self.serve(*([len(self.placements) + n] * 50 for n in range(4))).count("0")

    def idle_for(self, duration_s):
        """Runs the idle tasks each second, as the engine's thread would."""
        end_s = self.clock.now_s + duration_s
        for second, replica in product(range(duration_s), self.policy.replicas):
            self.clock.call_later(second, partial(replica.call_between_steps, replica._worker.run_idle_tasks))
        self.clock.run(until=lambda: self.clock.now_s >= end_s)


@pytest.mark.parametrize("plan_error", [0.1, 1, 10])
@pytest.mark.parametrize(("later_slowdown", "later_share"), [(1, 2), (10, 0)])
def test_a_replica_that_was_passed_over_is_measured_again(plan_error, later_slowdown, later_share):
    cluster = SlowedCluster(10 * plan_error, plan_error)
    assert cluster.share_of_first_replica() == 2
    cluster.set_slowdowns(later_slowdown * plan_error, plan_error)
    cluster.idle_for(20)
    assert cluster.share_of_first_replica() == 0
    cluster.idle_for(20)
    assert cluster.share_of_first_replica() == 2
    assert cluster.share_of_first_replica() == later_share


def test_stale_costs_do_not_draw_a_conversation_from_its_cache_if_the_plan_is_too_hopeful():
    cluster = SlowedCluster(10, 10)
    assert cluster.share_of_first_replica() == 2
    replicas = set()
    for turn in range(6):
        replicas.update(cluster.serve([99] * (300 + 20 * turn)))
        cluster.idle_for(20)
    assert len(replicas) == 1


def test_stale_costs_do_not_draw_requests_to_a_replica_whose_plan_is_slower():
    plans = [default_plan("qwen2.5-7b", card, speculation="off") for card in ("rtx-3060", "h100")]
    cluster = SlowedCluster(1, 1, plans=plans)
    for _ in range(3):
        assert cluster.share_of_first_replica() == 0
        cluster.idle_for(20)


def test_a_refusal_that_the_router_did_not_foresee_sends_the_request_on():
    cluster = Cluster(2)
    cluster.policy.replicas[0].engine.try_add(request("from another ingress", [1] * 8000))
    assert cluster.submit("a", [2] * 1000).replica == "0"
    cluster.finish("a")
    assert cluster.placements["a"].replica == "1" and cluster.last["a"].finish_reason == "length"


@pytest.mark.parametrize("flow", ["light", "overloading", "through another ingress"])
def test_a_prompt_that_needs_most_of_the_pool_gets_through_a_steady_flow_of_short_ones(flow):
    cluster, gap_s = Cluster(1), 1 / 6 if flow == "overloading" else 1
    for n in range(int(90 / gap_s)):
        send = partial(cluster.submit, str(n), [n] * 150, max_tokens=20)
        if flow == "through another ingress":
            send = partial(cluster.policy.replicas[0].send, Offer(request(str(n), [n] * 150, max_tokens=20)))
        cluster.clock.call_later(n * gap_s, send)
    cluster.clock.call_later(20.5, partial(cluster.submit, "long", [999] * 7500))
    cluster.finish("long")
    assert (cluster.placements["long"].reason, cluster.last["long"].finish_reason) == ("reserved", "length")
    assert flow != "light" or cluster.first_token_s["22"] < 24  # short ones went ahead meanwhile


def test_a_request_refused_in_the_same_breath_as_room_is_freed_is_offered_again():
    cluster = Cluster(1)
    (replica,) = cluster.policy.replicas
    replica.engine.try_add(request("unseen", [1] * 8000))
    apply = replica._worker.apply
    replica._worker.apply = lambda command: (apply(command), apply(Abort("unseen")))
    cluster.submit("a", [2] * 1000)
    cluster.finish("a")
    assert cluster.first_token_s["a"] < 2


def test_a_replica_whose_pass_is_long_overdue_is_passed_over_despite_its_cache():
    cluster = Cluster(2)
    stuck = cluster.submit("a", [1] * 600, max_tokens=99).replica
    cluster.clock.run(until=lambda: "a" in cluster.first_token_s)
    assert cluster.submit("b", [1] * 600).replica == stuck
    cluster.clock.now_s += 10  # and nothing is heard
    assert cluster.submit("c", [1] * 600).replica != stuck


def test_the_queue_alternates_between_clients_and_puts_a_resumed_reply_first():
    queue, order = FairQueue(), []
    for client, number, length in (("flood", 6, 100), ("modest", 2, 100), ("long", 1, 1000)):
        for _ in range(number):
            queue.add(Ticket(request(client, [1] * length), [], client, 0, inf))
    queue.add(Ticket(replace(request("resumed", [1] * 5000), output=[1]), [], "flood", 0, inf))
    for ticket in queue:
        order.append(ticket.id)
        queue.remove(ticket, served=True)
    assert order == [
        "resumed",
        "flood",
        "modest",
        "flood",
        "modest",
        "flood",
        "long",
        "flood",
        "flood",
        "flood",
    ]


def test_costs_follow_measurements_and_ignore_one_outlier():
    meter = CostMeter(predicted_costs(plan_for("qwen2.5-7b").base_level))
    predicted = meter.costs
    for factor in (50, 2, 2, 2):
        meter.record(200, factor * predicted.time_s(200))
    assert meter.costs.time_s(200) == pytest.approx(2 * predicted.time_s(200))
    assert list(meter.costs.times_s) == sorted(meter.costs.times_s)


def test_idle_time_forgets_only_the_pass_sizes_that_have_not_run_since():
    predicted = predicted_costs(plan_for("qwen2.5-7b").base_level)
    meter = CostMeter(predicted)
    for _ in range(3):
        meter.record(1, 2 * predicted.time_s(1))
        meter.record(200, 9 * predicted.time_s(200))
    meter.record_idle(20)
    assert meter.costs.time_s(200) == pytest.approx(9 * predicted.time_s(200))

    meter.record(1, 2 * predicted.time_s(1))
    meter.record_idle(20)
    assert meter.costs.time_s(1) == pytest.approx(2 * predicted.time_s(1))
    assert meter.costs.time_s(200) < 2 * predicted.time_s(200)

    last_costs = meter.costs
    meter.record_idle(20)
    assert not meter.has_measurements
    assert meter.costs == last_costs

    for _ in range(3):
        meter.record(1, predicted.time_s(1))
    assert meter.costs.time_s(1) == pytest.approx(predicted.time_s(1))


def default_plan(model, card="rtx-5060-ti", **settings):
    settings = EngineSettings(model=model, host_kv="8GiB", **settings)
    return make_plan(read_spec(model), replace(preset(card), vram_bytes=int(15.5 * GiB)), settings)


def test_a_prefix_in_vram_beats_one_in_host_ram_which_beats_a_fetch_which_beats_recomputing():
    plan, prompt = default_plan("qwen2.5-14b", kv_tokens=8192, speculation="off"), [1] * 8001

    def first_token_s(earlier, plan=plan, drains=False):
        cluster = Cluster(2, plan=plan)
        cluster.replicas["1"].draining_since_s = 0
        for index, tokens in enumerate(earlier):
            cluster.submit(str(index), tokens, max_tokens=1)
            cluster.finish(str(index))
        if drains:
            cluster.replicas["0"].draining_since_s, cluster.replicas["1"].draining_since_s = 0, inf
        placed = cluster.submit("again", prompt)
        return placed.first_token_s, placed.reason, placed.cached_tokens

    ways = [[prompt]], [[prompt, [2] * 8190]], [[prompt], plan, True], [[]]
    times_s, reasons, cached = zip(*(first_token_s(*way) for way in ways), strict=True)
    assert times_s == tuple(sorted(set(times_s))) and cached == (8000, 8000, 8000, 0)
    assert reasons == ("cached_prefix", "cached_prefix", "fetched_prefix", "least_loaded")
    assert times_s[1] - times_s[0] == pytest.approx(500 * plan.block_bytes / plan.hardware.link_bytes_per_s)
    # This card computes the prompt faster than the network would bring it.
    fast = default_plan("qwen2.5-14b", "h100", kv_tokens=8192, speculation="off")
    assert first_token_s([prompt], fast, drains=True)[1:] == ("least_loaded", 0)


def test_the_predicted_transfer_follows_measured_ones_and_recovers_from_a_bad_spell():
    speed = KVTransferSpeed()
    assert speed.time_s(10**9) == pytest.approx(1, rel=0.05)
    speed.record(10**9, 10)
    assert speed.time_s(10**9) == pytest.approx(10, rel=0.05)
    for _ in range(2000):
        speed.decay()
    assert speed.time_s(10**9) == pytest.approx(1, rel=0.1)


def test_the_router_foresees_that_only_a_long_request_grows_the_pool_past_its_burst_level():
    plan = default_plan("qwen2.5-7b", "h100", packing="off")
    cluster = Cluster(1, plan=plan)
    assert plan.burst_level_index == 0 and cluster.submit("first", [1] * 15000, max_tokens=900)
    cluster.clock.run(until=lambda: "first" in cluster.first_token_s)
    assert cluster.submit("second", [2] * 8000) is None
    assert cluster.submit("long", [3] * (plan.kv_tokens + 100)).replica == "0"
    cluster.finish("second", "long")
    assert [cluster.last[name].finish_reason for name in ("second", "long")] == ["length"] * 2


def test_a_target_below_one_pass_keeps_the_tokens_that_ride_free():
    costs = PassCosts((1, 512, 1024), (0.5, 0.5, 1.0))
    assert [costs.max_tokens_within(max_step_s, 8) for max_step_s in (0.05, 0.75, 9)] == [563, 768, 1024]


def test_demand_follows_kv_and_the_queue():
    replica = Cluster(1).replicas["0"]

    def wanted(queued, kv_usage, **stats):
        stats["held_blocks"] = kv_usage * replica.info.burst_blocks
        return replicas_wanted(
            [replica_demand(replica.info, replace(replica.load.stats, **stats), queued)] * 2, num_running=2
        )

    assert [wanted(0, kv_usage=usage) for usage in (0.3, 0.7, 0.95)] == [1, 2, 3]
    assert wanted(8, running=8, kv_usage=0.5) == 4


@pytest.mark.slow
@pytest.mark.parametrize("workload", workloads(4))
def test_simulated_first_tokens_keep_up_with_the_best_plain_balancer(workload):
    plan, traffic = plan_for("qwen2.5-14b"), workloads(4)[workload]
    scenario = Scenario(plan, 4, traffic, 0.7 * 4 * saturated_requests_per_s(plan, traffic), 400)
    others_s = {name: Trial(kind, scenario).p95_first_token_s() for name, kind in BASELINES.items()}
    ours = Trial(Headrace, scenario)
    assert ours.p95_first_token_s() <= 1.1 * min(others_s.values())
    assert "prefixes" not in workload or ours.p95_first_token_s() <= others_s["round-robin"] / 2
    assert all(replica.engine.stats().held_blocks == 0 for replica in ours.policy.replicas)
