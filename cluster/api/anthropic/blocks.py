"""The pydantic models for the turns, content blocks and tools of a Messages request."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from cluster import limits
from cluster.chat.content import replace_media_with_notes
from cluster.chat.conversation import BoundedJson, Function, ReasoningEffort, ToolName
from cluster.validation import Json, ShortString, StrictModel, TypedModel, unsupported

_BLOCK_TYPES_BY_ROLE = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}
_REQUIRED_FIELD_BY_TYPE = {
    "text": "text",
    "tool_use": "name",
    "tool_addition": "tool",
    "tool_removal": "tool",
}
# This tells the OpenAPI document that only a system message may lack content.
_CONTENT_UNLESS_SYSTEM: Json = {
    "anyOf": [{"required": ["content"]}, {"properties": {"role": {"const": "system"}}}]
}


class Tool(TypedModel):
    supported_types = ("custom",)
    ignored_types = ("web_search_*", "web_fetch_*", "code_execution_*", "advisor_*", "tool_search_tool_*")
    misplaced_fields: ClassVar[dict[str, str]] = {"parameters": "input_schema"}

    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: BoundedJson = Field(default_factory=dict)
    input_examples: list[BoundedJson] = Field(
        default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True
    )
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("a tool needs a name")
        return self

    @property
    def function(self) -> Function:
        assert self.name is not None
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return Function(
            name=self.name,
            description="\n".join(filter(None, [self.description, *examples])),
            parameters=self.input_schema,
            strict=self.strict,
        )


class ToolChange(TypedModel):
    supported_types = ("tool_reference", "tool_definition")

    type: str
    name: ShortString = ""
    definition: Tool | None = None


class ResultBlock(TypedModel):
    """A block within a tool's result."""

    supported_types = ("text", "tool_reference")

    type: str
    text: str = ""
    tool_name: ShortString = ""

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.type == "text" and "text" not in self.model_fields_set:
            raise ValueError("a block of type text needs text")
        return self


def _string_to_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _to_result_blocks(value: Any) -> Any:
    if not isinstance(value, list):
        return _string_to_blocks(value)
    blocks = []
    for block in value:
        blocks += _expand_document(block)
    return replace_media_with_notes(blocks)


def _is_result(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"


def _expand_document(block: Any) -> list[Any]:
    """Turns a search result or a plain text document into text blocks. Other blocks are kept."""
    if not isinstance(block, dict):
        return [block]
    source = block.get("source")
    is_document = block.get("type") == "document"
    if block.get("type") == "search_result":
        pieces = [block.get("title"), source, block.get("content")]
    elif is_document and isinstance(source, dict) and source.get("type") == "text":
        pieces = [block.get("title"), block.get("context"), source.get("data")]
    elif is_document and isinstance(source, dict) and source.get("type") == "content":
        pieces = [block.get("title"), block.get("context"), source.get("content")]
    else:
        return [block]

    blocks = []
    for piece in filter(None, pieces):
        if isinstance(piece, str | list):
            blocks += _string_to_blocks(piece)
        else:
            # Validation will refuse this piece unless it is a block.
            blocks.append(piece)
    return blocks


class Block(TypedModel):
    supported_types = ("text", "thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")
    ignored_types = ("redacted_thinking",)
    misplaced_fields: ClassVar[dict[str, str]] = {"arguments": "input"}

    type: str
    text: str = ""
    thinking: str = ""
    id: ShortString = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: ShortString = ""
    content: Annotated[
        list[ResultBlock],
        Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_to_result_blocks, json_schema_input_type=str | list[ResultBlock]),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: ShortString = ""
    tool: ToolChange | None = None

    @model_validator(mode="after")
    def _check_fields_for_type(self) -> Self:
        required_field = _REQUIRED_FIELD_BY_TYPE.get(self.type)
        if required_field and required_field not in self.model_fields_set:
            raise ValueError(f"a block of type {self.type} needs {required_field}")
        if self.type == "tool_result" and self.text:
            raise ValueError("a tool_result has its text in content")
        return self


class TurnConfig(StrictModel):
    effort: ReasoningEffort | None = None


class Turn(StrictModel):
    model_config = ConfigDict(json_schema_extra=_CONTENT_UNLESS_SYSTEM)

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_string_to_blocks, json_schema_input_type=str | list[Block]),
    ] = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _normalize_content(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("tool_calls"):
            raise unsupported("tool_calls", "is not read on this route; use blocks of type tool_use")
        blocks = data.get("content")
        if isinstance(blocks, list) and any(map(_is_result, blocks)):
            # Agents put a document that a tool has read beside the tool's result, not inside it.
            return data | {"content": _to_result_blocks(blocks)}
        return data

    @model_validator(mode="after")
    def _check_blocks_for_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        for block in self.content:
            if block.type not in _BLOCK_TYPES_BY_ROLE[self.role]:
                raise ValueError(f"a {self.role} message cannot hold a block of type {block.type}")
        return self

    def blocks(self, block_type: str) -> list[Block]:
        return [block for block in self.content if block.type == block_type]
