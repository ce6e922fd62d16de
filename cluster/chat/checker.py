"""Compiles grammars and validates JSON in subprocesses that have CPU and memory limits.

A short schema from a client can take minutes or gigabytes to compile or to validate
against, or can overflow the stack. The server could not survive that in its own process.
"""

import json
import os
import sys
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from queue import Empty, LifoQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from cluster import limits
from cluster.chat.schemas import json_rule
from cluster.errors import Overloaded
from cluster.tenant import scoped_to_tenant
from cluster.validation import Json
from engine.core.errors import HeadraceError, unsupported_grammar
from engine.core.sizes import format_size
from engine.grammar.threads import STACK_BYTES

_MAX_PROCESSES = 4
_QUEUE_TIMEOUT_S = 3
_MAX_CACHED_RESULTS = 8192
_LIMITS_TEXT = f"{limits.MAX_COMPILE_CPU_S} s or {format_size(limits.MAX_COMPILE_BYTES)}"

# None stands for a process that has not been started. The most recently used process is
# taken first, so a quiet server starts only one.
_idle_processes: LifoQueue[Popen[str] | None] = LifoQueue()
for _ in range(_MAX_PROCESSES):
    _idle_processes.put(None)

# Results are cached, because an agent sends the same tools with every request.
_errors_by_digest: dict[bytes, list[str] | None] = {}


def find_grammar_error(grammar: str, field: str) -> str:
    """Returns llguidance's error for the grammar, or "" if it compiles.

    Raises InvalidRequest for the request field `field` if compiling exceeds a limit.
    """
    return find_grammar_errors([grammar], field)[0]


def find_schema_error(schema: Json, field: str, strict: bool = False) -> str:
    """Does what `find_grammar_error` does, for a JSON schema."""
    return find_grammar_error(f"start: {json_rule(schema, strict)}", field)


def find_grammar_errors(grammars: list[str], field: str) -> list[str]:
    """Does what `find_grammar_error` does for each grammar. They share one set of limits."""
    digest = blake2b(scoped_to_tenant(json.dumps(grammars)).encode()).digest()
    try:
        errors = _errors_by_digest[digest]
    except KeyError:
        if len(_errors_by_digest) >= _MAX_CACHED_RESULTS:
            _errors_by_digest.clear()
        errors = _run("find_grammar_errors", grammars)
        _errors_by_digest[digest] = errors

    if errors is None:
        cause = f"its references go too deep, or compiling it takes more than {_LIMITS_TEXT}"
        raise unsupported_grammar(cause, field)
    return errors


def find_schema_violation(schema: Json, text: str) -> str:
    """Returns how the text violates the schema, or "" if it is valid."""
    violation: str | None = _run("find_schema_violation", schema, text)
    if violation is None:
        return f"checking it takes more than {_LIMITS_TEXT}"
    return violation


def matches_grammar(grammar: str, text: str) -> bool:
    return bool(_run("matches_grammar", grammar, text))


def _run(function_name: str, *arguments: Any) -> Any:
    """Calls a function of checker_process.py. Returns None if it exceeded a limit."""
    try:
        process = _idle_processes.get(timeout=_QUEUE_TIMEOUT_S)
    except Empty:
        raise Overloaded("too many costly schemas are being compiled", _QUEUE_TIMEOUT_S) from None

    result_line = ""
    try:
        if process is None or process.poll() is not None:
            process = _start_process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([function_name, *arguments]), file=process.stdin, flush=True)
            result_line = process.stdout.readline()
        # A process that exceeds a limit dies from a signal, so its return code is negative.
        if not result_line and process.wait() >= 0:
            raise HeadraceError("The process that checks grammars could not run.")
    finally:
        if process is not None and not result_line:
            _kill_process(process)
            process = None
        _idle_processes.put(process)
    return json.loads(result_line) if result_line else None


def _start_process() -> Popen[str]:
    script = Path(__file__).with_name("checker_process.py")
    # A grammar that compiles with half of the engine's stack cannot overflow that stack.
    stack_bytes = STACK_BYTES // 2
    command = [
        sys.executable,
        "-P",
        str(script),
        str(limits.MAX_COMPILE_CPU_S),
        str(limits.MAX_COMPILE_BYTES),
        str(stack_bytes),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, env=environment)


def _kill_process(process: Popen[str]) -> None:
    # Leaving the block closes the process's pipes and waits for it.
    with suppress(BrokenPipeError), process:
        process.kill()
