"""Stored values as text that tells them apart, and that can be pasted."""

from __future__ import annotations

import json
import math
from typing import Any

from trialhead._model.values import Array, Opaque
from trialhead._present.text import shortened

Cell = float | str
"""A number that JavaScript holds and prints as it is, or else the value's `literal`."""

MAX_LINE = 80
_LARGEST_EXACT = 2**53


def cell(value: Any, width: int = 300) -> Cell:
    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) and not value.is_integer() else repr(value)
    if kind is int and abs(value) <= _LARGEST_EXACT:
        return int(value)
    if kind is str:
        return _quoted(value if len(value) <= width else f"{value[: width // 2]}...{value[-width // 2 :]}")
    return shortened(literal(value), width)


def literal(value: Any, as_code: bool = False) -> str:
    """As Python writes it, with text in the quotes of JSON. With `as_code`, nothing in it needs a name."""
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, dict):
        pairs = (f"{literal(key, as_code)}: {literal(item, as_code)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(literal(item, as_code) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, Array):
        return literal(value.items, as_code)
    if as_code and isinstance(value, Opaque):
        return _quoted(value.text)
    return (
        f'float("{value}")' if as_code and type(value) is float and not math.isfinite(value) else repr(value)
    )


def _quoted(text: str) -> str:
    """Both Python and JSON read it back. What can't be seen is spelt out."""
    quoted = json.dumps(text, ensure_ascii=False)
    if quoted.isprintable():
        return quoted
    return "".join(it if it.isprintable() or it > "\uffff" else f"\\u{ord(it):04x}" for it in quoted)


def as_python(value: Any, indent: str = "") -> str:
    """An object or a secret, which a stored run lacks, is the text that stands for it."""
    line = literal(value, as_code=True)
    if not isinstance(value, dict) or len(line) <= MAX_LINE:
        return line
    inner = indent + "    "
    lines = (f"{inner}{literal(key, True)}: {as_python(item, inner)},\n" for key, item in value.items())
    return "{\n" + "".join(lines) + indent + "}"


def as_json(value: Any) -> str:
    """What JSON has no form for becomes text."""
    text = json.dumps(_plain(value), indent=2, ensure_ascii=False)
    return text if text.replace("\n", "").isprintable() else json.dumps(_plain(value), indent=2)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, Array):
        return _plain(value.items)
    is_foreign = isinstance(value, Opaque) or (type(value) is float and not math.isfinite(value))
    return repr(value) if is_foreign else value
