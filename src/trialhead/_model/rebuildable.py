"""Objects that a restore can build again from their constructor arguments, with no pickle."""

from __future__ import annotations

from typing import Any, TypeVar

_T = TypeVar("_T", bound="Rebuildable")


class Rebuildable:
    """Remembers how it was constructed.

    A run stores its built-in domains, searchers, schedulers and stoppers as class and arguments, so all
    of their settings must come through the constructor, and they must not change what they were given.
    """

    _constructed_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls: type[_T], *args: Any, **kwargs: Any) -> _T:
        self = super().__new__(cls)
        self._constructed_with = (args, kwargs)
        return self
