"""Records what jobs use, and relieves a node that runs out of memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from trialhead._core.admission import memory_wait
from trialhead._core.retries import memory_victim, room_when_squeezed
from trialhead._core.state import Job
from trialhead._driver.gang import Gang
from trialhead._driver.run import Run
from trialhead._engines.protocol import MemoryReading
from trialhead._model import events as ev
from trialhead._model.resources import ProcessMemory, Slot, Wait, total
from trialhead._model.specs import Failure
from trialhead._model.units import count_of, format_bytes, listing

_LARGEST_KEPT = 5


class MemoryGuard:
    def __init__(self, run: Run) -> None:
        self._run, self._gangs = run, run.gangs
        self._limits = {node.id: int(node.resources.get("memory", 0)) for node in run.state.nodes}
        self._recent_peaks: deque[int] = deque(maxlen=31)
        self._ran_out = any(job.learned_memory for job in run.view.every_job.values())
        self._sharing = run.workers.engine.sharing
        self._sizes: dict[str, int] = {}  # At the last reading.
        self._room = 0  # What this run and the others had together, when they last squeezed it.

    def wait_for(self, job: Job) -> Wait | None:
        if not self._ran_out:
            return None
        limit = sum(self._limits.get(node.id, 0) for node in self._run.state.nodes)
        return memory_wait(self._run.state, job, limit, self._typical())

    def announce_need(self, job: Job, key: int) -> None:
        """Once other runs have squeezed a job, this run's jobs wait until there is room beside theirs."""
        if self._room and self._sharing:
            self._sharing.expect_memory(key, job.learned_memory or self._typical(), self._room)

    def _typical(self) -> int:
        return sorted(self._recent_peaks)[len(self._recent_peaks) // 2] if self._recent_peaks else 0

    def wait_on(self, job: Job, slots: Sequence[Slot]) -> Wait | None:
        """A cluster may have memory to spare while the node that a requeued job was given has none."""
        for node in sorted({slot.node for slot in slots}) if job.learned_memory else ():
            others = [g for g in self._gangs.values() if any(slot.node == node for slot in g.slots)]
            # One that has not been measured yet may grow as this job did.
            held = sum(
                max(g.peak_memory, g.job.learned_memory or 0) or job.learned_memory or 0 for g in others
            )
            if others and held + (job.learned_memory or 0) > self._limits.get(node, math.inf):
                host = next((each.host for each in self._run.state.nodes if each.id == node), "its node")
                need, limit = format_bytes(job.learned_memory or 0), format_bytes(self._limits[node])
                return Wait("memory", f"{need} of the {limit} of memory on {host} to come free")
        return None

    def on_attempt_ended(self, gang: Gang) -> None:
        if gang.peak_memory:
            self._recent_peaks.append(gang.peak_memory)
        if self._sizes.pop(gang.job.id, 0) and self._sharing:
            self._sharing.set_memory_used(sum(self._sizes.values()))

    def on_reading(self, reading: MemoryReading) -> tuple[Gang, Failure] | None:
        """Returns the gang that must be killed, if any."""
        self._limits[reading.node] = reading.limit
        trees: dict[str, list[ProcessMemory]] = {}
        for worker, tree in reading.workers.items():
            if (job := self._run.workers.jobs.get(worker, "")) in self._gangs:
                trees.setdefault(job, []).extend(tree)
        sizes = {job: sum(process.size for process in tree) for job, tree in trees.items()}
        if self._sharing:
            self._sizes = sizes
            self._sharing.set_memory_used(sum(sizes.values()))
        for job, size in sizes.items():
            self._sample(self._gangs[job], size, trees[job])
        ending = any(it.is_cut_short or it.failures for it in (self._gangs[job].attempt for job in sizes))
        if not ending and (victim := memory_victim(self._run.state, sizes, reading.limit)):
            gang = self._gangs[victim]
            self._record(gang, sizes[victim], trees[victim])
            return gang, self._failure(sizes[victim], sum(sizes.values()), reading.limit, len(sizes) - 1, 0)
        return None

    def killed_by_kernel(self, gang: Gang, rank: int, detail: str = "") -> Failure:
        """`detail` is for a killer other than the kernel."""
        node = gang.slots[rank].node
        others = [g for g in self._gangs.values() if g is not gang and any(s.node == node for s in g.slots)]
        limit = self._limits.get(node, 0)
        # It outran the samples, so it had at least what the others left.
        size = max(gang.peak_memory, limit - sum(other.peak_memory for other in others))
        failure = self._failure(size, None, limit, len(others), rank)
        return replace(failure, message=f"Out of memory. {detail}") if detail else failure

    def _failure(self, size: int, used: int | None, limit: int, others: int, rank: int) -> Failure:
        self._ran_out = True
        killer = "It was killed" if used else "The kernel killed it"
        if theirs := self._sharing.others_memory() if self._sharing else None:
            capacity = int(self._run.state.nodes[0].resources["memory"])
            if room := room_when_squeezed(used or limit, limit, sum(theirs.values()), capacity):
                self._room, runs = room, listing(sorted(theirs, key=lambda run: -theirs[run]))
                message = (
                    f"Out of memory. {killer} at {format_bytes(size)}, while {runs} used "
                    f"{format_bytes(sum(theirs.values()))} of the {format_bytes(room)} that there is."
                )
                squeeze = {"size": size, "used": used, "limit": room, "alone": False, "squeezed_by": runs}
                return Failure("memory", message, rank, facts=squeeze | {"theirs": sum(theirs.values())})
        company = f"beside {count_of(others, 'other job')}" if others else "running alone"
        together = f" ({format_bytes(used)} in all)" if used and others else ""
        message = (
            f"Out of memory. {killer} at {format_bytes(size)}, {company}{together}, "
            f"and the limit is {format_bytes(limit)}."
        )
        hint = "" if others else "Use a smaller batch or model, fewer data loader workers, or more memory."
        facts = {"size": size, "used": used, "limit": limit, "alone": not others}
        return Failure("memory", message, rank, hint=hint, facts=facts)

    def _sample(self, gang: Gang, size: int, tree: list[ProcessMemory]) -> None:
        """Samples are kept when the size has moved, and ever more rarely when it hasn't."""
        job, started_at = gang.job, gang.job.attempts[-1].started_at
        gang.peak_memory = max(gang.peak_memory, size)
        last, now = job.memory[-1] if job.memory else None, self._run.now()
        children = len(tree) - len(gang.workers)
        if (
            last is None
            or last.t < started_at
            or (
                (abs(size - last.size) > max(last.size * 0.05, 4e6) or children > last.children)
                and now - last.t > (now - started_at) / 200
            )
            or now - last.t > max(2.0, (now - started_at) / 10)
        ):
            self._record(gang, size, tree)
        asked = total(job.request.bundles).get("memory")
        if asked and size > asked and "memory" not in gang.said:
            gang.said.add("memory")
            message = (
                f"{job.name} uses {format_bytes(size)}, more than the {format_bytes(asked)} that it asked "
                "for. A request is not a limit, so it goes on, but too many may run at once."
            )
            self._run.note("warning", "memory-request-passed", message, job.id, size=size, asked=asked)

    def _record(self, gang: Gang, size: int, tree: list[ProcessMemory]) -> None:
        largest = sorted(tree, key=lambda process: -process.size)[:_LARGEST_KEPT]
        workers = {worker.pid for worker in gang.job.attempts[-1].workers.values()}
        is_starting = len(workers) < len(gang.workers)
        children = [] if is_starting else [process.size for process in tree if process.pid not in workers]
        self._run.record(
            ev.MemorySampled(self._run.now(), gang.job.id, size, tuple(largest), len(children), sum(children))
        )
