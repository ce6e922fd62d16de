"""Runs a parser over a text, without an engine or a tokenizer."""

from cluster.chat.parser import Parser
from cluster.chat.template import Thinking
from cluster.text.parts import Parts, merged

THINK = Thinking("<think>", "</think>")


def parsed(layout, pieces, stops=(), is_cut=False):
    parts = Parts(stops, layout.max_calls)
    parser = Parser(layout, parts)
    sent = []
    for piece in pieces:
        parser.push(piece)
        sent += parts.take()
    parser.end(is_cut)
    parts.flush()
    return blocks(merged(sent + parts.take()))


def blocks(parts):
    """Each as its kind, or the name of the function that it calls, with its text."""
    return [(part.call.name if part.call else part.kind, part.text) for part in parts]
