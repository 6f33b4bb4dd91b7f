"""Reads a `.env` file as people save it."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Mapping

from trialhead._storage.redaction import keep_secret

MAX_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_REFERENCE = re.compile(
    r"\\(?P<escaped>\$)|\$\{(?P<braced>\w+)(?::(?P<mode>[-+])(?P<other>[^}]*))?\}|\$(?P<bare>[A-Za-z_]\w*)"
)
_CURLY_QUOTED = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_SECRET_NAME = re.compile(
    r"(?i)secret|token|pass|credential|auth|key|private|webhook|dsn|cookie|connection_?string"
)
_BLANKS = " \t\xa0\u202f\ufeff"


def read_env_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """Errors give line numbers and names, never values, which are often secrets."""
    from dotenv.parser import parse_stream

    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_read_text(path))):
        source = binding.original.string
        if binding.key is None and not binding.error:
            continue
        name = (binding.key or "").strip(_BLANKS)
        line = binding.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if binding.value is None or not _NAME.fullmatch(name) or "\0" in binding.value:
            raise ValueError(f"Line {line} of env_file {path} is not NAME=value. Fix or remove it.")
        typed = source.partition("=")[2].lstrip()
        if _CURLY_QUOTED.fullmatch(binding.value) and not typed.startswith(("'", '"')):
            raise ValueError(
                f"Line {line} of env_file {path} has curly quotes around {name}. Use plain ones."
            )
        is_literal = typed.startswith("'")
        values[name] = binding.value if is_literal else _expand(name, binding.value, {**os.environ, **values})
    # So that an error which quotes one is stored without it.
    keep_secret(*(value for name, value in values.items() if _SECRET_NAME.search(name)))
    return values


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"env_file {path} is larger than 1 MiB. Check that it is the right file.")
        text = _decode(data)
    except OSError as error:
        raise ValueError(f"env_file {os.path.abspath(path)} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"env_file {path} is cut off, or is not text. Save it as UTF-8.") from None
    # Files that were joined with `cat` have a byte order mark each.
    return re.sub("\r+\n?", "\n", text).replace("\n\ufeff", "\n").rstrip("\x1a")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _expand(name: str, value: str, known: Mapping[str, str]) -> str:
    """As a shell would, except that `$WORD` stays where no such variable is set: it may be in a password."""

    def substitute(match: re.Match[str]) -> str:
        if match["escaped"]:
            return "$"
        if bare := match["bare"]:
            return known.get(bare, "" if bare == name else match[0])
        found = known.get(match["braced"], "")
        if match["mode"] == "+":
            return _REFERENCE.sub(substitute, match["other"]) if found else ""
        return found or _REFERENCE.sub(substitute, match["other"] or "")

    expanded = _REFERENCE.sub(substitute, value)
    # `/opt/lib:$LD_LIBRARY_PATH` with nothing to add to must not put the working folder on the path.
    return expanded.strip(":") if name.endswith("PATH") and expanded != value else expanded
