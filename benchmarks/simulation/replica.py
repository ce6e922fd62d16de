"""A replica whose passes take the time that its plan predicts."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count
from random import Random

import numpy as np

from cluster.protocol import Order, Report
from cluster.replica.worker import Worker
from engine.core.events import Move, PassTimes, Token
from engine.core.plan import Plan
from engine.core.sizes import round_up
from engine.core.step import Resize, Step, StepResult
from engine.engine import Engine
from engine.planning.cost import pass_time_s

HOP_S = 0.002
"""Between an ingress and a replica, each way."""
_TOKEN = Token(0)


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (self.now_s + delay_s, next(self._order), action))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now_s, _, action = heapq.heappop(self._agenda)
            action()


class CostModel:
    """The times of a plan's passes. They vary by 2%, so that replicas do not march in step."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._random = Random(0)
        self._known_s: dict[tuple[int, int, int, int], float] = {}

    def pass_s(self, level: int, step: Step) -> float:
        contexts = [chunk.end for chunk in step.chunks if len(chunk.tokens) == 1]
        context = round_up(sum(contexts) // max(len(contexts), 1), 512)
        key = level, len(contexts), context, round_up(step.token_count - len(contexts), 16)
        if key not in self._known_s:
            self._known_s[key] = pass_time_s(self.plan.levels[level], *key[1:])
        return self._known_s[key] * self._random.uniform(0.98, 1.02)


class SimulatedRunner:
    """Its blocks have no bytes, but take their time on the link."""

    model_digest = "simulated"
    kv_fingerprint = "simulated"

    def __init__(self, model: CostModel) -> None:
        self.host_memory = np.empty((model.plan.host_blocks, 0), np.uint8)
        self.last_s = 0.0
        self._model, self._level = model, 0

    def move(self, step: Step) -> list[Move]:
        plan, nbytes = self._model.plan, 0
        for move in step.moves:
            if isinstance(move, Resize):
                old, new = (plan.levels[n].memory.resident_bytes for n in (self._level, move.level))
                nbytes, self._level = nbytes + max(new - old, 0), move.level
            elif move.kind not in ("save_ahead", "compact"):
                nbytes += plan.block_bytes
        self.last_s = nbytes / plan.hardware.link_bytes_per_s
        return []

    def run(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        meanwhile()
        pass_s = self._model.pass_s(self._level, step)
        self.last_s += pass_s
        tokens: list[list[Token] | None] = [[_TOKEN] * chunk.samples for chunk in step.chunks]
        return StepResult(tokens, PassTimes(0, pass_s, []))

    def close(self) -> None:
        return


class SimulatedReplica:
    def __init__(
        self, model: CostModel, clock: Clock, hear: Callable[[Report], None], max_itl_s: float | None = None
    ) -> None:
        self._runner, self._clock, self._hear = SimulatedRunner(model), clock, hear
        self.engine = Engine(model.plan, self._runner)
        self._worker = Worker(self.engine, max_itl_s, lambda: clock.now_s)
        self._inbox: list[Callable[[], None]] = []
        self._busy = False
        hear(Report(self._worker.report().load, card=self._worker.card))

    def send(self, command: Order) -> None:
        self.call(partial(self._worker.apply, command))

    def call(self, action: Callable[[], None]) -> None:
        """Between two passes, once the message has arrived."""

        def arrive() -> None:
            self._inbox.append(action)
            if not self._busy:
                self._turn()

        self._clock.after(HOP_S, arrive)

    def _turn(self) -> None:
        while self._inbox:
            self._inbox.pop(0)()
        self._busy = self._worker.has_work
        if self._busy:
            self._worker.step(meanwhile=self._report)
            self._clock.after(self._runner.last_s, self._turn)
        else:
            self._report()

    def _report(self) -> None:
        self._clock.after(HOP_S, partial(self._hear, self._worker.report()))
