"""Reads `--param KEY=VALUE`, `--scheduler` and `--searcher`. They are parsed, and never evaluated."""

from __future__ import annotations

import ast
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trialhead._model.checks import near_match
from trialhead.tune.search import sample

_DOMAINS: dict[str, Callable[..., Any]] = {
    name: getattr(sample, name)
    for name in (
        *("uniform", "quniform", "loguniform", "qloguniform", "randint", "qrandint", "lograndint"),
        *("qlograndint", "randn", "qrandn", "choice", "grid_search"),
    )
}
_WORDS = {"true": True, "false": False, "null": None, "inf": math.inf, "nan": math.nan}
_CALL = re.compile(r"\s*(?:tune\.)?([A-Za-z_][\w.]*)\s*\(")
_MAX_RANGE = 100_000


def parse_params(texts: Sequence[str]) -> dict[str, Any]:
    for text in texts:
        if not re.match(r"\s*[+~]{0,2}[^\W\d][\w./@-]*\s*=", text):
            raise ValueError(f"--param {text!r} is not KEY=VALUE. Write, say, --param 'lr=uniform(0, 1)'.")
    return parse_pairs(texts, "--param ", "For several values, write '{key}=choice([1, 2])'.")


def parse_pairs(texts: Sequence[str], option: str = "", if_twice: str = "Give it once.") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for number, text in enumerate(texts, 1):
        key, equals, value = text.partition("=")
        if not equals or not (key := key.strip()):  # It may be a secret that lost its key, so it isn't shown.
            raise ValueError(f"Argument {number} after the run is not KEY=VALUE. Put no spaces around the =.")
        if key in values:
            raise ValueError(f"{option}{key} is given twice. {if_twice.format(key=key)}")
        try:
            values[key] = parse_value(value)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{option}{key}: {error}") from None
    return values


def parse_value(text: str) -> Any:
    """A domain, a literal, or else the text itself."""
    if _CALL.match(text) or text.lstrip().startswith(("[", "{", "(")):
        return _value(_expression(text))
    if re.fullmatch(r"\s*[-+.\deE]+(\s*,\s*[-+.\deE]+)+\s*", text):
        raise ValueError(
            f"{text!r} could mean several things. Write grid_search([{text}]) to try each, [{text}] for a "
            f"list, or \"'{text}'\" for text."
        )
    try:
        node = _expression(text)
        is_number = isinstance(getattr(node, "operand", None), (ast.Constant, ast.Name))
        value = _value(node) if isinstance(node, (ast.Constant, ast.Name)) or is_number else text
    except ValueError:
        return text
    # "1_000", "0x10" or "1 # note" may be meant as text, and as text they reach the command unchanged.
    return text if isinstance(value, (int, float)) and re.search("[_xXob#]", text) else value


def parse_plug_in(option: str, text: str, create: Callable[..., Any]) -> Any:
    """As in `asha` or `asha(max_t=20)`."""
    try:
        if not _CALL.match(text):
            return create(text.strip())
        node = _expression(text)
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("Give its settings by name, as in 'asha(max_t=20)'.")
        return create(ast.unparse(node.func), **_keywords(node))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{option} {text!r}: {error}") from None


def parse_confirm(text: str) -> Any:
    """As in `3x5`, `3` or `top=3, seeds=5`."""
    from trialhead.tune.confirm import Confirm

    try:
        if short := re.fullmatch(r"\s*(\d+)\s*(?:[xX\N{MULTIPLICATION SIGN},]\s*(\d+)\s*)?", text):
            return Confirm(*map(int, filter(None, short.groups())))
        node = _expression(f"confirm({text})") if "=" in text else None
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("Give how many configs and how many seeds, as in --confirm 3x5.")
        return Confirm(**_keywords(node))
    except (ValueError, TypeError) as error:
        raise ValueError(f"--confirm {text!r}: {error}") from None


def _expression(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        why = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        raise ValueError(f"{text!r:.200} can't be read: {why}. If it is text, put it in quotes.") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value) if value is None or isinstance(value, (str, int, float)):
            return value
        case ast.Name(word):  # As in `choice([adam, sgd])`.
            return _WORDS.get(word, word)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand) if type(it := _value(operand)) in (
            int,
            float,
        ):
            return -it if isinstance(sign, ast.USub) else it
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values) if all(isinstance(key, (ast.Constant, ast.Name)) for key in keys):
            return {_value(key): _value(item) for key, item in zip(keys, values, strict=True) if key}
        case ast.Call(function, arguments):
            name = ast.unparse(function).removeprefix("tune.")
            return _function(name, {**_DOMAINS, "range": _range})(*map(_value, arguments), **_keywords(node))
    raise ValueError(
        f"{ast.unparse(node)!r:.200} is no number, text, list or domain. If it is text, put it in quotes."
    )


def _keywords(call: ast.Call) -> dict[str, Any]:
    return {keyword.arg or "**": _value(keyword.value) for keyword in call.keywords}


def _function(name: str, known: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if name not in known:
        near = near_match(name, _DOMAINS)
        fix = f"Did you mean {near}?" if near else "If it is text, put it in quotes."
        raise ValueError(f"{name} is not a domain. {fix} The domains are {', '.join(_DOMAINS)}.")
    return known[name]


def _range(*bounds: int) -> list[int]:
    if (values := range(*bounds))[_MAX_RANGE:]:
        raise ValueError(f"{values} has more than {_MAX_RANGE:,} values. Use randint.")
    return list(values)
