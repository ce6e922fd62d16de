"""A chat as every API states it. It has the shape of Chat Completions, to which the others are translated."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from cluster import limits
from cluster.validation import Checked, Json, Label, unsupported
from engine.core.errors import InvalidRequest
from engine.core.sizes import format_size

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def text_of_part(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part must be an object with a type")
    if kind not in _TEXT_KEYS:
        raise unsupported("", f"parts of type {kind!r:.40} are not supported, only text")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise ValueError(f"a part of type {kind} needs a string in {_TEXT_KEYS[kind]}")
    return text


def _joined(content: Any) -> Any:
    return "\n".join(map(text_of_part, content)) if isinstance(content, list) else content


def _bounded(schema: Json) -> Json:
    if len(to_json(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"is larger than {format_size(limits.SCHEMA_BYTES)}")
    return schema


def _plain_name(name: str) -> str:
    if not name.isprintable() or any(character in name for character in ' "\\<>[]'):
        raise ValueError("must be printable, with no spaces, quotes, backslashes or brackets")
    return name


class TextPart(Checked):
    """For the OpenAPI document."""

    type: Literal["text", "input_text", "output_text"]
    text: str


Text = Annotated[str, BeforeValidator(_joined, str | list[TextPart])]
"""A string, or parts that are joined into one."""
Schema = Annotated[Json, AfterValidator(_bounded)]
Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_plain_name)]


class Function(Checked):
    name: Name
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False


class Tool(Checked):
    type: Literal["function"] = "function"
    function: Function


class Invocation(Checked):
    name: str
    arguments: str | Json = ""


class ToolCall(Checked):
    id: Label = ""
    function: Invocation


class Message(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: Label = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=limits.MESSAGES, fail_fast=True)
    tool_call_id: Label = ""

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class ToolChoice(Checked):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Annotated[list[str], Field(max_length=limits.TOOLS, fail_fast=True)] | None = None
    """The only functions that may be called."""
    once: bool = False


def _choice(value: Any) -> Any:
    """Chat Completions wraps the details in a field named after their type, and Responses does not."""

    def details(entry: Any, kind: str) -> Json:
        if not (isinstance(entry, dict) and entry.get("type") == kind):
            raise ValueError("must be none, auto, required, a function, or allowed_tools that are functions")
        return inner if isinstance(inner := entry.get(kind), dict) else entry

    if value in ("none", "auto", "required"):
        return {"mode": value}
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        allowed = details(value, "allowed_tools")
        tools = allowed["tools"] if isinstance(allowed.get("tools"), list) else [None]
        return {"mode": allowed.get("mode"), "names": [details(t, "function").get("name") for t in tools]}
    return {"mode": "required", "names": [details(value, "function").get("name")], "once": True}


class JsonSchema(Checked):
    definition: Schema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Checked):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    # Responses has these at this level, as do some clients of Chat Completions.
    definition: Schema | None = Field(default=None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        has_schema = self.json_schema is not None or self.definition is not None
        if self.type != "json_object" and has_schema != (self.type == "json_schema"):
            raise ValueError(f"of type {self.type} {'takes no' if has_schema else 'needs a'} schema")
        return self

    @property
    def wanted(self) -> JsonSchema | None:
        if self.type == "text":
            return None
        definition = {"type": "object"} if self.definition is None else self.definition
        return self.json_schema or JsonSchema(schema=definition, strict=self.strict)


class Conversation(Checked):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_choice, Literal["none", "auto", "required"] | Json)
    ] = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Schema = Field(default_factory=dict)

    @property
    def offered(self) -> list[Function]:
        """The functions that the model is told of."""
        return [] if self.tool_choice.mode == "none" else [tool.function for tool in self.tools]

    @property
    def callable(self) -> dict[str, Function]:
        names = self.tool_choice.names
        return {each.name: each for each in self.offered if names is None or each.name in names}

    def essential_text(self) -> str:
        """What any template writes in some form. One may leave out the assistant's earlier words."""
        texts = [message.content for message in self.messages if message.role != "assistant"]
        values = [call.function.arguments for message in self.messages for call in message.tool_calls]
        values += [function.parameters for function in self.offered]
        return "".join(
            [*texts, *(each if isinstance(each, str) else to_json(each).decode() for each in values)]
        )

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        known = {tool.function.name for tool in self.tools}
        if len(known) < len(self.tools):
            raise InvalidRequest("tools", "two functions have the same name")
        for name in self.tool_choice.names or ():
            if name not in known:
                raise InvalidRequest("tool_choice", f"{name!r:.80} is not one of the tools")
        if not self.callable and (self.tool_choice.mode == "required" or self.tool_choice.names == []):
            raise InvalidRequest("tool_choice", "needs at least one function in tools")
        last = self.messages[-1]
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls or not last.content):
            raise InvalidRequest("continue_final_message", "needs the assistant's text as the last message")
        return self
