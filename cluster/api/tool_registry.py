"""Tracks a request's tools while its conversation is translated.

Templates list tools at the start of the prompt, so adding a tool there would invalidate
the cached prefix. A deferred tool is therefore described in the message that loads it,
and the model is not told about it before then.
"""

from collections.abc import Iterable

from cluster.chat.conversation import Function, LoadedTool, Tool
from cluster.chat.message_adapter import describe_new_functions
from cluster.validation import unsupported
from engine.core.errors import InvalidRequest


class ToolRegistry:
    def __init__(self) -> None:
        self.client_can_load = True
        """False if the client cannot load deferred tools. They are then all listed in the prompt."""
        self._declared: dict[str, Function] = {}
        # The model has been told about these tools.
        self._visible: dict[str, Tool] = {}
        self._removed_names: set[str] = set()
        self._skipped_hosted_type: str | None = None

    def declare(self, function: Function, is_deferred: bool) -> None:
        existing = self._declared.get(function.name)
        if existing is not None and existing != function:
            raise InvalidRequest("tools", "two functions have the same name")
        self._declared[function.name] = function
        if not is_deferred:
            self._visible[function.name] = Tool(function=function)

    def skip_hosted(self, tool_type: str) -> None:
        """Records a tool that OpenAI or Anthropic would run on its own servers."""
        if tool_type.startswith("tool_search"):
            self.client_can_load = False
        self._skipped_hosted_type = tool_type

    def find(self, name: str) -> Function | None:
        return self._declared.get(name)

    def load(self, functions: Iterable[Function]) -> str:
        """Makes the functions callable. Returns text that describes the new ones, or ""."""
        new_functions = []
        for function in functions:
            visible_tool = self._visible.get(function.name)
            if visible_tool is not None and visible_tool.function == function:
                continue
            self._declared[function.name] = function
            self._visible[function.name] = LoadedTool(function=function)
            self._removed_names.discard(function.name)
            new_functions.append(function)
        return describe_new_functions(new_functions) if new_functions else ""

    def remove(self, name: str) -> str:
        """Withdraws a function. Returns text that tells the model so."""
        self._visible.pop(name, None)
        self._removed_names.add(name)
        return f"You can no longer call the function {name}."

    def final_tools(self, chosen_names: Iterable[object], may_call: bool) -> list[Tool]:
        """Returns the conversation's tools. `chosen_names` are those that `tool_choice` names."""
        tools = list(self._visible.values())

        # A tool that is still deferred is listed if it is chosen, or could never be loaded.
        can_be_loaded = bool(self._visible) and self.client_can_load
        chosen = {str(name) for name in chosen_names}
        for name, function in self._declared.items():
            if name in self._visible or name in self._removed_names:
                continue
            if name in chosen or not can_be_loaded:
                tools.append(Tool(function=function, defer_loading=True))

        hosted_type = self._skipped_hosted_type
        if hosted_type and may_call and not tools:
            # The client would take the model's own words for that tool's results.
            problem = f"Headrace does not run hosted tools such as {hosted_type:.40}, and there is no other"
            raise unsupported("tools", problem)
        return tools
