"""The CPU's threads compute experts in every format as the reference ops do."""

import os
import subprocess
import sys
from time import process_time, sleep

import pytest
import torch

from engine.core.spec import ClampedSwiGLU
from engine.device.cpu_experts.simd import REGISTER_BYTES
from engine.device.mailbox import HAS_TIMED_OUT
from engine.device.reference import Ops
from tests.support.cpu_experts import (
    NUM_EXPERTS,
    new_mailbox,
    random_matrices,
    random_routing,
    reference_outputs,
    start_pool,
)

NO_SLOTS = torch.full((NUM_EXPERTS,), -1, dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_layer(form, hidden_size, mlp_size):
    return random_matrices(form, 2 * mlp_size, hidden_size), random_matrices(form, hidden_size, mlp_size)


def check_job(mailbox, layer, activation, num_tokens):
    routing = random_routing(num_tokens)
    x = torch.randn(num_tokens, mailbox.inputs.shape[1])
    # Some escapes in this column are huge.
    x[:, 7] *= 2.0**-16
    expected = reference_outputs(layer, activation, x, routing)
    out = torch.zeros_like(expected)
    mailbox.outputs.fill_(torch.nan)
    Ops().post_cpu_job(mailbox, 3, x, routing, NO_SLOTS)
    Ops().receive_cpu_outputs(mailbox, routing, NO_SLOTS, out)
    assert not mailbox.device_state[HAS_TIMED_OUT]
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=2e-4)


@pytest.mark.parametrize(
    ("form", "hidden_size", "mlp_size"),
    [
        (torch.float32, 128, 160),
        (torch.bfloat16, 160, 128),
        (torch.float16, 128, 160),
        (("packed", 12, torch.bfloat16), 1024, 768),
        (("packed", 12, torch.float16), 256, 256),
        (("packed", 15, torch.float16), 512, 512),
        (("fp8", 128, False), 256, 384),
        (("mxfp8", 32, False), 128, 160),
        (("int8", 64, False), 128, 192),
        # These rows do not fill whole registers, as gpt-oss's do not.
        (("mxfp4", 32, False), 192, 160),
        (("nvfp4", 16, False), 224, 128),
        (("int4", 32, True), 160, 256),
        (("int4", 64, False), 192, 256),
        (("int4", 128, False), 256, 384),
    ],
    ids=str,
)
def test_each_format(form, hidden_size, mlp_size):
    layer = random_layer(form, hidden_size, mlp_size)
    mailbox = new_mailbox(hidden_size)
    pool = start_pool(mailbox, layer)
    for num_tokens in (1, 5, 16):
        check_job(mailbox, layer, "silu", num_tokens)
    pool.close()


@pytest.mark.slow
@pytest.mark.skipif(REGISTER_BYTES == 32, reason="the other tests have run with AVX2 alone")
def test_each_format_with_avx2_alone():
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    env.pop("PYTEST_XDIST_WORKER", None)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_each_format"], env=env, check=True
    )


@pytest.mark.parametrize("activation", ["gelu", ClampedSwiGLU(alpha=1.702, limit=1)], ids=str)
def test_the_other_activations(activation):
    layer = random_layer(torch.float32, 128, 128)
    mailbox = new_mailbox(128)
    pool = start_pool(mailbox, layer, activation)
    check_job(mailbox, layer, activation, num_tokens=6)
    pool.close()


def test_more_threads_than_tasks_or_cores_lose_no_task():
    layer = random_layer(torch.float32, 128, 128)
    mailbox = new_mailbox(128)
    pool = start_pool(mailbox, layer, num_threads=19)
    for job in range(200):
        check_job(mailbox, layer, "silu", num_tokens=1 + job % 4)
    _, num_units = pool.take_work([3])
    assert num_units > 200 * 8 and pool.take_work([3]) == (0, 0)
    pool.close()


def test_idle_threads_sleep_and_still_answer_without_a_wake_up():
    layer = random_layer(torch.float32, 128, 128)
    mailbox = new_mailbox(128)
    pool = start_pool(mailbox, layer)
    sleep(0.2)
    start_s = process_time()
    sleep(0.5)
    assert process_time() - start_s < 0.25
    check_job(mailbox, layer, "silu", num_tokens=1)
    pool.close()
