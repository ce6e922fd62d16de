"""The pinned memory through which the device hands experts to the CPU, and its use in plain torch.

The device writes a job, and then the job's number to `POSTED`. The CPU writes the outputs, and then the same
number to `ANSWERED`. There is one job at a time. The engine's thread takes no part, so a pass can be a graph.
"""

from dataclasses import dataclass
from time import perf_counter_ns, sleep

from torch import Tensor

from engine.device.experts import Routing

# The indexes of `Mailbox.header`. The CPU writes only the last, which has a cache line to itself.
POSTED = 0
LAYER = 1
NUM_PAIRS = 2
ANSWERED = 16

# The indexes of `Mailbox.device_state`.
JOB_NUMBER = 0
FIRST_PAIR = 1
WAIT_NS = 2
HAS_TIMED_OUT = 3

JOB_NUMBER_MASK = 2**30 - 1
_POLL_S = 20e-6


@dataclass(frozen=True, slots=True)
class Mailbox:
    header: Tensor
    """int32."""
    expert_of_pair: Tensor
    """int32 [pair]: the expert, or -1 if the pair is not the CPU's."""
    inputs: Tensor
    """float32 [token, hidden]."""
    outputs: Tensor
    """float32 [pair, hidden]."""
    device_state: Tensor
    """int64, in VRAM: the latest job's number and first pair, this pass's wait, and whether it timed out."""
    timeout_s: float
    """After one wait of this length, the device posts no more jobs, and its results are wrong."""


def post_job(mailbox: Mailbox, layer: int, x: Tensor, routing: Routing, slot_of_expert: Tensor) -> None:
    """See `Ops.post_cpu_job`."""
    expert_of_pair = _experts_without_slot(routing, slot_of_expert)
    if mailbox.device_state[HAS_TIMED_OUT] or not (expert_of_pair >= 0).any():
        return
    mailbox.expert_of_pair[: len(expert_of_pair)] = expert_of_pair
    mailbox.inputs[: len(x)] = x
    mailbox.header[LAYER] = layer
    mailbox.header[NUM_PAIRS] = len(expert_of_pair)
    job_number = (int(mailbox.device_state[JOB_NUMBER]) + 1) & JOB_NUMBER_MASK
    mailbox.device_state[JOB_NUMBER] = job_number
    mailbox.header[POSTED] = job_number


def receive_outputs(mailbox: Mailbox, routing: Routing, slot_of_expert: Tensor, out: Tensor) -> None:
    """See `Ops.receive_cpu_outputs`."""
    pairs = (_experts_without_slot(routing, slot_of_expert) >= 0).nonzero()[:, 0]
    if mailbox.device_state[HAS_TIMED_OUT] or not len(pairs):
        return
    start_ns = perf_counter_ns()
    if wait_for_answer(mailbox):
        out[pairs] = mailbox.outputs[pairs.cpu()].to(out)
    else:
        mailbox.device_state[HAS_TIMED_OUT] = 1
    mailbox.device_state[WAIT_NS] += perf_counter_ns() - start_ns


def wait_for_answer(mailbox: Mailbox) -> bool:
    """Waits on the host until no job is open. Returns False after the timeout."""
    deadline_ns = perf_counter_ns() + mailbox.timeout_s * 1e9
    while mailbox.header[ANSWERED] != mailbox.header[POSTED]:
        if perf_counter_ns() > deadline_ns:
            return False
        sleep(_POLL_S)
    return True


def _experts_without_slot(routing: Routing, slot_of_expert: Tensor) -> Tensor:
    experts = routing.topk_ids.flatten()
    return experts.masked_fill(slot_of_expert[experts] >= 0, -1)
