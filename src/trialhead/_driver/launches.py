"""What each rank of an attempt is told as it starts."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

from trialhead._core.state import Job
from trialhead._driver.policy import Plan
from trialhead._driver.run import Run
from trialhead._model import messages as m
from trialhead._model.resources import Slot
from trialhead._os.variables import flag_from_env


class Launches:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._storage = pickle.dumps(run.storage)
        self._launch_dir = run.state.drivers[-1].started.launch_dir
        self._change_dir = flag_from_env("RAY_CHDIR_TO_TRIAL_DIR", True)
        self.nodes_that_see_storage: set[str] = set()

    def for_ranks(self, job: Job, plan: Plan, slots: Sequence[Slot]) -> list[m.Launch]:
        nodes = list(dict.fromkeys(slot.node for slot in slots))
        has_gpus = {node.id for node in self._run.state.nodes if node.resources.get("GPU")}
        resume = self._resume_point(job)
        seed = plan.seed if plan.seed is not None else job.attempts[-1].seed
        launches = []
        for rank, slot in enumerate(slots):
            neighbours = [other for other in range(len(slots)) if slots[other].node == slot.node]
            env = dict(plan.env)
            if slot.node in has_gpus or slot.gpu_ids:
                sharing = [slots[other] for other in neighbours] if plan.gang else [slot]
                visible = dict.fromkeys(gpu for member in sharing for gpu in member.gpu_ids)
                env["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
            launches.append(
                m.Launch(
                    run_name=self._run.view.name,
                    storage=self._storage,
                    job=job.id,
                    job_name=job.name,
                    folder=job.folder,
                    request=job.request,
                    ranks=m.Ranks(
                        rank, len(slots), neighbours.index(rank), len(neighbours), nodes.index(slot.node)
                    ),
                    gpu_ids=slot.gpu_ids,
                    resume=resume,
                    arguments=plan.arguments,
                    env=env,
                    threads=max(1, int(slot.resources.get("CPU", 0))),
                    seed=None if seed is None else seed + rank,
                    launch_dir=self._launch_dir,
                    change_dir=self._change_dir,
                    check_storage=slot.node not in self.nodes_that_see_storage,
                    sync_artifacts=plan.sync_artifacts,
                    reusable=plan.reusable,
                )
            )
        return launches

    def _resume_point(self, job: Job) -> m.ResumePoint:
        attempt, since = job.attempts[-1], None
        if attempt.number > 1:
            since = self._run.view.rows(job)[job.rewind_to - 1].report.t if job.rewind_to else 0.0
        if attempt.resume_from is None:
            return m.ResumePoint(rows_dropped_after=since)
        checkpoint = self._run.view.every_checkpoint[attempt.resume_from]
        return m.ResumePoint(
            checkpoint.path, attempt.start_iteration, attempt.start_total_s, checkpoint.metrics(), since
        )
