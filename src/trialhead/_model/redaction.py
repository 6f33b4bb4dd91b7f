"""Takes known secrets out of text, streams, reports and pickles."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trialhead._model.lazy import lazy_pattern
from trialhead._model.secrecy import (
    GENERATED,
    MIN_SECRET_CHARS,
    URL_PASSWORD,
    Secrecy,
    is_plain,
    secrecy_of,
)
from trialhead._model.values import Opaque

HIDDEN = "<hidden>"
_MASK = lazy_pattern(rb"\0secret at ([0-9a-f]+)\0")


class SecretText(str):
    """A secret as results hand it back. It works as the text does, but a printed config doesn't show it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return HIDDEN

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)

    def __deepcopy__(self, memo: Any) -> SecretText:
        return self


def _forms_of(secret: str) -> set[str]:
    """How output may quote it: escaped, line by line, or without a prefix such as `Bearer`."""
    from urllib.parse import quote, quote_plus

    quoted = (escape(secret, safe, errors="replace") for escape in (quote, quote_plus) for safe in ("", "/"))
    parts = (it for it in secret.split() if GENERATED.fullmatch(it) and not is_plain(it.strip("-")))
    return {secret, repr(str.__str__(secret))[1:-1], json.dumps(secret)[1:-1], *quoted, *parts}


class Redactor:
    """Knows each secret by its text and by its place in a config. `Secrets` finds them."""

    def __init__(self) -> None:
        self.by_place: dict[str, Any] = {}
        self._places: dict[str, str] = {}  # The first place of each text.
        self._texts: tuple[str, ...] = ()  # Longest first, since one may hold another.

    def __bool__(self) -> bool:
        return bool(self.by_place or self._texts)

    @property
    def texts(self) -> tuple[str, ...]:
        return self._texts

    def _learn(self, texts: Iterable[str]) -> None:
        new = {it for it in texts if len(it) >= MIN_SECRET_CHARS and it != HIDDEN}.difference(self._texts)
        if new:
            forms = (form for it in new for form in _forms_of(it))
            self._texts = tuple(sorted({*self._texts, *forms}, key=len, reverse=True))

    def redact(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, HIDDEN)
        return (
            URL_PASSWORD.sub(lambda it: it[0].replace(f":{it[1]}@", f":{HIDDEN}@"), text)
            if "@" in text
            else text
        )

    def redact_bytes(self, data: bytes) -> bytes:
        for secret in self._texts:
            data = data.replace(secret.encode(errors="replace"), HIDDEN.encode())
        return data

    def split_off_partial(self, data: bytes) -> tuple[bytes, bytes]:
        """For a stream: what can be shown, redacted, and the end that may be the start of a secret."""
        data, held = self.redact_bytes(data), 0
        for secret in (it.encode(errors="replace") for it in self._texts):
            at = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while at >= 0 and not secret.startswith(data[at:]):
                at = data.find(secret[:1], at + 1)
            held = max(held, len(data) - at if at >= 0 else 0)
        return data[: len(data) - held], data[len(data) - held :]

    def masked(self, pickled: bytes) -> bytes | None:
        """With each secret replaced by its place. None if one is left that a restore can't refill."""
        for secret in self._texts:
            if (place := self._places.get(secret)) and not place.partition("/")[0].endswith(":"):
                mask = b"\0secret at %b\0" % place.encode().hex().encode()
                pickled = pickled.replace(secret.encode(errors="replace"), mask)
        return None if self.occur_in(pickled) else pickled

    def unmasked(self, stored: bytes) -> bytes:
        """Raises `KeyError` for a secret that has not been given again."""
        return _MASK.sub(lambda it: self.by_place[bytes.fromhex(it[1].decode()).decode()].encode(), stored)

    def redact_error(self, error: BaseException, seen: dict[int, Any] | None = None) -> BaseException:
        """Changes it and the errors behind it in place. Returns another where its class prevents that."""
        seen = {} if seen is None else seen
        if id(error) in seen:
            return seen[id(error)][1]  # type: ignore[no-any-return]
        seen[id(error)] = (error, error)

        def redacted(value: Any) -> Any:
            if isinstance(value, BaseException):
                return self.redact_error(value, seen)
            if isinstance(value, (str, bytes)):
                return self.redact(value) if isinstance(value, str) else self.redact_bytes(value)
            if type(value) in (list, tuple):
                return type(value)(map(redacted, value))
            return {key: redacted(it) for key, it in value.items()} if type(value) is dict else value

        fields = ("args", "filename", "filename2", "strerror", "msg", "text", "exceptions", *vars(error))
        for name in fields:
            with suppress(Exception):  # It lacks the field, or that is read-only.
                if self._is_quoted(value := getattr(error, name)) or name == "exceptions":
                    setattr(error, name, redacted(value))
        shown = self._with_redacted_text(error) if self._is_quoted(error) else error
        seen[id(error)] = (error, shown)
        is_suppressed = error.__suppress_context__
        shown.__cause__, shown.__context__ = redacted((error.__cause__, error.__context__))
        shown.__suppress_context__ = is_suppressed
        return shown

    def _is_quoted(self, value: Any) -> bool:
        with suppress(Exception):
            return any(self.redact(text) != text for text in (str(value), repr(value)))
        return False

    def _with_redacted_text(self, error: BaseException) -> BaseException:
        """For one whose text comes from an object or from code of its own."""
        kind, text = type(error), self.redact(str(error))
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
        texts = {"__str__": lambda _: text, "__repr__": lambda _: f"{kind.__name__}({text!r})"}
        with suppress(TypeError):  # Native classes refuse this.
            error.__class__ = type(kind.__name__, (kind,), names | texts)
            error.args = (text,)
            return error
        for base in (it for it in kind.__mro__ if it.__module__ == "builtins"):
            with suppress(TypeError):  # Some take more than a message.
                shown = base(text if base is kind else f"{kind.__name__}: {text}")
                break
        return shown.with_traceback(error.__traceback__)  # type: ignore[no-any-return]

    def occur_in(self, data: bytes) -> bool:
        return any(secret.encode(errors="replace") in data for secret in self._texts)

    def redact_values(self, value: Any, key: Any = None) -> Any:
        """For a report or an error, which may quote the config. Its own keys make nothing secret."""
        kind = type(value)
        if kind is str or kind is SecretText:
            text = self.redact(value)
            if value in self._places and (text != value or secrecy_of(key)):
                return Opaque(HIDDEN if text == value else text, self._places[value])
            return text
        if kind is int and secrecy_of(key) is Secrecy.ANY:
            return Opaque(HIDDEN)
        if kind is dict:
            return {name: self.redact_values(item, name) for name, item in value.items()}
        if kind is list or kind is tuple:
            return kind(self.redact_values(item, key) for item in value)
        if kind is Opaque and (text := self.redact(value.text)) != value.text:
            return Opaque(text, value.place, value.digest)
        return value
