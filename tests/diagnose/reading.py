"""Short ways to get at a run's findings."""

import json
import time

from msgspec.structs import replace

from tests.support.scripted_run import history_of
from trialhead._diagnose import Facts, diagnose
from trialhead._history import open_run
from trialhead._journal import read_journal
from trialhead._present.why import why
from trialhead._storage import open_storage


def findings_in(folder):
    """Of the run named "run", read back from storage."""
    return why(open_run(folder / "run"))


def the(findings, code):
    """The worst finding with that code."""
    found = [finding for finding in findings if finding.code == code]
    assert found, f"No {code} in:\n{findings}"
    return found[0]


def text_of(finding):
    return "\n".join([finding.summary, *finding.evidence, finding.fix])


def says(finding, *parts):
    for part in parts:
        assert part in text_of(finding), f"No {part!r} in:\n{text_of(finding)}"


def codes(findings):
    return {finding.code for finding in findings}


def problems(findings):
    return [finding for finding in findings if finding.severity != "info"]


def pasted(finding, **names):
    """Evaluates the last line of the fix, as a user who pastes it would."""
    return eval(finding.fix.splitlines()[-1].replace("..., ", ""), names)


def slowed(folder, factor):
    """The findings of the same run, had everything in it taken so much longer."""
    events = [replace(event, t=event.t * factor) for event in read_journal(open_storage(folder / "run"))]
    for at, event in enumerate(events):
        if hasattr(event, "step_s"):
            uploads = tuple(seconds * factor for seconds in event.upload_s)
            events[at] = replace(event, step_s=event.step_s * factor, upload_s=uploads)
    return diagnose(history_of(events), Facts(outcome="finished"), time.time())


def command(capfd, *arguments):
    """The exit status, stdout and stderr."""
    from trialhead._cli.app import run

    capfd.readouterr()
    status = run(list(map(str, arguments)))
    return status, *capfd.readouterr()


def json_of(capfd, *arguments):
    status, out, _ = command(capfd, *arguments, "--json")
    assert status == 0
    return json.loads(out)
