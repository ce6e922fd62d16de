"""Watches peak memory from a thread."""

import re
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from typing import Self

import psutil
import torch

from engine.device.discovery import used_vram_bytes

_PERIOD_S = 0.05


def _host_bytes(process: psutil.Process) -> int:
    """Resident memory, file cache aside. A process that has just ended has none."""
    try:
        if not psutil.LINUX:
            return process.memory_info().rss
        status = Path(f"/proc/{process.pid}/status").read_text()
    except (OSError, psutil.Error):
        return 0
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))


class MemoryPeaks:
    """VRAM is the card's growth since creation, by NVML, so create this before any CUDA context exists."""

    def __init__(self, where: torch.device, processes: Callable[[], list[psutil.Process]]) -> None:
        """Host RAM is the sum over `processes`."""
        self._processes = processes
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
        self.host_bytes = max(self.host_bytes, sum(map(_host_bytes, self._processes())))
        used_bytes = used_vram_bytes(self._where)
        if used_bytes is not None and self._vram_before_bytes is not None:
            self.vram_bytes = max(self.vram_bytes or 0, used_bytes - self._vram_before_bytes)
