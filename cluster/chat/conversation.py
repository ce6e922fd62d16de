"""A chat request in the shape of Chat Completions. The other APIs are translated to it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from cluster import limits
from cluster.chat.content import Text, replace_media_with_notes
from cluster.validation import Json, ShortString, StrictModel, unsupported
from engine.core.errors import InvalidRequest
from engine.core.sizes import format_size

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

CUSTOM_TOOL_PARAMETER = "input"
"""The name of the only parameter that the model sees for a custom tool."""
_UNSUPPORTED_MESSAGE_FIELDS = ("function_call", "audio", "images", "tools")
_BAD_TOOL_CHOICE = "must be none, auto, required, a function, or allowed_tools that are functions"


def _check_json_size(schema: Json) -> Json:
    if len(to_json(schema)) > limits.MAX_SCHEMA_BYTES:
        raise ValueError(f"is larger than {format_size(limits.MAX_SCHEMA_BYTES)}")
    return schema


def _check_tool_name(name: str) -> str:
    if not name.isprintable() or any(character in name for character in ' "\\<>[]'):
        raise ValueError("must be printable, with no spaces, quotes, backslashes or brackets")
    return name


BoundedJson = Annotated[Json, AfterValidator(_check_json_size)]
ToolName = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_check_tool_name)]


class Function(StrictModel):
    misplaced_fields: ClassVar[dict[str, str]] = {"input_schema": "parameters"}

    name: ToolName
    description: str = ""
    parameters: BoundedJson = Field(default_factory=dict)
    strict: bool = False


class CustomFunction(Function):
    """A tool that takes free text, offered as a function of one string."""

    grammar: str | None = None
    """The grammar of the tool's input, in llguidance's Lark syntax."""


class Tool(StrictModel):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = False
    """A deferred tool is listed last, so that adding it keeps the prompt before it cached."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_parameters(cls, data: Any) -> Any:
        if isinstance(data, dict) and "function" in data and data.get("parameters"):
            raise unsupported("parameters", "is not read here; put it in function")
        return data


class LoadedTool(Tool):
    """A tool that a message introduces. The prompt's tool list omits it, and so stays cached."""


class FunctionCall(StrictModel):
    name: str
    arguments: str | Json = ""


class ToolCall(StrictModel):
    id: ShortString = ""
    function: FunctionCall


class Message(StrictModel):
    misplaced_fields: ClassVar[dict[str, str]] = {"text": "content", "output": "content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: ShortString = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tool_call_id: ShortString = ""

    @model_validator(mode="before")
    @classmethod
    def _normalize_content(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in _UNSUPPORTED_MESSAGE_FIELDS:
            if data.get(name):
                raise unsupported(name)
        content = data.get("content")
        if data.get("role") == "tool" and content:
            return data | {"content": replace_media_with_notes(content)}
        if data.get("refusal") and not content:
            return data | {"content": data["refusal"]}
        return data

    @model_validator(mode="after")
    def _check_fields_for_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            raise ValueError(f"a {self.role} message cannot hold tool calls or reasoning")
        return self


class ToolChoice(StrictModel):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Annotated[list[str], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] | None = None
    """If this is set, only these functions may be called."""
    is_single_call: bool = False


def _parse_tool_choice(value: Any) -> Any:
    """Converts any of OpenAI's forms of `tool_choice` to the fields of ToolChoice."""
    if value in ("none", "auto", "required"):
        return {"mode": value}
    if isinstance(value, dict) and value.get("type") == "allowed_tools":
        allowed = _unwrap_choice(value, "allowed_tools")
        tools = allowed.get("tools")
        if not isinstance(tools, list):
            raise ValueError(_BAD_TOOL_CHOICE)
        names = [_chosen_name(tool) for tool in tools]
        return {"mode": allowed.get("mode"), "names": names}
    return {"mode": "required", "names": [_chosen_name(value)], "is_single_call": True}


def _chosen_name(entry: Any) -> Any:
    return _unwrap_choice(entry, "function", "custom").get("name")


def _unwrap_choice(entry: Any, *allowed_types: str) -> Json:
    """Chat Completions nests an entry's fields under the name of its type. Responses does not."""
    if not isinstance(entry, dict) or entry.get("type") not in allowed_types:
        raise ValueError(_BAD_TOOL_CHOICE)
    nested = entry.get(entry["type"])
    return nested if isinstance(nested, dict) else entry


class JsonSchema(StrictModel):
    definition: BoundedJson = Field(alias="schema")
    strict: bool = False
    name: ShortString = ""
    description: str | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    # Responses has these at this level, as do some clients of Chat Completions.
    definition: BoundedJson | None = Field(default=None, alias="schema")
    strict: bool = False
    name: ShortString = ""
    description: str | None = None

    @model_validator(mode="after")
    def _check_fields_for_type(self) -> Self:
        has_schema = self.json_schema is not None or self.definition is not None
        if self.type == "text" and has_schema:
            raise ValueError("of type text takes no schema")
        if self.type == "json_schema" and not has_schema:
            raise ValueError("of type json_schema needs a schema")
        return self

    @property
    def output_schema(self) -> JsonSchema | None:
        """The schema that the response must follow, or None for free text."""
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema
        definition = {"type": "object"} if self.definition is None else self.definition
        return JsonSchema(schema=definition, strict=self.strict, name=self.name, description=self.description)


class Conversation(StrictModel):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(
            _parse_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | Json
        ),
    ] = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    max_tool_calls: int | None = Field(default=None, ge=1)
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=1)
    continue_final_message: bool = False
    chat_template_kwargs: BoundedJson = Field(default_factory=dict)

    @property
    def callable_functions(self) -> dict[str, Function]:
        """The functions that `tool_choice` lets the model call, by name."""
        if self.tool_choice.mode == "none":
            return {}
        allowed_names = self.tool_choice.names
        functions = {}
        for tool in self.tools:
            if allowed_names is None or tool.function.name in allowed_names:
                functions[tool.function.name] = tool.function
        return functions

    @property
    def prompt_functions(self) -> list[Function]:
        """The functions that the template lists at the start of the prompt."""
        if self.tool_choice.mode == "none":
            return []
        tools = [tool for tool in self.tools if not isinstance(tool, LoadedTool)]
        if not tools:
            # A template explains the call format only if it has some tool to list.
            tools = self.tools
        return [tool.function for tool in sorted(tools, key=lambda tool: tool.defer_loading)]

    @property
    def max_calls(self) -> int | None:
        if self.tool_choice.is_single_call or not self.parallel_tool_calls:
            return 1
        return self.max_tool_calls

    @property
    def forced_custom_tool(self) -> CustomFunction | None:
        """The custom tool that must be called, if it is the only choice.

        Its grammar describes plain text and not JSON, so the model writes only the tool's input.
        """
        functions = list(self.callable_functions.values())
        if self.tool_choice.mode != "required" or len(functions) != 1:
            return None
        return functions[0] if isinstance(functions[0], CustomFunction) else None

    def text_always_rendered(self) -> str:
        """Returns the text that every template renders in some form, as a bound on the prompt's size.

        The assistant's earlier text is left out, because a template may drop it.
        """
        texts = [message.content for message in self.messages if message.role != "assistant"]
        for message in self.messages:
            for call in message.tool_calls:
                arguments = call.function.arguments
                texts.append(arguments if isinstance(arguments, str) else to_json(arguments).decode())
        for function in self.prompt_functions:
            texts.append(to_json(function.parameters).decode())
        return "".join(texts)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        tool_names = {tool.function.name for tool in self.tools}
        if len(tool_names) < len(self.tools):
            raise InvalidRequest("tools", "two functions have the same name")
        for name in self.tool_choice.names or ():
            if name not in tool_names:
                raise InvalidRequest("tool_choice", f"{name!r:.80} is not one of the tools")
        needs_function = self.tool_choice.mode == "required" or self.tool_choice.names == []
        if needs_function and not self.callable_functions:
            raise InvalidRequest("tool_choice", "needs at least one function in tools")

        last = self.messages[-1]
        ends_with_assistant_text = last.role == "assistant" and last.content and not last.tool_calls
        if self.continue_final_message and not ends_with_assistant_text:
            raise InvalidRequest("continue_final_message", "needs the assistant's text as the last message")
        return self
