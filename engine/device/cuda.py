"""An NVIDIA GPU: one stream computes, others copy, and events order them."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.core.errors import PlanError
from engine.core.sizes import format_size
from engine.device.base import Device, Event, Work
from engine.device.reference import Ops

_REGISTER_MAPPED = 2


class CudaDevice(Device):
    def __init__(self, where: torch.device, fused: bool, urgent: bool = True) -> None:
        self.where = where
        self._fused = fused
        self.ops = Ops()
        if fused:
            from engine.device.fused import FusedOps  # Triton is absent from CPU installs

            self.ops = FusedOps(torch.cuda.get_device_properties(where).multi_processor_count)
        self._compute = torch.cuda.Stream(where, priority=-1 if urgent else 0)
        self._copies = torch.cuda.Stream(where)
        self._blocks = torch.cuda.Stream(where)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._recording: _Recording | None = None
        self._uploads: list[Tensor] = []  # kept alive until the GPU has read them

    def side_stream(self) -> Device:
        return CudaDevice(self.where, self._fused, urgent=False)

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._compute)

    def allocate(self, nbytes: int) -> Tensor:
        try:
            return super().allocate(nbytes)
        except torch.OutOfMemoryError as error:
            free_bytes, _ = torch.cuda.mem_get_info(self.where)
            raise PlanError(
                f"The plan needs {format_size(nbytes)} for weights, KV and buffers, but only "
                f"{format_size(free_bytes)} of VRAM is free now. Lower --vram."
            ) from error

    def pin(self, memory: Tensor) -> bool:
        memory.zero_()  # many threads fault pages in faster than the driver's one
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _REGISTER_MAPPED)) == 0:
            return True
        # CUDA reports the failure again after the next launch, so spend it on one that does not matter.
        with suppress(RuntimeError):
            torch.ones(1, device=self.where)
        return False

    def unpin(self, memory: Tensor) -> None:
        for stream in (self._copies, self._blocks, self._compute):
            stream.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())

    def record_event(self) -> Event:
        return _record(self._compute)

    def wait(self, mark: Event) -> None:
        self._compute.wait_event(cast(torch.cuda.Event, mark))

    def copy(self, source: Tensor, target: Tensor, after: Event) -> tuple[Event, Event]:
        self._copies.wait_event(cast(torch.cuda.Event, after))
        began = _record(self._copies)
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        return began, _record(self._copies)

    def copy_blocks(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Event:
        with torch.cuda.stream(self._blocks):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        return _record(self._blocks)

    def upload(self, values: NDArray[Any], out: Tensor | None = None) -> Tensor:
        staged = torch.from_numpy(values).pin_memory()
        self._uploads.append(staged)
        if out is None:
            out = torch.empty_like(staged, device=self.where)
        self.ops.move(staged, out)
        return out

    def download(self, *tensors: Tensor) -> list[list[Any]]:
        staged = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        for tensor, target in zip(tensors, staged, strict=True):
            self.ops.move(tensor.contiguous(), target)
        self._compute.synchronize()
        self._uploads.clear()
        return [tensor.tolist() for tensor in staged]

    def capture(self, work: Work) -> Work:
        recording = self._recording = _Recording(self._graph_pool)
        try:
            work()
        finally:
            self._recording = None
            recording.end_graph()
        return recording.replay

    def forget_captures(self) -> None:
        self._graph_pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def outside_graph(self, work: Work) -> None:
        if self._recording is None:
            work()
        else:
            self._recording.interrupt(work)

    def release(self) -> None:
        torch.cuda.empty_cache()


def _record(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class _Recording:
    """A pass as CUDA graphs, with the products by streamed tiles left as calls between them.

    The ring therefore runs the same way in eager and captured passes: any tile may land in any slot, each
    transfer is timed, and prefetch crosses from one step into the next. A resident model is one graph.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._pieces: list[Work] = []
        self._begin_graph()

    def interrupt(self, work: Work) -> None:
        self.end_graph()
        self._pieces.append(work)
        self._begin_graph()

    def replay(self) -> None:
        for piece in self._pieces:
            piece()

    def end_graph(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # nothing follows a streamed head
            self._graph.capture_end()
        self._pieces.append(self._graph.replay)

    def _begin_graph(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
