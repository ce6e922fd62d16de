"""A message's content, which the APIs give as a string or as parts, as the text that the model reads."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from cluster.validation import Checked, unsupported

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# What a tool may return that a model of text cannot read, by each API's types for it.
_UNREADABLE = {
    "An image": ("image", "image_url", "input_image"),
    "A file": ("document", "file", "input_file"),
    "A recording": ("input_audio",),
    "A video": ("input_video", "video_url"),
}
# Where an API has no images in results, agents send them next, as a user's message that begins so.
_FROM_TOOL = re.compile(r"Attached [\w()]+ from tool result")


class TextPart(Checked):
    """For the OpenAPI document."""

    type: Literal["text", "input_text", "output_text"]
    text: str


def _type_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part must be an object with a type")
    return kind


def _text_of(part: Any) -> str:
    kind = _type_of(part)
    if kind not in _TEXT_KEYS:
        raise unsupported("", f"parts of type {kind!r:.40} are not supported, only text")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ValueError(f"a part of type {kind} needs a string in {_TEXT_KEYS[kind]}")
    return text


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if content and _FROM_TOOL.match(_text_of(content[0])):
        content = noting_unreadable(content)
    return "\n".join(map(_text_of, content))


def noting_unreadable(result: Any) -> Any:
    """A tool's result, with a note for the model in place of each part that it cannot read.

    An agent sends its whole history each time, so refusing such a result would end its conversation.
    """
    return list(map(_readable, result)) if isinstance(result, list) else result


def _readable(part: Any) -> Any:
    kind = _type_of(part)
    for subject, kinds in _UNREADABLE.items():
        if kind in kinds:
            return {"type": "text", "text": f"[{subject} was left out here, because you can read only text.]"}
    return part


Text = Annotated[str, BeforeValidator(_joined, str | list[TextPart])]
"""A string, or parts that are joined into one."""
ResultText = Annotated[Text, BeforeValidator(noting_unreadable)]
"""The same for a tool's result."""
