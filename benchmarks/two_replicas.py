"""Two replicas on one card under `headrace bench --url`: where requests went, and what was traced.

Usage: python -m benchmarks.two_replicas SHAPE TOKENIZER OUTPUT_FOLDER [FLAG...]
"""

import json
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.served import collecting, serving, spans_in, write_full_tokenizer
from deployments.bench.peaks import MemoryPeaks
from engine.device.discovery import find_device
from engine.models.config import read_spec

_HEADRACE = (sys.executable, "-m", "headrace")
_LOAD = ("--streams", "8", "--requests", "48", "--output-tokens", "8", "--prefixes", "4")


def main(shape: str, tokenizer: str, output: str, *flags: str) -> None:
    with (
        TemporaryDirectory() as folder,
        collecting() as (collector, exports),
        MemoryPeaks(find_device("auto"), partial(psutil.Process().children, recursive=True)) as peaks,
    ):
        write_full_tokenizer(tokenizer, read_spec(shape).vocabulary, Path(folder))
        with serving(
            [shape, "--synthetic", "--tokenizer", folder, "--replicas", "2", *flags], collector
        ) as url:
            bench = [
                *_HEADRACE,
                "bench",
                "--url",
                url,
                *_LOAD,
                "--output",
                f"{output}/two-replicas-load.json",
            ]
            with subprocess.Popen([*_HEADRACE, "doctor", url], stdout=sys.stderr):
                subprocess.run(bench, stdout=sys.stderr, check=True)
    Path(output, "two-replicas.otlp").write_bytes(b"".join(exports))  # joined exports are one export

    spans = spans_in(exports)
    routes = [
        {a.key: a.value.string_value for a in span.attributes} for span in spans if span.name == "route"
    ]
    result = {
        "traces": len({span.trace_id for span in spans}),
        "spans": Counter(span.name for span in spans),
        **{
            key: Counter(each[f"headrace.{key}"] for each in routes)
            for key in ("replica", "reason", "verdict")
        },
        "peak_vram_bytes": peaks.vram_bytes,
        "peak_host_bytes": peaks.host_bytes,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
