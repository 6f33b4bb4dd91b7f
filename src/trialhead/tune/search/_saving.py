"""Pickles a searcher's state without the space's secrets, which go back in when it is loaded."""

from __future__ import annotations

import io
import pickle
from typing import Any

from trialhead._model.secrets import Secrets
from trialhead._model.values import SCALARS
from trialhead.tune.search._space import with_choices_as_lists


class MissingSecretError(ValueError):
    def __str__(self) -> str:
        return (
            f"The searcher's saved state leaves out the secret at {self.args[0]}, and it was not given "
            "again. Put it where it was when the state was saved."
        )


class KnownSecrets(dict[str, Any]):
    """Each secret by its place. A pickle of this is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownSecrets, ()

    @classmethod
    def within(cls, place: str, value: Any) -> KnownSecrets:
        secrets = Secrets()
        secrets.hide(with_choices_as_lists(value), place)
        return cls(secrets.by_place)


def dumps(state: Any, secrets: dict[str, Any]) -> bytes:
    import cloudpickle

    def identity(value: Any) -> Any:
        return str(value) if isinstance(value, str) else id(value)

    places = {
        identity(value): place
        for place, value in secrets.items()
        if isinstance(value, str) or type(value) not in SCALARS
    }

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            return places.get(identity(value))

    file = io.BytesIO()
    (Pickler if places else cloudpickle.Pickler)(file).dump(state)
    return file.getvalue()


def loads(pickled: bytes, secrets: dict[str, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: str) -> Any:
            if place not in secrets:
                raise MissingSecretError(place)
            return secrets[place]

    return Unpickler(io.BytesIO(pickled)).load()
