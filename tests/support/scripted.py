"""Requests to a server whose model follows a script, and what that model was told."""

import json

from tests.support.http import fetch


def call(name, **arguments):
    """As Qwen3 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_prompt(served):
    return served.text_processor.tokenizer.decode(served.r0.requests[-1].prompt)


def answer(served, route, **body):
    """The response, or its events."""
    status, text = fetch(f"{served.url}/v1/{route}", body)
    assert status == 200, text
    if body.get("stream"):
        return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    return json.loads(text)


def refusal(served, route, status=400, **body):
    """The error's message."""
    actual, text = fetch(f"{served.url}/v1/{route}", {"max_tokens": 60} | body)
    assert actual == status, text
    return json.loads(text)["error"]["message"]
