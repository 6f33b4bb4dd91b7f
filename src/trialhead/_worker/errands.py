"""A worker that runs one of our own functions on its node, such as a check, and no job."""

from __future__ import annotations

import traceback

from trialhead._model import messages as m
from trialhead._model.errors import TrialheadError
from trialhead._worker import payload
from trialhead._worker.link import Link


def run(link: Link, payload_fd: int, errand: m.RunFunction) -> None:
    """The payload is a function of the link and the errand's argument."""
    try:
        done = m.FunctionDone(payload.load(payload_fd)(link, errand.argument))
    except TrialheadError as error:
        done = m.FunctionDone(error=error)
    except Exception as error:
        done = m.FunctionDone(error=TrialheadError("".join(traceback.format_exception_only(error)).strip()))
    link.tell(done)
