"""The interface of every source of draft tokens. `registry.py` lists the implementations."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from engine.core.plan import Level
from engine.core.step import Chunk, Step
from engine.device.base import Device
from engine.forward.model_forward import ModelForward
from engine.speculation.acceptance import AcceptanceStats
from engine.speculation.draft import Draft
from engine.speculation.draft_length import DraftLengthPolicy
from engine.weights.source import Progress, WeightSource


@dataclass(frozen=True, slots=True)
class Target:
    """The model that verifies the drafts, at one level of the plan."""

    level: Level
    model: ModelForward


@dataclass(frozen=True, slots=True)
class ProposerResources:
    """What the runner sets aside for drafting. The levels share it, because one runs at a time."""

    device: Device
    """The target's device, with a compute stream of its own."""
    memory: Tensor
    """The bytes of VRAM that the plan reserves for drafting."""
    kv_blocks: Tensor
    draft_model_source: WeightSource | None
    """The checkpoint that `--draft-model` names."""
    progress: Progress
    cleanup: ExitStack
    """The runner closes this when it closes."""


class Proposer(ABC):
    """Drafts tokens for one level. In each step, the speculator calls these methods in order:

    1. `propose`
    2. `before_verify`
    3. `draft_overlapped`, whenever the host waits for the target's forward pass
    4. `wait`
    5. `record_acceptance`, for each draft

    A proposer that needs no device has to implement only `create`, `propose` and `prior_acceptance`.
    """

    model: ModelForward | None = None
    """The model that it drafts with, if any. The runner warms it up."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.length_policy = DraftLengthPolicy(level)
        # The passes of `model` in the current step, before the target's pass and during it.
        self.num_passes = 0
        self.num_overlapped_passes = 0
        self._stats_by_category: defaultdict[int, AcceptanceStats] = defaultdict(AcceptanceStats)

    @classmethod
    @abstractmethod
    def create(cls, targets: Sequence[Target], resources: ProposerResources) -> list[Self]:
        """Returns a proposer for each of these levels."""

    @abstractmethod
    def propose(self, step: Step, drafts: Sequence[Draft]) -> None:
        """Sets or extends the tokens of each draft, and calls `estimate_acceptance` on it."""

    @abstractmethod
    def prior_acceptance(self, category: int) -> float:
        """Returns the acceptance rate to assume for such drafts until it has been measured."""

    def before_verify(self, last_chunks: Sequence[Chunk], drafts: Sequence[Draft], pass_s: float) -> None:
        """Is told of the target's next pass: each sequence's last chunk, and the predicted time."""
        return

    def draft_overlapped(self) -> bool:
        """Does a little drafting for the next step. Returns False once it has no more to do."""
        return False

    def wait(self) -> None:
        """Stops any overlapped drafting, and waits for its own work on the device."""
        return

    def estimate_acceptance(self, draft: Draft) -> None:
        """Sets a draft's acceptance rate. The rate of all sequences is the prior for its own."""
        category = draft.category
        overall_rate = self._stats_by_category[category].rate(self.prior_acceptance(category))
        draft.acceptance_rate = draft.stats_by_category[category].rate(overall_rate)

    def record_acceptance(self, draft: Draft, num_accepted: int, num_drafted: int) -> None:
        self._stats_by_category[draft.category].add(num_accepted, num_drafted)
        draft.stats_by_category[draft.category].add(num_accepted, num_drafted)
