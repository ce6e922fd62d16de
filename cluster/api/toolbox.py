"""A request's tools, some of which the conversation itself brings in.

Templates list tools at the start of a prompt, so a tool added there would end the cached prefix. A deferred
tool is therefore described where it is loaded, and until then the model is not told of it.
"""

from collections.abc import Iterable

from cluster.chat.conversation import Function, LoadedTool, Tool
from cluster.chat.history import announcement
from engine.core.errors import InvalidRequest


class Toolbox:
    def __init__(self) -> None:
        self._offered: dict[str, Tool] = {}
        self._declared: dict[str, Function] = {}
        self._removed: set[str] = set()
        self._hosted_type: str | None = None
        self.client_can_load = True
        """Whether the client has some way to load a deferred tool. If not, they are all listed."""

    def declare(self, function: Function, is_deferred: bool) -> None:
        if self._declared.get(function.name, function) != function:
            raise InvalidRequest("tools", "two functions have the same name")
        self._declared[function.name] = function
        if not is_deferred:
            self._offered[function.name] = Tool(function=function)

    def pass_over(self, hosted_type: str) -> None:
        """Note a tool that the API's maker would run on its own servers."""
        if hosted_type.startswith("tool_search"):
            self.client_can_load = False
        self._hosted_type = hosted_type

    def named(self, name: str) -> Function | None:
        return self._declared.get(name)

    def load(self, functions: Iterable[Function]) -> str:
        """Returns the text that describes those that are new to the model, if any are."""
        news = []
        for function in functions:
            known = self._offered.get(function.name)
            if known is None or known.function != function:
                self._declared[function.name] = function
                self._offered[function.name] = LoadedTool(function=function)
                self._removed.discard(function.name)
                news.append(function)
        return announcement(news) if news else ""

    def remove(self, name: str) -> str:
        """Returns the text that tells the model."""
        self._offered.pop(name, None)
        self._removed.add(name)
        return f"You can no longer call the function {name}."

    def tools(self, chosen: Iterable[object], may_call: bool) -> list[Tool]:
        """`chosen` are the names in `tool_choice`."""
        unloaded = [
            name for name in self._declared if name not in self._offered and name not in self._removed
        ]
        if self._offered and self.client_can_load:
            chosen_names = set(map(str, chosen))
            unloaded = [name for name in unloaded if name in chosen_names]
        deferred = [Tool(function=self._declared[name], defer_loading=True) for name in unloaded]
        tools = [*self._offered.values(), *deferred]
        if self._hosted_type and may_call and not tools:
            # The client would take the model's own words for that tool's results.
            problem = (
                f"Headrace does not run hosted tools such as {self._hosted_type:.40}, and there is no other"
            )
            raise InvalidRequest("tools", problem, code="unsupported_parameter")
        return tools
