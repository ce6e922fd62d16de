"""`headrace chat`: a conversation with a running server, in the terminal."""

import asyncio
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from deployments.cli import options
from deployments.cli.tables import console

if TYPE_CHECKING:
    from deployments.chat_client import ChatClient, ChatResult, Message

_INSTRUCTIONS = "/clear starts afresh, Ctrl-C stops a response, and Ctrl-D leaves."
# Every control character but tab and newline.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    url: Annotated[str, Argument(help="A running server.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[
        float | None,
        Option(min=0, max=2, help="The sampling temperature. Default: the model's."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="The most tokens in a response. Default: no limit."),
    ] = None,
    api_key: options.ServerApiKey = None,
) -> None:
    """Talk to a running server, and see how fast it answers."""
    from deployments.chat_client import ChatClient

    options.check_http_url(url, "URL")

    extra_body: dict[str, Any] = {"stream_options": {"include_usage": True}}
    if temperature is not None:
        extra_body["temperature"] = temperature
    if max_tokens is not None:
        extra_body["max_tokens"] = max_tokens
    system_messages = [{"role": "system", "content": system}] if system else []

    async def create_client() -> ChatClient:
        return ChatClient(url, api_key)

    # The event loop runs only during requests, so that `input` can block between them.
    with asyncio.Runner() as runner:
        client = runner.run(create_client())
        try:
            client.model = runner.run(client.fetch_first_model())
            client.extra_body = extra_body
            greeting = f"Talking to {_sanitize(client.model)}. {_INSTRUCTIONS}"
            console.print(greeting, style="dim", soft_wrap=True)
            _run_conversation(runner, client, system_messages)
        finally:
            runner.run(client.aclose())


def _run_conversation(runner: asyncio.Runner, client: "ChatClient", system_messages: list["Message"]) -> None:
    """Sends each line that the user types as a turn, until the input ends."""
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` its editing keys)

    history = system_messages
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return

        if not line:
            continue
        if line == "/clear":
            history = system_messages
            continue

        messages = [*history, {"role": "user", "content": line}]
        try:
            result = runner.run(client.chat(messages, _ResponsePrinter().print))
        except KeyboardInterrupt:
            console.print("\nStopped. That turn is forgotten.", style="dim")
            continue

        if result.error:
            console.print(f"\n{_sanitize(result.error)}", style="red", soft_wrap=True)
        else:
            history = [*messages, {"role": "assistant", "content": result.text}]
            console.print(f"\n{_describe_speed(result)}", style="dim", soft_wrap=True)


class _ResponsePrinter:
    """Prints one response as it streams. Reasoning is dimmed, and a blank line follows it."""

    def __init__(self) -> None:
        self._was_reasoning = False

    def print(self, text: str, is_reasoning: bool) -> None:
        if self._was_reasoning and not is_reasoning:
            text = "\n\n" + text
        style = "dim italic" if is_reasoning else None
        console.out(_sanitize(text), style=style, highlight=False, end="")
        self._was_reasoning = is_reasoning


def _describe_speed(result: "ChatResult") -> str:
    facts = [f"{result.num_output_tokens} tokens"]
    if result.chunk_times_s:
        first_token_s = result.chunk_times_s[0]
        decode_s = result.chunk_times_s[-1] - first_token_s
        if decode_s > 0:
            facts.append(f"{(result.num_output_tokens - 1) / decode_s:.1f} tok/s")
        facts.append(f"first after {first_token_s:.2f} s")
    facts.append(f"prompt {result.num_prompt_tokens} with {result.num_cached_tokens} cached")
    return ", ".join(facts)


def _sanitize(text: str) -> str:
    """Removes the characters with which a server could move the cursor or retitle the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
