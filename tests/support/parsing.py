"""Runs a parser over a text, without an engine or a tokenizer."""

from cluster.chat.parser import ResponseParser
from cluster.chat.reasoning import ReasoningFormat
from cluster.text.parts import PartCollector, merged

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
