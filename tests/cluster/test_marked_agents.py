"""gpt-oss's and Gemma 4's formats on each API, through the SDKs and tiny models of their architectures."""

import json

import jsonschema
import pytest

from tests.cluster.test_agents import BODIES, Mill
from tests.cluster.test_harmony import ANALYSIS, FINAL, NEXT, PREAMBLE
from tests.support.families import WEATHER
from tests.support.in_process import serve
from tests.support.marked_families import save_family_model
from tests.support.round_trips import QUESTION, RESULT, ROUND_TRIPS
from tests.support.scripted import answer, last_prompt

# What each family writes to open a thought, to close it, to start an answer and to make a call.
SCRIPTS = {
    "gptoss": {
        "open": ANALYSIS,
        "close": NEXT,
        "answer": FINAL,
        "call": f"{PREAMBLE}One moment.{NEXT}<|channel|>commentary to=functions.get_weather "
        '<|constrain|>json<|message|>{"city": "  Paris"}',
    },
    "gemma4_v10": {
        "open": "<|channel>thought\n",
        "close": "\n<channel|>",
        "answer": "",
        "call": 'One moment.<|tool_call>call:get_weather{city:<|"|>  Paris<|"|>}<tool_call|>',
    },
}
FORCED = {"chat/completions": "required", "responses": "required", "messages": {"type": "any"}}


@pytest.fixture(scope="module", params=SCRIPTS)
def server(request, tmp_path_factory):
    folder = save_family_model(request.param, tmp_path_factory.mktemp(request.param))
    with serve(folder, engine={"kv_tokens": 2048, "speculation": "ngram"}) as served:
        served.writes = SCRIPTS[request.param]
        yield served


@pytest.fixture
def served(server):
    server.r0.script = None
    return server


def without_thinking(route):
    return {key: value for key, value in BODIES[route].items() if key != "thinking"} | {
        "reasoning_effort": "none"
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ROUND_TRIPS)
def test_a_call_with_reasoning_goes_out_and_comes_back(served, api, stream):
    thought = "{open}Musing.{close}".format(**served.writes)
    served.r0.script = thought + served.writes["call"]
    client = served.anthropic if api == "messages" else served.client

    def answer_next():
        served.r0.script = served.writes["answer"] + "Warm é."
        if api == "messages":
            # With thinking on, Gemma's template opens a thought after a result.
            served.r0.script = thought + served.r0.script

    calls, text = ROUND_TRIPS[api](client, "tiny", stream, False, answer_next)
    assert (calls, text) == ([("get_weather", {"city": "  Paris"})], "Warm é.")
    assert [last_prompt(served).count(each) for each in (thought, "One moment.", RESULT)] == [1, 1, 1]


@pytest.mark.parametrize("route", BODIES)
def test_random_weights_make_a_valid_call_when_one_is_forced(served, route):
    body = without_thinking(route)
    body |= {"tools": body["tools"][:1], "tool_choice": FORCED[route], "parallel_tool_calls": False}
    response = answer(served, route, **body, max_tokens=300, seed=1)
    if route == "messages":
        arguments = response["content"][-1]["input"]
    elif route == "responses":
        arguments = json.loads(response["output"][-1]["arguments"])
    else:
        arguments = json.loads(response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    jsonschema.validate(arguments, WEATHER["function"]["parameters"])


def test_random_weights_follow_a_schema(served):
    ask = {"model": "tiny", "extra_body": {"reasoning_effort": "none", "seed": 1}}
    chat = served.client.chat.completions.parse(**ask, messages=[QUESTION], response_format=Mill)
    assert isinstance(chat.choices[0].message.parsed, Mill)
    assert isinstance(served.client.responses.parse(**ask, input="Go", text_format=Mill).output_parsed, Mill)
    form = {"type": "json_schema", "schema": Mill.model_json_schema() | {"additionalProperties": False}}
    message = served.anthropic.messages.create(
        **ask, messages=[QUESTION], max_tokens=200, output_config={"format": form}
    )
    assert Mill.model_validate_json(message.content[-1].text)


def test_a_forced_custom_tool_gets_text_under_its_grammar(served):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-c]{5}"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}]
    fields = {"tools": tools, "tool_choice": "required", "reasoning": {"effort": "none"}}
    (item,) = answer(served, "responses", input="Go", **fields)["output"]
    assert item["type"] == "custom_tool_call" and len(item["input"]) == 5 and set(item["input"]) <= set("abc")


def test_a_budget_ends_the_thought_and_the_model_answers(served):
    def script(request):
        if not request.output:
            return served.writes["open"] + "so " * 100
        return served.text_processor.tokenizer.decode(request.output) + served.writes["answer"] + "Warm."

    served.r0.script = script
    thinking = {"type": "enabled", "budget_tokens": 12}
    message = served.anthropic.messages.create(
        model="tiny", messages=[QUESTION], max_tokens=200, thinking=thinking
    )
    thought, text = message.content
    assert 0 < thought.thinking.count("so") <= 12 and text.text == "Warm."
