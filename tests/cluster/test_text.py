"""From ids to text and back."""

import json
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer, decoders, models, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from cluster.chat.conversation import Conversation, JsonSchema
from cluster.chat.grammar import build_json_grammar
from cluster.generation.prompts import Prompter
from cluster.generation.text_processor import TextProcessor
from cluster.text.detokenizer import Detokenizer
from cluster.text.stop_strings import StopStringMatcher
from cluster.text.tokenizer import ModelTokenizer
from cluster.text.vocabulary import Vocabulary
from engine.core.errors import InvalidRequest, ModelError
from engine.core.events import RequestOutput, Token
from engine.core.request import Limits, SamplingParams
from tests.support.cost import count_calls
from tests.support.families import save_tokenizer, text_processor_of

LIMITS = Limits(max_model_len=40_000, vocabulary=49152)


@pytest.fixture(scope="module")
def text_processor(tiny_chat):
    return TextProcessor(str(tiny_chat))


@pytest.fixture(scope="module")
def tokenizer(text_processor):
    return text_processor.tokenizer


def completer(text_processor):
    return lambda prompt, sampling: Prompter(text_processor, LIMITS).complete([prompt], sampling)[0]


@pytest.fixture(scope="module")
def byte_ids(tokenizer):
    return {raw[0]: token for token in range(1000) if len(raw := tokenizer.token_bytes(token)) == 1}


@pytest.fixture(scope="module")
def sentencepiece():
    """Decodes as Llama 2's and Mistral's tokenizers do. Ids below 256 are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581red", "\u2581green"]
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def pieces_of(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(Vocabulary(tokenizer), context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


FRAGMENTS = st.sampled_from([b"a", b" ", "é".encode(), "🦊".encode(), "🦊".encode()[:2], b"\x80", b"\xbf"])


@given(st.lists(FRAGMENTS).map(b"".join), st.lists(FRAGMENTS).map(b"".join))
@example(prompt="x🦊".encode()[:3], output="🦊".encode()[2:] + b"a")
def test_any_bytes_decode_as_python_does_and_never_include_the_prompt(tokenizer, byte_ids, prompt, output):
    context, tokens = ([byte_ids[byte] for byte in raw] for raw in (prompt, output))
    assert "".join(pieces_of(tokenizer.backend, tokens, context)) == output.decode(errors="replace")


def test_an_emoji_is_held_until_it_is_whole(tokenizer, byte_ids):
    assert pieces_of(tokenizer.backend, [byte_ids[byte] for byte in "🦊".encode()]) == ["", "", "", "🦊", ""]


def test_a_stray_byte_after_sent_text_does_not_break_a_byte_fallback_decoder(sentencepiece):
    assert "".join(pieces_of(sentencepiece, [256, *"é".encode(), 0x80, 257, 256])) == "redé\ufffd green red"


def test_a_completion_keeps_its_leading_space(sentencepiece):
    assert "".join(pieces_of(sentencepiece, [257], context=[256])) == " green"


@pytest.mark.parametrize("family", ["qwen3", "mistral-v3", "mistral-v13"])
@given(data=st.data())
def test_any_tokens_give_the_text_that_the_tokenizer_decodes(family, data):
    backend = text_processor_of(family).tokenizer.backend
    tokens = data.draw(st.lists(st.integers(0, backend.get_vocab_size() + 2), max_size=12))
    detokenizer = Detokenizer(text_processor_of(family).tokenizer.vocabulary)
    text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
    expected = backend.decode(tokens, skip_special_tokens=True)
    # Decoders differ in how much they replace around a stray byte.
    assert text == expected or ("\ufffd" in text and "\ufffd" in expected)


@pytest.mark.parametrize("family", ["mistral-v3", "smollm2"])
def test_an_added_tokens_bytes_are_what_it_decodes_to(family, tmp_path):
    """Gemma 3 indents with added tokens that are runs of SentencePiece's sign for a space."""
    save_tokenizer(family, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    added = ["\u2581" * 23, "<a\u2581b c>", "\t" * 23]
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added])
    tokenizer.save_pretrained(tmp_path)
    text_processor = TextProcessor(str(tmp_path))
    ids = tokenizer.convert_tokens_to_ids(added)
    before = text_processor.tokenizer.encode_continuation("{\n")
    for token in ids:
        expected = tokenizer.decode([*before, token]).removeprefix("{\n")
        assert text_processor.tokenizer.token_bytes(token) == expected.encode()

    matcher = LLMatcher(
        text_processor.grammar_tokenizer(len(tokenizer)),
        build_json_grammar(JsonSchema(schema={"type": "object"})),
    )
    is_indentation = matcher.try_consume_tokens([*before, ids[0]]) == len(before) + 1
    assert is_indentation == (family == "mistral-v3")


def test_a_tokenizer_whose_tokens_do_not_spell_its_text_is_refused(tiny_chat, tmp_path):
    backend = Tokenizer.from_file(str(tiny_chat / "tokenizer.json"))
    backend.decoder = decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="neither as byte-level BPE nor SentencePiece"):
        ModelTokenizer(str(tmp_path))


@pytest.mark.parametrize("kind", ["special", "padding", "stray byte"])
def test_tokens_that_yield_no_text_are_not_held(text_processor, tokenizer, byte_ids, kind):
    token = {"special": 1, "padding": 60_000, "stray byte": byte_ids[0x80]}[kind]
    reply = completer(text_processor)([1], SamplingParams())
    for _ in range(2000):
        reply.advance(RequestOutput("a", [Token(token)]))
    # Tokens that were held would be decoded again with each one that follows.
    held = [value for value in vars(reply._detokenizer).values() if isinstance(value, list)]
    assert not any(held)
    assert reply.whole.text == ("\ufffd" * 2000 if kind == "stray byte" else "")


def test_stop_strings_that_keep_almost_matching_cost_no_more_for_being_long():
    def cost(length):
        stops = ["a" * (length - 1) + "b", *(f"ab{number}".ljust(length, "c") for number in range(63))]
        scanner = StopStringMatcher(stops)
        return count_calls(lambda: [scanner.push("aa") for _ in range(600)])

    assert cost(1024) < 1.5 * cost(16)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_at_the_same_place_however_the_text_is_split(pieces, stops):
    scanner, text, sent = StopStringMatcher(stops), "".join(pieces), ""
    for piece in pieces:
        sent += "" if scanner.match else scanner.push(piece)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    if ends:
        text = text[: ends[0] - max(len(stop) for stop in stops if text[: ends[0]].endswith(stop))]
    assert (sent + scanner.flush(), bool(scanner.match)) == (text, bool(ends))


@pytest.mark.parametrize(
    ("stop", "texts", "finish"),
    [("green bl", ["red", " ", ""], "stop"), ("green bx", ["red", " ", "green blue", " sky"], "length")],
)
def test_text_that_may_start_a_stop_string_is_held_then_dropped_or_released(
    text_processor, stop, texts, finish
):
    reply = completer(text_processor)([1], SamplingParams(stop=stop))
    tokens, sent = text_processor.tokenizer.encode("red green blue sky"), []
    while reply.finish is None:
        token = Token(tokens.pop(0))
        sent.append(
            reply.advance(RequestOutput("a", [token], finish_reason=None if tokens else "length")).text
        )
    assert (sent, reply.finish, reply.whole.text) == (texts, finish, "".join(texts))


def test_a_template_that_writes_bos_gets_no_second_one(tiny_chat, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save_pretrained(tmp_path)
    text_processor, messages = TextProcessor(str(tmp_path)), [{"role": "user", "content": "Hi {{ 1 + 1 }}"}]
    assert text_processor.tokenizer.encode("Hi")[0] == 1
    ids = (
        Prompter(text_processor, LIMITS)
        .chat(Conversation(messages=messages), SamplingParams())
        .request.prompt
    )
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False) and ids.count(1) == 1
    assert tokenizer.decode(ids).endswith("{{ 1 + 1 }}")


def test_every_configured_eos_id_stops_unless_ignored(tiny_chat, tmp_path):
    shutil.copytree(tiny_chat, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 77]}))
    complete = completer(TextProcessor(str(tmp_path)))
    assert complete([1], SamplingParams()).request.stop_ids == {2, 77}
    assert complete([1], SamplingParams(ignore_eos=True, stop_token_ids=[5])).request.stop_ids == {5}
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 78}}))
    assert ModelTokenizer(str(tmp_path)).eos_ids == {2, 78}


def test_unset_sampling_fields_come_from_the_generation_config(tiny_chat, tmp_path):
    def settled(config, **given):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return completer(TextProcessor(str(tmp_path)))([1], SamplingParams(**given)).request.sampling

    shutil.copytree(tiny_chat, tmp_path, dirs_exist_ok=True)
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    assert settled(config | {"max_new_tokens": 9}) == SamplingParams(**config, max_tokens=9)
    assert settled(config, temperature=0, top_k=0) == SamplingParams(
        **config | {"temperature": 0, "top_k": 0}
    )
    assert settled(config | {"do_sample": False}).temperature == 0
    with pytest.raises(ModelError, match=r"generation_config\.json .* top_p: Input should be a valid number"):
        settled({"top_p": "high"})


def test_a_huge_prompt_is_refused_without_tokenizing_it_and_a_long_one_is_exact(
    text_processor, tokenizer, monkeypatch
):
    complete, long = completer(text_processor), " headrace" * 19_000
    assert complete(long, SamplingParams()).request.prompt == tokenizer.encode(long)
    encode, lengths = tokenizer.encode, []
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    with pytest.raises(InvalidRequest, match=r"maximum context length is 40000 .* about 15000000 tokens"):
        complete("1 2 3 4 5 " * 1_500_000, SamplingParams())
    assert sum(lengths) < 200_000


def test_a_missing_tokenizer_or_template_is_named(tiny, tiny_chat, tmp_path):
    with pytest.raises(ModelError, match="tokenizer"):
        ModelTokenizer(str(tiny))
    shutil.copytree(tiny_chat, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(InvalidRequest, match="no chat template"):
        TextProcessor(str(tmp_path)).template.render(
            Conversation(messages=[{"role": "user", "content": "Hi"}])
        )
