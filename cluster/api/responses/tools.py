"""The tools of a request to Responses. The model knows each as a function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from llguidance import regex_to_lark
from pydantic import Field, model_validator

from cluster import limits
from cluster.chat.conversation import CUSTOM_INPUT, CustomFunction, Function, Name, Schema
from cluster.validation import Checked, Json, Typed

SEARCH_NAME = "tool_search"


class InputFormat(Checked):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", max_length=limits.SCHEMA_BYTES)

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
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


class Tool(Typed):
    read = ("function", "custom", "namespace", "tool_search")
    passed_over = ("web_search", "web_search_*", "file_search", "code_interpreter", "image_generation")
    misplaced: ClassVar[dict[str, str]] = {"input_schema": "parameters"}

    type: str = "function"
    name: Name | None = None
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False
    format: InputFormat = InputFormat()
    defer_loading: bool = False
    execution: Literal["server", "client"] = "server"
    tools: list["Tool"] = Field(default_factory=list, max_length=limits.TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError(f"a tool of type {self.type} needs a name")
        for member in self.tools:
            if self.type != "namespace" or member.type not in ("function", "custom"):
                raise ValueError(f"a tool of type {self.type} cannot hold one of type {member.type}")
        return self

    @property
    def is_hosted(self) -> bool:
        return self.execution == "server" if self.type == "tool_search" else self.type not in self.read

    def offers(self) -> Iterator["Offer"]:
        """Itself, or the members of a namespace."""
        if self.type != "namespace":
            yield Offer(self)
            return
        # What the namespace says of them all is said once, by a member that is offered from the start.
        speaker = min(self.tools, key=lambda member: member.defer_loading, default=None)
        for member in self.tools:
            yield Offer(member, self.name or "", self.description if member is speaker else "")


@dataclass(frozen=True, slots=True)
class Offer:
    tool: Tool
    namespace: str = ""
    preface: str = ""

    @property
    def own_name(self) -> str:
        return SEARCH_NAME if self.tool.type == "tool_search" else self.tool.name or ""

    @property
    def name(self) -> str:
        """As the model knows it."""
        return qualified(self.namespace, self.own_name)

    @property
    def function(self) -> Function:
        tool = self.tool
        fields = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.preface, tool.description])),
        }
        if tool.type != "custom":
            return Function.check(fields | {"parameters": tool.parameters, "strict": tool.strict})
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", "description": tool.format.description}},
            "required": [CUSTOM_INPUT],
        }
        return CustomFunction.check(fields | {"parameters": parameters, "grammar": tool.format.lark})

    @property
    def echo(self) -> Json:
        """As a response lists it."""
        if self.tool.type == "tool_search":
            return self.tool.model_dump(include={"type", "description", "parameters", "execution"})
        if self.tool.type == "function":
            return self.tool.model_dump(include={"type", "name", "description", "parameters", "strict"})
        form = self.tool.format.model_dump() if self.tool.format.lark else {"type": "text"}
        return self.tool.model_dump(include={"type", "name", "description"}) | {"format": form}


def offers_of(tools: Iterable[Tool]) -> list[Offer]:
    """Of the tools that the client runs."""
    return [offer for tool in tools if not tool.is_hosted for offer in tool.offers()]


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
