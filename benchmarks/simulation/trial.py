"""Simulates one workload under one routing policy."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from random import Random

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.policies import PolicyFactory, RoundRobin
from benchmarks.simulation.replica import CostModel
from deployments.bench.traffic import Traffic, Turn
from engine.core.events import RequestOutput
from engine.core.plan import Plan
from engine.core.request import Request, SamplingParams

_MEAN_THINK_TIME_S = 5
_WARM_UP_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class Scenario:
    plan: Plan
    num_replicas: int
    traffic: Traffic
    requests_per_s: float
    num_requests: int


@dataclass(slots=True)
class _Chat:
    """A conversation in progress. Its lists start with the current turn."""

    name: str
    history: list[int]
    turns: list[Turn]
    think_times_s: list[float]
    """The user's pause after each turn."""
    sent_s: float = 0
    """When the current turn was sent."""


class Trial:
    """Runs a scenario when it is constructed. Every policy gets the same random conversations."""

    def __init__(self, make_policy: PolicyFactory, scenario: Scenario) -> None:
        self.first_token_s: dict[str, float] = {}
        """The time to the first token by request id, or infinity if the request was rejected."""
        self.end_times_s: list[float] = []

        self._clock = Clock()
        cost_model = CostModel(scenario.plan)
        self.policy = make_policy([cost_model] * scenario.num_replicas, self._clock, self._on_output)

        self._chat_by_request_id: dict[str, _Chat] = {}
        self._text_numbers = count(1)
        self._vocabulary_size = scenario.plan.spec.vocabulary
        self._num_open_chats = 0

        self._schedule_chats(scenario)
        self._clock.run(until=lambda: self._num_open_chats == 0)

    def p95_first_token_s(self) -> float:
        """Returns the 95th percentile, leaving out the requests that warm the caches."""
        times_s = list(self.first_token_s.values())
        num_warm_up = int(_WARM_UP_SHARE * len(times_s))
        times_s = sorted(times_s[num_warm_up:])
        return times_s[int(0.95 * len(times_s))]

    def _schedule_chats(self, scenario: Scenario) -> None:
        """Starts conversations as a Poisson process."""
        random = Random(0)
        prefixes: dict[int, list[int]] = {}
        arrival_s = 0.0
        num_requests = 0
        for index, conversation in enumerate(scenario.traffic.conversations(random)):
            num_turns = len(conversation.turns)
            num_requests += num_turns
            if num_requests > scenario.num_requests:
                break

            if conversation.prefix not in prefixes:
                prefixes[conversation.prefix] = self._unique_tokens(conversation.prefix_tokens)
            chat = _Chat(
                name=str(index),
                history=prefixes[conversation.prefix],
                turns=list(conversation.turns),
                think_times_s=[random.expovariate(1 / _MEAN_THINK_TIME_S) for _ in range(num_turns)],
            )
            self._clock.call_later(arrival_s, partial(self._send_turn, chat))
            self._num_open_chats += 1
            arrival_s += random.expovariate(scenario.requests_per_s / num_turns)

    def _unique_tokens(self, num_tokens: int) -> list[int]:
        """Returns tokens that start with a serial number, so that they match no other text."""
        high_digit, low_digit = divmod(next(self._text_numbers), self._vocabulary_size)
        tokens = [low_digit, high_digit] + [1] * num_tokens
        return tokens[:num_tokens]

    def _send_turn(self, chat: _Chat) -> None:
        turn = chat.turns[0]
        chat.history = chat.history + self._unique_tokens(turn.new_tokens)
        chat.sent_s = self._clock.now_s

        request_id = f"{chat.name}.{len(chat.turns)}"
        self._chat_by_request_id[request_id] = chat
        self.first_token_s[request_id] = inf
        request = Request(request_id, chat.history, SamplingParams(max_tokens=turn.output_tokens), seed=0)
        self.policy.submit(request, client=chat.name)

    def _on_output(self, output: RequestOutput) -> None:
        request_id = output.request_id
        chat = self._chat_by_request_id.get(request_id)
        if chat is None:
            return
        if output.tokens and self.first_token_s[request_id] == inf:
            self.first_token_s[request_id] = self._clock.now_s - chat.sent_s
        if not output.is_last:
            return

        del self._chat_by_request_id[request_id]
        self.end_times_s.append(self._clock.now_s)
        finished_turn = chat.turns.pop(0)
        if output.error or not chat.turns:
            self._num_open_chats -= 1
            return
        # A simulated replica always generates the token 0.
        chat.history = chat.history + [0] * finished_turn.output_tokens
        self._clock.call_later(chat.think_times_s.pop(0), partial(self._send_turn, chat))


def saturated_requests_per_s(plan: Plan, traffic: Traffic) -> float:
    """Returns one replica's throughput under round-robin, when requests are always waiting."""
    scenario = Scenario(plan=plan, num_replicas=4, traffic=traffic, requests_per_s=1e6, num_requests=800)
    end_times_s = Trial(RoundRobin, scenario).end_times_s

    # The replicas are not saturated at the start and the end.
    first = scenario.num_requests // 20
    last = scenario.num_requests * 9 // 10
    requests_per_s = (last - first) / (end_times_s[last] - end_times_s[first])
    return requests_per_s / scenario.num_replicas
