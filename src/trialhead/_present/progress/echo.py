"""Cuts workers' raw output into whole lines, so that those of different workers don't mix."""

from __future__ import annotations

from trialhead._present.text import output_line

MAX_LINE_BYTES = 1 << 16

Source = tuple[int, str]
"""A rank and its stream."""


class LineBuffers:
    def __init__(self) -> None:
        self._unfinished: dict[str, dict[Source, bytes]] = {}

    def feed(self, job_id: str, source: Source, data: bytes) -> list[str]:
        held = self._unfinished.setdefault(job_id, {})
        *lines, rest = (held.pop(source, b"") + data).split(b"\n")
        rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]  # A progress bar that has been drawn over.
        if len(rest) > MAX_LINE_BYTES:
            lines.append(rest)
        elif rest:
            held[source] = rest
        if not held:
            del self._unfinished[job_id]
        return list(map(_decode, lines))

    def drain(self, job_id: str) -> list[tuple[Source, str]]:
        """The lines that never got their newline."""
        return [(source, _decode(rest)) for source, rest in self._unfinished.pop(job_id, {}).items()]

    def jobs(self) -> list[str]:
        return list(self._unfinished)


def _decode(line: bytes) -> str:
    return output_line(line.decode(errors="replace"))
