"""The one rule for which of a config's values are secret, and the stand-ins that replace them."""

from __future__ import annotations

import enum
import functools
import itertools
import json
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from trialhead._model.capture import MAX_REPR_CHARS, check_depth
from trialhead._model.values import SCALARS, Array, Opaque, are_same

HIDDEN = "<hidden>"
MIN_SECRET_CHARS = 6  # A shorter one is hidden under its key, but would blank out ordinary words in text.
_MIN_FORM_CHARS = 20  # Shorter text holds a secret only after "=" or ":".
_MAX_FIELDS = 2000  # An object may be a whole model or data set.
_MAX_SETTINGS = 300
_IN_MEMORY = ("builtins", "collections", "omegaconf")  # Another's mapping may load each value from a file.


class Secrecy(enum.IntEnum):
    """What a key says of its value."""

    NONE = 0
    UNLESS_PLAIN = 1  # As `acme_key`: secret, unless the value is plain words such as "input_ids".
    TEXT = 2
    ANY = 3  # A password may be a number.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORDS = _words("password passwords passwd passphrase pwd pgpassword")
_LOGINS = _words("db database user admin root mysql pg postgres mongo redis smtp mail email ftp ssh proxy")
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
# Under a secret's key, these choose a way to log in, or are a piece of a vocabulary.
_SETTINGS = _words(
    "none null true false default auto anon anonymous basic bearer oauth oauth2 cloud cache browser "
    "google_default cls eos bos sep pad first last mean max all ???"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*")
_PLAIN_WORD = r"([a-z]{1,19}|[a-z]?[A-Z]{1,4}|([A-Z][a-z]{2,15}){1,4})[0-9]{0,2}"
_PLAIN = re.compile(rf"[_<># ]*{_PLAIN_WORD}([_ ./@-]({_PLAIN_WORD}|[0-9]{{1,3}}[a-zB]?)){{0,5}}[_<>:\s]*")
_FILE = re.compile(r"[\w.~/=-]*/[\w.-]+\.[a-z][a-z0-9]{1,6}")
_GENERATED = re.compile(r"(?=\S*[A-Za-z])(?=\S+[0-9A-Z])[\w+/=.~-]{12,}", re.ASCII)
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[A-Za-z_]*\]")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^\s/@]+)@")
# Credentials that their own form gives away, whatever the key. Each pattern has one group.
_KNOWN_FORMS = re.compile(
    r"\b((?:sk-|sk_live_|gsk_|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza)"
    r"(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{20,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----\s+([^-]+?)\s+-----END"
    r"|(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"
    r"|[?&](?:sig|Signature|X-Amz-Signature|X-Goog-Signature)=([^\s&'\"]+)"
    r"|(?:https?://(?=[\w-]{16,}@)|\bBearer )([\w+/=.~-]{16,})",
    re.ASCII,
)
# As in a command line or in YAML. Prose has this form too, so the value must look generated.
_SPACED = re.compile(r"(?:--([\w-]{1,64})|(?<![\w-])([\w-]{1,64}):) +(?=['\"]?([^\s'\",;]+))", re.ASCII)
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
    if _PASSWORDS.intersection(words) or (words[-1] == "pass" and _LOGINS.intersection(words[-2:-1])):
        return Secrecy.ANY
    if _SECRETS.intersection(words) or words == ["token"]:
        return Secrecy.TEXT
    for before, word in itertools.pairwise(words):
        if before in _ISSUERS and word in ("key", "keys", "token", "pat"):
            return Secrecy.TEXT
    if words[-1] in ("cookie", "cookies") or (words[-1] == "tokens" and _ISSUERS.intersection(words[-2:-1])):
        return Secrecy.UNLESS_PLAIN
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


def _is_secret(value: Any, secrecy: Secrecy) -> bool:
    if secrecy is Secrecy.NONE or value is None or isinstance(value, (bool, os.PathLike, Array)):
        return False
    if isinstance(value, str):
        if not value or _SPECIAL_TOKEN.fullmatch(value):
            return False
        if secrecy < Secrecy.ANY and (value.lower() in _SETTINGS or _FILE.fullmatch(value)):
            return False
        return secrecy > Secrecy.UNLESS_PLAIN or not _is_plain(value)
    if isinstance(value, numbers.Number):
        return secrecy is Secrecy.ANY and isinstance(value, int)
    return secrecy > Secrecy.UNLESS_PLAIN


def _is_plain(text: str) -> bool:
    return len(text) < MIN_SECRET_CHARS or _PLAIN.fullmatch(text) is not None


def _is_credential(name: Any, value: Any) -> bool:
    """A stricter rule, for where a name and a value may as well be data."""
    if not isinstance(name, str) or not isinstance(value, str) or _secrecy_of_name(name) < Secrecy.TEXT:
        return False
    return _GENERATED.fullmatch(value) is not None and _is_secret(value, Secrecy.UNLESS_PLAIN)


@functools.lru_cache(maxsize=256)
def _secrets_in_text(text: str) -> tuple[str, ...]:
    """A URL's password, a known form, and what follows a secret name in a command line, JSON or a repr."""
    found = [form for it in _URL_PASSWORD.findall(text) for form in (it, unquote(it))]
    found += (it for it in map("".join, _KNOWN_FORMS.findall(text)) if not _is_plain(it))
    for name, quoted, bare in _ASSIGNMENT.findall(text) if "=" in text or ":" in text else ():
        value, secrecy = quoted or bare, _secrecy_of_name(name)
        is_password = secrecy is Secrecy.ANY and value.isalnum() and not value.isalpha()  # As "hunter2".
        if is_password or _is_secret(value, min(secrecy, Secrecy.UNLESS_PLAIN)):
            found.append(value)
    if "--" in text or ": " in text:
        found += (value for flag, name, value in _SPACED.findall(text) if _is_credential(flag or name, value))
    return tuple(found)


def _forms_of(secret: str) -> set[str]:
    """How output may quote it: escaped, line by line, or without a prefix such as `Bearer`."""
    quoted = (escape(secret, safe, errors="replace") for escape in (quote, quote_plus) for safe in ("", "/"))
    parts = (it for it in secret.split() if _GENERATED.fullmatch(it) and not _is_plain(it.strip("-")))
    return {secret, repr(str.__str__(secret))[1:-1], json.dumps(secret)[1:-1], *quoted, *parts}


def is_hidden(value: Any) -> bool:
    return type(value) is Opaque and HIDDEN in value.text


def hidden_as_text(value: Any) -> Any:
    """With plain text for each secret's stand-in, which other libraries can't serialise."""
    kind = type(value)
    if kind is dict:
        return {key: hidden_as_text(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(hidden_as_text, value))
    return value.text if is_hidden(value) else value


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
        self._in_space: dict[str, Opaque] = {}  # The stand-in for what each place of the space has now.
        self._given: set[str] = set()  # Places that this process was handed a value for.
        self._unsure: set[str] = (
            set()
        )  # Places that format 1 stored several values for, as under a reused name.
        self._texts: tuple[str, ...] = ()  # Longest first, since one may hold another.
        self._objects: dict[int, tuple[Any, list[Any]]] = {}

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
            if len(value) >= _MIN_FORM_CHARS or "=" in value or ":" in value:
                self._learn(_secrets_in_text(value))
            if (text := self.redact(value)) == value:
                return None
        elif not isinstance(value, (numbers.Number, type(None), Array)) and self._holds_secret(value):
            text = self._repr_of(value)
        else:
            return None
        hidden = Opaque(text, self._place_of(value, place))
        if place.startswith("param_space/") and place not in self._given:
            self._in_space[place] = hidden
            if type(value) in SCALARS and self.by_place.get(place) != value:
                self._unsure.add(place)
        return hidden

    def give(self, place: str, value: Any, hidden: Opaque) -> None:
        """The caller's value for a place, which replaces any that the run stored."""
        self.by_place[place], self._in_space[place] = value, hidden
        self._given.add(place)
        self._unsure.discard(place)

    def has_value_of(self, stored: Opaque) -> bool:
        """Whether `by_place` can be trusted for it: not if another sweep's or another URL took its place."""
        return stored.place not in self._unsure and self.as_given_now(stored) is stored

    def as_given_now(self, stored: Any) -> Any:
        """Differs from `stored` where a restore was handed a URL or an object with more than a new secret."""
        kind = type(stored)
        if kind is dict:
            return {key: self.as_given_now(item) for key, item in stored.items()}
        if kind is list or kind is tuple:
            return kind(map(self.as_given_now, stored))
        now = self._in_space.get(stored.place) if is_hidden(stored) else None
        if now is None or HIDDEN in (now.text, stored.text):
            return stored
        return stored if are_same(*(Opaque(self.redact(it.text)) for it in (now, stored))) else now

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

    def _repr_of(self, holder: Any) -> str:
        """Its other fields say what made a result, so they are kept if every secret can be taken out."""
        bare = f"{type(holder).__name__}({HIDDEN})"
        if not all(it in self._texts for it in self._objects[id(holder)][1]):
            return bare
        try:
            text = repr(holder)
        except Exception:
            return bare
        if "..." in text or HIDDEN not in (text := self.redact(text)):  # A clipped secret would be missed.
            return bare
        return text if len(text) <= MAX_REPR_CHARS else f"{text[: MAX_REPR_CHARS - 11]}...{HIDDEN}"

    def learn_settings(self, value: Any, depth: int = 3) -> None:
        """For an argument that may be settings or a data set: only sure credentials, near its top."""
        is_lazy = isinstance(value, Mapping) and type(value).__module__.partition(".")[0] not in _IN_MEMORY
        if depth and not is_lazy and not isinstance(value, (list, tuple, set, frozenset)):
            for key, item in itertools.islice(_fields_of(value), _MAX_SETTINGS):
                if _is_credential(key, item):
                    self._learn([item])
                elif type(item) not in SCALARS:
                    self.learn_settings(item, depth - 1)

    def _holds_secret(self, value: Any) -> bool:
        if id(value) not in self._objects:
            found = _secrets_in_object(value)
            self._learn(it for it in found if isinstance(it, str))
            self._objects[id(value)] = (value, found)  # Held, so that its id stays its own.
        return bool(self._objects[id(value)][1])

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
            forms = (form for it in new for form in _forms_of(it))
            self._texts = tuple(sorted({*self._texts, *forms}, key=len, reverse=True))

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


def secrecy_in_list(items: list[Any] | tuple[Any, ...], index: int, around: Secrecy) -> Secrecy:
    """In a command line, the item after `--api-key` is its value. So is the second of a pair."""
    before = items[index - 1] if index else None
    if len(items) == 2 and _is_credential(before, items[index]) and not secrecy_of(items[index]):
        return max(around, Secrecy.TEXT)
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
            for key in value:
                with suppress(Exception):  # As Hydra's does for a value that is missing.
                    yield key, value[key]
        elif isinstance(value, functools.partial):
            yield from (*value.keywords.items(), (None, value.args))
        elif isinstance(value, types.MethodType):
            yield None, value.__self__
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
