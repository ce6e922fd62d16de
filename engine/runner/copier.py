"""Copies KV blocks between the pool and its tier in host RAM."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.core.step import Copy
from engine.device.base import Device, Event
from engine.planning.manifests import lay_out_blocks
from engine.weights.arena import HostArena


class Copier:
    def __init__(self, device: Device, blocks: Tensor, host_blocks: int) -> None:
        self._device = device
        self._arena = None
        host = torch.empty(0, blocks.shape[1], dtype=torch.uint8)
        if host_blocks:
            self._arena = HostArena(device, lay_out_blocks(host_blocks, blocks.shape[1]), "host KV")
            host = self._arena.memory.view(host_blocks, -1)
        self.host_memory: np.ndarray = host.numpy()
        self._vram, self._host = blocks, host
        self._under_way: Event | None = None

    def begin(self, copies: Sequence[Copy]) -> None:
        """The copies are of one kind. No compute may be under way that writes or reads their blocks."""
        kind = copies[0].kind
        source = self._host if kind == "restore" else self._vram
        target = self._vram if kind in ("restore", "compact", "fork") else self._host
        self._under_way = self._device.copy_blocks((source[c.source], target[c.target]) for c in copies)

    def finish(self) -> None:
        if self._under_way is not None:
            self._under_way.synchronize()
            self._under_way = None

    def close(self) -> None:
        if self._arena is not None:
            self._arena.close()
