"""A replica whose passes take the time that its plan predicts."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count
from random import Random

from cluster.protocol import Abort, Offer, Report
from cluster.replica.worker import Worker
from engine.core.events import PassTimes, Token
from engine.core.plan import Plan
from engine.core.sizes import round_up
from engine.core.step import Step, StepResult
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
    """Stands in for the runner. Passes vary by 2%, so that replicas do not march in step."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.last_s = 0.0
        self._random = Random(0)
        self._known_s: dict[tuple[int, int, int], float] = {}

    def run(self, step: Step, meanwhile: Callable[[], None]) -> StepResult:
        meanwhile()
        contexts = [chunk.end for chunk in step.chunks if len(chunk.tokens) == 1]
        context = round_up(sum(contexts) // max(len(contexts), 1), 512)
        key = len(contexts), context, round_up(step.token_count - len(contexts), 16)
        if key not in self._known_s:
            self._known_s[key] = pass_time_s(self.plan, *key)
        self.last_s = self._known_s[key] * self._random.uniform(0.98, 1.02)
        tokens: list[list[Token] | None] = [[_TOKEN] * chunk.samples for chunk in step.chunks]
        return StepResult(tokens, PassTimes(0, self.last_s, []))

    def close(self) -> None:
        self._known_s.clear()


class SimulatedReplica:
    def __init__(
        self, model: CostModel, clock: Clock, hear: Callable[[Report], None], max_itl_s: float | None = None
    ) -> None:
        self.engine = Engine(model.plan, model)
        self._model, self._clock, self._hear = model, clock, hear
        self._worker = Worker(self.engine, max_itl_s, lambda: clock.now_s)
        self._inbox: list[Callable[[], None]] = []
        self._busy = False
        hear(Report(self._worker.report().load, card=self._worker.card))

    def send(self, command: Offer | Abort) -> None:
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
            self._clock.after(self._model.last_s, self._turn)
        else:
            self._report()

    def _report(self) -> None:
        self._clock.after(HOP_S, partial(self._hear, self._worker.report()))
