"""One workload through one policy."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from math import inf
from random import Random

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.policies import Policy, RoundRobin
from benchmarks.simulation.replica import CostModel
from deployments.bench.traffic import Traffic, Turn
from engine.core.events import RequestOutput
from engine.core.plan import Plan
from engine.core.request import Request, SamplingParams

_THINKING_S = 5
_WARM_UP_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class _Chat:
    name: str
    history: list[int]
    turns: list[Turn]
    pauses_s: list[float]


class Trial:
    """Conversations arrive at random, at `rate` requests a second. Every policy gets the same ones."""

    def __init__(
        self, kind: type[Policy], plan: Plan, replicas: int, traffic: Traffic, rate: float, requests: int
    ) -> None:
        self.clock = Clock()
        self.policy = kind(CostModel(plan), replicas, self.clock, self._hear)
        self.first_token_s: dict[str, float] = {}
        """Infinite for a request that was rejected."""
        self.ends_s: list[float] = []
        self._sent: dict[str, tuple[float, _Chat]] = {}
        self._words = count(1)
        self._vocabulary = plan.spec.vocabulary
        self._open = 0

        random, due_s, prefixes = Random(0), 0.0, dict[int, list[int]]()
        for index, each in enumerate(traffic.conversations(random)):
            if (requests := requests - len(each.turns)) < 0:
                break
            prefix = prefixes.setdefault(each.prefix, self._text(each.prefix_tokens))
            pauses_s = [random.expovariate(1 / _THINKING_S) for _ in each.turns]
            self.clock.call_later(due_s, partial(self._ask, _Chat(str(index), prefix, each.turns, pauses_s)))
            due_s += random.expovariate(rate / len(each.turns))
            self._open += 1
        self.clock.run(until=lambda: not self._open)

    def p95_s(self) -> float:
        """Of the time to the first token, once the caches are warm."""
        times_s = list(self.first_token_s.values())
        times_s = sorted(times_s[int(_WARM_UP_SHARE * len(times_s)) :])
        return times_s[int(0.95 * len(times_s))]

    def _text(self, tokens: int) -> list[int]:
        """Unlike any other."""
        high, low = divmod(next(self._words), self._vocabulary)
        return [low, high, *[1] * tokens][:tokens]

    def _ask(self, chat: _Chat) -> None:
        turn, name = chat.turns[0], f"{chat.name}.{len(chat.turns)}"
        chat = replace(chat, history=chat.history + self._text(turn.new_tokens))
        self._sent[name], self.first_token_s[name] = (self.clock.now_s, chat), inf
        request = Request(name, chat.history, SamplingParams(max_tokens=turn.output_tokens), seed=0)
        self.policy.submit(request, client=chat.name)

    def _hear(self, update: RequestOutput) -> None:
        if update.request_id not in self._sent:
            return
        sent_s, chat = self._sent[update.request_id]
        if update.tokens and self.first_token_s[update.request_id] == inf:
            self.first_token_s[update.request_id] = self.clock.now_s - sent_s
        if not update.is_last:
            return
        del self._sent[update.request_id]
        self.ends_s.append(self.clock.now_s)
        if update.error or len(chat.turns) == 1:
            self._open -= 1
        else:
            history = chat.history + [0] * chat.turns[0].output_tokens
            following = _Chat(chat.name, history, chat.turns[1:], chat.pauses_s[1:])
            self.clock.call_later(chat.pauses_s[0], partial(self._ask, following))


def capacity(plan: Plan, traffic: Traffic) -> float:
    """The requests a second that each replica finishes under round-robin when it always has more waiting."""
    replicas, requests = 4, 800
    ends_s = Trial(RoundRobin, plan, replicas, traffic, rate=1e6, requests=requests).ends_s
    first, last = requests // 20, requests * 9 // 10
    return (last - first) / (ends_s[last] - ends_s[first]) / replicas
