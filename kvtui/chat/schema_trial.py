"""A program that compiles the grammar on its stdin, so that a schema that crashes llguidance ends only this process.

It is run by its path, and imports nothing of kvtui's, so that it starts quickly.
"""

import json
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


def compile_grammar(grammar: str, limits: dict[str, int]) -> None:
    parser_limits = LLParserLimits(**limits, precompute_large_lexemes=True, verbose_errors=False)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=parser_limits).compute_logit_bias()


if __name__ == "__main__":
    grammar, limits, memory = json.load(sys.stdin)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    # The server compiles on a thread too, whose stack can be smaller than the main thread's.
    threading.Thread(target=compile_grammar, args=(grammar, limits)).start()
