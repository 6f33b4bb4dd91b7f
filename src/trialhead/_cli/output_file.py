"""The file that a command's `-o` names."""

from __future__ import annotations

import os

from trialhead._cli.common import BadInputError


def write_output(path: str, content: bytes) -> None:
    try:
        with open(os.path.expanduser(path), "wb") as file:
            file.write(content)
    except OSError as error:
        raise BadInputError(
            f"Could not write {path!r}: {error.strerror}. Give -o a file in a local folder that exists."
        ) from error
