"""Chat messages, from what clients send to what templates expect."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from cluster.validation import Checked


def _text(content: Any) -> Any:
    """A message's content as one string."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'parts must be {{"type": "text", "text": ...}}, and one has type {kind!r:.40}')
    return "\n".join(part["text"] for part in content)


class Message(Checked):
    model_config = ConfigDict(extra="allow")  # templates may read other keys, such as `name`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class Conversation(Checked):
    messages: list[Message] = Field(min_length=1)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def for_template(self) -> list[dict[str, Any]]:
        return [
            message.model_dump() | {"role": "system" if message.role == "developer" else message.role}
            for message in self.messages
        ]
