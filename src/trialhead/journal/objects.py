"""The objects behind a run's opaque values: in memory while it runs, and as optional pickles after."""

from __future__ import annotations

import copy
import hashlib
import os
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trialhead.model import layout
from trialhead.model.capture import capture, short_repr
from trialhead.model.secrets import Secrecy, Secrets, SecretText, is_hidden
from trialhead.model.values import SCALARS, Array, Opaque, are_same
from trialhead.storage.redaction import holds_secret

if TYPE_CHECKING:
    from trialhead.storage import Storage

MAX_PICKLE_BYTES = 1 << 20
_MISSING = object()


def try_pickle(value: Any) -> bytes | None:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None


def digest_of(pickled: bytes) -> str:
    return hashlib.sha256(pickled).hexdigest()[:32]


class Objects:
    """Unless `trusted`, nothing is unpickled. Unless it `reveals`, secrets stay stand-ins."""

    def __init__(
        self, storage: Storage, secrets: Secrets | None = None, *, trusted: bool = True, reveals: bool = True
    ) -> None:
        self.storage, self.trusted, self.reveals = storage, trusted, reveals
        self.secrets = Secrets() if secrets is None else secrets
        self._by_identity: dict[int, tuple[Any, Opaque]] = {}
        self._by_place: dict[str, Any] = {}
        self._by_digest: dict[str, Any] = {}
        self._pickles: dict[str, bytes] = {}  # Too large to store, or not stored yet.
        self._unsaved: list[str] = []

    def capture(self, value: Any, secrecy: Secrecy = Secrecy.NONE) -> Any:
        """A config, or a part of one, as it is stored: with stand-ins for objects and secrets."""
        return capture(self.hide(value, secrecy), self.stand_in)

    def capture_facts(self, facts: Any) -> Any:
        """Not a config, so its keys make nothing secret. Recording it hides the secrets that it quotes."""
        return capture(facts, self.stand_in)

    def hide(self, value: Any, secrecy: Secrecy = Secrecy.NONE) -> Any:
        # A secret that is not in the space gets a place of its own, which no later driver will use again.
        return self.secrets.hide(value, f"{os.urandom(4).hex()}:", secrecy)

    def stand_in(self, value: Any, place: str | None = None) -> Opaque:
        if place is not None:
            self._by_place[place] = value
        known = self._by_identity.get(id(value))
        if known is not None:
            return known[1]
        pickled = try_pickle(value)
        digest = digest_of(pickled) if pickled is not None else f"unpicklable-{id(value):x}"
        self._by_digest[digest] = value
        if pickled is not None and len(pickled) <= MAX_PICKLE_BYTES:
            self.add_pickle(digest, pickled)
        opaque = Opaque(self.secrets.redact(short_repr(value)), place, digest)
        self._by_identity[id(value)] = (value, opaque)
        return opaque

    def secret(self, value: str, redacted: str, place: str) -> Opaque:
        """It is never stored, so a restore must be given it again."""
        self._by_place[place] = value
        return Opaque(redacted, place)

    def add_pickle(self, digest: str, pickled: bytes) -> None:
        self._pickles[digest] = pickled
        if len(pickled) <= MAX_PICKLE_BYTES:
            self._unsaved.append(digest)

    def take_unsaved(self) -> Callable[[], None] | None:
        """The writes that are due, to be run off the loop."""
        if not self._unsaved:
            return None
        digests, self._unsaved = self._unsaved, []

        def save() -> None:
            for digest in digests:
                pickled = self._pickles.get(digest)
                if pickled and not holds_secret(pickled) and (masked := self.secrets.masked(pickled)):
                    self.storage.write(f"{layout.OBJECTS}/{digest}.pkl", masked)
                    self._pickles.pop(digest, None)

        return save

    def revive(self, value: Any) -> Any:
        """A copy with real objects. One that can't be had stays `Opaque`."""
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is dict:
            if SCALARS.issuperset(map(type, (*value, *value.values()))):
                return value.copy()
            return {self.revive(key): self.revive(item) for key, item in value.items()}
        if kind is list or kind is tuple:
            return kind(map(self.revive, value))
        if kind is Array:
            import numpy

            return numpy.array(value.items, dtype=value.dtype)
        if kind is Opaque:
            found = self._find(value)
            return value if found is _MISSING else found
        return value

    def revive_shown(self, value: Any) -> Any:
        """Like `revive`, but secrets stay hidden: for what is shown or written."""
        if not self.secrets:
            return self.revive(value)
        hiding = copy.copy(self)
        hiding.reveals = False
        return hiding.revive(value)

    def _find(self, opaque: Opaque) -> Any:
        if is_hidden(opaque):
            if not self.reveals or not self.secrets.has_value_of(opaque):
                return _MISSING
            if (secret := self.secrets.by_place.get(opaque.place or "", _MISSING)) is not _MISSING:
                return SecretText(secret) if type(secret) is str else secret
        handed_back = self._by_place.get(opaque.place or "", _MISSING)
        if opaque.digest is None or not self.trusted:
            return handed_back
        if handed_back is not _MISSING and self._is_like(handed_back, opaque):
            return handed_back
        if opaque.digest not in self._by_digest:
            self._by_digest[opaque.digest] = self._unpickle(opaque.digest)
        stored = self._by_digest[opaque.digest]
        return handed_back if stored is _MISSING else stored

    def _is_like(self, value: Any, opaque: Opaque) -> bool:
        """A restore may have put another object in its place, which did not make the earlier results."""
        return are_same(self._by_identity[id(value)][1], opaque)

    def _unpickle(self, digest: str) -> Any:
        try:
            path = f"{layout.OBJECTS}/{digest}.pkl"
            pickled = self._pickles.get(digest) or self.secrets.unmasked(self.storage.read(path))
            return pickle.loads(pickled) if digest_of(pickled) == digest else _MISSING
        except Exception:  # Gone, or from another Python: the caller says what to pass instead.
            return _MISSING
