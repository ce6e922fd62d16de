"""A repository that has only Mistral's tekken.json gives the tokens that mistral-common does."""

import json
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from cluster.generation.text_processor import TextProcessor
from engine.core.errors import ModelError
from engine.core.request import Limits, SamplingParams
from tests.cluster.test_templates import call, said
from tests.engine.test_architectures import FAMILIES
from tests.support.families import WEATHER
from tests.support.in_process import serve
from tests.support.models import save_tiny_model
from tests.support.parsing import generated
from tests.support.round_trips import ROUND_TRIPS

PUBLISHED = files("mistral_common") / "data/tekken_240911.json"
VOCABULARY = 4000
# Devstral Small 2507 and Ministral 3 have version 13, and Mistral Small 3.2 has 11.
VERSIONS = ["v3", "v7", "v11", "v13"]
TEXT = "The mill's  wheel\n\n\tturns 1234 times: é🦊 [INST] </s>[TOOL_CALLS]"


@cache
def shortened_tekken():
    tekken = json.loads(PUBLISHED.read_text())
    config = tekken["config"] | {"default_vocab_size": VOCABULARY, "num_vocab_tokens": VOCABULARY}
    return {"config": config, "vocab": tekken["vocab"][:VOCABULARY]}


def save_tekken(version, folder):
    """The start of a published vocabulary, with the special tokens of the version."""
    tekken = shortened_tekken() | {"config": shortened_tekken()["config"] | {"version": version}}
    if version in ("v11", "v13"):
        names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS] + [
            "[ARGS]",
            "[CALL_ID]",
        ]
        if version == "v13":
            names += ["[THINK]", "[/THINK]"]
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    Path(folder, "tekken.json").write_text(json.dumps(tekken))


def load(folder):
    prompter = Prompter(TextProcessor(str(folder)), Limits(8192, 10**6))
    return prompter, MistralTokenizer.from_file(Path(folder, "tekken.json"))


@cache
def loaded(version):
    with TemporaryDirectory() as folder:
        save_tekken(version, folder)
        return load(folder)


def ids_of(prompter, messages, **fields):
    return prompter.tokenize(Conversation.check({"messages": messages, **fields}))


def oracle_ids(oracle, messages, **fields):
    return oracle.encode_chat_completion(ChatCompletionRequest.from_openai(messages, **fields)).tokens


def tool_loop(**fields):
    turn = {"role": "assistant", "tool_calls": [call("get_weather", '{"city": "Paris"}', "a" * 9)], **fields}
    return [*said("system", "user"), turn, {"role": "tool", "tool_call_id": "a" * 9, "content": "warm"}]


def assert_same_text_and_chat(prompter, oracle):
    text = TEXT.partition("[")[0]
    assert prompter.tokenize(text) == oracle.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert prompter.tokenizer.eos_ids == {oracle.instruct_tokenizer.tokenizer.eos_id}
    messages = [*said("system", "user", "assistant"), {"role": "user", "content": text}]
    assert ids_of(prompter, messages, tools=[WEATHER]) == oracle_ids(oracle, messages, tools=[WEATHER])


@pytest.mark.parametrize("version", VERSIONS)
def test_a_text_and_a_chat_have_mistral_commons_tokens(version):
    assert_same_text_and_chat(*loaded(version))


@pytest.mark.slow
def test_a_whole_published_vocabulary_has_mistral_commons_tokens(tmp_path):
    (tmp_path / "tekken.json").write_bytes(PUBLISHED.read_bytes())
    assert_same_text_and_chat(*load(tmp_path))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_users_text_gains_no_special_token(version):
    prompter, oracle = loaded(version)
    messages = [{"role": "user", "content": TEXT}]
    ours, theirs = ids_of(prompter, messages), oracle_ids(oracle, messages)
    special_tokens = prompter.tokenizer.special_tokens
    assert [each for each in ours if each in special_tokens] == [
        each for each in theirs if each in special_tokens
    ]
    assert prompter.tokenizer.decode(ours) == prompter.tokenizer.decode(theirs)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_call_is_read_and_given_back_as_mistral_common_writes_it(version):
    prompter, oracle = loaded(version)
    fields = {"reasoning_content": "Hm.", "content": "So."} if version == "v13" else {}
    messages = tool_loop(**fields)
    ours = ids_of(prompter, messages, tools=[WEATHER])

    # The oracle gets the id that Headrace derives from the client's.
    messages = json.loads(json.dumps(messages).replace("a" * 9, blake2b(b"a" * 9).hexdigest()[:9]))
    theirs = oracle_ids(oracle, messages, tools=[WEATHER])
    assert ours == theirs

    response = prompter.chat(
        Conversation.check({"messages": messages[:2], "tools": [WEATHER]}), SamplingParams()
    )
    turn = theirs[len(response.request.prompt) : theirs.index(min(prompter.tokenizer.eos_ids))]
    before_call = [("reasoning", "Hm."), ("text", "So.")] if fields else []
    assert generated(response, turn) == [*before_call, ("get_weather", '{"city": "Paris"}')]


# As Ministral 3's does, this reads reasoning only from a block of the content.
THINKING_IN_BLOCKS = """<s>
{%- if messages[0].role == "system" %}[SYSTEM_PROMPT]{{ messages[0].content }}[/SYSTEM_PROMPT]{% endif %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for message in messages %}
    {%- if message.role == "user" %}[INST]{{ message.content }}[/INST]
    {%- elif message.role == "tool" %}[TOOL_RESULTS]{{ message.content }}[/TOOL_RESULTS]
    {%- elif message.role == "assistant" %}
        {%- for block in ([{"text": message.content}] if message.content is string else message.content) %}
            {{- "[THINK]" ~ block.thinking ~ "[/THINK]" if block.thinking else block.text }}
        {%- endfor %}
        {%- for call in message.tool_calls %}
            {{- "[TOOL_CALLS]" ~ call.function.name ~ "[ARGS]" ~ call.function.arguments | tojson }}
        {%- endfor %}</s>
    {%- endif %}
{%- endfor %}"""


def test_reasoning_goes_back_to_a_template_that_reads_it_only_from_a_block(tmp_path):
    save_tekken("v13", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(THINKING_IN_BLOCKS)
    prompter, oracle = load(tmp_path)
    assert prompter.tokenizer.hf_tokenizer.chat_template == THINKING_IN_BLOCKS
    messages = tool_loop(reasoning_content="Hm.", content="So.")
    assert ids_of(prompter, messages, tools=[WEATHER]) == oracle_ids(oracle, messages, tools=[WEATHER])


def test_a_converted_tokenizer_without_a_template_gets_mistral_commons(tmp_path):
    save_tekken("v7", tmp_path)
    TextProcessor(str(tmp_path)).tokenizer.hf_tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    assert_same_text_and_chat(*load(tmp_path))


def test_an_unknown_version_is_refused_by_name(tmp_path):
    save_tekken("v999", tmp_path)
    with pytest.raises(ModelError, match="v999"):
        TextProcessor(str(tmp_path))


def test_a_converted_tokenizer_needs_no_known_version(tmp_path):
    save_tekken("v7", tmp_path)
    TextProcessor(str(tmp_path)).tokenizer.hf_tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    save_tekken("v999", tmp_path)
    tokenizer = TextProcessor(str(tmp_path)).tokenizer
    assert tokenizer.encode("A mill") == loaded("v7")[0].tokenizer.encode("A mill")


def test_thinking_may_end_between_two_quotations():
    prompter, _ = loaded("v13")
    response = prompter.chat(Conversation.check({"messages": said("user")}), SamplingParams())
    ids = prompter.tokenizer.encode_continuation('[THINK]Say "oui"[/THINK]"Oui"')
    assert generated(response, ids) == [("reasoning", 'Say "oui"'), ("text", '"Oui"')]


def test_a_forced_call_goes_out_and_comes_back_on_each_api(tmp_path):
    save_tekken("v13", tmp_path)
    architecture, fields = FAMILIES["ministral3"]
    save_tiny_model(tmp_path, architecture, **fields, vocab_size=VOCABULARY, eos_token_id=2)
    with serve(tmp_path, engine={"kv_tokens": 1024}) as served:
        for api, round_trip in ROUND_TRIPS.items():
            served.r0.script = '[THINK]Hm.[/THINK][TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}'
            client = served.anthropic if api == "messages" else served.client
            found = round_trip(client, "tiny", True, True, lambda: setattr(served.r0, "script", "Warm."))
            assert found == ([("get_weather", {"city": "Paris"})], "Warm.")
