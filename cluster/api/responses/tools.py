"""The tools of a Responses request. Each is presented to the model as a function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from llguidance import regex_to_lark
from pydantic import Field, model_validator

from cluster import limits
from cluster.chat.conversation import CUSTOM_TOOL_PARAMETER, BoundedJson, CustomFunction, Function, ToolName
from cluster.validation import Json, StrictModel, TypedModel

TOOL_SEARCH_NAME = "tool_search"


class InputFormat(StrictModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", max_length=limits.MAX_SCHEMA_BYTES)

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        if (self.type == "grammar") != bool(self.definition):
            raise ValueError("needs a definition if its type is grammar, and none otherwise")
        return self

    @property
    def lark(self) -> str | None:
        if self.type == "text":
            return None
        if self.syntax == "lark":
            return self.definition
        return f"start: /{regex_to_lark(self.definition)}/"

    @property
    def description(self) -> str:
        if self.type == "text":
            return "Free text."
        kind = "Lark grammar" if self.syntax == "lark" else "regular expression"
        return f"Text that matches this {kind}:\n{self.definition}"


class Tool(TypedModel):
    supported_types = ("function", "custom", "namespace", "tool_search")
    ignored_types = ("web_search", "web_search_*", "file_search", "code_interpreter", "image_generation")
    misplaced_fields: ClassVar[dict[str, str]] = {"input_schema": "parameters"}

    type: str = "function"
    name: ToolName | None = None
    description: str = ""
    parameters: BoundedJson = Field(default_factory=dict)
    strict: bool = False
    format: InputFormat = InputFormat()
    defer_loading: bool = False
    execution: Literal["server", "client"] = "server"
    tools: list["Tool"] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _check_fields_for_type(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError(f"a tool of type {self.type} needs a name")
        for member in self.tools:
            if self.type != "namespace" or member.type not in ("function", "custom"):
                raise ValueError(f"a tool of type {self.type} cannot hold one of type {member.type}")
        return self

    @property
    def is_hosted(self) -> bool:
        """Whether OpenAI would run the tool on its own servers."""
        if self.type == "tool_search":
            return self.execution == "server"
        return self.type not in self.supported_types

    def client_tools(self) -> Iterator["ClientTool"]:
        """Yields the members of a namespace, or else the tool itself."""
        if self.type != "namespace":
            yield ClientTool(self)
            return
        # The namespace's description is added to one member only, if possible to one not deferred.
        described_member = min(self.tools, key=lambda member: member.defer_loading, default=None)
        for member in self.tools:
            description = self.description if member is described_member else ""
            yield ClientTool(member, namespace=self.name or "", namespace_description=description)


@dataclass(frozen=True, slots=True)
class ClientTool:
    """One tool that the client runs, together with the namespace that it came from."""

    tool: Tool
    namespace: str = ""
    namespace_description: str = ""

    @property
    def unqualified_name(self) -> str:
        if self.tool.type == "tool_search":
            return TOOL_SEARCH_NAME
        return self.tool.name or ""

    @property
    def name(self) -> str:
        """The name by which the model knows the tool."""
        return qualified_name(self.namespace, self.unqualified_name)

    @property
    def function(self) -> Function:
        tool = self.tool
        fields = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.namespace_description, tool.description])),
        }
        if tool.type != "custom":
            return Function.check(fields | {"parameters": tool.parameters, "strict": tool.strict})
        parameters = {
            "type": "object",
            "properties": {CUSTOM_TOOL_PARAMETER: {"type": "string", "description": tool.format.description}},
            "required": [CUSTOM_TOOL_PARAMETER],
        }
        return CustomFunction.check(fields | {"parameters": parameters, "grammar": tool.format.lark})

    @property
    def as_response_entry(self) -> Json:
        """The tool as an entry of a response's `tools`."""
        if self.tool.type == "tool_search":
            return self.tool.model_dump(include={"type", "description", "parameters", "execution"})
        if self.tool.type == "function":
            return self.tool.model_dump(include={"type", "name", "description", "parameters", "strict"})
        input_format = self.tool.format.model_dump() if self.tool.format.lark else {"type": "text"}
        return self.tool.model_dump(include={"type", "name", "description"}) | {"format": input_format}


def client_tools_of(tools: Iterable[Tool]) -> list[ClientTool]:
    """Flattens namespaces, and leaves out hosted tools."""
    return [client_tool for tool in tools if not tool.is_hosted for client_tool in tool.client_tools()]


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
