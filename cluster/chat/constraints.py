"""Validates a finished response, because a grammar cannot enforce every schema keyword."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cluster.chat.checker import find_schema_violation, matches_grammar
from cluster.chat.conversation import CUSTOM_TOOL_PARAMETER, Conversation, CustomFunction, Function
from cluster.text.parts import Part
from cluster.validation import Json, parse_json_object


@dataclass(frozen=True, slots=True)
class OutputConstraints:
    """What a request requires of its response. The default requires nothing."""

    schema: Json | None = None
    """The schema for the text of a response that has no calls."""
    checked_functions: Mapping[str, Function] = field(default_factory=dict)
    """The functions whose arguments must follow their schemas."""
    allowed_names: Sequence[str] | None = None
    """If this is set, only these functions may be called."""
    requires_call: bool = False

    @classmethod
    def from_conversation(cls, conversation: Conversation) -> "OutputConstraints":
        output_schema = conversation.response_format.output_schema
        requires_call = conversation.tool_choice.mode == "required"
        checked_functions = {
            name: function
            for name, function in conversation.callable_functions.items()
            if function.strict or requires_call
        }
        return cls(
            schema=output_schema.definition if output_schema else None,
            checked_functions=checked_functions,
            allowed_names=conversation.tool_choice.names,
            requires_call=requires_call,
        )

    @property
    def is_empty(self) -> bool:
        return self.schema is None and not self.checked_functions and self.allowed_names is None

    def find_violation(self, parts: Sequence[Part]) -> str:
        """Returns the first violation, or "" if there is none. This blocks on a subprocess."""
        calls = [(part.call.name, part.text) for part in parts if part.call]
        for name, arguments in calls:
            violation = self._find_call_violation(name, arguments)
            if violation:
                return f"the call of {name:.256} is not as its tool demands: {violation}"
        if calls:
            return ""
        if self.requires_call:
            return "the response has no call, though tool_choice demands one"

        if self.schema is not None:
            text = "".join(part.text for part in parts if part.kind == "text")
            violation = find_schema_violation(self.schema, text)
            if violation:
                return f"the response does not follow its schema: {violation}"
        return ""

    def _find_call_violation(self, name: str, arguments: str) -> str:
        if self.allowed_names is not None and name not in self.allowed_names:
            return "tool_choice does not allow it"
        function = self.checked_functions.get(name)
        if function is None:
            return ""

        violation = find_schema_violation(function.parameters, arguments)
        if violation:
            return violation
        if isinstance(function, CustomFunction) and function.grammar:
            parsed_arguments = parse_json_object(arguments) or {}
            tool_input = parsed_arguments.get(CUSTOM_TOOL_PARAMETER, "")
            if not matches_grammar(function.grammar, tool_input):
                return "its input does not match its grammar"
        return ""
