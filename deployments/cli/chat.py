"""`headrace chat`"""

import asyncio
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from deployments.cli import options
from deployments.cli.tables import console

if TYPE_CHECKING:
    from deployments.chat_client import ChatClient, Outcome

_KEYS = "/clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves."
# A reply must not move the cursor or retitle the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    url: Annotated[str, Argument(help="A running server.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=2, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest reply. Default: no limit.")] = None,
    api_key: options.ClientKey = None,
) -> None:
    """Talk to a running server, and see how fast it answers."""
    from deployments.chat_client import ChatClient

    async def connect() -> "ChatClient":
        return ChatClient(options.http_url(url, "URL"), api_key)

    given = {"temperature": temperature, "max_tokens": max_tokens}
    settings = {name: value for name, value in given.items() if value is not None}
    with asyncio.Runner() as runner:
        client = runner.run(connect())
        try:
            client.model = runner.run(client.first_model())
            console.print(
                f"Talking to {_shown(client.model)}. {_KEYS}",
                style="dim",
                soft_wrap=True,
            )
            opening = [{"role": "system", "content": system}] if system else []
            _converse(runner, client, opening, settings | {"stream_options": {"include_usage": True}})
        finally:
            runner.run(client.aclose())


def _converse(
    runner: asyncio.Runner, client: "ChatClient", opening: list[dict[str, str]], settings: dict[str, Any]
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its editing keys)
    history = opening
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                outcome = runner.run(client.chat(asked, _Screen().show, **settings))
            except KeyboardInterrupt:
                console.print("\nStopped. That turn is forgotten.", style="dim")
                continue
            if outcome.error:
                console.print(f"\n{_shown(outcome.error)}", style="red", soft_wrap=True)
            else:
                history = [*asked, {"role": "assistant", "content": outcome.text}]
                console.print(f"\n{_speed(outcome)}", style="dim", soft_wrap=True)


class _Screen:
    def __init__(self) -> None:
        self._was_reasoning = False

    def show(self, text: str, is_reasoning: bool) -> None:
        gap = "\n\n" if self._was_reasoning and not is_reasoning else ""
        console.out(gap + _shown(text), style="dim italic" if is_reasoning else None, highlight=False, end="")
        self._was_reasoning = is_reasoning


def _speed(outcome: "Outcome") -> str:
    usage, times_s = outcome.usage, outcome.chunk_times_s
    tokens, cached = (
        usage.get("completion_tokens", 0),
        usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
    )
    facts = [f"{tokens} tokens"]
    if times_s and times_s[-1] > times_s[0]:
        facts.append(f"{(tokens - 1) / (times_s[-1] - times_s[0]):.1f} tok/s")
    if times_s:
        facts.append(f"first after {times_s[0]:.2f} s")
    return ", ".join([*facts, f"prompt {usage.get('prompt_tokens', 0)} with {cached} cached"])


def _shown(text: str) -> str:
    return _CONTROLS.sub("", text)
