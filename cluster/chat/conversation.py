"""A chat as every API states it. It has the shape of Chat Completions, to which the others are translated."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from cluster import limits
from cluster.chat.content import Text, noting_unreadable
from cluster.validation import Checked, Json, Label, unsupported
from engine.core.errors import InvalidRequest
from engine.core.sizes import format_size

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

CUSTOM_INPUT = "input"
"""The one parameter of a custom tool."""
_REFUSED_IN_MESSAGES = ("function_call", "audio", "images", "tools")


def _bounded(schema: Json) -> Json:
    if len(to_json(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"is larger than {format_size(limits.SCHEMA_BYTES)}")
    return schema


def _plain_name(name: str) -> str:
    if not name.isprintable() or any(character in name for character in ' "\\<>[]'):
        raise ValueError("must be printable, with no spaces, quotes, backslashes or brackets")
    return name


Schema = Annotated[Json, AfterValidator(_bounded)]
Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_plain_name)]


class Function(Checked):
    misplaced: ClassVar[dict[str, str]] = {"input_schema": "parameters"}

    name: Name
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False


class CustomFunction(Function):
    """A tool that takes free text, offered as a function of one string."""

    grammar: str | None = None
    """In llguidance's Lark."""


class Tool(Checked):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = False
    """Such a tool is listed last, so that adding it leaves the prompt the same up to there."""

    @model_validator(mode="before")
    @classmethod
    def _has_schema_in_function(cls, data: Any) -> Any:
        if isinstance(data, dict) and "function" in data and data.get("parameters"):
            raise unsupported("parameters", "is not read here; put it in function")
        return data


class LoadedTool(Tool):
    """One that a message describes. The prompt's opening leaves it out, and so keeps its cached prefix."""


class Invocation(Checked):
    name: str
    arguments: str | Json = ""


class ToolCall(Checked):
    id: Label = ""
    function: Invocation


class Message(Checked):
    misplaced: ClassVar[dict[str, str]] = {"text": "content", "output": "content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: Label = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=limits.MESSAGES, fail_fast=True)
    tool_call_id: Label = ""

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in _REFUSED_IN_MESSAGES:
            if data.get(name):
                raise unsupported(name)
        content = data.get("content")
        if data.get("role") == "tool" and content:
            return data | {"content": noting_unreadable(content)}
        if data.get("refusal") and not content:
            return data | {"content": data["refusal"]}
        return data

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            raise ValueError(f"a {self.role} message cannot hold tool calls or reasoning")
        return self


class ToolChoice(Checked):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Annotated[list[str], Field(max_length=limits.TOOLS, fail_fast=True)] | None = None
    """The only functions that may be called."""
    once: bool = False


def _choice(value: Any) -> Any:
    """Chat Completions wraps the details in a field named after their type, and Responses does not."""

    def details(entry: Any, *kinds: str) -> Json:
        if not (isinstance(entry, dict) and entry.get("type") in kinds):
            raise ValueError("must be none, auto, required, a function, or allowed_tools that are functions")
        return inner if isinstance(inner := entry.get(entry["type"]), dict) else entry

    if value in ("none", "auto", "required"):
        return {"mode": value}
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        allowed = details(value, "allowed_tools")
        tools = allowed["tools"] if isinstance(allowed.get("tools"), list) else [None]
        names = [details(tool, "function", "custom").get("name") for tool in tools]
        return {"mode": allowed.get("mode"), "names": names}
    return {"mode": "required", "names": [details(value, "function", "custom").get("name")], "once": True}


class JsonSchema(Checked):
    definition: Schema = Field(alias="schema")
    strict: bool = False
    name: Label = ""
    description: str | None = None


class ResponseFormat(Checked):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    # Responses has these at this level, as do some clients of Chat Completions.
    definition: Schema | None = Field(default=None, alias="schema")
    strict: bool = False
    name: Label = ""
    description: str | None = None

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
        own = JsonSchema(schema=definition, strict=self.strict, name=self.name, description=self.description)
        return self.json_schema or own


class Conversation(Checked):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_choice, Literal["none", "auto", "required"] | Json)
    ] = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    max_tool_calls: int | None = Field(default=None, ge=1)
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=1)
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

    @property
    def listed(self) -> list[Function]:
        """The functions for the prompt's opening. That also teaches calls, so it is never left empty."""
        if self.tool_choice.mode == "none":
            return []
        tools = [tool for tool in self.tools if not isinstance(tool, LoadedTool)] or self.tools
        return [tool.function for tool in sorted(tools, key=lambda tool: tool.defer_loading)]

    @property
    def max_calls(self) -> int | None:
        if self.tool_choice.once or not self.parallel_tool_calls:
            return 1
        return self.max_tool_calls

    @property
    def forced_custom_tool(self) -> CustomFunction | None:
        """Its grammar describes plain text and not JSON, so the model is asked for its input alone."""
        functions = list(self.callable.values())
        if self.tool_choice.mode == "required" and len(functions) == 1:
            return functions[0] if isinstance(functions[0], CustomFunction) else None
        return None

    def essential_text(self) -> str:
        """What any template writes in some form. One may leave out the assistant's earlier words."""
        texts = [message.content for message in self.messages if message.role != "assistant"]
        values = [call.function.arguments for message in self.messages for call in message.tool_calls]
        values += [function.parameters for function in self.listed]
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
