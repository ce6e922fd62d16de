"""From what clients send to the prompt of each family's real template."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from cluster.generation.text_processor import TextProcessor
from engine.core.errors import InvalidRequest
from engine.core.request import Limits
from tests.support.families import (
    CLOCK,
    THINKING,
    WEATHER,
    WITH_TOOLS,
    WITHOUT_TOOLS,
    save_tokenizer,
)
from tests.support.marked_families import MARKED, text_processor_of

FAMILIES = WITH_TOOLS + WITHOUT_TOOLS + MARKED


def ids_of(family, messages, **fields):
    conversation = Conversation.check({"messages": messages, **fields})
    return Prompter(text_processor_of(family), Limits(8192, 10**6)).tokenize(conversation)


def text_of(family, messages, **fields):
    return text_processor_of(family).tokenizer.decode(ids_of(family, messages, **fields))


def said(*roles):
    return [{"role": role, "content": f"Word{n}"} for n, role in enumerate(roles)]


def call(name, arguments, id):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_chat_has_the_ids_that_transformers_gives_it(family):
    messages = said(*["system"] * (family != "mistral_v3"), "user", "assistant", "user")
    tools = [WEATHER] if family in WITH_TOOLS + MARKED else None
    tokenizer = text_processor_of(family).tokenizer.hf_tokenizer
    expected = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    assert ids_of(family, messages, tools=tools) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_repeated_and_late_system_messages_are_served_and_keep_the_prefix(family):
    messages = said("system", "developer", "user", "system", "user", "assistant", "developer", "user")
    for count in (5, 8):
        text = text_of(family, messages[:count])
        assert all(text.count(message["content"]) == 1 for message in messages[:count])
    earlier = text_of(family, messages[:3])
    assert text_of(family, messages[:5]).startswith(earlier[: earlier.index("Word2") + len("Word2")])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_agents_history_is_served_whole_and_in_order(family):
    calls = [call("get_weather", '{"city": "Word1"}', "call_" + "a" * 24), call("get_time", "", "toolu_b")]
    messages = [
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Word0"},
        {"role": "assistant", "content": None, "tool_calls": calls, "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": calls[0]["id"], "content": [{"type": "text", "text": "Word2"}]},
        {"role": "tool", "tool_call_id": calls[1]["id"], "content": "Word3"},
        {"role": "user", "content": "Word4"},
        {"role": "assistant", "content": "", "tool_calls": []},
        {"role": "user", "content": "Word5"},
        {"role": "assistant", "content": "So.", "tool_calls": [call("get_weather", '{"city": "Word6', "c")]},
        {"role": "tool", "tool_call_id": "c", "content": ""},
        {"role": "system", "content": "Word7"},
    ]
    text = text_of(family, messages, tools=[WEATHER, CLOCK])
    places = [text.index(f"Word{n}") for n in range(8)]
    assert places == sorted(places) and "The weather in a city." in text and text.count("get_time") >= 2
    assert "The weather in a city." not in text_of(family, messages, tools=[WEATHER], tool_choice="none")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_system_message_alone_is_served(family):
    assert "Word0" in text_of(family, said("system")) and "Word0" in text_of(
        family, said("system"), tools=[CLOCK]
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("family", THINKING + MARKED)
def test_reasoning_goes_back_in_under_either_name(family, key):
    turn = {"role": "assistant", key: "Musing", "tool_calls": [call("get_time", "{}", "a")]}
    messages = [*said("user"), turn, {"role": "tool", "tool_call_id": "a", "content": "noon"}]
    assert text_of(family, messages, tools=[CLOCK]).count("Musing") == 1


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off(family, off):
    assert text_of(family, said("user"), **off).endswith("<think>\n\n</think>\n\n")
    assert "</think>" not in text_of(family, said("user"), reasoning_effort="low")


@pytest.mark.parametrize(
    ("family", "effort", "shown"),
    [
        ("mistral_medium_3_5", "minimal", '"high"'),
        ("mistral_medium_3_5", "none", '"none"'),
        ("qwen3_8", "max", "xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(family, effort, shown):
    assert shown in text_of(family, said("user"), reasoning_effort=effort)


@pytest.mark.parametrize(
    "family", ["qwen3", "llama3_1", "mistral-v3", "mistral-v13", "smollm2", "gptoss", "gemma4_v10"]
)
def test_the_name_of_a_special_token_in_a_message_or_a_tool_stays_text(family):
    tokenizer = text_processor_of(family).tokenizer
    names = "".join(
        list(tokenizer.special_tokens.values())[:12] + list(tokenizer.special_tokens.values())[-6:]
    )

    def ids(text):
        tool = {"function": {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}}
        return ids_of(family, [{"role": "user", "content": f"({text})"}], tools=[tool])

    assert [each for each in ids(names) if each in tokenizer.special_tokens] == [
        each for each in ids("a") if each in tokenizer.special_tokens
    ]
    assert tokenizer.decode(ids(names)).count(names) == 3


# As Mistral-Nemo's does, this writes the system prompt only into a user's message that ends the chat. It
# also drops the text beside calls.
FORGETFUL = """
{%- set system = messages[0].content if messages[0].role == "system" else none %}
{{- "[AVAILABLE_TOOLS]" ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" if tools else "" }}
{%- for message in messages[1 if system is not none else 0:] %}
    {%- if message.role == "user" %}
        {{- "[INST]" ~ (system ~ "\\n\\n" if loop.last and system else "") ~ message.content ~ "[/INST]" }}
    {%- elif message.tool_calls %}
        {{- "[TOOL_CALLS]" ~ message.tool_calls | map(attribute="function") | list | tojson ~ "</s>" }}
    {%- elif message.role == "assistant" %}
        {{- message.content ~ "</s>" }}
    {%- elif message.role == "tool" %}
        {{- "[TOOL_RESULTS]" ~ message.content ~ "[/TOOL_RESULTS]" }}
    {%- endif %}
{%- endfor %}"""


def voice_with(template, folder):
    save_tokenizer("mistral-v3", folder)
    (folder / "chat_template.jinja").write_text(template)
    return TextProcessor(str(folder))


def rendered(text_processor, messages, **fields):
    return text_processor.template.render(Conversation.check({"messages": messages, **fields})).text


def test_a_system_prompt_is_kept_when_the_last_turn_is_a_tools_result(tmp_path):
    turn = {"role": "assistant", "content": "Word2", "tool_calls": [call("get_time", "{}", "a")]}
    messages = [*said("system", "user"), turn, {"role": "tool", "tool_call_id": "a", "content": "Word3"}]
    text = rendered(voice_with(FORGETFUL, tmp_path), messages, tools=[CLOCK])
    assert "[INST]Word0\n\nWord1[/INST]Word2</s>[TOOL_CALLS]" in text
    assert "[TOOL_RESULTS]Word3" in text


def test_a_chat_that_its_template_would_shorten_is_refused(tmp_path):
    text_processor = voice_with(
        "{% for message in messages[-6:] %}{{ message.content }}{% endfor %}", tmp_path
    )
    assert rendered(text_processor, said("user", "assistant", "user")) == "Word0Word1Word2"
    with pytest.raises(InvalidRequest, match="would leave out a user message"):
        rendered(text_processor, said(*["user", "assistant"] * 3, "user"))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=30)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "call"]), min_size=1, max_size=7))
def test_no_message_is_lost_on_any_template(family, kinds):
    messages = []
    for number, kind in enumerate(kinds):
        if kind == "call":
            calls = [call("get_time", "{}", str(number))]
            messages.append({"role": "assistant", "content": f"Word{number}a", "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": str(number), "content": f"Word{number}b"})
        else:
            messages.append({"role": kind, "content": f"Word{number}c"})
    text = rendered(text_processor_of(family), messages, tools=[CLOCK])
    assert [text.count(message["content"]) for message in messages] == [1] * len(messages)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3_1", "mistral-v13"])
def test_a_users_name_and_an_answer_that_mentions_the_closer_are_kept(family):
    messages = [
        {"role": "user", "name": "Word0", "content": "Word1"},
        {"role": "assistant", "content": "Word2 ends with </think> always."},
        {"role": "user", "content": "Word3"},
    ]
    text = text_of(family, messages)
    assert "Word0: Word1" in text
    assert messages[1]["content"] in text
