"""What a request demands of a finished response. A grammar cannot enforce every keyword, so it is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cluster.chat.checker import matches, violation_of
from cluster.chat.conversation import CUSTOM_INPUT, Conversation, CustomFunction, Function
from cluster.text.parts import Part
from cluster.validation import Json, json_object


@dataclass(frozen=True, slots=True)
class OutputConstraints:
    """By default it demands nothing."""

    schema: Json | None = None
    """For the text of a response that has no calls."""
    functions: Mapping[str, Function] = field(default_factory=dict)
    """Those whose arguments must follow their schemas."""
    names: Sequence[str] | None = None
    """The only functions that may be called."""
    needs_call: bool = False

    @classmethod
    def of(cls, conversation: Conversation) -> "OutputConstraints":
        wanted = conversation.response_format.wanted
        needs_call = conversation.tool_choice.mode == "required"
        functions = conversation.callable
        return cls(
            schema=wanted.definition if wanted else None,
            functions={name: each for name, each in functions.items() if each.strict or needs_call},
            names=conversation.tool_choice.names,
            needs_call=needs_call,
        )

    @property
    def demands_anything(self) -> bool:
        return self.schema is not None or bool(self.functions) or self.names is not None

    def breach(self, parts: Sequence[Part]) -> str:
        """How the response falls short, or else an empty string. This waits for another process."""
        calls = [(part.call.name, part.text) for part in parts if part.call]
        for name, arguments in calls:
            if problem := self._breach_by_call(name, arguments):
                return f"the call of {name:.256} is not as its tool demands: {problem}"
        if calls:
            return ""
        if self.needs_call:
            return "the response has no call, though tool_choice demands one"
        text = "".join(part.text for part in parts if part.kind == "text")
        if self.schema is not None and (problem := violation_of(self.schema, text)):
            return f"the response does not follow its schema: {problem}"
        return ""

    def _breach_by_call(self, name: str, arguments: str) -> str:
        if self.names is not None and name not in self.names:
            return "tool_choice does not allow it"
        function = self.functions.get(name)
        if function is None:
            return ""
        if problem := violation_of(function.parameters, arguments):
            return problem
        if isinstance(function, CustomFunction) and function.grammar:
            text = (json_object(arguments) or {}).get(CUSTOM_INPUT, "")
            if not matches(function.grammar, text):
                return "its input does not match its grammar"
        return ""
