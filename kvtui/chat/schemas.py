"""Check a JSON schema before llguidance gets it: its size must be within limits, and its numbers exact."""

import functools
import json
import operator
import subprocess
import sys
import threading
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtui.errors import UsageError

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_BYTES, MAX_NESTING, MAX_REFERENCES, MAX_OPTIONAL = 4 * 2**20, 100, 200, 1000
MAX_COMPILE_S, MAX_COMPILE_BYTES = 10, 2**30
# These are ten times llguidance's defaults, which stop at 500 optional properties.
PARSER_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "step_lexer_fuel": 2_000_000}

_TRIAL = Path(__file__).with_name("schema_trial.py")
_TRIALS = threading.Semaphore(2)  # each may take MAX_COMPILE_BYTES
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# llguidance cannot enforce these keywords. With the values listed, they restrict nothing.
_ANYTHING: tuple[Any, ...] = (True, {})
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "uniqueItems": (False,),
    "not": (False,),
    "contains": (),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "then": _ANYTHING,
    "else": _ANYTHING,
}
# These only describe a value, or only tune one of the keywords above.
_INERT = {"if", "minContains", "maxContains", "contentEncoding", "contentMediaType", "contentSchema", "deprecated"}
_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}


def require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"The schemas are larger than the limit of {MAX_BYTES // 2**20} MiB. Send fewer or shorter.")


def checked(schema: dict[str, Any], lenient: bool) -> dict[str, Any]:
    """Check a schema's limits. What cannot be enforced is refused, or dropped if `lenient`."""
    if max(depth for _, depth in _walk(schema)) > MAX_NESTING:
        raise UsageError(f"The schema nests deeper than the limit of {MAX_NESTING} levels of JSON. Flatten it.")
    require_size(len(json.dumps(schema)))
    _require_short_chains(schema)
    return dict(_checked(schema, lenient, "#"))


def has_open_objects(schema: dict[str, Any]) -> bool:
    """Whether an object may get properties from two places, so that forbidding unlisted ones would change it."""
    return any(
        each.keys() & {"allOf", "oneOf"} or ("$ref" in each and each.keys() & {"properties", "required"})
        for each, _ in _walk(schema)
        if isinstance(each, dict)
    )


def places_of(keyword: str, schema: Any, place: str = "#") -> Iterator[str]:
    inner = schema.items() if isinstance(schema, dict) else enumerate(schema) if isinstance(schema, list) else ()
    for name, each in inner:
        yield from [place] if name == keyword else places_of(keyword, each, f"{place}/{name}")


def referred(root: dict[str, Any], reference: Any) -> Any:
    """What a `$ref` such as `#/$defs/name` points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


@functools.lru_cache(64)
def require_compiles(grammar: str) -> None:
    """Compile the grammar in a subprocess first, as some schemas within the limits exhaust its stack or memory."""
    command, given = [sys.executable, "-P", str(_TRIAL)], json.dumps([grammar, PARSER_LIMITS, MAX_COMPILE_BYTES])
    try:
        with _TRIALS:
            subprocess.run(command, input=given.encode(), capture_output=True, timeout=MAX_COMPILE_S, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        if getattr(error, "returncode", None) == 1:  # a Python exception, so not the schema's fault
            raise RuntimeError(f"{_TRIAL} failed: {error.stderr!r}") from error
        raise UsageError(
            f"The schema does not compile within the limits of {MAX_COMPILE_S} s, {MAX_COMPILE_BYTES // 2**20:,} MiB "
            "and a thread's stack. Simplify it."
        ) from error


def _walk(root: Any) -> Iterator[tuple[Any, int]]:
    """Every value in some JSON, with its depth."""
    waiting = [(root, 0)]
    while waiting:
        yield (found := waiting.pop())
        value, depth = found
        if isinstance(value, dict | list):
            waiting += [(each, depth + 1) for each in reversed(value.values() if isinstance(value, dict) else value)]


def _require_short_chains(root: dict[str, Any]) -> None:
    """Limit the length of `$ref` chains, because llguidance recurses into each reference when it first meets it."""
    seen = set[int]()

    def follow(schema: Any, length: int) -> None:
        if length > MAX_REFERENCES:
            raise UsageError(f"The schema has a chain of $refs longer than the limit of {MAX_REFERENCES}. Flatten it.")
        for value, _ in _walk(schema):
            target = referred(root, value.get("$ref")) if isinstance(value, dict) else None
            if target is not None and id(target) not in seen:
                seen.add(id(target))
                follow(target, length + 1)

    follow({name: each for name, each in root.items() if name not in ("$defs", "definitions")}, 0)


@functools.lru_cache(1024)
def _is_known(keyword: str, value: str) -> bool:
    """Whether llguidance can read this pattern or format. It has no look-around, for example."""
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {json.dumps({'type': 'string', keyword: value})}")


def _is_kept(keyword: str, value: Any, lenient: bool, place: str) -> bool:
    if keyword in _INERT or value in _UNENFORCED.get(keyword, ()):
        return False
    if keyword == "format" and isinstance(value, str):
        return _is_known(keyword, value)  # JSON Schema takes any other for a description
    is_unread = keyword == "pattern" and isinstance(value, str) and not _is_known(keyword, value)
    if (is_unread or keyword in _UNENFORCED) and not lenient:
        why = ", as it is invalid or has a look-around or a back-reference" * is_unread
        raise UsageError(f"The schema cannot be enforced because of {keyword} at {place[:200]}{why}. Leave it out.")
    return not is_unread and keyword not in _UNENFORCED


def _checked(schema: Any, lenient: bool, place: str) -> Any:
    if isinstance(schema, list):
        return [_checked(each, lenient, f"{place}/{number}") for number, each in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    if isinstance(properties := schema.get("properties"), dict):
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        if (count := len(properties.keys() - map(str, required))) > MAX_OPTIONAL:
            raise UsageError(
                f"An object has {count:,} optional properties, and the limit is {MAX_OPTIONAL:,}. "
                "Require some, or group them in objects."
            )
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if (number := _inexact_number(schema, keyword)) is not None:
            if not lenient:
                kept[keyword] = _tightened(keyword, number)
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            kept[keyword] = {name: _checked(each, lenient, f"{place}/{keyword}/{name}") for name, each in value.items()}
        elif _is_kept(keyword, value, lenient, place):
            kept[keyword] = _checked(value, lenient, f"{place}/{keyword}") if keyword in _SUBSCHEMAS else value
    return kept


def _tightened(keyword: str, number: float) -> int:
    """Move a wide bound, such as a u64's maximum, towards zero, to a number that both a double and an i64 hold."""
    sign = 1 if number > 0 else -1
    if keyword not in _BOUNDS or abs(number) < 2**53 or not _BOUNDS[keyword](0, sign):
        raise UsageError(
            f"The number {str(number)[:40]} in {keyword} cannot be enforced exactly. Integers below 2^53 and "
            "decimals of up to 15 digits can. Use a string for it, or leave it out."
        )
    # Strictly inside, because llguidance may allow a large exclusive bound itself.
    return sign * ((int(min(abs(number), 2**63)) - 1) // 10**13 * 10**13)


def _inexact_number(schema: dict[str, Any], keyword: str) -> float | None:
    """Return a number under this keyword that llguidance would round, as it holds numbers as doubles; or None."""
    if keyword in ("const", "enum", "multipleOf", *_BOUNDS):
        for number, _ in _walk(schema[keyword]):
            if isinstance(number, int | float):
                is_large_bound = keyword in _BOUNDS and abs(number) >= 2**53
                if not (
                    _is_in_range(number) and (_bound_is_exact(schema, number) if is_large_bound else _is_exact(number))
                ):
                    return number
    return None


def _is_in_range(number: Any) -> bool:
    """Whether llguidance can safely be given this number. One that rounds to -2^63 or below recurses without end."""
    return isinstance(number, int | float) and -(2**63) + 1024 <= number < 2**63


def _is_exact(number: float) -> bool:
    if isinstance(number, int) and abs(number) <= 2**53:
        return True
    is_short = float(f"{number:.15g}") == number
    if is_short and 1e-6 <= abs(number) < 1e14:  # this saves compiling a grammar for each value of a long enum
        return True
    if isinstance(number, float) and abs(number) >= 2**53 and not is_short:
        return False  # it may have been rounded already, when the request was read
    written = _matcher({"const": number}).compute_ff_bytes().decode()
    return bool(written) and Decimal(written) == Decimal(repr(number))


def _bound_is_exact(schema: dict[str, Any], bound: float) -> bool:
    """Whether llguidance accepts exactly the valid ones among the integers next to this bound."""
    bounds = {name: schema[name] for name in _BOUNDS if _is_in_range(schema.get(name))}
    kinds = schema.get("type") if isinstance(schema.get("type"), list) else [schema.get("type")]
    kind = "integer" if kinds and "integer" in kinds and "number" not in kinds else "number"
    matcher, middle = _matcher(bounds | {"type": kind}), int(Decimal(repr(bound)))
    for number in (middle - 1, middle, middle + 1):
        trial = matcher.deep_copy()
        is_allowed = trial.consume_tokens(list(str(number).encode())) and trial.is_accepting()
        if is_allowed != all(_BOUNDS[name](number, Decimal(repr(each))) for name, each in bounds.items()):
            return False
    return True


def _matcher(schema: dict[str, Any]) -> "LLMatcher":
    """Return a matcher for the schema whose tokens are single bytes."""
    from llguidance import LLMatcher, LLTokenizer

    return LLMatcher(LLTokenizer("byte"), f"start: %json {json.dumps(schema)}", log_level=0)
