"""Judges each node's survey."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping

from trialhead._doctor.check import Check, Status, format_time
from trialhead._doctor.probes import Probe, Prober
from trialhead._doctor.survey import Survey, digests, survey
from trialhead._model.resources import Node, Resources, describe
from trialhead._model.units import count_of, format_bytes

Verdict = tuple[Status, str]

ENOUGH_SHARED_MEMORY = 500_000_000
FEWEST_OPEN_FILES, OPEN_FILES_PER_CPU = 1024, 64
ALWAYS_SHOWN = ("trialhead", "ray", "torch", "numpy")
_ADDED_TO = ("PYTHONPATH", "RAY_ADDRESS", "RAY_NAMESPACE")  # By the engine, on their way to a worker.


def check_nodes(prober: Prober, env: Mapping[str, str]) -> dict[str, list[Check]]:
    """By node id. A node that can't start a worker gets no check after that one."""
    first = prober.run(prober.engine.nodes(), "looking at its machine", survey, list(env))
    started = [probe.node for probe in first if not probe.failure]
    second = {probe.node.id: probe for probe in prober.run(started, "starting", _nothing)}
    driver = survey(None, ())
    wanted = digests({**os.environ, **env}, env)
    return {
        probe.node.id: [
            Check(kind, *verdict, probe.node.host)
            for kind, verdict in _verdicts(probe, second.get(probe.node.id), driver, wanted, env)
        ]
        for probe in first
    }


def _nothing(link: object, argument: None) -> None:
    """Its worker shows how long a start takes once the node is warm."""


def _verdicts(
    first: Probe,
    second: Probe | None,
    driver: Survey,
    wanted: Mapping[str, bytes],
    from_file: Collection[str],
) -> Iterator[tuple[str, Verdict]]:
    node, seen = first.node, first.value
    free = f"; {format_bytes(seen.free_memory)} of memory free now" if seen else ""
    yield "resources", ("ok", describe(without_addresses(node.resources)) + free)
    if second is None or second.failure:
        fix = "Check that the node runs the driver's Python with trialhead installed, and that node's log."
        why = first.failure if second is None else second.failure
        yield (
            "worker start",
            ("failed", f"No worker runs on {node.host}. {why}" + f"\n{fix}" * node.is_remote),
        )
        return
    cold, warm = (format_time(probe.start_s or 0) for probe in (first, second))
    yield "worker start", ("ok", f"{cold} for the first, {warm} for the next")
    yield "versions", judge_versions(seen, driver)
    yield "environment", judge_environment(seen.variables, wanted, from_file)
    yield "/dev/shm", judge_shared_memory(seen.shared_memory)
    yield "open files", judge_open_files(seen.open_files, node)
    largest = (f"{it.name} (pid {it.pid}) {format_bytes(it.size)}" for it in seen.largest)
    yield "largest processes", ("ok", ", ".join(largest))


def without_addresses(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if not name.startswith("node:")}


def judge_versions(node: Survey, driver: Survey) -> Verdict:
    ours, theirs = ({"Python": it.python, **it.packages} for it in (node, driver))
    shown = ", ".join(f"{name} {ours[name]}" for name in ALWAYS_SHOWN if name in ours)
    text = f"Python {node.python} at {node.executable}; {shown}"
    differences = [
        f"{name} is {ours.get(name, 'missing')} here and {version} on the driver"
        for name, version in theirs.items()
        if ours.get(name) != version
    ]
    if not differences:
        return "ok", text
    return "warning", f"{text}\n{'; '.join(differences)}. Pickles may not load: install the same on both."


def judge_environment(
    node: Mapping[str, bytes], wanted: Mapping[str, bytes], from_file: Collection[str]
) -> Verdict:
    changed = {name for name in wanted.keys() & node.keys() if node[name] != wanted[name]} - set(_ADDED_TO)
    lacking = wanted.keys() - node.keys()
    if lost := sorted((changed | lacking).intersection(from_file)):
        return "failed", (
            f"{', '.join(lost)} from the env file did not reach the worker unchanged. "
            "Look for a start command or runtime_env that sets them."
        )
    kinds = {
        "Set only on the driver": lacking,
        "Set only here": node.keys() - wanted.keys(),
        "Different": changed,
    }
    if differences := [f"{title}: {', '.join(sorted(names))}." for title, names in kinds.items() if names]:
        return "warning", " ".join([*differences, "An env file gives every worker the same values."])
    arrived = f", with {count_of(len(from_file), 'variable')} from the env file" if from_file else ""
    return "ok", f"as on the driver{arrived}"


def judge_shared_memory(sizes: tuple[int, int] | None) -> Verdict:
    if sizes is None:
        return "ok", "this system has none"
    text = f"{format_bytes(sizes[1])} free of {format_bytes(sizes[0])}"
    if sizes[1] >= ENOUGH_SHARED_MEMORY:
        return "ok", text
    return "warning", (
        f"Only {text}. Data loaders and NCCL die with a bus error when it fills up. Use `docker run "
        "--shm-size`, or in Kubernetes mount an emptyDir with `medium: Memory` there."
    )


def judge_open_files(limit: int, node: Node) -> Verdict:
    if limit < 0:
        return "ok", "no limit"
    if limit >= max(FEWEST_OPEN_FILES, OPEN_FILES_PER_CPU * node.resources.get("CPU", 0)):
        return "ok", f"up to {limit:,}"
    return "warning", (
        f"Only {limit:,}, which workers and data loaders may use up. Run `ulimit -n 65536` before you start "
        "the script, or Ray on this node."
    )
