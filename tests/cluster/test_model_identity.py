"""Replicas with different weights never answer side by side, nor continue each other's replies."""

import asyncio
import shutil
import threading

import pytest

from cluster.settings import ClusterSettings
from tests.cluster.test_failover import after_steps
from tests.support.http import Stream, metric_by, wait_until
from tests.support.in_process import CONTEXT, Paced, serve
from tests.support.models import edit_tensors, load


@pytest.fixture
def folder(tiny_chat, tmp_path):
    return shutil.copytree(tiny_chat, tmp_path / "model")


def add_replica_with_other_weights(served, folder):
    """It is named r1, and its head differs only after the first row."""
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][1:].neg_())
    other = Paced(load(folder, tile_bytes=2**26, kv_tokens=CONTEXT), ClusterSettings())

    async def join():
        await other.replica.thread.start()
        served.gateway.replica_set.set_replicas({"r0": served.r0.replica, "r1": other.replica})

    asyncio.run_coroutine_threadsafe(join(), served.gateway._upkeep_task.get_loop()).result(30)


def test_a_replica_with_other_weights_gets_no_requests_and_the_log_says_why(folder, caplog):
    with serve(folder) as served:
        add_replica_with_other_weights(served, folder)
        wait_until(lambda: "r1" in caplog.text or "r1" in served.gateway.replicas)
        streams = [Stream(served.url, prompt=[20 + n] * 9, max_tokens=4) for n in range(4)]
        assert [len(stream.result()) for stream in streams] == [4] * 4
        assert metric_by(served.url, "request_success_total") == {"r0": 4}
        assert "Replica r1 gets no requests, because its weights or config" in caplog.text


def test_a_reply_is_not_continued_by_other_weights(folder):
    broken = threading.Event()
    with serve(folder) as served:
        served.r0.before_step = after_steps(3, lambda: broken.wait() / 0)
        stream = Stream(served.url, prompt="a", max_tokens=9)
        wait_until(lambda: len(stream.tokens) == 3)
        add_replica_with_other_weights(served, folder)
        broken.set()
        assert len(stream.ended().tokens) == 3
        assert "other weights" in stream.error["message"]
