"""Runs a parser over a text, without an engine or a tokenizer."""

from cluster.chat.parser import ResponseParser
from cluster.chat.reasoning import ReasoningFormat
from cluster.text.parts import PartCollector, merged
from engine.core.events import RequestOutput, Token

THINK = ReasoningFormat("<think>", "</think>")


def parsed(config, pieces, stops=(), is_truncated=False):
    parts = PartCollector(stops, config.max_calls)
    parser = ResponseParser(config, parts)
    sent = []
    for piece in pieces:
        parser.push(piece)
        sent += parts.take_new_parts()
    parser.finish(is_truncated)
    parts.flush()
    return blocks(merged(sent + parts.take_new_parts()))


def blocks(parts):
    """Each as its kind, or the name of the function that it calls, with its text."""
    return [(part.call.name if part.call else part.kind, part.text) for part in parts]


def parsed_any_way(config, text, is_truncated=False):
    """Whole, by the character and in threes, which must all agree."""
    whole = parsed(config, [text], is_truncated=is_truncated)
    threes = [text[start : start + 3] for start in range(0, len(text), 3)]
    assert parsed(config, text, is_truncated=is_truncated) == whole
    assert parsed(config, threes, is_truncated=is_truncated) == whole
    return whole


def generated(response, token_ids):
    """The blocks of a response whose model writes these tokens and then ends."""
    for token_id in token_ids:
        response.advance(RequestOutput("a", [Token(token_id)]))
    response.advance(RequestOutput("a", [], finish_reason="stop"))
    return blocks(response.whole.parts)
