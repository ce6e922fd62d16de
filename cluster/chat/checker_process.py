"""The subprocess of checker.py. It reads jobs and prints results, each as one line of JSON."""

import json
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from referencing import Registry

_BYTE_TOKENIZER = LLTokenizer("byte")
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_RECURSION_DEPTH = 4000
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}

KeywordValidator = Callable[..., Iterator[ValidationError]]


def find_grammar_errors(grammars: list[str]) -> list[str]:
    """Returns llguidance's error for each grammar, or "" for one that compiles."""
    errors = []
    for grammar in grammars:
        matcher = LLMatcher(_BYTE_TOKENIZER, grammar, log_level=0, limits=_PARSER_LIMITS)
        matcher.compute_bitmask()
        errors.append(matcher.get_error())
    return errors


def matches_grammar(grammar: str, text: str) -> bool:
    matcher = LLMatcher(_BYTE_TOKENIZER, grammar, log_level=0, limits=_PARSER_LIMITS)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def find_schema_violation(schema: dict[str, Any], text: str) -> str:
    """Returns how the text violates the schema, or "" if it is valid."""
    try:
        instance = json.loads(text)
    except (ValueError, RecursionError):
        return "it is not JSON"
    dialect: Any = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        dialect = validators.validator_for(schema, default=dialect)
    # With `$schema` in it, a reference to the root would go back to jsonschema's own keywords.
    schema = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # With an empty registry, no reference is ever fetched.
    validator = _extend_dialect(dialect)(schema, registry=Registry())
    try:
        error = next(validator.iter_errors(instance), None)
    except RecursionError:
        return "its references go too deep to be checked"
    if error is None:
        return ""
    return f"the value at {error.json_path:.200} breaks the keyword {error.validator or 'false'}"


@cache
def _extend_dialect(dialect: Any) -> Any:
    """Returns a validator class that also understands the schemas that real tools send."""
    keywords = dialect.VALIDATORS | {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords["type"] = _allow_nullable(keywords["type"])
    for name in keywords.keys() & _EXCLUSIVE_BOUNDS.keys():
        keywords[name] = _allow_boolean_bound(keywords[name], _EXCLUSIVE_BOUNDS[name])
    tolerant_keywords = {name: _ignore_if_malformed(keyword) for name, keyword in keywords.items()}
    return validators.extend(dialect, tolerant_keywords)


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """Uses the regex package, because `re` lacks classes such as \\p{L} that schemas use."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("does not match")


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """Divides in decimal, because 0.3 is not a multiple of 0.1 in binary floating point."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


def _allow_nullable(keyword: KeywordValidator) -> KeywordValidator:
    """Makes the `type` keyword accept null beside OpenAPI's `"nullable": true`."""

    def check(validator: Any, types: Any, instance: Any, schema: Any) -> Iterator[ValidationError]:
        if not (instance is None and schema.get("nullable") is True):
            yield from keyword(validator, types, instance, schema)

    return check


def _allow_boolean_bound(keyword: KeywordValidator, inclusive_name: str) -> KeywordValidator:
    """Supports OpenAPI and draft 4, where an exclusive bound is a flag on the inclusive one."""

    def check(validator: Any, bound: Any, instance: Any, schema: Any) -> Iterator[ValidationError]:
        if bound is False:
            return
        if bound is True:
            bound = schema[inclusive_name]
        yield from keyword(validator, bound, instance, schema)

    return check


def _ignore_if_malformed(keyword: KeywordValidator) -> KeywordValidator:
    """Makes a malformed keyword, such as `"type": "str"`, accept every value."""

    def check(*arguments: Any) -> Iterator[ValidationError]:
        try:
            yield from keyword(*arguments) or ()
        except (RecursionError, MemoryError):
            raise
        except Exception:  # jsonschema assumes a valid schema, and may raise anything for another.
            return

    return check


_JOBS: dict[str, Callable[..., Any]] = {
    "find_grammar_errors": find_grammar_errors,
    "matches_grammar": matches_grammar,
    "find_schema_violation": find_schema_violation,
}


def _serve(max_cpu_s: float) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # The timer's signal kills the process.
        name, *arguments = json.loads(line)
        try:
            result = _JOBS[name](*arguments)
        except MemoryError:
            result = None
        print(json.dumps(result), flush=True)


def main(max_cpu_s: float, max_bytes: int, stack_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The process ends when its stdin closes.
    sys.setrecursionlimit(_MAX_RECURSION_DEPTH)
    threading.stack_size(stack_bytes)
    threading.Thread(target=_serve, args=(max_cpu_s,)).start()


if __name__ == "__main__":
    main(max_cpu_s=float(sys.argv[1]), max_bytes=int(sys.argv[2]), stack_bytes=int(sys.argv[3]))
