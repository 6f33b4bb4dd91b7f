"""Finds the tool calls in a reply. Their format is learnt from one that the chat template has written."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")

EXAMPLE_NAME = "zzname"
EXAMPLE_ARGUMENTS = {"zzkeya": "zzvaluea", "zzkeyb": "zzvalueb"}

_JSON = json.JSONDecoder(strict=False)
_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


Types = Mapping[str, Mapping[str, Any]]
"""The JSON type of each argument of each tool."""


class CallFormat:
    """Each call, or each list of calls, follows a marker. `read` parses the text from there to the next."""

    def __init__(self, lead: str, read: Callable[[str], Iterator[ToolCall]]) -> None:
        self._read = read
        marker = lead[max(lead.rfind("<"), 0) :]
        # With no marker, as in Llama 3, the call is the whole reply.
        self._marker = re.compile(loosely(marker) if marker.strip() else r"\A\s*(?:<\|python_tag\|>)?")
        self._opening = TAG.search(lead)

    def split(self, reply: str) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls. A reply with a malformed one has none."""
        before, *parts = self._marker.split(reply)
        try:
            found = [list(self._read(part)) for part in parts]
        except _MALFORMED:
            return reply, []
        if not found or not all(found):
            return reply, []
        before = before.partition(self._opening[0])[0] if self._opening else before
        return before.rstrip(), [call for calls in found for call in calls]


def loosely(text: str) -> str:
    """A pattern for the text, with any spacing around its tags and words."""
    words = TAG.sub(lambda tag: f" {tag[0]} ", text).split()
    return r"\s*".join(map(re.escape, words))


def json_calls(marker: str) -> CallFormat:
    return CallFormat(marker, _json_objects)


def learn_format(example: str, types: Types) -> CallFormat | None:
    """From the reply that calls `EXAMPLE_NAME` with `EXAMPLE_ARGUMENTS`. None if that can't be read back."""
    formats = _possible_formats(example, types)
    expected = [(EXAMPLE_NAME, EXAMPLE_ARGUMENTS)]
    return next((it for it in formats if [call[:2] for call in it.split(example)[1]] == expected), None)


def _possible_formats(example: str, types: Types) -> Iterator[CallFormat]:
    lead, name, rest = example.rpartition(EXAMPLE_NAME)
    if not name:
        return
    if "{" in lead:
        yield json_calls(lead[: lead.rindex("{")])
    yield CallFormat(lead, _name_then_json)
    yield CallFormat(lead, _python_calls)
    if pieces := re.fullmatch(r"(?s)(.*)zzkeya(.*)zzvaluea(.*)zzkeyb.*zzvalueb.*", rest):
        before_key, before_value, after_value = pieces.groups()
        if before_key == "{" and (quote := before_value.lstrip(": ")):
            yield CallFormat(lead, lambda text: _name_then_json(_as_json(text, quote)))
        if "<" in before_key and TAG.search(after_value):
            yield CallFormat(lead, _TaggedArguments(before_key, before_value, after_value, types).read)


def _json_objects(text: str) -> Iterator[ToolCall]:
    """`{"name": "add", "arguments": {"a": 1}}`, or several."""
    while (text := text.lstrip(" \t\r\n,;")).startswith("{"):
        found, end = _JSON.raw_decode(text)
        given = next((found[key] for key in ("arguments", "parameters", "args") if key in found), None)
        arguments = json.loads(given) if isinstance(given, str) else given
        if not isinstance(found.get("name"), str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        yield ToolCall(found["name"], arguments, found["id"] if isinstance(found.get("id"), str) else None)
        text = text[end:]


def _name_then_json(text: str) -> Iterator[ToolCall]:
    """`add[ARGS]{"a": 1}`"""
    if match := re.match(r"\s*([\w.-]+)[^{]*(?=\{)", text):
        yield ToolCall(match[1], _JSON.raw_decode(text, match.end())[0])


def _as_json(text: str, quote: str) -> str:
    """`add{a:<|"|>one<|"|>}` has bare keys, and a token for its quotes."""
    return "".join(
        json.dumps(part) if index % 2 else re.sub(r"(?<=[{,])\s*([\w.-]+)\s*:", r'"\1":', part)
        for index, part in enumerate(text.split(quote))
    )


def _python_calls(text: str) -> Iterator[ToolCall]:
    """`add(a=1)`, or several. They are parsed, and never evaluated."""
    if not (text := text[: text.rfind(")") + 1].strip()):
        return
    for statement in ast.parse(text).body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.Tuple) else [value]:
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
                raise ValueError("not a call")
            named = {keyword.arg: _JsonWords().visit(keyword.value) for keyword in call.keywords}
            yield ToolCall(call.func.id, _as_data({key: ast.literal_eval(it) for key, it in named.items()}))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id))  # Some templates write true, false and null.


def _as_data(value: Any) -> Any:
    """Only what JSON can hold, since a template has to write it again."""
    return json.loads(json.dumps(value))


class _TaggedArguments:
    """`add><parameter=a>1</parameter>`, where only a tool's signature tells text from a number."""

    def __init__(self, before_key: str, before_value: str, after_value: str, types: Types) -> None:
        closing = TAG.search(after_value)
        assert closing
        self._types = types
        self._padding = before_value[len(before_value.rstrip()) :], after_value[: closing.start()]
        opening = loosely(before_key[before_key.rindex("<") :])
        between = loosely(before_value).replace("true", r"\w+")  # DeepSeek says there whether it is text.
        self._opening = re.compile(opening)
        self._argument = re.compile(rf"(?s){opening}([\w.-]+)\s*{between}(.*?){re.escape(closing[0])}")

    def read(self, text: str) -> Iterator[ToolCall]:
        pairs = self._argument.findall(text)
        is_whole = not self._opening.search(self._argument.sub("", text))
        if is_whole and (name := re.match(r"\s*([\w.-]+)", text)):
            types = self._types.get(name[1], {})
            yield ToolCall(name[1], {key: self._value(value, types.get(key)) for key, value in pairs})

    def _value(self, text: str, kind: Any) -> Any:
        text = text.removeprefix(self._padding[0]).removesuffix(self._padding[1])
        if wrapped := re.fullmatch(r"(?s)<!\[CDATA\[(.*)\]\]>", text):
            text = wrapped[1]
        for parse in () if kind == "string" else (json.loads, ast.literal_eval):
            with contextlib.suppress(*_MALFORMED):
                return _as_data(parse(text))
        return text
