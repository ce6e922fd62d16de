"""A short course of `python -m benchmarks.soak`, and checks that its verdict can fail."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.processes import ProcessUsage, Snapshot
from benchmarks.soak.report import build_report
from benchmarks.soak.run import SoakRecord
from engine.core.sizes import KiB, MiB
from tests.support.server import session_processes, signal_each

# 24 requests cover each feature of each API. So short a run ends before memory has settled, and shows only
# a gross leak.
QUICK = ["--rounds", 2, "--round-requests", 100, "--distinct", 24, "--noise-mib", 64]


@pytest.mark.slow
def test_every_request_of_a_short_soak_ends_whole_or_in_a_clear_error_and_nothing_stays_held():
    command = [sys.executable, "-m", "benchmarks.soak", *map(str, QUICK)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, start_new_session=True) as soak:
        try:
            output, _ = soak.communicate(timeout=540)
        finally:
            signal_each(session_processes(soak.pid), signal.SIGKILL)
    found = json.loads(output)
    assert found["faults"] == [] and soak.returncode == 0
    assert found["requests"] >= 200 and found["kills"] == 1


@pytest.mark.parametrize(
    ("extra_bytes", "leaks"),
    [
        (lambda requests: 4 * KiB * requests, True),
        (lambda requests: 4 * MiB * (requests // 1000), True),
        (lambda requests: 32 * MiB * (requests in (3750, 4000)), False),
    ],
    ids=["steady", "in steps", "a passing buffer"],
)
def test_memory_that_keeps_growing_is_a_fault(extra_bytes, leaks):
    snapshots = [
        Snapshot(requests, {"pid": ProcessUsage("ingress", 500 * MiB + extra_bytes(requests), 40, 70)})
        for requests in range(0, 4501, 250)
    ]
    faults = build_report(SoakRecord(snapshots=snapshots), noise_bytes=4 * MiB)["faults"]
    assert any("RSS grows" in fault for fault in faults) == leaks


@pytest.mark.parametrize(
    ("rss_mib", "leaks"),
    [([None, 481, 550], False), ([480, 481, 550], True)],
    ids=["started in the round before", "served the round before"],
)
def test_a_replica_is_judged_only_once_it_has_served_a_whole_round(rss_mib, leaks):
    snapshots = [
        Snapshot(100 * rounds, {"pid": ProcessUsage("replica", mib * MiB, 40, 70)} if mib else {})
        for rounds, mib in enumerate(rss_mib)
    ]
    faults = build_report(SoakRecord(snapshots=snapshots), noise_bytes=64 * MiB)["faults"]
    assert any("RSS grows" in fault for fault in faults) == leaks
    assert ("No replica lived through the run" in faults) != leaks
