"""`python -m benchmarks.soak` prints its findings as JSON, and exits with 1 if any is a fault."""

import asyncio
import json
import os
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Annotated

import typer

from benchmarks.served import serving
from benchmarks.soak.checkpoint import MAX_MODEL_LEN, write_checkpoint
from benchmarks.soak.collector import DeadCollector
from benchmarks.soak.report import build_report
from benchmarks.soak.run import Soak, SoakConfig
from benchmarks.soak.server_state import NUM_REPLICAS
from engine.core.sizes import MiB

# The KV pool, the host tier and the queue are all deliberately too small for the load.
_FLAGS = {
    "--device": "cpu",
    "--dtype": "float32",
    "--replicas": NUM_REPLICAS,
    "--kv-tokens": MAX_MODEL_LEN,
    "--host-kv": "2MiB",
    "--max-queue": 12,
    # This makes a prompt take several passes.
    "--max-itl": "80ms",
    "--drain-timeout": "20s",
}
# The default queue of spans takes some 3,000 requests to fill, and until then its growth would hide a leak.
_MAX_QUEUED_SPANS = 512


def main(
    rounds: Annotated[int, typer.Option(min=2)] = 18,
    round_requests: Annotated[int, typer.Option(min=100)] = 250,
    distinct: Annotated[int, typer.Option(min=1, help="Different valid requests.")] = 240,
    kill_every: Annotated[int, typer.Option(min=1, help="Rounds from one kill to the next.")] = 4,
    noise_mib: Annotated[int, typer.Option(min=0, help="Growth of RSS that is not yet a leak.")] = 4,
    seed: int = 0,
) -> None:
    config = SoakConfig(
        num_rounds=rounds,
        requests_per_round=round_requests,
        num_templates=distinct,
        rounds_per_kill=kill_every,
        seed=seed,
    )
    os.environ.setdefault("OTEL_BSP_MAX_QUEUE_SIZE", str(_MAX_QUEUED_SPANS))
    flags = []
    for flag, value in _FLAGS.items():
        flags += [flag, str(value)]

    with TemporaryDirectory() as folder, closing(DeadCollector()) as collector:
        write_checkpoint(Path(folder))
        with serving([folder, *flags], collector_url=collector.url) as url:
            start_s = monotonic()
            record = asyncio.run(Soak(url, config, collector).run())
            report = {
                "duration_s": round(monotonic() - start_s),
                **build_report(record, noise_bytes=noise_mib * MiB),
            }
            print(json.dumps(report, indent=2), flush=True)

    if report["faults"]:
        raise typer.Exit(code=1)


if __name__ == "__main__":
    typer.run(main)
