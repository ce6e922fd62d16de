"""The program that `checker` runs. It reads jobs and prints their results, each as a line of JSON."""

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

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_RECURSION = 4000
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}

Keyword = Callable[..., Iterator[ValidationError]]


def faults(grammars: list[str]) -> list[str]:
    """Why each cannot be compiled, or else an empty string."""
    found = []
    for grammar in grammars:
        matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        found.append(matcher.get_error())
    return found


def matches(grammar: str, text: str) -> bool:
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def violation(schema: dict[str, Any], text: str) -> str:
    """How the text breaks the schema, or else an empty string."""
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
    validator = _adapted(dialect)(schema, registry=Registry())
    try:
        error = next(validator.iter_errors(instance), None)
    except RecursionError:
        return "its references go too deep to be checked"
    if error is None:
        return ""
    return f"the value at {error.json_path:.200} breaks the keyword {error.validator or 'false'}"


@cache
def _adapted(dialect: Any) -> Any:
    keywords = dialect.VALIDATORS | {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords["type"] = _unless_nullable(keywords["type"])
    for name in keywords.keys() & _EXCLUSIVE_BOUNDS.keys():
        keywords[name] = _taking_flag(keywords[name], _EXCLUSIVE_BOUNDS[name])
    return validators.extend(dialect, {name: _unless_malformed(each) for name, each in keywords.items()})


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """Schemas use classes such as \\p{L}, which Python's own `re` lacks."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("does not match")


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal, since 0.3 is no multiple of 0.1 in binary."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


def _unless_nullable(keyword: Keyword) -> Keyword:
    """OpenAPI allows null in this way."""

    def check(validator: Any, kinds: Any, instance: Any, schema: Any) -> Iterator[ValidationError]:
        if not (instance is None and schema.get("nullable") is True):
            yield from keyword(validator, kinds, instance, schema)

    return check


def _taking_flag(keyword: Keyword, inclusive_name: str) -> Keyword:
    """In OpenAPI and draft 4, an exclusive bound is a flag beside the inclusive one."""

    def check(validator: Any, bound: Any, instance: Any, schema: Any) -> Iterator[ValidationError]:
        if bound is not False:
            yield from keyword(
                validator, schema[inclusive_name] if bound is True else bound, instance, schema
            )

    return check


def _unless_malformed(keyword: Keyword) -> Keyword:
    """Tools often have keywords that mean nothing in JSON Schema, as `"type": "str"`. No value breaks one."""

    def check(*arguments: Any) -> Iterator[ValidationError]:
        try:
            yield from keyword(*arguments) or ()
        except (RecursionError, MemoryError):
            raise
        except Exception:  # jsonschema assumes a valid schema, and may raise anything for another.
            return

    return check


_JOBS: dict[str, Callable[..., Any]] = {job.__name__: job for job in (faults, matches, violation)}


def _serve(max_cpu_s: float) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # Its signal ends the process.
        name, *arguments = json.loads(line)
        try:
            result = _JOBS[name](*arguments)
        except MemoryError:
            result = None
        print(json.dumps(result), flush=True)


def main(max_cpu_s: float, max_bytes: int, stack_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    sys.setrecursionlimit(_MAX_RECURSION)
    threading.stack_size(stack_bytes)
    threading.Thread(target=_serve, args=(max_cpu_s,)).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
