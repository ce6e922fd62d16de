"""Fits the messages that clients send to what a template accepts.

The opening system messages are joined. Any other changes only if the template would refuse or drop it. Later
messages never change earlier text, so a conversation that grows keeps its cached prefix.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby, takewhile
from operator import itemgetter

from cluster.chat.conversation import Function, Message, ToolCall
from cluster.validation import Json, json_object

_OWN_TOOL_PROMPT = """You can call these functions:
{tools}

To call one, write this, and then wait for its result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True, slots=True)
class Accepts:
    """What a template renders."""

    system: bool
    late_system: bool
    any_order: bool
    """Rather than only user and assistant by turns."""
    no_user: bool
    silence: bool
    """An assistant's message with nothing in it."""
    reasoning: bool
    tools: bool
    text_with_calls: bool
    text_before_calls: bool
    """As a message of its own."""
    many_calls: bool
    user_after_tool: bool
    any_call_id: bool
    names: bool
    """Those of users."""


def described(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    details = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": details}


def fit(messages: Sequence[Message], tools: Sequence[Json], accepts: Accepts) -> list[Json]:
    """If the template does not take tools, they are written into the messages."""
    turns = [_plain(message, accepts) for message in messages]
    if not accepts.silence:
        turns = [t for t in turns if t["role"] != "assistant" or t["content"] or "tool_calls" in t]
    opening = list(takewhile(lambda turn: turn["role"] == "system", turns))
    turns = turns[len(opening) :]
    if not accepts.late_system:
        turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    if not accepts.tools:
        turns = _merge_runs(list(map(_spelt_out, turns)), lambda turn: turn.pop("is_result", False))
        if tools:
            opening.append({"role": "system", "content": _OWN_TOOL_PROMPT.format(tools=_listing(tools))})
    if not accepts.user_after_tool:
        turns = list(_users_in_results(turns))
    if opening:
        turns.insert(0, _merged(opening) | {"role": "system" if accepts.system else "user"})
    if not accepts.any_order:
        turns = _merge_runs(turns, lambda turn: turn["role"] != "tool" and turn["role"])
    first = int(bool(opening) and accepts.system)
    roles = [turn["role"] for turn in turns[first:]]
    if not (accepts.any_order or roles[:1] == ["user"]) or not (accepts.no_user or "user" in roles):
        turns.insert(first, {"role": "user", "content": ""})
    if not accepts.many_calls:
        turns = list(_one_call_each(turns))
    if accepts.tools and not accepts.text_with_calls:
        turns = list(_text_apart_from_calls(turns, accepts))
    return turns


def system_in_last_user(turns: list[Json]) -> list[Json]:
    """Some templates write the system prompt into the user's last message, but only if nothing follows it."""
    system, *rest = turns
    last = max((index for index, turn in enumerate(rest) if turn["role"] == "user"), default=None)
    if last is None:
        return turns
    rest[last] = rest[last] | {"content": _merged([system, rest[last]])["content"]}
    return rest


def keeping_quoted_closer(turn: Json, opener: str, closer: str) -> Json:
    """Unless a turn has reasoning, templates take its text up to a closer for that, and may drop it."""
    text = turn["content"]
    if turn["role"] == "assistant" and closer in text and not text.lstrip().startswith(opener):
        return {"reasoning_content": ""} | turn
    return turn


def announcement(functions: Sequence[Function]) -> str:
    """Tells the model of functions in the middle of a conversation."""
    return f"You can now also call these functions:\n{_listing(map(described, functions))}"


def _plain(message: Message, accepts: Accepts) -> Json:
    role = "system" if message.role == "developer" else message.role
    turn: Json = {"role": role, "content": message.content} | ({"name": message.name} if message.name else {})
    if role == "user" and message.name and not accepts.names:
        turn["content"] = f"{message.name}: {message.content}"
    if role == "tool":
        turn["tool_call_id"] = _call_id(message.tool_call_id, accepts)
    if role == "assistant" and message.tool_calls:
        turn["tool_calls"] = [_plain_call(call, accepts) for call in message.tool_calls]
    reasoning = message.reasoning_content or message.reasoning
    if role == "assistant" and reasoning and accepts.reasoning:
        turn["reasoning"] = turn["reasoning_content"] = reasoning
    return turn


def _plain_call(call: ToolCall, accepts: Accepts) -> Json:
    """Templates want arguments as an object, even those of a call that was cut short."""
    given = call.function.arguments
    arguments = json_object(given.strip() or "{}") if isinstance(given, str) else given
    function = {
        "name": call.function.name,
        "arguments": {"unparsed": given} if arguments is None else arguments,
    }
    return {"id": _call_id(call.id, accepts), "type": "function", "function": function}


def _call_id(given: str, accepts: Accepts) -> str:
    """Mistral's are nine letters or digits."""
    return given if accepts.any_call_id else blake2b(given.encode()).hexdigest()[:9]


def _spelt_out(turn: Json) -> Json:
    if turn["role"] == "tool":
        content = f"<tool_response>\n{turn['content']}\n</tool_response>"
        return {"role": "user", "content": content, "is_result": True}
    calls = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in turn.pop("tool_calls", ())]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _users_in_results(turns: list[Json]) -> Iterator[Json]:
    """What the user says straight after a tool's result goes at the end of that result."""
    run: list[Json] = []
    for turn in turns:
        if run and not (turn["role"] == "user" and run[0]["role"] == "tool"):
            yield _merged(run)
            run = []
        run.append(turn)
    if run:
        yield _merged(run)


def _one_call_each(turns: list[Json]) -> Iterator[Json]:
    """Several calls become a turn for each, followed by its result."""
    calls: list[Json] = []
    for is_result, group in groupby([*turns, {"role": None}], lambda turn: turn["role"] == "tool"):
        run = list(group)
        if is_result:
            places = {call["tool_calls"][0]["id"]: place for place, call in enumerate(calls)}
            answered = [(places.get(turn["tool_call_id"], len(calls)), 1, turn) for turn in run]
            ordered = sorted([(n, 0, call) for n, call in enumerate(calls)] + answered, key=itemgetter(0, 1))
            yield from (turn for _, _, turn in ordered)
            calls = []
            continue
        for turn in run:
            yield from calls
            calls = [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())]
            for later in calls[1:]:
                later["content"] = ""
            if turn["role"] and not calls:
                yield turn


def _text_apart_from_calls(turns: list[Json], accepts: Accepts) -> Iterator[Json]:
    """Text beside a call becomes a message of its own, or failing that is quoted in the next one."""
    note = ""
    for turn in turns:
        if note:
            turn = turn | {"content": f"{note}\n\n{turn['content']}"}
            note = ""
        if "tool_calls" in turn and turn["content"]:
            if accepts.text_before_calls:
                yield {"role": "assistant", "content": turn["content"]}
            else:
                note = f"[With this call you wrote: {turn['content']}]"
            turn = turn | {"content": ""}
        yield turn
    if note:
        yield {"role": "tool", "tool_call_id": turns[-1]["tool_calls"][0]["id"], "content": note}


def _merge_runs(turns: list[Json], key: Callable[[Json], object]) -> list[Json]:
    """Join neighbours that have the same true key."""
    return [turn for same, run in groupby(turns, key) for turn in ([_merged(list(run))] if same else run)]


def _merged(turns: list[Json]) -> Json:
    merged = turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged


def _listing(tools: Iterable[Json]) -> str:
    return "\n".join(_dumps(tool["function"]) for tool in tools)


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
