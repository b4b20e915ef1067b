"""A call's arguments: the types that its schema gives them, and their JSON, piece by piece as the model writes them."""

import json
import re
from typing import Any

from kvtui.chat.schemas import referred

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_OPENING, _CLOSING = re.compile(r"<parameter=([^>\n]+)>(?:\n|(?=[^\n]))"), "</parameter>"


def alternatives(root: dict[str, Any], schema: Any, keywords: tuple[str, ...]) -> list[dict[str, Any]]:
    """A schema, and all that it leads to through `$ref` and these keywords."""
    found, waiting = dict[int, dict[str, Any]](), [schema]
    while waiting:
        if isinstance(each := waiting.pop(0), dict) and id(each) not in found:
            found[id(each)] = each
            waiting.append(root if each.get("$ref") == "#" else referred(root, each.get("$ref")))
            waiting += [inner for name in keywords if isinstance(each.get(name), list) for inner in each[name]]
    return list(found.values())


def parameters_of(schema: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Each parameter's schema, and the names of the required ones, with those that `$ref` and `allOf` bring in."""
    properties, required = dict[str, Any](), set[str]()
    for each in alternatives(schema, schema, ("allOf",)):
        for name, value in each["properties"].items() if isinstance(each.get("properties"), dict) else ():
            properties[name] = {"allOf": [properties[name], value]} if name in properties else value
        required.update(map(str, each["required"]) if isinstance(each.get("required"), list) else ())
    return properties, required


def types_of(root: dict[str, Any], schema: Any) -> list[str]:
    """The types that a schema allows, from `type` or its values, through references and unions."""
    types = []
    for each in alternatives(root, schema, ("anyOf", "oneOf", "allOf")):
        values = [each["const"]] if "const" in each else each.get("enum")
        implied = [_JSON_TYPES[type(value)] for value in values] if isinstance(values, list) else []
        named = each.get("type", implied or ["object"] * ("properties" in each))
        types += [*(named if isinstance(named, list) else [named]), *["null"] * (each.get("nullable") is True)]
    return list(dict.fromkeys(map(str, types)))


def parameter_types(schema: dict[str, Any]) -> dict[str, list[str]]:
    branches = alternatives(schema, schema, ("anyOf", "oneOf", "allOf"))
    listed = [each["properties"] for each in branches if isinstance(each.get("properties"), dict)]
    names = dict.fromkeys(name for each in listed for name in each)
    return {name: types_of(schema, {"anyOf": [each.get(name) for each in listed]}) for name in names}


def typed(text: str, types: list[str]) -> Any:
    """The value of a parameter in XML, where a string has no quotes. One that fits no type stays text."""
    if set(types) <= {"string"}:
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    kind = _JSON_TYPES[type(value)]
    if kind == "number" and "number" not in types and "integer" in types and value.is_integer():
        return int(value)
    return value if kind != "string" and (kind in types or (kind == "integer" and "number" in types)) else text


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonArguments:
    """Passes on a JSON object, and nothing after its end."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped, self._has_ended = 0, False, False, False

    def add(self, text: str) -> str:
        for count, character in enumerate(text):
            if self._has_ended:
                return text[:count]
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                self._has_ended = not self._depth
        return text

    def close(self) -> str:
        return ""


class XmlArguments:
    """Turns `<parameter=…>` elements into a JSON object. A string is passed on as it comes, and others when whole."""

    def __init__(self, types: dict[str, list[str]]) -> None:
        self._types, self._text, self._separator = types, "", "{"
        self._name: str | None = None
        self._in_string = False

    def add(self, text: str) -> str:
        self._text, written = self._text + text, ""
        while True:
            if self._name is None:
                if not (opening := _OPENING.search(self._text)):
                    return written
                self._name, self._text = opening[1], self._text[opening.end() :]
                written += f"{self._separator}{_dumps(self._name)}: "
                self._separator = ", "
            types = self._types.get(self._name, [])
            value, closed, rest = self._text.partition(_CLOSING)
            if not closed:
                break
            value = value.removesuffix("\n")
            written += _dumps(value)[1:] if self._in_string else _dumps(typed(value, types))
            self._name, self._text, self._in_string = None, rest, False
        held = len(_CLOSING) + 1
        if set(types) <= {"string", "null"} and len(value.strip()) > 2 * held:  # by now it is not `null`
            written += _dumps(value[:-held])[self._in_string : -1]
            self._text, self._in_string = value[-held:], True
        return written

    def close(self) -> str:
        """A value that was never closed leaves the JSON unfinished, so that no client acts on a part of it."""
        return "" if self._name is not None else "{}" if self._separator == "{" else "}"
