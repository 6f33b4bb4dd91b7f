"""Stored runs that have what the page once got wrong. Many tests read them, and none changes them."""

import itertools
import math
import random

from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead._history import episodes
from trialhead._history.logs import log_path
from trialhead._model import events as ev
from trialhead._model.resources import ProcessMemory, Request
from trialhead._model.specs import Failure, Reason

LONG = "resnet50-imagenet-finetune-cosine-warmup-with-label-smoothing-and-mixup-seed-"
CONSTANTS = {
    "beta2": 0.99995,
    "seed": 1234567,
    "version": "2",
    "one": 1.0,
    "note": "=SUM(A1)",
    "limit": math.inf,
}
CONSTANTS |= {"data": {f"option_{number}": number for number in range(19)}}
DIVERGED = 7


def timed(where, *arguments, **options):
    """Its clock moves a tenth of a second with each event."""
    ticks = itertools.count(ScriptedRun.now() - 10_000, 0.1)
    return type("Timed", (ScriptedRun,), {"now": staticmethod(ticks.__next__)})(where, *arguments, **options)


def submit(run, varied, constants, name=None):
    job = f"abc_{run.state.jobs_made:05}"
    request = Request(({"CPU": 1.0},))
    run.emit(ev.JobSubmitted, job, name or job, job, request, varied | constants, varied)
    return run.state.jobs[job]


def configs(seed=0, count=60):
    rng = random.Random(seed)
    models = [{"act": "relu", "width": 64}, {"act": "gelu", "width": 256}]
    return [
        {
            "lr": 10 ** rng.uniform(-5, -1),
            "layers": rng.choice([1, 12, 16]),
            "bs": rng.choice([32, 512]),
            "model": rng.choice(models),
        }
        for _ in range(count)
    ]


def fails(config):
    return config["bs"] == 512 and config["lr"] > 0.01


def sweep(where, seed=0, count=60, floor=0.0, **constants):
    run = timed(where, "loss")
    for number, config in enumerate(configs(seed, count)):
        job = run.start(submit(run, config, CONSTANTS | constants))
        run.view.storage.write(log_path(job.id, 0), f"output of {job.id}\n".encode())
        if fails(config):
            run.fail(job, failure_of(ValueError("batch too large")))
            continue
        level = floor + (math.log10(config["lr"]) + 3) ** 2 / 4 + 0.3 / config["layers"]
        for epoch in range(1, 8):
            loss = 6e19 if number == DIVERGED and epoch > 5 else level + 2 / epoch
            run.report(job, {"loss": loss} | ({"val": epoch + 0.5} if epoch % 3 == 0 else {}), epoch > 5)
        run.emit(ev.MemorySampled, job.id, config["bs"] * 10**6, (ProcessMemory(100, "python", 10**7),))
        run.finish(job)
    run.close()


def all_failed(where):
    run = timed(where, "loss")
    for number in range(4):
        job = submit(
            run, {"lr": 10.0**-number, "data": f"/datasets/{LONG}{number % 2}"}, {}, f"{LONG}{number}"
        )
        run.fail(run.start(job), failure_of(OSError("no data")))
    run.close()


def training(where):
    """Rank 1 is the larger. The first attempt ran out of memory, and the second finished."""
    run = timed(where, kind="train")
    job = run.submit({"lr": 0.01}, ranks=2)
    for steps in (4, 6):
        run.start(job)
        for step in range(1, steps + 1):
            samples = [
                {"prompt": "1+1=", "completion": f"{it} {step}", "reward": 0} for it in ("good", "bad")
            ]
            run.report(job, {"reward": step, "samples": samples}, step == 6, ({"reward": -step},))
            sizes = (
                ProcessMemory(101, "python", 3 * step * 10**8),
                ProcessMemory(100, "python", step * 10**8),
            )
            run.emit(ev.MemorySampled, job.id, 4 * step * 10**8, sizes)
        if steps == 4:
            run.emit(ev.AttemptEnded, job.id, Failure("memory", "It was killed for memory.", rank=1))
            run.emit(ev.JobRequeued, job.id, Reason("memory", "it ran out of memory"), "memory")
    run.finish(job)
    for split, step in (("train", 5), ("train", 6), ("eval", 6)):
        saved = [
            {"step": step, "split": split, "prompt": "1+1=", "completion": f"={split} {step} <b>{number}</b>"}
            | {"reward": number / 4, "truncated": number == 1, "tokens": 10 + number, "rewards/format": 1.0}
            for number in range(5)
        ]
        run.view.storage.write(episodes.path_of(split, step), episodes.to_parquet(saved))
    for rank in (0, 1):
        lines = (f"rank {rank} line {number} {'needle' * (number == 5):.<60}\n" for number in range(6000))
        run.view.storage.write(log_path(job.id, rank), "".join(lines).encode())
    run.close()


def write_all(folder):
    sweep(folder / "mon")
    sweep(folder / "tue", seed=1, count=6, floor=9.0, beta2=0.9999)
    sweep(folder / "tue", seed=2, count=8, floor=10.0, beta2=0.999)
    all_failed(folder / f"{LONG}1")
    training(folder / "gang")
