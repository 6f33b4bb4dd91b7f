"""What a user asks of a live run, as its inbox holds it, and what the driver makes of that."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

import msgspec

from trialhead._model.values import Values

Action = Literal["stop", "pause", "resume", "add", "set", "clean"]
MAX_REQUEST_BYTES = 65_536


class Request(msgspec.Struct, frozen=True):
    id: str
    action: Action
    job: str | None = None
    values: Values = {}

    def encode(self) -> bytes:
        return json.dumps(msgspec.structs.asdict(self)).encode()  # Unlike msgspec, it keeps `inf`.

    @classmethod
    def decode(cls, data: bytes) -> Request:
        if len(data) > MAX_REQUEST_BYTES:
            raise ValueError(f"The request has {len(data):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}.")
        return msgspec.convert(json.loads(data), cls)


class Decision(NamedTuple):
    """The last fields of a `Steered` event."""

    action: Action | Literal["nothing", "refused"]
    message: str
    target: str | None = None
    values: Values | None = None
    planned: int | None = None
