"""What the engine needs of a device: memory, a compute queue, a copy queue, and marks to order them."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.device.reference import Ops

Work = Callable[[], None]


class Event(Protocol):
    """A point in one of the device's queues."""

    def synchronize(self) -> None:
        """Block the host until the queue has reached it."""

    def query(self) -> bool:
        """Whether the queue has reached it."""

    def elapsed_time(self, later: Any, /) -> float:
        """Milliseconds to another mark, once both are reached."""


def seconds_between(first: Event, second: Event) -> float:
    return first.elapsed_time(second) / 1000


def host_bytes(nbytes: int) -> Tensor:
    """Page-aligned host memory of exactly this size."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # huge pages pin faster, where the system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Device(ABC):
    """The defaults are those of a device that needs no pinning and has no graphs."""

    where: torch.device
    ops: Ops
    overlaps = True
    """Whether copies run beside compute. If not, compute stands still for the whole of each."""

    @abstractmethod
    def record_event(self) -> Event:
        """The point after all compute queued so far."""

    @abstractmethod
    def wait(self, mark: Event) -> None:
        """Hold compute queued from now on until the mark is reached."""

    @abstractmethod
    def copy(self, source: Tensor, target: Tensor, after: Event) -> tuple[Event, Event]:
        """Queue a copy from the host that starts once `after` is reached. Returns its start and end."""

    @abstractmethod
    def copy_blocks(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Event:
        """Queue copies from source to target, either way over the link, on a queue of their own.

        They run in order, and wait for no compute. Returns their end.
        """

    def side_stream(self) -> "Device":
        """The same device with another compute queue, which runs beside this one and gives way to it."""
        return self

    def active(self) -> AbstractContextManager[object]:
        """The context in which the calling thread's torch operations join the compute queue."""
        return nullcontext()

    def allocate(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.where)

    def pin(self, memory: Tensor) -> bool:
        """Let the device read this host memory directly. False if the system refuses."""
        return True

    def unpin(self, memory: Tensor) -> None:
        """Undo `pin`, once no copy reads the memory."""
        return

    def upload(self, values: NDArray[Any], out: Tensor | None = None) -> Tensor:
        """Queue a small contiguous array's move to the device, never behind the copies of weights."""
        tensor = torch.from_numpy(values)
        return tensor.to(self.where) if out is None else out.copy_(tensor)

    def download(self, *tensors: Tensor) -> list[list[Any]]:
        """Wait for all queued compute, and return small tensors' values."""
        return [tensor.tolist() for tensor in tensors]

    def capture(self, work: Work) -> Work:
        """A cheaper way to queue the same work again, on the same addresses. Does not run it."""
        return work

    def forget_captures(self) -> None:
        """Call when no earlier capture will be used again."""
        return

    def outside_graph(self, work: Work) -> None:
        """Queue work that cannot be captured. Each replay of a capture calls it afresh."""
        work()

    def release(self) -> None:
        """Hand memory that nothing refers to back to the system."""
        return
