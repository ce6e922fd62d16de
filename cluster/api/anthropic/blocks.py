"""The turns, blocks and tools of a request to Messages."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from cluster import limits
from cluster.chat.content import noting_unreadable
from cluster.chat.conversation import Effort, Function, Name, Schema
from cluster.validation import Checked, Json, Label, Typed, unsupported

_BLOCKS_OF_ROLE = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}
_NEEDED_FIELDS = {"text": "text", "tool_use": "name", "tool_addition": "tool", "tool_removal": "tool"}
# For the OpenAPI document.
_CONTENT_UNLESS_SYSTEM: Json = {
    "anyOf": [{"required": ["content"]}, {"properties": {"role": {"const": "system"}}}]
}


class Tool(Typed):
    read = ("custom",)
    passed_over = ("web_search_*", "web_fetch_*", "code_execution_*", "advisor_*", "tool_search_tool_*")
    misplaced: ClassVar[dict[str, str]] = {"parameters": "input_schema"}

    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: Schema = Field(default_factory=dict)
    input_examples: list[Schema] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _needs_a_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("a tool needs a name")
        return self

    @property
    def function(self) -> Function:
        assert self.name is not None
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        return Function(
            name=self.name,
            description="\n".join(filter(None, [self.description, *examples])),
            parameters=self.input_schema,
            strict=self.strict,
        )


class ToolChange(Typed):
    read = ("tool_reference", "tool_definition")

    type: str
    name: Label = ""
    definition: Tool | None = None


class ResultBlock(Typed):
    """A block within a tool's result."""

    read = ("text", "tool_reference")

    type: str
    text: str = ""
    tool_name: Label = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type == "text" and "text" not in self.model_fields_set:
            raise ValueError("a block of type text needs text")
        return self


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_result_blocks(value: Any) -> Any:
    if not isinstance(value, list):
        return _as_blocks(value)
    return noting_unreadable([part for block in value for part in _opened(block)])


def _is_result(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"


def _opened(block: Any) -> list[Any]:
    """A search result or a document of plain text, as text blocks."""
    if not isinstance(block, dict):
        return [block]
    source = block.get("source")
    if block.get("type") == "search_result":
        pieces = [block.get("title"), source, block.get("content")]
    elif block.get("type") == "document" and isinstance(source, dict) and source.get("type") == "text":
        pieces = [block.get("title"), block.get("context"), source.get("data")]
    elif block.get("type") == "document" and isinstance(source, dict) and source.get("type") == "content":
        pieces = [block.get("title"), block.get("context"), source.get("content")]
    else:
        return [block]
    given = [_as_blocks(piece) for piece in pieces if piece]
    return [part for piece in given for part in (piece if isinstance(piece, list) else [piece])]


class Block(Typed):
    read = ("text", "thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")
    passed_over = ("redacted_thinking",)
    misplaced: ClassVar[dict[str, str]] = {"arguments": "input"}

    type: str
    text: str = ""
    thinking: str = ""
    id: Label = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: Label = ""
    content: Annotated[
        list[ResultBlock],
        Field(max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_as_result_blocks, str | list[ResultBlock]),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Label = ""
    tool: ToolChange | None = None

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        needed = _NEEDED_FIELDS.get(self.type)
        if needed and needed not in self.model_fields_set:
            raise ValueError(f"a block of type {self.type} needs {needed}")
        if self.type == "tool_result" and self.text:
            raise ValueError("a tool_result has its text in content")
        return self


class TurnConfig(Checked):
    effort: Effort | None = None


class Turn(Checked):
    model_config = ConfigDict(json_schema_extra=_CONTENT_UNLESS_SYSTEM)

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_as_blocks, str | list[Block]),
    ] = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _as_blocks_of_text(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("tool_calls"):
            raise unsupported("tool_calls", "is not read on this route; use blocks of type tool_use")
        blocks = data.get("content")
        if isinstance(blocks, list) and any(map(_is_result, blocks)):
            # Agents put a document that a tool has read beside its result.
            return data | {"content": _as_result_blocks(blocks)}
        return data

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        for block in self.content:
            if block.type not in _BLOCKS_OF_ROLE[self.role]:
                raise ValueError(f"a {self.role} message cannot hold a block of type {block.type}")
        return self

    def blocks(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]
