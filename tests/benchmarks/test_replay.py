"""Replayed drafts accept what the recorded model accepted, and no more."""

import pytest
import torch

from benchmarks.speculation.record import Record, RecordedPass
from benchmarks.speculation.replay import ReplayingSpeculator
from tests.support.models import load, prompt, request, run, save_tiny_model

DEPTH = 4


def chain(num_accepted):
    return RecordedPass(
        parents=list(range(DEPTH)),
        chances=[0.99] * DEPTH,
        last_accepted=num_accepted,
        num_tokens=num_accepted + 1,
        ends_response=False,
    )


@pytest.mark.parametrize(
    ("draft_tokens", "expected"),
    [
        # A shallower tree gains less. Each pass starts at the root of the next recorded one.
        (2, [3, 2, 1, 3]),
        # A deeper tree goes on into the next recorded one, but only from a path that reached the end.
        (7, [6, 1, 4, 6]),
    ],
)
def test_a_pass_gains_the_recorded_tokens_that_its_tree_reaches(tmp_path, draft_tokens, expected):
    folder = save_tiny_model(tmp_path, "qwen2", torch.bfloat16, vocab_size=608)
    engine = load(folder, dtype="float32", speculation="planes", cell_bits=4, draft_tokens=draft_tokens)
    passes = [chain(DEPTH), chain(1), chain(0), chain(3)]
    record = Record("tiny", bits=4, temperature=0, depth=DEPTH, agreement=1, passes=passes)
    level = engine.runner.level
    level.speculator = ReplayingSpeculator(level.speculator.proposer, level.model, record)

    _, *decodes = run(engine, request("a", prompt(5), max_tokens=30))["a"]

    assert [len(output.tokens) for output in decodes[:4]] == expected
