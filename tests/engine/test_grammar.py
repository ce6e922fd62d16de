"""Replies under a grammar, in batches, with drafts, and when the grammar is slow or fails."""

import json
import re
import threading
from dataclasses import replace
from random import Random

import pytest
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from engine.core.errors import InvalidRequest
from engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from tests.support.models import VOCABULARY, generate, load, prompt, request, run, save_tiny_model

EOS = VOCABULARY - 1
PAIRS = [a + b for a in 'ab01"{}[],: ' for b in 'ab01"{}[],: ']
PIECES = [bytes([n]) for n in range(255)] + [pair.encode() for pair in PAIRS]
ROWS = r'start: /(\[[01]{2},"[ab]{1,3}"\] ){8}/'
SCHEMA = {"type": "array", "items": {"enum": ["a", "ab", 10, [0]]}, "minItems": 9, "maxItems": 12}
LIST = f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}"
THOUGHT = f'start: thought {LIST[7:]} "ab01ab"\nthought[lazy]: /[ab0]*/ "ab"'


class Spelling:
    tokens = PIECES + [b"\xff<%d>" % n for n in range(len(PIECES), VOCABULARY)]
    eos_token_id, bos_token_id = EOS, None

    def __call__(self, text):
        return list(text)


LEXICON = LLTokenizer(TokenizerWrapper(Spelling()))


def held(name, grammar, seed=0, **sampling):
    params = {"max_tokens": 200, "temperature": 1.0, "stop_token_ids": [EOS]} | sampling
    return replace(request(name, prompt(9, seed), seed, **params), grammar=grammar)


def text_of(ids):
    assert ids[-1] == EOS
    return b"".join(PIECES[token] for token in ids[:-1]).decode()


def requests():
    return [
        held("rows", ROWS, 1),
        held("greedy", ROWS, 2, temperature=0),
        held("filtered", LIST, 3, top_k=40, top_p=0.9, repetition_penalty=1.3, logit_bias={7: 100}),
        request("free", prompt(20), max_tokens=40),
    ]


@pytest.fixture(scope="module")
def alone(tiny):
    engine = load(tiny, grammar_tokenizer=LEXICON)
    return [generate(engine, each)[0] for each in requests()]


def test_replies_match_their_grammars_and_are_the_same_in_a_batch(tiny, alone):
    rows, greedy, filtered, free = alone
    assert all(re.fullmatch(ROWS[8:-1], text_of(each)) for each in (rows, greedy))
    assert all(each in SCHEMA["items"]["enum"] for each in json.loads(text_of(filtered)))
    assert [free] == generate(load(tiny), requests()[-1])
    assert generate(load(tiny, grammar_tokenizer=LEXICON), *requests()) == alone


def test_preemption_and_resuming_elsewhere_keep_the_reply(tiny, alone):
    engine = load(tiny, grammar_tokenizer=LEXICON, kv_tokens=192)
    long = [replace(each, id=f"{each.id}{n}") for n in range(3) for each in requests()[:2]]
    assert generate(engine, *long) == alone[:2] * 3
    for cut in (1, 7, len(alone[0]) - 1):
        assert generate(engine, replace(requests()[0], output=alone[0][:cut])) == [alone[0][cut:]]


@pytest.mark.parametrize("source", ["ngram", "draft", "planes"])
def test_drafts_are_accepted_under_a_grammar_and_never_change_the_reply(tmp_path, tiny, source):
    folder = save_tiny_model(
        tmp_path, "qwen2", torch.bfloat16, hidden_size=256, intermediate_size=512, spread=0.05
    )
    own = {"draft": {"draft_model": str(tiny)}, "planes": {"resident_bits": 8}}.get(source, {})
    plain = generate(load(folder, grammar_tokenizer=LEXICON, dtype="float32"), *requests())
    engine = load(
        folder, grammar_tokenizer=LEXICON, dtype="float32", speculation=source, draft_tokens=5, **own
    )
    assert generate(engine, *requests()[:3]) == plain[:3]
    totals = engine.stats().totals
    assert 0 < totals.accepted_tokens < totals.verified_draft_tokens


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("grammar", [LIST, ROWS, THOUGHT], ids=["list", "rows", "thought"])
def test_a_guides_masks_are_those_of_a_fresh_matcher_whatever_was_guessed(grammar, seed):
    random, guide, output = Random(seed), GrammarCompiler(LEXICON, 1).new_matcher(grammar), []

    def expected(tokens):
        matcher = LLMatcher(LEXICON, grammar, log_level=0)
        return matcher.compute_bitmask() if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def legal(tokens):
        mask = expected(tokens)
        return random.choice([n for n in range(VOCABULARY) if mask[n // 8] >> n % 8 & 1])

    while EOS not in output:
        paths = [[]]
        while random.random() < 0.85:
            parent = random.choice([path for path in paths if EOS not in path][-2:])
            paths.append([*parent, legal(output + parent)])
        right = random.choice(paths)
        paths = [path for path in paths if EOS not in path]
        paths.append([*random.choice(paths), 7, 7])
        # A draft pass asks for a few nodes at a time, and the verifying pass for all.
        for asked in (random.sample(paths, 2), paths):
            if guide.prepare(output, asked):
                guide.compute_masks()
            for path in asked:
                assert guide.mask(output, path) == expected(output + path)
        output += right or [legal(output)]


def test_the_mask_after_a_rejected_guess_is_not_served_for_the_real_token():
    grammar, start = 'start: %json {"type": "object"}', list(b'{"a":')
    guide = GrammarCompiler(LEXICON, 1).new_matcher(grammar)
    guessed, real = (PIECES.index(piece) for piece in (b'{"', b'["'))
    for output, guesses in ((start, [guessed]), ([*start, real], [])):
        assert guide.prepare(output, [guesses])
        guide.compute_masks()
    fresh = LLMatcher(LEXICON, grammar)
    fresh.consume_tokens([*start, real])
    assert guide.mask([*start, real], []) == fresh.compute_bitmask()


def test_a_slow_grammar_holds_up_no_other_reply(tiny, alone, monkeypatch):
    engine, release, follow = (
        load(tiny, grammar_tokenizer=LEXICON),
        threading.Event(),
        GrammarMatcher._advance,
    )
    slow, *others = requests()
    engine.add(slow)
    stuck = engine.scheduler.waiting[0].grammar_matcher
    monkeypatch.setattr(
        GrammarMatcher,
        "_advance",
        lambda g: (g is stuck and len(g._output) == 3 and release.wait(60), follow(g)),
    )
    for each in others:
        engine.add(each)
    replies = {each.id: [] for each in requests()}
    while engine.has_work:
        for update in engine.step().outputs:
            replies[update.request_id] += [token.id for token in update.tokens]
        if len(engine.scheduler.running) == 1 and not release.is_set():
            assert list(replies.values()) == [alone[0][:3], *alone[1:]]
            release.set()
    assert list(replies.values()) == alone


@pytest.mark.parametrize("grammar", ["start: (", 'start: "ab" %json {"$ref": "#"}'])
def test_a_grammar_that_fails_ends_its_own_reply_only(tiny, alone, grammar):
    engine = load(tiny, grammar_tokenizer=LEXICON)
    updates = run(engine, held("bad", grammar), requests()[0])
    assert isinstance(updates["bad"][-1].error, InvalidRequest)
    assert [token.id for update in updates["rows"] for token in update.tokens] == alone[0]
    assert engine.stats().held_blocks == 0


def test_logprobs_are_the_models_own_before_the_mask(tiny):
    engine = load(tiny, grammar_tokenizer=LEXICON)
    guided = held("a", ROWS, logprobs=20, max_tokens=1)
    (masked,), (free,) = (
        run(engine, each)["a"][0].tokens for each in (guided, replace(guided, grammar=None))
    )
    assert [token for token, _ in masked.top] == [token for token, _ in free.top]
    assert PIECES[masked.id].startswith(b"[") and masked.id != masked.top[0][0]
    assert -30 < masked.logprob < masked.top[0][1] == pytest.approx(free.top[0][1], abs=1e-4)
