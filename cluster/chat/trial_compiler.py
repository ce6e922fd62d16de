"""The program that `checker` runs. It reads grammars and prints their faults, each as a line of JSON."""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


def _serve(most_cpu_s: float) -> None:
    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, most_cpu_s)  # whose signal ends the process
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


def main(most_cpu_s: float, most_bytes: int, stack_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    threading.stack_size(stack_bytes)
    threading.Thread(target=_serve, args=(most_cpu_s,)).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
