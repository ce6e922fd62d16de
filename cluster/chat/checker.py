"""Runs whatever a client's schema or grammar can make costly in another process.

A schema is a small program. A short one can take minutes or gigabytes to compile or to check a value against,
or overflow a stack, and none of that can be stopped or survived within a process.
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
from cluster.tenant import tenant_key
from cluster.validation import Json
from engine.core.errors import HeadraceError, unsupported_grammar
from engine.core.sizes import format_size
from engine.grammar.matcher import STACK_BYTES

_PROCESSES, _WAIT_S = 4, 3
_REMEMBERED = 8192

# None stands for a process not yet started. The last used comes first, so a quiet server has one.
_idle: LifoQueue[Popen[str] | None] = LifoQueue()
for _ in range(_PROCESSES):
    _idle.put(None)
# An agent sends the same tools with every turn.
_faults: dict[bytes, list[str] | None] = {}
_BOUNDS = f"{limits.COMPILE_CPU_S} s or {format_size(limits.COMPILE_BYTES)}"


def fault_of(grammar: str, field: str) -> str:
    """Why no reply could follow the grammar, if that is so. One that is too costly is refused here."""
    return faults_of([grammar], field)[0]


def fault_of_schema(schema: Json, field: str, strict: bool = False) -> str:
    return fault_of(f"start: {json_rule(schema, strict)}", field)


def faults_of(grammars: list[str], field: str) -> list[str]:
    """As `fault_of` for several grammars, which share one bound on their cost."""
    digest = blake2b(tenant_key(json.dumps(grammars)).encode()).digest()
    try:
        faults = _faults[digest]
    except KeyError:
        if len(_faults) >= _REMEMBERED:
            _faults.clear()
        faults = _faults[digest] = _run("faults", grammars)
    if faults is None:
        raise unsupported_grammar(
            f"its references go too deep, or compiling it takes more than {_BOUNDS}", field
        )
    return faults


def violation_of(schema: Json, text: str) -> str:
    """How the text breaks the schema, or else an empty string."""
    violation: str | None = _run("violation", schema, text)
    return f"checking it takes more than {_BOUNDS}" if violation is None else violation


def matches(grammar: str, text: str) -> bool:
    return bool(_run("matches", grammar, text))


def _run(*job: Any) -> Any:
    """A function of `checker_process` by its name, with its arguments. None if it went past a bound."""
    try:
        process = _idle.get(timeout=_WAIT_S)
    except Empty:
        raise Overloaded("too many costly schemas are being compiled", _WAIT_S) from None
    answer = ""
    try:
        if process is None or process.poll() is not None:
            process = _start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)
            answer = process.stdout.readline()
        if not answer and process.wait() >= 0:
            raise HeadraceError("The process that checks grammars could not run.")
    finally:
        if process is not None and not answer:
            process.kill()
            with suppress(BrokenPipeError), process:  # which closes its pipes
                process = None
        _idle.put(process)
    return json.loads(answer) if answer else None


def _start() -> Popen[str]:
    # With half the stack of the threads that will compile the grammar for an engine.
    bounds = limits.COMPILE_CPU_S, limits.COMPILE_BYTES, STACK_BYTES // 2
    command = [sys.executable, "-P", str(Path(__file__).with_name("checker_process.py")), *map(str, bounds)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True, env=environment)
