"""Turns the reports of one attempt's ranks into journalled rows and checkpoints, in order."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from trialhead._checkpoints import merge_manifests, ranks
from trialhead._checkpoints.claims import settle
from trialhead._core.state import Job, StoredCheckpoint
from trialhead._driver.barrier import Arrival
from trialhead._driver.ledger import Ledger
from trialhead._driver.policy import Plan
from trialhead._driver.run import Run
from trialhead._journal import codec
from trialhead._model import events as ev
from trialhead._model import messages as m
from trialhead._model.layout import METADATA_FILE
from trialhead._model.specs import Failure, StoredFile
from trialhead._model.units import count_of, format_bytes
from trialhead._model.values import Values

MAX_RETURNED_BYTES = 100_000_000  # The rest of a journal record is left for the errors of other ranks.
MAX_NAMED = 4


class _Report(Struct):
    arrivals: Sequence[Arrival]
    messages: list[m.Arrive]
    waiters: list[tuple[int, int]]  # Rank and call id.
    uploads_due: int = 0
    checkpoint: StoredCheckpoint | None = None
    claims: dict[int, tuple[int, m.Claim]] = {}  # Unanswered ones by rank, with their call ids.
    stored: dict[int, m.Stored] = {}
    abandoned: bool = False
    predates_restart: bool = False  # A background upload, with the save that a notice calls for yet to come.


class Reports:
    def __init__(
        self, run: Run, ledger: Ledger, job: Job, plan: Plan, reply: Callable[[int, int, object], None]
    ) -> None:
        self._run, self._ledger, self._job, self._plan, self._reply = run, ledger, job, plan, reply
        self._queue: deque[_Report] = deque()
        attempt = job.attempts[-1]
        self._iteration, self._total_s = attempt.start_iteration, attempt.start_total_s
        self._replaces = 0
        self._said_ranks_differ = False
        self.deciding = False  # The policy is looking at a report, and the workers wait for its verdict.
        self.save_wanted = False
        self.saving = False
        self.told_to_end = False
        self.on_told_to_end: Callable[[], None] = lambda: None
        self.instead_of_next_commit_reply: Callable[[], None] | None = None

    def on_arrived(self, arrivals: Sequence[Arrival]) -> None:
        report, offers = _Report(arrivals, [], []), []
        messages = report.messages
        for rank, call_id, message, _ in arrivals:
            assert isinstance(message, m.Arrive)
            messages.append(message)
            report.waiters.append((rank, call_id))
            if message.offer:
                offers.append(message.offer)
        if self._job.ended and messages[0].metrics is not None:  # It was stopped while this was on its way.
            self._answer(report.waiters, m.Verdict(go_on=False))
            return
        if offers:
            report.waiters, report.uploads_due = [], len(arrivals)
            path = self._plan.name_checkpoint(
                self._job, next(filter(None, (message.folder_name for message in messages)), None)
            )
            wait = not all(offer.in_background for offer in offers)
            by_user = any(offer.by_user for offer in offers)
            report.predates_restart = not wait and self.instead_of_next_commit_reply is None
            self._queue.append(report)
            self._ledger.begin(self._job, path, by_user, partial(self._on_begun, report, wait))
        elif self._queue:  # Behind an upload in the background, which training need not wait for.
            self._answer(report.waiters, m.Verdict())
            report.waiters = []
            self._queue.append(report)
        else:
            self._conclude(report)

    def on_stored(self, rank: int, call_id: int, message: m.Claim | m.Stored | m.Abandon) -> None:
        report = next(r for r in self._queue if r.checkpoint and r.checkpoint.id == message.ticket)
        if isinstance(message, m.Claim):
            report.claims[rank] = (call_id, message)
        elif isinstance(message, m.Stored):
            report.uploads_due -= 1
            report.stored[rank] = message
            report.waiters.append((rank, call_id))
        else:
            report.uploads_due -= 1
            report.abandoned = True
        if report.claims and len(report.claims) == report.uploads_due:
            self._answer_claims(report)
        while self._queue and not self._queue[0].uploads_due:
            self._conclude(self._queue.popleft())

    def on_redo(self, count: int) -> None:
        self._iteration, self._replaces = self._iteration - count, count
        self._total_s -= sum(row.report.step_s for row in self._run.view.rows(self._job)[-count:])

    def _on_begun(self, report: _Report, wait: bool, checkpoint: StoredCheckpoint) -> None:
        report.checkpoint = checkpoint
        calls = [(arrival.rank, arrival.call_id) for arrival in report.arrivals]
        savers = [rank for rank, message in enumerate(report.messages) if message.offer]
        first = None if checkpoint.by_user else savers[0]
        self._answer(calls, m.Upload(checkpoint.id, checkpoint.path, wait, len(savers) > 1, first))

    def _answer_claims(self, report: _Report) -> None:
        claims, report.claims = report.claims, {}
        for folder in {claim.folder for _, claim in claims.values()}:
            files = {rank: claim.files for rank, (_, claim) in claims.items() if claim.folder == folder}
            for rank, settlement in settle(files).items():
                self._reply(rank, claims[rank][0], settlement)

    def _conclude(self, report: _Report) -> None:
        if report.checkpoint and (report.abandoned or self._stored_nothing(report)):
            if report.stored:  # These ranks hear of no error.
                message = (
                    f"The report with checkpoint {report.checkpoint.path} is dropped: a rank's upload "
                    "failed, or stored nothing."
                )
                self._run.note("warning", "upload-failed", message, self._job.id)
            self._ledger.discard(report.checkpoint)
            self._answer(report.waiters, m.Verdict())
            return
        borrowed = self._job.resume_from
        self.deciding, self.save_wanted = report.messages[0].metrics is not None, False
        try:
            if self.deciding and not self._record(report):
                return
            self.saving = False
            if report.checkpoint:
                self._commit(report, report.checkpoint)
        finally:
            self.deciding = False
        self.saving = self.save_wanted
        go_on = self._job.status == "RUNNING"
        if not go_on and not self.told_to_end:
            self.told_to_end = True
            self.on_told_to_end()
        if report.checkpoint is None:
            verdict = m.Verdict(go_on, self.save_wanted, was_last=self._job.status == "TERMINATED")
            when = self._run.when_durable if self._run.objects.is_backlogged else self._run.when_flushed
            when(partial(self._answer, report.waiters, verdict))
            return
        self._ledger.prune(self._job)
        if borrowed is not None and self._run.view.every_checkpoint[borrowed].job != self._job.id:
            self._ledger.prune_owner_of(borrowed)
        verdict = m.Verdict(go_on, self.save_wanted, report.checkpoint.path)
        instead = None if report.predates_restart or not go_on else self.instead_of_next_commit_reply
        reply = instead or partial(self._answer, report.waiters, verdict)
        if report.checkpoint.by_user:  # The loop may write next into a folder that we are still deleting.
            reply = partial(self._ledger.after_removals, reply)
        self._run.when_durable(reply)

    def _record(self, report: _Report) -> bool:
        """False if the journal can't hold it. That is the trial's error, and no reason to end the run."""
        row = self._row(report)
        try:
            self._run.record(row)
        except ValueError as error:
            if self._job.row_count and self._job.last_row.report is row:
                raise  # It was recorded, and this comes from whoever heard of it.
            self._refuse(report, f"The report was refused. {error}")
            return False
        self._iteration, self._total_s, self._replaces = row.iteration, row.total_s, 0
        return True

    def _refuse(self, report: _Report, message: str) -> None:
        if report.checkpoint:
            self._ledger.discard(report.checkpoint)
        if not report.waiters:  # It queued behind an upload, and its call has returned.
            self._run.note("warning", "report-refused", message, self._job.id)
        self._answer(report.waiters, ValueError(message))

    def _stored_nothing(self, report: _Report) -> bool:
        """No rank can tell alone, since another's upload function may be the one that writes."""
        paths = [message.path for message in report.stored.values() if message.path]
        empty = bool(paths) and not any(message.files for message in report.stored.values())
        return empty and not any(map(self._run.storage.exists, paths))

    def _row(self, report: _Report) -> ev.Reported:
        (first, *others), stored = report.messages, report.stored
        for message in report.messages:
            for digest, pickled in message.pickles.items() if message.pickles else ():
                self._run.objects.add_pickle(digest, pickled)
        return ev.Reported(
            time.time(),
            self._job.id,
            self._iteration + 1,
            _with_shared_keys(first.metrics),
            first.step_s,
            self._total_s + first.step_s,
            report.checkpoint.id if report.checkpoint else None,
            tuple(_with_shared_keys(message.metrics) for message in others) if others else (),
            _waits_of(report.arrivals) if others else (),
            tuple(round(stored[rank].seconds, 6) for rank in sorted(stored)) if stored else (),
            self._replaces,
        )

    def _commit(self, report: _Report, checkpoint: StoredCheckpoint) -> None:
        stored = [report.stored[rank] for rank in sorted(report.stored)]
        path = next(filter(None, (message.path for message in stored)), None)
        # Where users' own uploads went to different folders, the lowest rank's is the checkpoint.
        files = merge_manifests(message.files for message in stored if message.path == path)
        if checkpoint.by_user:  # A rank that finished early may have listed another's temporary files.
            *_, last = (message for message in report.stored.values() if message.path == path)
            names = {file.path for file in last.files}
            files = tuple(file for file in files if file.path in names or file.digest)
        offers = (message.offer for message in report.messages if message.offer)
        validation = next((offer.validation for offer in offers if offer.validation is not None), None)
        self._ledger.commit(checkpoint, files, path, validation)
        if len(stored) > 1 and not self._said_ranks_differ:
            self._say_how_ranks_differ(checkpoint, files, stored)

    def _say_how_ranks_differ(
        self, checkpoint: StoredCheckpoint, files: Sequence[StoredFile], stored: Sequence[m.Stored]
    ) -> None:
        if other := next((it.path for it in stored if it.path and it.path != checkpoint.path), None):
            message = (
                f"Ranks stored one report's checkpoint in different folders. Only {checkpoint.path} counts, "
                f"and get_checkpoint() gives no rank what is in {other}. Have them all name one folder."
            )
            self._run.note("warning", "rank-folders-differ", message, self._job.id)
        elif apart := {ranks.name_of(file.path) for file in files if ranks.is_apart(file.path)}:
            names = sorted(apart - {""}) or [METADATA_FILE]
            more = f" and {count_of(len(names) - MAX_NAMED, 'more name')}" * (len(names) > MAX_NAMED)
            message = (
                f"Ranks saved different files as {', '.join(names[:MAX_NAMED])}{more}, and all are kept.\n"
                f"The lowest rank's has the name, and the others are in the checkpoint's {ranks.RANKS}/. "
                f"In a gang of {len(self._job.attempts[-1].slots)}, each rank gets its own back from "
                "get_checkpoint(). A gang of another size gets the lowest rank's."
            )
            self._run.note("info", "rank-files-differ", message, self._job.id, files=names[:MAX_NAMED])
        else:
            return
        self._said_ranks_differ = True

    def _answer(self, calls: Sequence[tuple[int, int]], answer: object) -> None:
        for rank, call_id in calls:
            self._reply(rank, call_id, answer)


def refusal_of(returned: Values) -> Failure | None:
    """A return value is stored with its attempt's end, which the journal must never refuse."""
    size = len(codec.encode(ev.AttemptEnded(0.0, "", returned=returned)))
    if size <= MAX_RETURNED_BYTES:
        return None
    message = (
        f"The function's return value takes {format_bytes(size)}, and the limit is "
        f"{format_bytes(MAX_RETURNED_BYTES)}. Save large values in a checkpoint instead."
    )
    return Failure("worker", message)


def _waits_of(arrivals: Sequence[Arrival]) -> tuple[float, ...]:
    last = max(arrival.at for arrival in arrivals)
    return tuple(round(last - arrival.at, 6) for arrival in arrivals)


def _with_shared_keys(metrics: Values | None) -> Values:
    """Every report arrives with its own copy of each name, and the run keeps every report."""
    return {sys.intern(key) if type(key) is str else key: value for key, value in (metrics or {}).items()}
