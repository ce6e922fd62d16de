"""What clients see when replicas are full."""

import time

import openai
import pytest

from cluster.protocol import Offer
from cluster.replica.worker import Worker
from tests.support.http import Stream, complete, metrics, wait_until
from tests.support.in_process import serve
from tests.support.models import load, prompt, request


def filler(served, n, **body):
    """No two of these fit in one pool."""
    return Stream(served.url, prompt=[10 + n] * 300, max_tokens=4, **body)


def waiting(served):
    return metrics(served.url)["num_requests_waiting"]


def test_a_request_tries_the_other_replica_then_queues_then_gets_429_before_any_event(tiny_chat):
    with serve(tiny_chat, replicas=2, max_queue=1) as served:
        with served.r0.gated(), served.r1.gated():
            streams = [filler(served, n) for n in range(3)]
            wait_until(lambda: (metrics(served.url)["num_requests_running"], waiting(served)) == (2, 1))
            with pytest.raises(openai.RateLimitError, match=r"free KV .* the queue is full") as refusal:
                served.client.completions.create(model="tiny", prompt=[9] * 300, stream=True)
        assert 1 <= int(refusal.value.response.headers["Retry-After"]) <= 60
        assert [len(stream.result()) for stream in streams] == [4, 4, 4]
        assert metrics(served.url, reason="overloaded")["rejected_total"] == 1


def test_a_request_that_waits_too_long_gets_429(tiny_chat):
    with serve(tiny_chat, queue_timeout="300ms") as served, served.r0.gated():
        filler(served, 0)
        wait_until(lambda: metrics(served.url)["num_requests_running"] == 1)
        late = filler(served, 1).ended()
        assert late.status == 429 and "after 0.3 s in the queue" in late.error["message"]
        assert waiting(served) == 0 and metrics(served.url, cause="kv")["queue_blocked_seconds_total"] > 0


def test_a_flood_from_one_user_sheds_its_own_requests_and_not_anothers(tiny_chat):
    with serve(tiny_chat, max_queue=3) as served:
        with served.r0.gated():
            flood = [filler(served, n, user="flood") for n in range(4)]
            wait_until(lambda: waiting(served) == 3)
            modest = filler(served, 9, user="modest")
            wait_until(lambda: any(stream.status == 429 for stream in flood))
        assert len(modest.result()) == 4
        assert sorted(stream.ended().status for stream in flood) == [200, 200, 200, 429]


def test_a_batch_larger_than_the_queue_is_served_whole(tiny_chat):
    with serve(tiny_chat, max_queue=0, queue_timeout="1s") as served:
        reply = complete(served.url, prompt=[[10 + n] * 100 for n in range(150)], max_tokens=2)
        assert reply["usage"]["completion_tokens"] == 300


def test_waiting_batches_are_bounded_too(tiny_chat):
    with serve(tiny_chat, max_queue=5) as served:
        with served.r0.gated():
            batches = [Stream(served.url, prompt=[[5], [6 + n] * 400], max_tokens=2) for n in range(8)]
            wait_until(lambda: sum(each.status == 429 for each in batches) == 3)
        assert sorted(len(each.ended().tokens) for each in batches) == [0] * 3 + [4] * 5


def test_an_itl_target_below_one_pass_warns_once_and_prompts_still_move(tiny_chat, caplog):
    with serve(tiny_chat, max_itl="0.001ms") as served:
        reply = complete(served.url, prompt=[[5], [6] * 200], max_tokens=30)
    assert reply["usage"]["completion_tokens"] == 60 and caplog.text.count("--max-itl is 0.001 ms") == 1


def test_max_itl_shrinks_chunks_beside_a_stream_and_only_there(tiny_chat):
    with serve(tiny_chat, engine={"kv_tokens": 2048}, max_itl="60ms") as served:
        runner, sizes = served.r0.engine.runner, []
        submit, collect = runner.submit, runner.collect

        def counted_submit(step):
            sizes.append(step.num_tokens)
            submitted.append(step.num_tokens)
            submit(step)

        def slow_collect():
            result = collect()
            object.__setattr__(result.times, "duration_s", 0.01 + 0.001 * submitted.pop(0))
            return result

        submitted = []
        runner.submit, runner.collect = counted_submit, slow_collect
        for length in (30, 60, 120, 1000) * 3:
            complete(served.url, prompt=[5] * length, max_tokens=2, cache_salt=str(len(sizes)))
        assert max(sizes) == 1000

        served.r0.before_step = lambda: time.sleep(0.01)
        reader = Stream(served.url, prompt=[6], max_tokens=200)
        wait_until(lambda: reader.tokens)
        sizes.clear()
        complete(served.url, prompt=[7] * 1000, max_tokens=1)
        assert reader.finish is None and 40 <= max(sizes) <= 55  # 50 tokens take 60 ms
        reader.result()


def test_an_offer_behind_a_reserved_request_is_refused_for_what_that_request_lacks_now(tiny):
    engine = load(tiny, kv_tokens=2560)
    worker = Worker(engine, max_itl_s=None)

    def refusal_of(name):
        worker.apply(Offer(request(name, prompt(2))))
        return worker.take_report().admissions[name]

    worker.apply(Offer(request("brief", prompt(2), max_tokens=1)))
    for number in range(1, engine.capacity.max_sequences):
        worker.apply(Offer(request(f"filler {number}", prompt(2))))
    worker.apply(Offer(request("long", prompt(2000)), should_reserve=True))
    assert refusal_of("while the batch is full") == "sequences"

    worker.submit()
    worker.collect()
    assert refusal_of("after the brief one has ended") == "kv"
