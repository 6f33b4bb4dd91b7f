"""The one rule for which of a config's values are secret, and the stand-ins that replace them."""

from __future__ import annotations

import enum
import functools
import itertools
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trialhead._model.capture import check_depth
from trialhead._model.values import SCALARS, Array, Opaque

HIDDEN = "<hidden>"
MIN_SECRET_CHARS = 6  # A shorter one is hidden under its key, but would blank out ordinary words in text.
_MAX_FIELDS = 2000  # An object may be a whole model or data set.


class Secrecy(enum.IntEnum):
    """What a key says of its value."""

    NONE = 0
    UNLESS_PLAIN = 1  # As `acme_key`: secret, unless the value is plain words such as "input_ids".
    TEXT = 2
    ANY = 3  # A password may be a number.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORDS = _words("password passwords passwd passphrase pwd")
_SECRETS = _words(
    "secret secrets credential credentials creds authorization auth bearer apikey apikeys apitoken "
    "accesskey secretkey privatekey authtoken accesstoken"
)
# Before `key` or `token`, these make it a credential.
_ISSUERS = _words(
    "api access account admin app client consumer deploy encryption license licence master oauth private "
    "refresh sas security service session signing ssh subscription jwt bot anthropic aws azure claude cohere "
    "comet databricks discord gcp gemini gh github gitlab google groq hf hub huggingface kaggle mistral "
    "mlflow neptune openai openrouter replicate s3 slack telegram together wandb"
)
# And these make it a field of the data, or a piece of a vocabulary.
_DATA = _words(
    "bos eos pad unk sep cls mask start end stop special image img audio video next first last per max min "
    "num n sort group cache label target text input output metric feature obs action reward index column "
    "primary foreign partition join public rng prng state layer data loss score prompt"
)
# A key that ends in one of these tells about a secret, and is none.
_ABOUT = _words(
    "path file filename dir folder name names id ids env var variable url uri endpoint type method mode "
    "provider len length size dim count num number prob rate ratio weight field column header expiry ttl"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*")
_PLAIN_WORD = r"([a-z]{1,19}|[a-z]?[A-Z]{1,4}|([A-Z][a-z]{2,15}){1,4})[0-9]{0,2}"
_PLAIN = re.compile(rf"{_PLAIN_WORD}([_ ./@-]({_PLAIN_WORD}|[0-9]{{1,3}})){{0,5}}")
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[A-Za-z_]*\]")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^\s/@]+)@")
_MASK = re.compile(rb"\0secret at ([0-9a-f]+)\0")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,64})(?:['"]?\s?[=:]\s?['"]([^'"\s]+)['"]|=([^\s'",;&)]+))""", re.ASCII
)


@functools.lru_cache(maxsize=4096)
def _secrecy_of_name(name: str) -> Secrecy:
    words = [word.lower() for word in _WORD.findall(name)]
    words = [word if word == "s3" else word.rstrip("0123456789") for word in words]
    if not words or (words[-1] in _ABOUT and words[-3:] != ["access", "key", "id"]):
        return Secrecy.NONE
    if _PASSWORDS.intersection(words):
        return Secrecy.ANY
    if _SECRETS.intersection(words) or words == ["token"]:
        return Secrecy.TEXT
    for before, word in itertools.pairwise(words):
        if before in _ISSUERS and word in ("key", "keys", "token"):
            return Secrecy.TEXT
    if words[-1] not in ("key", "token") or _DATA.intersection(words[-2:-1]):
        return Secrecy.NONE
    is_issued = name.isupper() or _ISSUERS.intersection(words)
    return Secrecy.TEXT if is_issued else Secrecy.UNLESS_PLAIN


def secrecy_of(key: Any, around: Secrecy = Secrecy.NONE) -> Secrecy:
    """`around` is that of the dict which has the key: all that `credentials` holds is secret."""
    if key == "grid_search" or not isinstance(key, str):
        return around
    if key == "$build":  # A stored domain's class.
        return Secrecy.NONE
    own = _secrecy_of_name(key)
    return max(own, Secrecy.TEXT) if around >= Secrecy.TEXT else own


def secrecy_at(path: Iterable[Any]) -> Secrecy:
    return functools.reduce(lambda around, key: secrecy_of(key, around), path, Secrecy.NONE)


def is_secret_key(name: str) -> bool:
    """Whether a value under this name may be secret. Words count whole: `max_tokens` is none."""
    return _secrecy_of_name(name) is not Secrecy.NONE


def _is_secret(value: Any, secrecy: Secrecy) -> bool:
    if secrecy is Secrecy.NONE or value is None or isinstance(value, (bool, os.PathLike, Array)):
        return False
    if isinstance(value, str):
        if not value or _SPECIAL_TOKEN.fullmatch(value):
            return False
        return secrecy > Secrecy.UNLESS_PLAIN or not _is_plain(value)
    if isinstance(value, numbers.Number):
        return secrecy is Secrecy.ANY and isinstance(value, int)
    return secrecy > Secrecy.UNLESS_PLAIN


def _is_plain(text: str) -> bool:
    return len(text) < MIN_SECRET_CHARS or _PLAIN.fullmatch(text) is not None


@functools.lru_cache(maxsize=256)
def _secrets_in_text(text: str) -> tuple[str, ...]:
    """A URL's password, and what follows a secret name in a command line, a query, JSON or a repr."""
    found = _URL_PASSWORD.findall(text)
    for name, quoted, bare in _ASSIGNMENT.findall(text):
        if is_secret_key(name) and _is_secret(quoted or bare, Secrecy.UNLESS_PLAIN):
            found.append(quoted or bare)
    return tuple(found)


def is_hidden(value: Any) -> bool:
    return type(value) is Opaque and HIDDEN in value.text


class SecretText(str):
    """A secret as results hand it back. It works as the text does, but a printed config doesn't show it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return HIDDEN

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)

    def __deepcopy__(self, memo: Any) -> SecretText:
        return self


def hide_secrets(value: Any) -> Any:
    """A copy of a config that is safe to store or show. A secret becomes a stand-in that prints <hidden>."""
    return Secrets().hide(value)


class Secrets:
    """The secrets of one run. A stand-in names the place that its value had, so a restore can refill it."""

    def __init__(self) -> None:
        self.by_place: dict[str, Any] = {}
        self._places: dict[str, str] = {}  # The first place of each text.
        self._texts: tuple[str, ...] = ()  # Longest first, since one may hold another.
        self._objects: dict[int, tuple[Any, bool]] = {}

    def __bool__(self) -> bool:
        return bool(self.by_place or self._texts)

    @property
    def texts(self) -> tuple[str, ...]:
        return self._texts

    def hide(self, value: Any, place: str = "", secrecy: Secrecy = Secrecy.NONE, depth: int = 0) -> Any:
        """The tree with stand-ins. Its secrets are known from here on, also where text quotes them."""
        known = self._texts
        hidden = self._hide(value, place, secrecy, depth)
        return hidden if self._texts is known else self._hide(value, place, secrecy, depth)

    def _hide(self, value: Any, place: str, secrecy: Secrecy, depth: int) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            check_depth(depth)
            if not secrecy and {int, float}.issuperset(map(type, value)):
                return value
            return kind(
                self._hide(item, f"{place}/{index}", secrecy_in_list(value, index, secrecy), depth + 1)
                for index, item in enumerate(value)
            )
        if kind is dict or (isinstance(value, Mapping) and kind.__module__ == "collections"):
            check_depth(depth)
            return {
                key: self._hide(item, f"{place}/{key}", secrecy_of(key, secrecy), depth + 1)
                for key, item in value.items()
            }
        return self.stand_in(value, place, secrecy) or value

    def stand_in(self, value: Any, place: str, secrecy: Secrecy) -> Opaque | None:
        """None, unless this single value is a secret or holds one."""
        if type(value) is Opaque:
            return self._without_secrets(value, secrecy)
        if _is_secret(value, secrecy):
            self._learn_texts(value)
            text = HIDDEN
        elif isinstance(value, str):
            if "=" in value or ":" in value:
                self._learn(_secrets_in_text(value))
            if (text := self.redact(value)) == value:
                return None
        elif not isinstance(value, (numbers.Number, type(None), Array)) and self._holds_secret(value):
            text = f"{type(value).__name__}({HIDDEN})"
        else:
            return None
        return Opaque(text, self._place_of(value, place))

    def refill(self, stored: Any, real: Any) -> None:
        """Takes the secrets that a stored config lacks from the same config, made again."""
        if is_hidden(stored) and stored.place and stored.place not in self.by_place:
            self.by_place[stored.place] = real
            self.stand_in(real, stored.place, Secrecy.TEXT if stored.text == HIDDEN else Secrecy.NONE)
        elif isinstance(stored, dict) and isinstance(real, Mapping):
            for key in stored.keys() & real.keys():
                self.refill(stored[key], real[key])
        elif isinstance(stored, (list, tuple)) and isinstance(real, (list, tuple)):
            for pair in zip(stored, real, strict=False):
                self.refill(*pair)

    def _without_secrets(self, stored: Opaque, secrecy: Secrecy) -> Opaque | None:
        """An object that was stored before its secrets were known, of which only the repr is at hand."""
        self._learn(_secrets_in_text(stored.text))
        text = HIDDEN if secrecy >= Secrecy.TEXT else self.redact(stored.text)
        return None if text == stored.text else Opaque(text, stored.place, stored.digest)

    def _place_of(self, value: Any, place: str) -> str:
        """A trial's secret is named by its place in the space, which is what a restore is handed."""
        in_space = "param_space/" + place.partition(":/")[2]
        known = self.by_place.get(in_space)
        if known is value or (type(value) in SCALARS and type(known) is type(value) and known == value):
            return in_space
        if isinstance(value, str) and ":" in place and value in self._places:
            return self._places[value]
        if type(value) not in SCALARS and ":" in place:
            place = next((at for at, it in self.by_place.items() if it is value), place)
        self.by_place.setdefault(place, value)
        if isinstance(value, str):
            self._places.setdefault(value, place)
        return place

    def _holds_secret(self, value: Any) -> bool:
        if id(value) not in self._objects:
            found = _secrets_in_object(value)
            self._learn(it for it in found if isinstance(it, str))
            self._objects[id(value)] = (value, bool(found))  # Held, so that its id stays its own.
        return self._objects[id(value)][1]

    def _learn_texts(self, value: Any) -> None:
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, (str, int)):
            self._learn([str(value)])
        else:
            self._holds_secret(value)

    def _learn(self, texts: Iterable[str]) -> None:
        if new := {it for it in texts if len(it) >= MIN_SECRET_CHARS and it != HIDDEN}.difference(
            self._texts
        ):
            self._texts = tuple(sorted({*self._texts, *new}, key=len, reverse=True))

    def redact(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, HIDDEN)
        return (
            _URL_PASSWORD.sub(lambda it: it[0].replace(f":{it[1]}@", f":{HIDDEN}@"), text)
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

    def occur_in(self, data: bytes) -> bool:
        return any(secret.encode(errors="replace") in data for secret in self._texts)

    def redact_values(self, value: Any, key: Any = None) -> Any:
        """For a report or an error, which may quote the config. Its own keys make nothing secret."""
        kind = type(value)
        if kind is str:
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


def secrecy_in_list(items: list[Any] | tuple[Any, ...], index: int, around: Secrecy) -> Secrecy:
    """In a command line, the item after `--api-key` is its value."""
    before = items[index - 1] if index else None
    is_flag = type(before) is str and before.startswith("--") and "=" not in before
    return secrecy_of(before, around) if is_flag and not str(items[index]).startswith("--") else around


def _secrets_in_object(root: Any) -> list[Any]:
    """Looks through the fields of a dataclass, a namespace, a Hydra config or a callback, nearest first."""
    found, queue, seen = [], [(root, Secrecy.NONE)], {id(root)}
    for value, secrecy in queue:
        for key, item in itertools.islice(_fields_of(value), _MAX_FIELDS):
            inner = secrecy_of(key, secrecy)
            if isinstance(item, (str, bytes)):
                found += [item] if _is_secret(item, inner) else []
                found += _secrets_in_text(item) if isinstance(item, str) and len(item) < 4096 else ()
            elif type(item) not in SCALARS and id(item) not in seen and len(queue) < _MAX_FIELDS:
                seen.add(id(item))
                queue.append((item, inner))
    return found


def _fields_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (type, types.ModuleType, types.FunctionType, enum.Enum, os.PathLike, Opaque)):
        return
    with suppress(Exception):  # A user's mapping or property may raise anything.
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            yield from zip(names, value, strict=True)
        elif isinstance(value, (list, tuple, set, frozenset)):
            yield from ((None, item) for item in value)
        elif getattr(type(value), "_drops_own_secret", False):  # As a tracker's callback does when pickled.
            yield from value.__getstate__().items()
        else:
            yield from getattr(value, "__dict__", {}).items()
            slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
            yield from ((name, getattr(value, name, None)) for name in slots if not name.startswith("__"))
