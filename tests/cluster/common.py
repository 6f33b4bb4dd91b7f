"""Short ways to use the sandbox's cluster from its driver."""

import contextlib
import os
import socket
from unittest import mock

import trialhead
from tests.support.polling import wait_until
from tests.support.ray_cluster import ADDRESS, PATIENCE_S
from trialhead import train
from trialhead._history import open_run
from trialhead._model.errors import NotARunError
from trialhead._present.why import why
from trialhead._setup import init

FAR_ONLY, HEAD_ONLY = {"far": 1}, {"head": 1}
HEAD = ("--num-cpus=2", '--resources={"head": 10}')
FAR = ("--num-cpus=2", "--num-gpus=2", '--resources={"far": 10, "accelerator_type:T4": 1}', "--labels=zone=b")


def join(**options):
    """Unlike `shutdown` and `init`, this keeps the connection and the warm nodes where it can."""
    init._settings = None
    trialhead.init(ADDRESS, **options)


def where(config=None):
    return {"host": socket.gethostname()}


def hosts_of_ranks():
    """Each rank's host, in every rank."""
    from trialhead._worker import session

    return session.current().all_gather("hosts", socket.gethostname())


def report_hosts():
    train.report({"hosts": hosts_of_ranks()})


def spread(workers=2, **options):
    return train.ScalingConfig(num_workers=workers, placement_strategy="STRICT_SPREAD", **options)


def problems(run):
    """The errors and warnings of `trialhead why`, by code."""
    return {found.code: found for found in reversed(why(open_run(run))) if found.severity != "info"}


def text_of(finding):
    return "\n".join([finding.summary, *finding.evidence, finding.fix])


@contextlib.contextmanager
def held_by_another_job(bundle):
    import ray

    group = ray.util.placement_group([bundle])
    try:
        assert group.wait(PATIENCE_S)
        yield
    finally:
        ray.util.remove_placement_group(group)


def wait_until_nothing_is_reserved():
    import ray

    wait_until(
        lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()),
        "every placement group to be removed",
    )


def waits_of(run):
    """What `trialhead why` says that a live run waits for."""
    try:
        findings = why(open_run(run))
    except NotARunError:
        return ""
    return "\n".join(text_of(found) for found in findings if found.code == "waiting-for-resources")


def variables(values):
    """Sets them in the driver for a `with` block."""
    return mock.patch.dict(os.environ, values)
