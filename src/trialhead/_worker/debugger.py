"""`breakpoint()` inside a trial: pdb, talking through the driver's terminal or notebook."""

from __future__ import annotations

import pdb
from types import FrameType

from trialhead._model.messages import Prompt
from trialhead._worker.link import Link


class _DriverConsole:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._text = ""

    def write(self, text: str) -> None:
        self._text += text

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        shown, _, prompt = self._text.rpartition("\n")
        self._text = ""
        line: str | None = self._link.call(Prompt(shown, prompt))
        return "continue\n" if line is None else line + "\n"  # With no one to ask, the trial goes on.

    def hand_back(self) -> None:
        self._link.tell(Prompt(self._text, None))
        self._text = ""


class _Debugger(pdb.Pdb):
    def __init__(self, link: Link) -> None:
        self._console = _DriverConsole(link)
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True)  # type: ignore[arg-type]
        self.use_rawinput = False

    def postloop(self) -> None:
        self._console.hand_back()


def set_trace(link: Link, frame: FrameType) -> None:
    _Debugger(link).set_trace(frame)
