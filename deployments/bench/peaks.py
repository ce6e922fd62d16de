"""Watches peak memory from a thread."""

from pathlib import Path
from threading import Event, Thread
from typing import Self

import psutil
import torch

from engine.device.discovery import used_vram_bytes

_PERIOD_S = 0.05


def _host_bytes() -> int:
    """This process's resident memory, file cache aside."""
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return sum(int(fields[name].split()[0]) * 1024 for name in ("RssAnon", "RssShmem"))


class MemoryPeaks:
    """VRAM is the card's growth since entry, by NVML. Enter before any CUDA work, so that the context counts."""

    def __init__(self, where: torch.device) -> None:
        self.host_bytes = 0
        self.vram_bytes: int | None = None
        self._where = where
        self._vram_before_bytes = used_vram_bytes(where)
        self._stop = Event()
        self._thread = Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._stop.wait(_PERIOD_S):
            self._sample()

    def _sample(self) -> None:
        self.host_bytes = max(self.host_bytes, _host_bytes())
        used_bytes = used_vram_bytes(self._where)
        if used_bytes is not None and self._vram_before_bytes is not None:
            self.vram_bytes = max(self.vram_bytes or 0, used_bytes - self._vram_before_bytes)
