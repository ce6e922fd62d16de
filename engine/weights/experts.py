"""The decoder's view of a mixture's experts. It hides whether one is cached, fetched or the CPU's."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from engine.core.errors import GenerationError
from engine.core.events import ExpertUse
from engine.core.plan import PassPlan
from engine.device import mailbox, slot_table
from engine.device.base import Device
from engine.device.experts import ExpertMatrices, Routing
from engine.device.mailbox import Mailbox
from engine.weights.expert_costs import ExpertCosts
from engine.weights.expert_slots import ExpertSlots

if TYPE_CHECKING:
    from engine.device.cpu_experts.pool import CpuPool


class ExpertStore:
    """All levels share one store. For each layer call `fetch` and `receive`, and after a pass `end_pass`."""

    def __init__(
        self, plan: PassPlan, device: Device, formats: list[ExpertSlots], box: Mailbox | None
    ) -> None:
        """`formats` are in the order of `ExpertCache.with_others`. There is a mailbox if the CPU helps."""
        self.formats = formats
        self.mailbox = box
        self._plan = plan
        self._device = device
        self._cached = [each for each in formats if not each.cache.is_resident]
        self._places = {
            layer: (each, index) for each in formats for index, layer in enumerate(each.cache.layers)
        }
        self._cpu: CpuPool | None = None
        self._costs: list[ExpertCosts] = []
        self._reported_wait_ns = 0

    @property
    def is_resident(self) -> bool:
        return not self._cached

    def start_cpu(self, num_threads: int) -> None:
        """Compiles the CPU's code and starts its threads, if the plan has any. The weights must be loaded."""
        if self.mailbox is None:
            return
        # Numba takes a while to import, and most models never need it.
        from engine.device.cpu_experts.matrices import describe_matrix
        from engine.device.cpu_experts.pool import CpuPool

        matrices = {}
        for each in self._cached:
            for number, layer in zip(each.cache.layers, each.layers, strict=True):
                gate_up, down = (
                    describe_matrix(on_host.method.view(tuple(on_host.planes)), on_device.bias)
                    for on_host, on_device in zip(layer.on_host, layer.matrices, strict=True)
                )
                matrices[number] = (gate_up, down)
        self._cpu = CpuPool(self.mailbox, matrices, self._plan.spec.activation, num_threads)

    def stop_cpu(self) -> None:
        """Call it once nothing runs on the device."""
        if self._cpu is not None:
            self._cpu.close()
            self._cpu = None

    def reset(self) -> None:
        """Empties the cache, and forgets what was measured: at the start, and after an interrupted pass."""
        for each in self._cached:
            each.clear()
        if self.mailbox is None:
            return
        (state,) = self._device.download(self.mailbox.device_state)
        self._take_wait_s(state)
        if self._cpu is not None:
            # An interrupted pass may have posted a job, and not waited for it.
            if not mailbox.wait_for_answer(self.mailbox, state[mailbox.JOB_NUMBER]):
                raise self._stall_error()
            for each in self._cached:
                self._cpu.take_work(each.cache.layers)

        self._costs = [ExpertCosts(each.cache, self._plan.hardware) for each in self._cached]
        for each, costs in zip(self._cached, self._costs, strict=True):
            self._device.upload(costs.for_device(budget_s=0, num_waiting=0), out=each.table.costs)

    def resize(self, num_slots: int) -> None:
        """Only the first format's cache lends slots to KV."""
        self.formats[0].resize(num_slots)

    def begin_pass(self) -> None:
        if self._cpu is not None:
            self._cpu.wake()

    def fetch(self, layer: int, x: Tensor, routing: Routing) -> tuple[ExpertMatrices, ExpertMatrices]:
        """Queues the copies of some missed experts, and hands the others to the CPU. The host does not wait.

        The matrices that it returns are valid for compute that is queued before the next call.
        """
        slots, index = self._places[layer]
        if not slots.cache.is_resident:
            slots.assign(index, routing)
            if slots.cache.uses_cpu_for(len(x)):
                assert self.mailbox is not None
                self._device.ops.post_cpu_job(
                    self.mailbox, layer, x, routing, slots.table.slot_of_expert[index]
                )
            slots.fetch(index, routing)
        return slots.layers[index].matrices

    def receive(self, layer: int, routing: Routing, out: Tensor) -> None:
        """Queues the wait for the CPU, which completes the experts' outputs."""
        slots, index = self._places[layer]
        if slots.cache.uses_cpu_for(len(routing.topk_ids)):
            assert self.mailbox is not None
            self._device.ops.receive_cpu_outputs(
                self.mailbox, routing, slots.table.slot_of_expert[index], out
            )

    def end_pass(self, expected_s: float) -> ExpertUse:
        """Waits for the pass that has just been queued, and copies earlier promotions meanwhile.

        `expected_s` is about how long it takes. Raises GenerationError if the CPU did not answer.
        """
        if self.is_resident:
            return ExpertUse()
        tensors = [tensor for each in self._cached for tensor in (each.table.counters, each.table.promotions)]
        if self.mailbox is not None:
            tensors.append(self.mailbox.device_state)
        download = self._device.start_download(*tensors)
        for each in self._cached:
            self._device.ops.zero(each.table.counters)
        use = self._promote(expected_s)

        values = download.wait()
        if self.mailbox is not None:
            use.cpu_wait_s = self._take_wait_s(values.pop())
        for number, each in enumerate(self._cached):
            counters, promotions = values[2 * number : 2 * number + 2]
            each.promotions.extend(promotions[: counters[slot_table.PROMOTIONS]])
            self._count(number, counters, use)
        return use

    def _promote(self, pass_s: float) -> ExpertUse:
        """Also gives the next pass its costs, while this one runs."""
        use = ExpertUse()
        if self._cpu is None:
            return use
        for each, costs in zip(self._cached, self._costs, strict=True):
            budget_s = costs.promotion_budget_s(pass_s / len(self._cached))
            num_copied = each.copy_promoted(budget_s, expert_s=costs.fetch.unit_s)
            use.copied_bytes += num_copied * each.cache.record_bytes
            use.promotion_s += num_copied * costs.fetch.unit_s
            self._device.upload(costs.for_device(budget_s, len(each.promotions)), out=each.table.costs)
        return use

    def _count(self, number: int, counters: list[int], use: ExpertUse) -> None:
        """Adds a cached format's part of a pass to `use`, and to its measured costs."""
        slots = self._cached[number]
        num_fetches = counters[slot_table.FETCHES]
        fetch_s = counters[slot_table.FETCH_NS] / 1e9
        use.hits += counters[slot_table.HITS]
        use.misses += counters[slot_table.MISSES]
        use.cpu_experts += counters[slot_table.MISSES] - num_fetches
        use.copied_bytes += num_fetches * slots.cache.record_bytes
        use.fetch_s += fetch_s + slots.unpinned_copy_s
        were_all_pinned = not slots.unpinned_copy_s
        slots.unpinned_copy_s = 0
        if self._cpu is None:
            return

        # Layers that are not pinned have no choice of path, and may wait for the disk, so they set no cost.
        costs = self._costs[number]
        if were_all_pinned:
            costs.add_fetches(fetch_s, num_fetches)
        pinned_s, pinned_work = self._cpu.take_work(slots.pinned_layers)
        costs.cpu_work.add_pass(pinned_s, pinned_work)
        unpinned_s, _ = self._cpu.take_work(slots.cache.layers)
        use.cpu_s += pinned_s + unpinned_s

    def _take_wait_s(self, device_state: list[Any]) -> float:
        if device_state[mailbox.HAS_TIMED_OUT]:
            raise self._stall_error()
        wait_ns: int = device_state[mailbox.WAIT_NS] - self._reported_wait_ns
        self._reported_wait_ns += wait_ns
        return wait_ns / 1e9

    def _stall_error(self) -> GenerationError:
        assert self.mailbox is not None
        return GenerationError(
            f"The CPU's threads did not compute a layer's experts within {self.mailbox.timeout_s:.3g} s. "
            "Look for a host that is swapping or overloaded, or give --cpu-experts off."
        )
