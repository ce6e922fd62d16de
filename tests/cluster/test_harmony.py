"""gpt-oss's channels and calls: what the parser reads, and what its real template is given."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.chat.harmony import HARMONY, HARMONY_REASONING
from cluster.chat.parser import ParserConfig
from cluster.generation.text_processor import TextProcessor
from engine.core.events import RequestOutput, Token
from tests.cluster.test_call_slips import FUNCTIONS, RUN
from tests.cluster.test_grammars import PLANT, accepts, begin
from tests.cluster.test_templates import call, said, text_of
from tests.support.cost import count_calls
from tests.support.families import CLOCK, WEATHER
from tests.support.marked_families import marker_tokens, save_tokenizer, text_processor_of
from tests.support.parsing import blocks, generated, parsed, parsed_any_way

CONFIG = ParserConfig(HARMONY_REASONING, HARMONY, FUNCTIONS, has_channels=True)
ANALYSIS = "<|channel|>analysis<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"cmd": "ls"}'
TOOLS = [{"function": function.model_dump()} for function in FUNCTIONS.values()]
HEADERS = [
    "<|channel|>commentary to=functions.run <|constrain|>json",
    "<|channel|>commentary to=functions.run<|constrain|>json",
    "<|channel|>commentary to=functions.run",
    " to=functions.run<|channel|>commentary json",
    " to=functions.run<|channel|>commentary <|constrain|>json",
]
SLIPPED_HEADERS = [
    "<|channel|>analysis to=functions.run code",
    "<|channel|>commentary to=functions.run<|channel|>commentary json",
    "<|channel|>commentary? to=run",
    "<|start|>assistant<|channel|>commentary to=functions.run",
]


def encode(text):
    return text_processor_of("gptoss").tokenizer.encode_continuation(text)


@pytest.mark.parametrize("header", HEADERS + SLIPPED_HEADERS)
def test_a_message_with_a_recipient_is_a_call(header):
    text = f'{header}<|message|>{{"cmd": "ls"}}'
    assert parsed_any_way(CONFIG, text) == [RUN]
    text = f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Listing.{NEXT}{text}"
    expected = [("reasoning", "Hm."), ("text", "Listing."), RUN]
    assert parsed_any_way(CONFIG, text) == expected
    assert generated(begin("gptoss", tools=TOOLS), encode(text)) == expected


@pytest.mark.parametrize("header", HEADERS)
def test_the_grammar_takes_each_header_that_the_model_was_trained_on(header):
    text = f'{header}<|message|>{{"cmd":"ls","cwd":"/","timeout":1}}<|call|>'
    assert accepts("gptoss", f"{ANALYSIS}Hm.{NEXT}{text}", tools=TOOLS, tool_choice="required")
    assert accepts("gptoss", f"{PREAMBLE}Listing.{NEXT}{text}", tools=[*TOOLS, PLANT])
    assert not accepts("gptoss", f"{FINAL}No.<|return|>", tools=TOOLS, tool_choice="required")
    assert not accepts("gptoss", ANALYSIS, tools=TOOLS, tool_choice="required", reasoning_effort="none")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL} So.\n", [("reasoning", "Hm."), ("text", " So.\n")]),
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}C", [("reasoning", "A\n\nB"), ("text", "C")]),
        (f"{PREAMBLE}A{NEXT}{ANALYSIS}{NEXT}{FINAL}B", [("text", "A\n\nB")]),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", [("text", "{}")]),
        (f"{ANALYSIS}Hm.<|end|>{FINAL}So.", [("reasoning", "Hm."), ("text", "So.")]),
        (f"{ANALYSIS}Hm.<|end|>", [("reasoning", "Hm.")]),
        ("No header.", [("text", "No header.")]),
        ("<|channel|>final No marker.", [("text", "No marker.")]),
        ('<|channel|>commentary to=functions.run json{"cmd": "ls"}', [RUN]),
        (f"{CALL}}}{NEXT}{CALL}", [RUN, RUN]),
        ("<|channel|>commentary to=functions.final<|message|>", [("final", "{}")]),
        ("<|channel|>analysis to=python code<|message|>print(1)", [("python", "print(1)")]),
        ("<|channel|>commentary to=assistant<|message|>So.", [("text", "So.")]),
        ("<|channel|>final to=user<|message|>So.", [("text", "So.")]),
        ("<|channel|>commentary to=functions.user<|message|>{}", [("user", "{}")]),
        (f"{ANALYSIS}```\nls{NEXT}{CALL}", [("reasoning", "```\nls"), RUN]),
    ],
)
def test_channels_and_slips_are_read_as_they_were_meant(text, expected):
    assert parsed_any_way(CONFIG, text) == expected
    assert generated(begin("gptoss", tools=TOOLS), encode(text)) == expected


@pytest.mark.parametrize("start", ["", "<|start|>assistant"])
def test_a_new_message_ends_one_that_the_model_left_open(start):
    found = generated(begin("gptoss", tools=TOOLS), encode(f"{ANALYSIS}Hm.{start}{CALL}"))
    assert found == [("reasoning", "Hm."), RUN]


@pytest.mark.parametrize(("header", "kind"), [(ANALYSIS, "reasoning"), (PREAMBLE, "text"), (FINAL, "text")])
def test_markers_that_the_model_spells_out_are_text(header, kind):
    quotation = f"The file says {NEXT}{CALL}<|call|> and no more."
    spelled = [token for character in quotation for token in encode(character)]
    assert generated(begin("gptoss", tools=TOOLS), encode(header) + spelled) == [(kind, quotation)]


def test_a_truncated_response_shows_no_header_and_no_call_that_looks_whole():
    ids = encode(f"{ANALYSIS}Hm.{NEXT}{CALL}")
    for length in range(len(ids)):
        response = begin("gptoss", tools=TOOLS)
        response.advance(RequestOutput("a", [Token(each) for each in ids[:length]], finish_reason="length"))
        for kind, text in blocks(response.whole.parts):
            assert {"reasoning": "Hm.", "run": RUN[1][:-1]}[kind].startswith(text)


def test_without_tools_nothing_is_a_call():
    assert parsed_any_way(replace(CONFIG, call_format=None), CALL) == [("text", RUN[1])]


FRAGMENTS = [*marker_tokens("gptoss"), "analysis", "final", " to=", "functions.run", NEXT, *'{}"\\ \na']


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.booleans())
def test_any_text_reads_the_same_whole_and_in_pieces(fragments, is_truncated):
    whole = parsed_any_way(CONFIG, "".join(fragments), is_truncated)
    assert parsed(CONFIG, fragments, is_truncated=is_truncated) == whole


@pytest.mark.parametrize(
    "repeated", ["<|channel|>a ", "<|start|>", f"{ANALYSIS}a<|end|>", " to=a<|end|>", " \n"]
)
def test_no_response_takes_more_than_linear_work(repeated):
    def work(count):
        response = begin("gptoss", tools=TOOLS)
        ids = encode(repeated) * count
        return count_calls(lambda: generated(response, ids))

    assert work(1600) < 5 * work(400)


def test_a_call_and_a_return_end_the_turn_and_an_end_does_not(tmp_path):
    ids = save_tokenizer("gptoss", tmp_path).convert_tokens_to_ids(["<|end|>", "<|call|>", "<|return|>"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[:1]}))
    assert TextProcessor(str(tmp_path)).tokenizer.eos_ids == set(ids[1:])


@pytest.mark.parametrize(
    ("effort", "shown"),
    [(None, "medium"), ("none", "low"), ("minimal", "low"), ("high", "high"), ("xhigh", "high")],
)
def test_an_effort_becomes_one_that_the_model_knows(effort, shown):
    text = text_of("gptoss", said("user"), reasoning_effort=effort)
    assert f"Reasoning: {shown}\n" in text
    assert text.endswith(ANALYSIS + NEXT) == (effort == "none")


@pytest.mark.parametrize(
    ("fields", "closings"),
    [({"thinking_token_budget": 4}, [NEXT, NEXT + FINAL]), ({"reasoning_effort": "none"}, [NEXT + FINAL])],
)
def test_a_model_that_thinks_again_after_its_limit_is_made_to_answer(fields, closings):
    response = begin("gptoss", **fields)
    for closing in closings:
        thought = [Token(each) for each in encode(ANALYSIS + "a b c d e f")]
        assert response.advance(RequestOutput("a", thought)).needs_resubmit
        assert response.output[-len(encode(closing)) :] == encode(closing)
    assert generated(response, encode("So."))[-1] == ("text", "So.")
    assert "d" not in response.whole.joined("reasoning")


def test_reasoning_is_given_back_until_the_answer_and_the_prefix_is_kept():
    calls = [call("get_weather", '{"city": "Paris"}', "a"), call("get_time", "{}", "b")]
    messages = [
        *said("user"),
        {"role": "assistant", "reasoning": "Musing", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "noon"},
        {"role": "tool", "tool_call_id": "a", "content": "warm"},
        {"role": "assistant", "reasoning": "Again", "content": "More.", "tool_calls": calls[1:]},
        {"role": "tool", "tool_call_id": "b", "content": "later"},
        {"role": "assistant", "reasoning": "Done", "content": "Warm."},
        {"role": "user", "content": "Thanks"},
    ]
    first, second, last = (text_of("gptoss", messages[:n], tools=[WEATHER, CLOCK]) for n in (4, 6, 8))
    assert second.startswith(first) and FINAL not in second
    assert f"{ANALYSIS}Musing{NEXT} to=functions.get_weather" in first and first.count("Musing") == 1
    assert 'functions.get_time to=assistant<|channel|>commentary<|message|>"noon"' in first
    assert ANALYSIS not in last and "Looking." in last and f"{FINAL}Warm.<|end|>" in last


def test_a_default_that_the_template_cannot_print_is_given_as_text():
    parameters = {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": 2}}}
    text = text_of("gptoss", said("user"), tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert "level?: number, // default: 2," in text


def test_a_continued_answer_has_no_header():
    messages = said("user", "assistant")
    assert text_of("gptoss", messages, continue_final_message=True).endswith(f"{FINAL}Word1")
    response = begin("gptoss", messages=messages, continue_final_message=True)
    assert generated(response, encode(" to=two<|end|>")) == [("text", " to=two")]
