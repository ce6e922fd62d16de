"""Copies KV blocks within VRAM, and between VRAM and host RAM."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.core.step import Copy
from engine.device.base import Device, Event
from engine.planning.manifests import lay_out_blocks
from engine.weights.arena import HostArena


class BlockCopier:
    def __init__(self, device: Device, vram_blocks: Tensor, num_host_blocks: int) -> None:
        """`vram_blocks` has a row of bytes for each block. The copier allocates the host's blocks."""
        block_bytes = vram_blocks.shape[1]
        self._device = device
        self._vram_blocks = vram_blocks
        self._host_blocks = torch.empty(0, block_bytes, dtype=torch.uint8)
        self._arena = None
        if num_host_blocks:
            self._arena = HostArena(device, lay_out_blocks(num_host_blocks, block_bytes), "host KV")
            self._host_blocks = self._arena.memory.view(num_host_blocks, block_bytes)
        self.host_memory: np.ndarray = self._host_blocks.numpy()
        self._end_event: Event | None = None

    def start(self, copies: Sequence[Copy]) -> None:
        """Queues copies of one kind. They do not wait for compute, so none may be using their blocks."""
        kind = copies[0].kind
        sources = self._host_blocks if kind == "restore" else self._vram_blocks
        targets = self._vram_blocks if kind in ("restore", "compact", "fork") else self._host_blocks
        pairs = ((sources[copy.source], targets[copy.target]) for copy in copies)
        self._end_event = self._device.copy_blocks(pairs)

    def wait(self) -> None:
        if self._end_event is not None:
            self._end_event.synchronize()
            self._end_event = None

    def close(self) -> None:
        if self._arena is not None:
            self._arena.close()
