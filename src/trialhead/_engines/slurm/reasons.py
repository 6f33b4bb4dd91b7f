"""Slurm's reasons for a wait or an end, in plain words."""

from __future__ import annotations

import re
import time
from typing import Literal

from trialhead._engines.slurm.client import Job

EndCause = Literal["time-limit", "preempted", "node-lost", "out-of-memory", "requeued", "cancelled"]

# The first pattern that matches a reason gives its words, and whether waiting can help.
_PENDING = (
    ("Resources", "the nodes that it needs are busy", True),
    ("Priority", "jobs with a higher priority are ahead of it", True),
    ("None|WaitingForScheduling", "the scheduler has yet to look at it", True),
    ("PartitionTimeLimit", "its --time is more than the partition allows", False),
    ("PartitionConfig|BadConstraints", "no node of the partition can meet it", False),
    ("InvalidAccount|AccountNotAllowed", "its --account is not valid in this partition", False),
    ("InvalidQOS|QOSNotAllowed", "its --qos is not valid in this partition", False),
    ("DependencyNeverSatisfied", "a job that it depends on has failed", False),
    (r"(Assoc|QOS)Max\w*Per(Job|Node)\w*", "it asks for more than your account or QOS allows one job", False),
    (r"QOSMin\w+", "it asks for less than its QOS requires", False),
    (r"Assoc\w+", "your account has reached one of its limits", True),
    (r"QOS\w+|Max\w+PerAccount", "you have reached a limit of its QOS", True),
    ("Partition(Down|Inactive)", "its partition is closed for now", True),
    (
        ".*maintenance.*",
        "it could not end before a maintenance, though one with a shorter --time might",
        True,
    ),
    ("ReqNodeNotAvail.*|Node.*|PartitionNodeLimit", "the nodes that it needs are down or reserved", True),
    ("Reservation", "its reservation has not begun", True),
    ("JobHeld.*", "it is held until `scontrol release`", True),
    ("BeginTime", "its --begin time has not come", True),
    ("Dependency", "it waits for another job", True),
    ("Licenses", "it waits for a licence", True),
    ("Prolog", "its node is being prepared", True),
)
_ENDS: dict[EndCause, str] = {
    "out-of-memory": r"exceeded (job |step )?(virtual )?memory limit|task \d+: Out Of Memory",
    "time-limit": "DUE TO TIME LIMIT",
    "preempted": "DUE TO PREEMPTION",
    "node-lost": r"DUE TO NODE FAILURE|Node failure on|io error with slurmstepd",
    "requeued": "DUE TO JOB REQUEUE",
    "cancelled": r"CANCELLED AT|Job step aborted|has been revoked",
}
_STATES: dict[str, EndCause] = {
    "OUT_OF_MEMORY": "out-of-memory",
    "OutOfMemory": "out-of-memory",
    "TIMEOUT": "time-limit",
    "TimeLimit": "time-limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-lost",
    "NodeDown": "node-lost",
}
WHAT_HAPPENED: dict[EndCause, str] = {
    "time-limit": "reached its time limit",
    "preempted": "was preempted",
    "node-lost": "lost a node",
    "out-of-memory": "was killed by Slurm for using more memory than it was granted",
    "requeued": "was requeued",
    "cancelled": "was cancelled",
}


def why_pending(job: Job) -> tuple[str, bool]:
    """A clause, and whether waiting can help."""
    known = ((words, helps) for pattern, words, helps in _PENDING if re.fullmatch(pattern, job.reason))
    words, helps = next(known, ("it is pending", True))
    clause = f"{words} ({job.reason})"
    if not helps:
        return clause, False
    if not job.start:
        return f"{clause}, and Slurm has no expected start yet", True
    return f"{clause}, and Slurm expects it to start by {clock_time(job.start)}", True


def clock_time(moment: float) -> str:
    is_today = time.localtime(moment)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%Y-%m-%d %H:%M", time.localtime(moment))


def cause_of_end(said: str, job: Job | None = None) -> EndCause | None:
    """From what Slurm printed, and the job's record. It calls a preemption with a grace time a cancel."""
    cause = next((cause for cause, pattern in _ENDS.items() if re.search(pattern, said, re.I)), None)
    if job is None or cause not in (None, "cancelled"):
        return cause
    return _STATES.get(job.state) or _STATES.get(job.reason) or ("preempted" if job.preempted_at else cause)
