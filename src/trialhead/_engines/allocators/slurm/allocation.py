"""The nodes of the job that this process is in. Each gets one step, which overlaps any of the user's own."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trialhead._core.feasibility import why_infeasible
from trialhead._core.pool import Pool
from trialhead._core.sharing import Claim
from trialhead._engines.allocators.shared import SharedAllocator
from trialhead._engines.allocators.slurm.base import SlurmAllocator
from trialhead._engines.protocol import Listener
from trialhead._engines.settings import EngineSettings
from trialhead._engines.slurm.job import SlurmJob, step_options
from trialhead._engines.slurm.reasons import WHAT_HAPPENED
from trialhead._engines.transports.slurm.link import Link
from trialhead._engines.transports.slurm.transport import SrunTransport
from trialhead._model.errors import InfeasibleRequestError, SlurmError, WorkerStartError
from trialhead._model.resources import Node, Request, Resources, Slot, Wait, describe, total
from trialhead._model.units import format_duration, listing
from trialhead._os.claims import Claims, join
from trialhead._os.reactor import Reactor

STRAGGLER_S = 15.0  # Work starts without a node that takes longer.
START_TRIES = 3
_OPTIONS = {"CPU": "--cpus-per-task", "GPU": "--gpus-per-node", "memory": "--mem", "nodes": "--nodes"}


def _check(request: Request, nodes: Sequence[Node], setting: str, kept: Sequence[Slot]) -> None:
    if not (error := why_infeasible(request, nodes, setting, kept)):
        return
    if error.where == "what is left" or error.resource == "bundles" or " " in error.resource:
        raise error
    where = "this job's largest node" if error.where == "the largest node" else "this Slurm job"
    advice = f"Ask Slurm for more with {_OPTIONS.get(error.resource, '--gres')}, or for less in {setting}."
    raise InfeasibleRequestError(error.resource, error.asked, error.present, where, advice)


class OneNodeAllocator(SharedAllocator):
    """Runs of one job share its grant. Slurm has kept other jobs apart."""

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        _check(request, self._nodes, setting, kept)


class AllocationAllocator(SlurmAllocator):
    """Runs that one batch script starts side by side share the nodes: a slot goes to whichever asks first."""

    def __init__(
        self,
        transport: SrunTransport,
        settings: EngineSettings,
        job: SlurmJob,
        grants: Mapping[str, Resources],
    ) -> None:
        super().__init__(transport, settings)
        self._job, self._grants = job, dict(grants)
        self._known = {host: Node(host, host, grant) for host, grant in grants.items()}
        self._failed_starts: Counter[str] = Counter()
        self._refuse_gres: set[str] = set()
        self._claim = Claim(os.urandom(6).hex(), pid=os.getpid())
        self._claims: Claims | None = None
        self._others: dict[int, tuple[Slot, ...]] = {}  # What they hold, by the driver's process.

    def open(self, reactor: Reactor, listener: Listener) -> None:
        """Waits a moment for the nodes, since only they know their GPUs' numbers and their addresses."""
        super().open(reactor, listener)
        self._job.on_refresh, self._began = self._replace_lost_steps, reactor.now()
        job = self._job.latest
        if claims := join(reactor, f"slurm-{job.id}-{job.start:.0f}", self._claim, self._on_claims):
            self._claims = claims
            self._read_claims()
        for host in self._grants:
            self._start_step(host)
        while starting := self._starting():
            if reactor.now() - self._began > STRAGGLER_S:
                late = f"{listing(starting)} did not answer in {STRAGGLER_S:g} s"
                self._job.warnings.append(
                    f"{late}, and will get work later. It is {self._links[starting[0]].phase()}."
                )
                return
            time.sleep(0.005)
            for host in starting:
                if self._links[host].hello or self._links[host].has_ended.is_set():
                    self._hear(host, self._links[host])

    def close(self) -> None:
        super().close()
        if self._claims:
            self._claims.close()
            self._claims = None

    def nodes(self) -> tuple[Node, ...]:
        """With those that are starting, or can't: the checks of nodes then say why."""
        going = {host for host, link in self._links.items() if link.hello and link in self._going}
        return tuple(self._known[host] for host in self._grants if host not in going)

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        _check(request, [self._known[host] for host in self._grants], setting, kept)

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        answer = super().reserve(key, request)
        while not isinstance(answer, Wait) and not self._publish():
            self.release(key)
            answer = super().reserve(key, request)
        if not isinstance(answer, Wait):
            return answer
        if self._others and Pool(self._nodes, self._taken()).place(request):
            who = listing([f"process {pid}" for pid in sorted(self._others)])
            what = describe(total(request.smallest().bundles))
            return Wait("shared", f"{what}, held by another run of this Slurm job ({who})")
        if not why_infeasible(request, self._nodes, ""):
            return answer
        job = self._job.latest
        if why_infeasible(request, [self._known[host] for host in self._grants], ""):
            raise SlurmError(
                f"The nodes that job {job.id} has left can't hold {request}",
                "",
                "Restore the run in a new job.",
            )
        host, link = next((host, it) for host, it in self._links.items() if host in self._missing())
        if (waited := self._reactor.now() - self._began) > self._settings.worker_start_timeout_s:
            why = link.last_words if link.exit else f"It is {link.phase()}."
            raise WorkerStartError(1, f"{host} is not ready after {format_duration(waited)}. {why}")
        return Wait("queue", f"node {host} of Slurm job {job.id} to answer")

    def release(self, key: int) -> None:
        super().release(key)
        self._publish()

    def lend(self, key: int) -> None:
        super().lend(key)
        self._publish()

    def reclaim(self, key: int) -> bool:
        if not super().reclaim(key):
            return False
        if self._publish():
            return True
        self.lend(key)
        return False

    def _publish(self) -> bool:
        """False if another run has taken the same slots meanwhile. At least one of the two sees that."""
        if not self._claims or (slots := tuple(self._taken())) == self._claim.slots:
            return True
        self._claim = replace(self._claim, slots=slots)
        self._claims.write(self._claim, None)
        if has_changed := self._read_claims():
            self._reactor.call_soon(self._on_change)
        self._claims.notify()
        return not (has_changed and self._pool.is_overdrawn())

    def _read_claims(self) -> bool:
        """Whether anything has changed."""
        assert self._claims
        others: dict[int, tuple[Slot, ...]] = {}
        for claim in (it for it in self._claims.read()[0] if it.slots):
            others[claim.pid] = others.get(claim.pid, ()) + claim.slots
        if has_changed := others != self._others:
            self._others = others
            self._count_anew()
        return has_changed

    def _on_claims(self) -> None:
        if self._claims and self._read_claims():
            self._on_change()

    def _count_anew(self) -> None:
        super()._count_anew()
        self._pool.take(slot for slots in self._others.values() for slot in slots)

    def _starting(self) -> list[str]:
        return [host for host in sorted(self._missing()) if self._links[host] not in self._going]

    def _missing(self) -> set[str]:
        return self._grants.keys() - self._usable()

    def _start_step(self, host: str) -> Link:
        options, grant = step_options(self._job.latest, host), self._grants[host]
        if gpus := int(grant.get("GPU", 0)):  # Left out, the step would inherit the whole job's count.
            options.append(f"--gpus={gpus}" if host in self._refuse_gres else f"--gres=gpu:{gpus}")
        return self._start(host, options, grant)

    def _replace_lost_steps(self) -> None:
        """The controller has just said that the job goes on, and with which nodes."""
        for host in list(self._grants):
            link = self._links[host]
            if host not in self._job.latest.grants:
                del self._grants[host]
                link.close()
            elif link.exit and self._failed_starts[host] < START_TRIES:
                self._start_step(host)
        self._update_nodes()

    def _on_terminated(self, node_id: str, link: Link) -> None:
        self._job.look_again(warned=True)

    def _on_ended(self, node_id: str, link: Link) -> None:
        cause = "node-lost" if link.hello and node_id not in self._grants else link.cause
        link.exit = self._exit_of(link, cause)
        if not link.hello and "(gres) specification" in link.said and node_id not in self._refuse_gres:
            # Where nodes got unequal shares, 22.05 takes only --gpus, with which 24.11 may wait for ever.
            self._refuse_gres.add(node_id)
            self._start_step(node_id)
            return
        self._failed_starts[node_id] = 0 if link.hello else self._failed_starts[node_id] + 1
        self._began = self._reactor.now() if link.hello else self._began
        if link.hello and cause in ("node-lost", "out-of-memory"):
            self._tell(node_id, cause, f"On {node_id}, Slurm job {link.job} {WHAT_HAPPENED[cause]}.")
        self._job.look_again()
