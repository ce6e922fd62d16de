"""Converts a message's content, which is a string or a list of parts, to plain text."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from cluster.validation import StrictModel, unsupported

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# These are the APIs' part types for media, which a tool may return but the model cannot read.
_MEDIA_TYPES = {
    "An image": ("image", "image_url", "input_image"),
    "A file": ("document", "file", "input_file"),
    "A recording": ("input_audio",),
    "A video": ("input_video", "video_url"),
}
# If an API allows no images in a tool result, agents send them in a user message with this prefix.
_TOOL_ATTACHMENT_PREFIX = re.compile(r"Attached [\w()]+ from tool result")


class TextPart(StrictModel):
    """Describes a text part in the OpenAPI document. Validation does not use it."""

    type: Literal["text", "input_text", "output_text"]
    text: str


def _type_of(part: Any) -> str:
    part_type = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part_type, str):
        raise ValueError("each part must be an object with a type")
    return part_type


def _text_of(part: Any) -> str:
    part_type = _type_of(part)
    if part_type not in _TEXT_KEYS:
        raise unsupported("", f"parts of type {part_type!r:.40} are not supported, only text")
    text = part.get(_TEXT_KEYS[part_type])
    if not isinstance(text, str):
        raise ValueError(f"a part of type {part_type} needs a string in {_TEXT_KEYS[part_type]}")
    return text


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if content and _TOOL_ATTACHMENT_PREFIX.match(_text_of(content[0])):
        content = replace_media_with_notes(content)
    return "\n".join(map(_text_of, content))


def replace_media_with_notes(result: Any) -> Any:
    """Returns a tool result in which each media part is replaced by a note to the model.

    An agent resends its whole history, so refusing such a result would end its conversation.
    """
    if not isinstance(result, list):
        return result
    return [_replace_if_media(part) for part in result]


def _replace_if_media(part: Any) -> Any:
    part_type = _type_of(part)
    for description, part_types in _MEDIA_TYPES.items():
        if part_type in part_types:
            return {
                "type": "text",
                "text": f"[{description} was left out here, because you can read only text.]",
            }
    return part


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]
"""A string, or parts that are joined into one."""
ToolResultText = Annotated[Text, BeforeValidator(replace_media_with_notes)]
"""Like `Text`, but media parts become notes and are not refused."""
