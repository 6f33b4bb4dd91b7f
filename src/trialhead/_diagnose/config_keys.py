"""Configs as their user wrote them: which are the same, and where a flat key such as "model/lr" is."""

from __future__ import annotations

from typing import Any

from trialhead._model.values import Values, opaque_leaves

Path = tuple[Any, ...]


def identity_of(config: Values) -> str:
    """Different objects may print alike, as long arrays and pipelines do."""
    return repr(config) + "".join(leaf.digest or "" for leaf in opaque_leaves(config))


def path_of(config: Any, key: Any, delimiter: str) -> Path:
    """The config itself tells `["a"]["0"]` from `["a"][0]` and from `["a/0"]`."""
    return _search(config, str(key), delimiter) or (key,)


def _search(tree: Any, key: str, delimiter: str) -> Path | None:
    if not isinstance(tree, (dict, list, tuple)):
        return None
    for name, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key == str(name):
            return (name,)
        prefix = f"{name}{delimiter}"
        if key.startswith(prefix) and (rest := _search(inner, key.removeprefix(prefix), delimiter)):
            return (name, *rest)
    return None


def subscript(variable: str, path: Path) -> str:
    return variable + "".join(f"[{name!r}]" for name in path)


def entry(path: Path, code: str) -> str:
    """The end of a fix's sentence, and the line to paste there. A flat key would add an unread setting."""
    *outer, name = path
    if outer and isinstance(name, int):
        return f", at {subscript('param_space', path)}:\n{code}"
    place = f", in {subscript('param_space', tuple(outer))}" if outer else ""
    return f"{place}:\n{name!r}: {code}"
