"""The HTTP API over a real engine and a real socket, without Ray."""

import json

import openai
import pytest

from cluster.text.tokenizer import ModelTokenizer
from tests.support.http import fetch, metrics, open_completion, wait_until
from tests.support.in_process import CONTEXT, serve
from tests.support.models import oracle_logits

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny_chat):
    with serve(tiny_chat) as served:
        yield served


def test_a_streamed_chat_equals_the_whole_one_and_keeps_openais_order(served):
    ask = {
        "model": "tiny",
        "messages": HELLO,
        "seed": 3,
        "max_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = served.client.chat.completions.create(**ask)
    opening, *middle, finish, usage = served.client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert opening.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == whole.choices[0].message.content
    streamed = [entry for chunk in middle for entry in chunk.choices[0].logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in whole.choices[0].logprobs.content]
    assert (
        b"".join(bytes(e.bytes) for e in streamed).decode(errors="replace")
        == whole.choices[0].message.content
    )
    assert {len(entry.top_logprobs) for entry in streamed} == {2}
    assert finish.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert usage.choices == [] and usage.usage.completion_tokens == whole.usage.completion_tokens == 12
    assert usage.usage.prompt_tokens_details.cached_tokens == 16


def test_completions_take_text_ids_and_batches_of_either(served, tiny_chat):
    def complete(prompt):
        return served.client.completions.create(model="tiny", prompt=prompt, temperature=0, logprobs=1)

    texts = ["Once upon a time", "def main():"]
    ids = [ModelTokenizer(str(tiny_chat)).encode(text) for text in texts]
    expected = [complete(text).choices[0].text for text in texts]
    assert complete(ids[0]).choices[0].text == expected[0] != expected[1]
    for batch in (complete(texts), complete(ids)):
        assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(expected))
        assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (sum(map(len, ids)), 32)
    logprobs = batch.choices[0].logprobs
    assert logprobs.top_logprobs == [
        dict([pair]) for pair in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]


def test_choices_differ_repeat_with_their_seed_and_share_their_prompts_blocks(served):
    # The pool could not hold two copies of this prompt.
    ask = {"model": "tiny", "prompt": list(range(100, 400)), "seed": 5, "max_tokens": 6, "logprobs": 0}
    before = metrics(served.url)
    whole = served.client.completions.create(**ask, n=4)
    wait_until(
        lambda: metrics(served.url)["generation_tokens_total"] - before["generation_tokens_total"] == 24
    )
    after, texts = metrics(served.url), [choice.text for choice in whole.choices]
    assert after["prefix_cache_hits_total"] - before["prefix_cache_hits_total"] == 3 * 288
    assert after["passes_total"] - before["passes_total"] < 20, "they decoded together"
    assert (len(set(texts)), whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 300, 24)
    assert served.client.completions.create(**ask).choices[0].text == texts[0]
    chunks = [chunk.choices[0] for chunk in served.client.completions.create(**ask, n=4, stream=True)]
    assert ["".join(each.text for each in chunks if each.index == n) for n in range(4)] == texts
    chat = served.client.chat.completions.create(model="tiny", messages=HELLO, n=3, max_tokens=4)
    assert [choice.index for choice in chat.choices] == [0, 1, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompts_logprobs_as_transformers_does(served, tiny_chat, stream, max_tokens):
    text = "The race carries é🦊 water to the wheel. " * 4
    ids = served.text_processor.tokenizer.encode(text)
    expected = oracle_logits(tiny_chat, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
    ask = {"model": "tiny", "echo": True, "logprobs": 2, "max_tokens": max_tokens, "n": 2}
    reply = served.client.completions.create(
        **ask, prompt=[text, text] if stream else [ids, ids], stream=stream
    )
    firsts = {}
    for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
        firsts.setdefault(choice.index, choice)
    assert len(firsts) == 4
    for choice in firsts.values():
        logprobs = choice.logprobs
        assert choice.text.startswith(text) and (max_tokens or choice.text == text)
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=2e-3)
        assert {len(top) for top in logprobs.top_logprobs[1:]} == {2}
        assert text[logprobs.text_offset[len(ids) - 4] :].startswith(logprobs.tokens[len(ids) - 4])
        assert stream or len(logprobs.tokens) == len(ids) + max_tokens


def test_min_tokens_outlasts_eos_and_stop_strings(served):
    ask = {
        "model": "tiny",
        "prompt": "a",
        "logit_bias": {"2": 100, "260": 50},
        "stop": "the",
        "max_tokens": 30,
    }
    reply = served.client.completions.create(**ask, extra_body={"min_tokens": 20})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" the" * 20, "stop")


def test_tokenize_agrees_with_usage_and_detokenize_undoes_it(served):
    def post(route, **body):
        return json.loads(fetch(f"{served.url}/{route}", body)[1])

    text = "Water é🦊 wheel<|im_end|>" * 200
    tokens = post("tokenize", prompt=text)
    assert tokens["count"] == len(tokens["tokens"]) > tokens["max_model_len"] == CONTEXT
    assert post("detokenize", tokens=tokens["tokens"]) == {"prompt": text}
    chat = {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}
    usage = post("v1/chat/completions", **chat, max_tokens=0)["usage"]
    assert post("tokenize", **chat)["count"] == usage["prompt_tokens"] == usage["total_tokens"]
    assert post("detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert post("tokenize")["error"]["param"] == "body"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_the_reply_and_frees_the_request(served, stream):
    ask = {"model": "tiny", "prompt": "Once", "temperature": 0}
    text = served.client.completions.create(**ask).choices[0].text
    stop = text[15:24]
    reply = served.client.completions.create(**ask, max_tokens=500, stop=stop, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"
    wait_until(lambda: metrics(served.url)["kv_cache_usage_perc"] == 0)


def test_eos_ends_a_reply_unless_ignored_and_max_tokens_is_clamped(served):
    ask = {"model": "tiny", "prompt": [5] * (CONTEXT - 9), "max_tokens": 30_000, "logit_bias": {"2": 100}}
    stopped = served.client.completions.create(**ask)
    ignoring = served.client.completions.create(**ask, extra_body={"ignore_eos": True})
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert (ignoring.choices[0].finish_reason, ignoring.usage.total_tokens) == ("length", CONTEXT)
    assert ignoring.usage.prompt_tokens_details.cached_tokens == CONTEXT - 16


def test_nulls_unknown_fields_content_parts_and_the_developer_role_are_accepted(served):
    def ask(messages, **extra):
        body = {"messages": messages, "temperature": 0, "max_completion_tokens": 4} | extra
        return json.loads(fetch(f"{served.url}/v1/chat/completions", body)[1])["choices"][0]["message"]

    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}], "name": None}, *HELLO]
    odd = {"stop": None, "stream": None, "n": 1, "tools": [], "user": "x", "novel": {"a": 1}}
    assert ask(parts, **odd) == ask([{"role": "system", "content": "Be brief"}, *HELLO])


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_every_api_takes_every_name_for_the_token_limit(served, route, name):
    asked = {"completions": {"prompt": "Hello"}, "responses": {"input": HELLO}}.get(
        route, {"messages": HELLO}
    )
    body = asked | {"ignore_eos": True, name: 3}
    usage = json.loads(fetch(f"{served.url}/v1/{route}", body)[1])["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 3


def test_a_body_may_start_with_a_byte_order_mark(served):
    assert fetch(f"{served.url}/tokenize", '{"prompt": "a"}'.encode("utf-8-sig"))[0] == 200


BAD_REQUESTS = [
    ("completions", {"prompt": [49216]}, "prompt"),
    ("completions", {"prompt": [1, "a"]}, "prompt"),
    ("completions", {"prompt": [True]}, "prompt"),
    ("completions", {"prompt": []}, "prompt"),
    ("completions", {"prompt": ["fine", ""]}, "prompt"),
    ("completions", {}, "prompt"),
    ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
    ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature"),
    ("completions", {"prompt": "a", "max_tokens": -1}, "max_tokens"),
    ("completions", {"prompt": "a", "seed": 10**30}, "seed"),
    ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
    ("completions", {"prompt": "a", "logit_bias": {"99999": 1}}, "logit_bias"),
    ("completions", {"prompt": "a", "stop": [3]}, "stop[0]"),
    ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("completions", {"prompt": "a", "min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ("completions", {"prompt": "a", "guided_json": {"type": "object"}}, "guided_json"),
    ("completions", {"prompt": "a", "lora_path": "b"}, "lora_path"),
    ("completions", {"prompt": "\ud800"}, "body"),
    ("completions", b"{", "body"),
    ("completions", b'{"prompt": "\xff"}', "body"),
    ("completions", b"[" * 5000, "body"),
    ("completions", [], "body"),
    ("chat/completions", {"messages": []}, "messages"),
    ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0]"),
    ("chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    (
        "chat/completions",
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "messages[0].content",
    ),
    ("chat/completions", {"messages": HELLO, "n": 0}, "n"),
    ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0].function"),
    (
        "chat/completions",
        {"messages": HELLO, "tools": [{"function": {"name": "a b"}}]},
        "tools[0].function.name",
    ),
    ("chat/completions", {"messages": HELLO, "tools": [{"function": {"name": "a"}}] * 2}, "tools"),
    ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
    (
        "chat/completions",
        {"messages": HELLO, "tool_choice": {"type": "function", "name": "a"}},
        "tool_choice",
    ),
    ("chat/completions", {"messages": HELLO, "response_format": {"type": "json_schema"}}, "response_format"),
    ("chat/completions", {"messages": HELLO, "reasoning_effort": "huge"}, "reasoning_effort"),
    ("chat/completions", {"messages": HELLO, "audio": {}}, "audio"),
    ("responses", {"input": "a", "previous_response_id": "b"}, "previous_response_id"),
    ("responses", {"input": [{"type": "item_reference", "id": "b"}]}, "input[0].type"),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
    (
        "chat/completions",
        {"messages": HELLO, "chat_template_kwargs": {"eos_token": "x"}},
        "chat_template_kwargs",
    ),
    ("embeddings", {"input": "a"}, "route"),
    ("audio/speech", {"input": "a"}, "route"),
    ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
    (
        "chat/completions",
        {"messages": HELLO, "chat_template_kwargs": {"tokenize": True}},
        "chat_template_kwargs",
    ),
    (
        "chat/completions",
        {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
        "chat_template_kwargs",
    ),
]


def test_bad_input_gets_a_400_that_names_the_field_and_disturbs_nobody(served):
    ask = {"model": "tiny", "prompt": "Once", "temperature": 0, "max_tokens": len(BAD_REQUESTS) + 1}
    expected = served.client.completions.create(**ask).choices[0].text
    with served.r0.gated() as turns:
        healthy = served.client.completions.create(**ask, stream=True)
        for route, body, field in BAD_REQUESTS:
            turns.release()
            status, text = fetch(f"{served.url}/v1/{route}", body)
            error = json.loads(text)["error"]
            assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error"), body
            assert field in error["message"]
    assert "".join(chunk.choices[0].text for chunk in healthy) == expected


def test_an_overlong_streamed_chat_is_refused_before_any_event_with_both_sizes(served):
    messages = [{"role": "user", "content": " word" * 670}]
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 512 .* 700 tokens"
    ) as refusal:
        served.client.chat.completions.create(model="tiny", messages=messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_the_model_is_listed_with_its_real_context_and_others_are_not_found(served):
    assert [(model.id, model.max_model_len) for model in served.client.models.list()] == [("tiny", CONTEXT)]
    with pytest.raises(openai.NotFoundError, match="other"):
        served.client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_a_client_that_hangs_up_is_aborted_within_two_steps(served, stream, queued):
    with served.r0.gated() as turns:
        # Two of these cannot share the pool, so the second one queues.
        ask = {"stream": stream, "max_tokens": 200, "ignore_eos": True}
        passes = metrics(served.url)["passes_total"] + 3
        connections = [open_completion(served.url, prompt=[8 + n] * 300, **ask) for n in range(1 + queued)]
        turns.release(3)
        wait_until(lambda: metrics(served.url)["passes_total"] == passes)
        wait_until(lambda: metrics(served.url)["num_requests_waiting"] == queued)
        for connection in reversed(connections):
            connection.close()
        wait_until(lambda: not served.gateway.requests and not served.r0.replica.thread.inbox.empty())
    wait_until(lambda: metrics(served.url)["kv_cache_usage_perc"] == 0)
    after = metrics(served.url)
    assert after["passes_total"] <= passes + 2 and after["num_requests_waiting"] == 0
