"""Rewrites a client's messages into a form that the chat template can render.

The leading system messages are merged. Any other message changes only if the template
would refuse or drop it. A later message never changes earlier text, so a growing
conversation keeps its cached prefix.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby, takewhile

from cluster.chat.conversation import Function, Message, ToolCall
from cluster.chat.reasoning import ReasoningFormat
from cluster.validation import Json, parse_json_object

_FALLBACK_TOOL_PROMPT = """You can call these functions:
{tools}

To call one, write this, and then wait for its result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_MISTRAL_CALL_ID_CHARACTERS = 9
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
"""Each template reads a message's reasoning from one of these."""


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """Each field says whether the template renders a chat that has the named feature."""

    system_role: bool
    late_system_message: bool
    any_role_order: bool
    """False if user and assistant messages must alternate."""
    no_user_message: bool
    empty_assistant_message: bool
    reasoning: bool
    reasoning_only_as_block: bool
    """The template reads reasoning from a `thinking` block of the content, and from no field."""
    tools: bool
    text_with_calls: bool
    text_before_calls: bool
    """The text is an assistant message of its own, and the calls are the next one."""
    parallel_calls: bool
    user_after_tool: bool
    any_call_id: bool
    user_names: bool
    any_enum_default: bool
    """False if the default of a parameter with `enum` or `oneOf` must be a string."""


def to_template_tool(function: Function) -> Json:
    """Returns the function as an entry of a template's `tools`."""
    return {
        "type": "function",
        "function": {
            "name": function.name,
            "description": function.description,
            "parameters": function.parameters or {"type": "object", "properties": {}},
        },
    }


def with_defaults_as_text(function: Function) -> Function:
    """Writes the default of each parameter that has `enum` or `oneOf` as a string."""
    properties = function.parameters.get("properties")
    if not isinstance(properties, dict):
        return function
    rewritten = dict(properties)
    for key, schema in properties.items():
        has_choices = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
        if has_choices and not isinstance(schema.get("default", ""), str):
            rewritten[key] = schema | {"default": _dumps(schema["default"])}
    return function.model_copy(update={"parameters": function.parameters | {"properties": rewritten}})


def describe_new_functions(functions: Sequence[Function]) -> str:
    """Returns the text that introduces functions in the middle of a conversation."""
    tools = [to_template_tool(function) for function in functions]
    return f"You can now also call these functions:\n{_format_tools(tools)}"


def adapt_messages(
    client_messages: Sequence[Message], tools: Sequence[Json], supports: TemplateCapabilities
) -> list[Json]:
    """Returns the messages for the template. If it has no `tools`, they are described in text."""
    messages = [_to_template_message(message, supports) for message in client_messages]
    if not supports.empty_assistant_message:
        messages = [message for message in messages if not _is_empty_assistant_message(message)]

    system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
    messages = messages[len(system_messages) :]
    if not supports.late_system_message:
        for message in messages:
            if message["role"] == "system":
                message["role"] = "user"
    if not supports.tools:
        messages = _write_tool_use_as_text(messages)
        if tools:
            tool_prompt = _FALLBACK_TOOL_PROMPT.format(tools=_format_tools(tools))
            system_messages.append({"role": "system", "content": tool_prompt})
    if not supports.user_after_tool:
        messages = _merge_runs(messages, _is_user_after_tool)

    if system_messages:
        system_message = _merge(system_messages)
        if not supports.system_role:
            system_message["role"] = "user"
        messages.insert(0, system_message)
    if not supports.any_role_order:
        messages = _merge_runs(messages, _is_repeated_role)
    _insert_user_message_if_needed(messages, supports)

    if not supports.parallel_calls:
        messages = _split_parallel_calls(messages)
    if supports.tools and not supports.text_with_calls:
        messages = _separate_text_from_calls(messages, supports)
    return messages


def move_system_to_last_user(messages: list[Json]) -> list[Json]:
    """Moves the leading system message's text to the start of the last user message.

    Some templates do this themselves, but drop that text if anything follows the user message.
    """
    system_message, *others = messages
    for index in reversed(range(len(others))):
        message = others[index]
        if message["role"] == "user":
            content = _merge([system_message, message])["content"]
            others[index] = message | {"content": content}
            return others
    return messages


def protect_quoted_end_marker(message: Json, reasoning: ReasoningFormat) -> Json:
    """Adds empty reasoning to an assistant message that only mentions the end marker.

    Otherwise a template takes the text before that marker for reasoning, and may drop it.
    """
    text = message["content"]
    has_inline_reasoning = text.lstrip().startswith(reasoning.start_marker)
    if message["role"] == "assistant" and reasoning.end_marker in text and not has_inline_reasoning:
        return {"reasoning_content": ""} | message
    return message


def with_thinking_block(message: Json) -> Json:
    """Moves the message's reasoning, if it has any, into its content."""
    if not message.get("reasoning"):
        return message
    blocks = [
        {"type": "thinking", "thinking": message["reasoning"]},
        {"type": "text", "text": message["content"]},
    ]
    return _without(message, *REASONING_KEYS) | {"content": blocks}


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}


def _to_template_message(message: Message, supports: TemplateCapabilities) -> Json:
    role = "system" if message.role == "developer" else message.role
    result: Json = {"role": role, "content": message.content}
    if message.name:
        result["name"] = message.name
        if role == "user" and not supports.user_names:
            result["content"] = f"{message.name}: {message.content}"

    if role == "tool":
        result["tool_call_id"] = _to_template_call_id(message.tool_call_id, supports)
    if role == "assistant":
        if message.tool_calls:
            result["tool_calls"] = [_to_template_call(call, supports) for call in message.tool_calls]
        reasoning = message.reasoning_content or message.reasoning
        if reasoning and supports.reasoning:
            result |= dict.fromkeys(REASONING_KEYS, reasoning)
    return result


def _to_template_call(call: ToolCall, supports: TemplateCapabilities) -> Json:
    # Templates need the arguments as an object, even if the call was truncated.
    arguments = call.function.arguments
    if isinstance(arguments, str):
        parsed = parse_json_object(arguments.strip() or "{}")
        arguments = {"unparsed": arguments} if parsed is None else parsed
    return {
        "id": _to_template_call_id(call.id, supports),
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _to_template_call_id(call_id: str, supports: TemplateCapabilities) -> str:
    if supports.any_call_id:
        return call_id
    return blake2b(call_id.encode()).hexdigest()[:_MISTRAL_CALL_ID_CHARACTERS]


def _is_empty_assistant_message(message: Json) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _is_user_after_tool(first: Json, message: Json) -> bool:
    return (first["role"], message["role"]) == ("tool", "user")


def _is_repeated_role(first: Json, message: Json) -> bool:
    role: str = message["role"]
    return role != "tool" and role == first["role"]


def _insert_user_message_if_needed(messages: list[Json], supports: TemplateCapabilities) -> None:
    """Inserts an empty user message after the system message, if the template needs one."""
    has_system_message = bool(messages) and messages[0]["role"] == "system"
    start = 1 if has_system_message else 0
    roles = [message["role"] for message in messages[start:]]
    needs_user_first = not supports.any_role_order and roles[:1] != ["user"]
    needs_any_user = not supports.no_user_message and "user" not in roles
    if needs_user_first or needs_any_user:
        messages.insert(start, {"role": "user", "content": ""})


def _write_tool_use_as_text(messages: list[Json]) -> list[Json]:
    """Writes calls into their message's text, and turns each run of results into a user message."""
    rewritten = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            rewritten.append({"role": "user", "content": "\n\n".join(results)})
            continue
        for message in run:
            texts = [message["content"]] if message["content"] else []
            for call in message.pop("tool_calls", ()):
                texts.append(f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>")
            rewritten.append(message | {"content": "\n".join(texts)})
    return rewritten


def _split_parallel_calls(messages: list[Json]) -> list[Json]:
    """Gives each call an assistant message of its own, which its result follows."""
    rewritten: list[Json] = []
    call_messages: list[Json] = []
    results: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(message)
            continue
        rewritten += _interleave(call_messages, results)
        results = []
        call_messages = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        call_messages[1:] = [_calls_only(later_message) for later_message in call_messages[1:]]
        if not call_messages:
            rewritten.append(message)
    return rewritten + _interleave(call_messages, results)


def _calls_only(message: Json) -> Json:
    return _without(message, *REASONING_KEYS) | {"content": ""}


def _interleave(call_messages: list[Json], results: list[Json]) -> list[Json]:
    """Puts each result after its call. Results that match no call go last."""
    groups = [[message] for message in call_messages]
    group_by_call_id = {group[0]["tool_calls"][0]["id"]: group for group in groups}
    unmatched: list[Json] = []
    for result in results:
        group_by_call_id.get(result["tool_call_id"], unmatched).append(result)
    return [message for group in groups for message in group] + unmatched


def _separate_text_from_calls(messages: list[Json], supports: TemplateCapabilities) -> list[Json]:
    """Moves the text beside a call into a message of its own, or else quotes it in the next one."""
    rewritten = []
    note = ""
    for message in messages:
        if note:
            message = message | {"content": f"{note}\n\n{message['content']}"}
            note = ""
        if "tool_calls" in message and message["content"]:
            if supports.text_before_calls:
                rewritten.append(_without(message, "tool_calls"))
                message = _calls_only(message)
            else:
                note = f"[With this call you wrote: {message['content']}]"
                message = message | {"content": ""}
        rewritten.append(message)

    if note:
        call_id = messages[-1]["tool_calls"][0]["id"]
        rewritten.append({"role": "tool", "tool_call_id": call_id, "content": note})
    return rewritten


def _merge_runs(messages: list[Json], continues_run: Callable[[Json, Json], bool]) -> list[Json]:
    """Merges adjacent messages. `continues_run` gets a run's first message and the next message."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and continues_run(runs[-1][0], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merge(run) for run in runs]


def _merge(messages: list[Json]) -> Json:
    """Returns a copy of the first message that has the text and the calls of them all."""
    texts = [message["content"] for message in messages if message["content"]]
    merged = messages[0] | {"content": "\n\n".join(texts)}
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    return merged


def _format_tools(tools: Iterable[Json]) -> str:
    return "\n".join(_dumps(tool["function"]) for tool in tools)


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
