"""Whether anything costs more in a large run: python benchmarks/scale.py [--quick] [--fresh]

The costs of a trial and a report are those of whole scripts, less a script with one trial and one report.
Trials reuse their processes, which leaves only the driver's cost, the part that could grow. `--fresh` forks
for each, and takes longer. `--quick` does a hundredth of the work, to see that all of it runs.
"""

import sys
import tempfile
import time
from pathlib import Path

import peers
import stored_runs
from sweeps import SCRIPT, check, whole

from trialhead import tune


def run(kind, trials, reports):
    """The script's seconds, the driver's peak megabytes, and the seconds of `status` and `why` on its run."""
    with tempfile.TemporaryDirectory() as storage:
        seconds, output = peers.timed(sys.executable, SCRIPT, "trialhead", storage, kind, trials, reports)
        commands = [(sys.executable, "-m", "trialhead", it, Path(storage, "run")) for it in ("status", "why")]
        waits = [peers.timed(*command)[0] for command in commands]
        check(storage, trials, reports, fresh=kind == "plain")
    return seconds, int(output.split()[-1]) * 1024 / 1e6, *waits


def print_long_runs(kind, share):
    print("| Run | Whole script | Each | Driver's peak | `status` | `why` |\n" + "|---" * 6 + "|")
    for sizes in ((10_000, 1), (100_000, 1), (1, 1000), (1, 100_000), (1, 1_000_000)):
        trials, reports = (max(1, int(size * share)) for size in sizes)
        # A short run is mostly start-up, which drifts, so each has its own one-trial script to subtract.
        runs = []
        for _ in range(25 if trials * reports < 10_000 and share == 1 else 1):
            start_up, figures = whole(sys.executable, "trialhead"), run(kind, trials, reports)
            runs.append((figures[0] - start_up, *figures))
        extra_s, seconds, megabytes, status_s, why_s = sorted(runs)[len(runs) // 2]
        size = f"{trials:,} trials" if trials > 1 else f"{reports:,} reports"
        each = f"{extra_s / (trials * reports) * 1000:.3g} ms"
        cells = (size, f"{seconds:.3g} s", each, f"{megabytes:.0f} MB", f"{status_s:.2g} s", f"{why_s:.2g} s")
        print("|", " | ".join(cells), "|", flush=True)
    print(
        "\nTargets: under 80 MB for 1,000,000 reports, and no more than for 100,000. Under 120 MB for "
        "100,000 trials. `status` under 1 s, and `why` under 2 s.\n"
    )


def report_steps(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_text("x")
        checkpoint = tune.Checkpoint.from_directory(folder) if config["saves"] else None
        for step in range(config["steps"]):
            metrics = {f"metric{number}": step + number for number in range(config["names"])}
            tune.report({"loss": config.get("key0", 0) - step, **metrics}, checkpoint=checkpoint)


def driver_seconds(keys=0, kept=None, names=0):
    """The processor time of a sweep and its `why()`, in this process."""
    space = {f"key{number}": tune.uniform(0, 1) for number in range(keys)}
    space |= {"saves": bool(kept), "names": names, "steps": 2 * kept if kept else 200 if names else 1}
    keep = tune.CheckpointConfig(num_to_keep=kept, checkpoint_score_attribute="loss" if kept else None)
    with tempfile.TemporaryDirectory() as storage:
        search = tune.TuneConfig(metric="loss", mode="min", num_samples=30 if keys else 1, reuse_actors=True)
        settings = tune.RunConfig("run", storage, checkpoint_config=keep, verbose=0)
        began = time.process_time()
        results = tune.Tuner(report_steps, param_space=space, tune_config=search, run_config=settings).fit()
        results.why()
        assert not results.errors
        return time.process_time() - began


def tenfold_rows(share):
    driver_seconds(keys=1)  # Imports are paid for once.
    works = {
        "keys": ("searched keys", 150),
        "kept": ("kept checkpoints", 200),
        "names": ("metric names", 200),
    }
    for argument, (work, size) in works.items():
        few = max(2, int(size * share))
        before, after = (driver_seconds(**{argument: count}) for count in (few, 10 * few))
        yield (
            f"{10 * few:,} {work}, against {few:,}",
            f"{after / before:.1f} times the cost",
            "at most 12 times",
        )


def main():
    share = 0.01 if "--quick" in sys.argv else 1
    print_long_runs("plain" if "--fresh" in sys.argv else "reused", share)
    print("| Work | Measured | Target |\n|---|---|---|")
    for rows in (tenfold_rows, stored_runs.rows):
        for row in rows(share):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
