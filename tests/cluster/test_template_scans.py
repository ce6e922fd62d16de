"""The templates that are rewritten for speed render what the published ones do."""

from functools import partial
from itertools import product

import pytest

from cluster.chat.template_scans import shorten_scans
from tests.cluster.test_templates import call
from tests.support.cost import count_calls
from tests.support.families import template_of
from tests.support.marked_families import text_processor_of

REWRITTEN = ["gptoss", "gemma4", *(f"gemma4_v{revision}" for revision in (3, 4, 5, 7, 8, 9, 10))]
QUESTION = [{"role": "user", "content": "Go."}]
ANSWER = [{"role": "assistant", "content": "Done."}]
CALLS = [call("get_time", {}, "a"), call("get_weather", {}, "b")]
TURN = [{"role": "assistant", "content": "", "reasoning": "Hm.", "thinking": "Hm.", "tool_calls": CALLS}]
TOOL_LOOP = TURN + [{"role": "tool", "tool_call_id": each["id"], "content": each["id"]} for each in CALLS]


def render(template, messages):
    tokenizer = text_processor_of("gptoss").tokenizer.hf_tokenizer
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("family", REWRITTEN)
def test_every_order_of_messages_has_the_published_templates_text(family):
    published = template_of(family)
    rewritten = shorten_scans(published)
    assert rewritten != published
    for runs in product([[], QUESTION, ANSWER, TURN, TOOL_LOOP], repeat=3):
        for last in (QUESTION, ANSWER, TOOL_LOOP):
            messages = [message for run in (*runs, last) for message in run]
            assert render(rewritten, messages) == render(published, messages)


def test_a_long_tool_loop_of_gpt_oss_takes_linear_work():
    served = partial(render, text_processor_of("gptoss").tokenizer.hf_tokenizer.chat_template)
    assert count_calls(lambda: served(TOOL_LOOP * 160)) < 5 * count_calls(lambda: served(TOOL_LOOP * 40))


def test_an_edited_template_is_left_as_it_is():
    end_of_scan = "{%- set next_nt.found = true -%}"
    edited = template_of("gemma4_v10").replace(end_of_scan, end_of_scan + "and more")
    assert render(shorten_scans(edited), QUESTION + ANSWER).count("and more") == 1
    assert shorten_scans(edited) == edited
