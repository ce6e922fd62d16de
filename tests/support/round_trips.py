"""A tool's round trip on each API, through its real SDK.

Each gives the calls, and then the answer to their results. `between` runs before the second request.
"""

import json

from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.families import CLOCK, WEATHER

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is 21 degrees."
FUNCTIONS = [WEATHER["function"], CLOCK["function"]]


def chat(client, model, stream, forced, between=lambda: None):
    def ask(**fields):
        fields |= {"model": model, "tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 200}
        if not stream:
            return client.chat.completions.create(**fields).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    named = {"type": "function", "function": {"name": "get_weather"}}
    first = ask(messages=[QUESTION], tool_choice=named if forced else "auto")
    calls = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and len({call.id for call in calls}) == len(calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    between()
    second = ask(
        messages=[QUESTION, first.message.model_dump(), *results], tool_choice="none" if forced else "auto"
    )
    assert not second.message.tool_calls
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in calls
    ], second.message.content


def responses(client, model, stream, forced, between=lambda: None):
    def ask(**fields):
        tools = [{"type": "web_search"}, *({"type": "function", **each} for each in FUNCTIONS)]
        fields |= {"model": model, "tools": tools, "temperature": 0, "max_output_tokens": 200, "store": False}
        if not stream:
            return client.responses.create(**fields)
        *events, last = client.responses.create(**fields, stream=True)
        assert [event.sequence_number for event in (*events, last)] == list(range(len(events) + 1))
        assert [e.item for e in events if e.type == "response.output_item.done"] == last.response.output
        return last.response

    first = ask(
        input=QUESTION["content"],
        tool_choice={"type": "function", "name": "get_weather"} if forced else "auto",
    )
    calls = [item for item in first.output if item.type == "function_call"]
    assert first.status == "completed"
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    between()
    second = ask(input=[QUESTION, *first.output, *results], tool_choice="none" if forced else "auto")
    return [(call.name, json.loads(call.arguments)) for call in calls], second.output_text


def messages(client, model, stream, forced, between=lambda: None):
    def ask(**fields):
        tools = [
            {"name": f["name"], "input_schema": f.get("parameters", {"type": "object"})} for f in FUNCTIONS
        ]
        fields |= {"model": model, "tools": tools, "max_tokens": 200, "extra_body": {"temperature": 0}}
        fields["thinking"] = {"type": "adaptive"}
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    first = ask(
        messages=[QUESTION],
        tool_choice={"type": "tool", "name": "get_weather"} if forced else {"type": "auto"},
    )
    calls = [block for block in first.content if block.type == "tool_use"]
    assert first.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    between()
    turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages=turns, tool_choice={"type": "none" if forced else "auto"})
    return [(call.name, call.input) for call in calls], "".join(
        b.text for b in second.content if b.type == "text"
    )


ROUND_TRIPS = {"chat": chat, "responses": responses, "messages": messages}
