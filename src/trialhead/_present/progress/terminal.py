"""A table that is redrawn in place, under whatever else is printed."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from trialhead._present.progress.frame import Frame
from trialhead._present.progress.screens import MakeFrame, Screen, Tone, hidden_note, is_terminal, write
from trialhead._present.summary import Fact, fact_lines
from trialhead._present.tables import Table

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

LIVE_AFTER_S = 0.4  # A run that is over sooner never pays for importing rich.
MAX_ROWS = 14
_BAR_WIDTH = 28
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# Each look, as a rich style and as the code that draws it without rich.
_LOOKS = {
    "title": ("bold", "1"),
    "best": ("bold green", "1;32"),
    "running": ("cyan", "36"),
    "paused": ("yellow", "33"),
    "warning": ("yellow", "33"),
    "failed": ("red", "31"),
    "error": ("red", "31"),
    "stopped": ("dim", "2"),
    "waiting": ("dim", "2"),
    "aside": ("dim", "2"),
}
_FACT_LOOKS = {
    "Best": "best",
    "Error": "error",
    "Warning": "warning",
    "Stopped": "warning",
    "Resume": "title",
}


def paint(text: str, look: str) -> str:
    if look not in _LOOKS or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_LOOKS[look][1]}m{text}\x1b[0m"


def table_lines(table: Table, width: int) -> list[tuple[str, str]]:
    """Each line with its look."""
    header, *rows = table.within(width - 1).lines()
    return [
        (header, "title"),
        *zip(rows, table.looks, strict=True),
        *((n, "aside") for n in hidden_note(table)),
    ]


class TerminalScreen(Screen):
    def __init__(self) -> None:
        self._live: Live | None = None
        self._unsaid: list[tuple[str, Tone]] = []  # Each print redraws the table, so they wait for a refresh.
        self._frames = 0
        self._stderr_is_terminal = is_terminal(stderr=True)

    def say(self, text: str, tone: Tone = "plain", stderr: bool = False) -> None:
        if stderr and not self._stderr_is_terminal:
            write(text + "\n", stderr)
        elif self._live is None:
            write(paint(text, tone) + "\n", stderr)
        else:
            self._unsaid.append((text, tone))

    def refresh(self, elapsed_s: float, make_frame: MakeFrame) -> None:
        if elapsed_s < LIVE_AFTER_S:
            return
        with contextlib.suppress(OSError):  # The terminal was closed.
            live = self._live or self._go_live()
            width, height = live.console.size
            live.update(self._draw(make_frame(max(1, min(MAX_ROWS, height - 9))), width))
            if not self._say_unsaid(live):
                live.refresh()

    def clear(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            with contextlib.suppress(OSError):
                try:
                    self._say_unsaid(live)
                finally:
                    live.stop()

    def conclude(self, title: str, table: Table | None, facts: Sequence[Fact]) -> None:
        lines = [paint(title, "title")]
        if table is not None:
            lines += [paint(*line) for line in table_lines(table, shutil.get_terminal_size().columns)] + [""]
        for label, text in fact_lines(list(facts)):
            lines.append(paint(label, "aside") + paint(text, _FACT_LOOKS.get(label.strip(), "plain")))
        write("\n".join(lines) + "\n")

    def _go_live(self) -> Live:
        from rich.console import Console
        from rich.live import Live

        console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False, soft_wrap=True)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stderr=self._stderr_is_terminal
        )
        self._live.start()
        console.show_cursor(True)  # A driver that is killed could not bring it back.
        return self._live

    def _say_unsaid(self, live: Live) -> bool:
        from rich.segment import Segment, Segments
        from rich.style import Style

        unsaid, self._unsaid = self._unsaid, []
        segments = [
            Segment("".join(text + "\n" for text, _ in run), Style.parse(_style(tone) or "none"))
            for tone, run in groupby(unsaid, key=lambda said: said[1])
        ]
        if segments:
            live.console.print(Segments(segments), end="")
        return bool(segments)

    def _draw(self, frame: Frame, width: int) -> Text:
        from rich.text import Text

        self._frames += 1
        unicode = self._live is not None and not self._live.console.options.ascii_only
        lines = [Text()]
        if frame.table is not None:
            lines += [Text(line, _style(look)) for line, look in table_lines(frame.table, width)] + [Text()]
        status = Text(_SPINNER[self._frames % len(_SPINNER)] + " " if unicode else "", "cyan")
        if frame.done is not None:
            size = max(8, min(_BAR_WIDTH, width - 64))
            filled = int(frame.done * size)
            status.append(("━" if unicode else "#") * filled, "green")
            status.append(("─" if unicode else "-") * (size - filled) + " ", "bright_black")
        lines.append(Text.assemble(status, (frame.counts, "bold"), ("  " + frame.clock, "dim")))
        lines += [
            Text(text, style) for text, style in ((frame.best, "green"), (frame.waiting, "yellow")) if text
        ]
        for line in lines:
            line.truncate(width - 1, overflow="ellipsis" if unicode else "crop")
        return Text("\n").join(lines)


def _style(look: str) -> str:
    return _LOOKS[look][0] if look in _LOOKS else ""
