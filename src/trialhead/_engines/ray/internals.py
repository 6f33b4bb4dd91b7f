"""Every private Ray API that the driver uses. Where one has changed, the answer is "unknown", and we wait."""

from __future__ import annotations

import json
import re
import time
from collections import Counter
from typing import Any

import ray

from trialhead._engines.ray.autoscaler import Activity

_TIMEOUT_S = 10
_MAX_REASON = 400
_FAILURES_KEPT_S = 1800  # As the first version of the autoscaler keeps its own.


def draining_nodes() -> dict[str, int]:
    """Each one's deadline in milliseconds since 1970, or 0 if it has none."""
    try:
        return dict(ray._private.state.state.get_draining_nodes())
    except Exception:
        return {}


def autoscaler_activity() -> Activity | None:
    """None if no autoscaler has reported."""
    for read in (_activity_v2, _activity_v1):
        try:
            if activity := read(ray._private.worker.global_worker.gcs_client):
                return activity
        except Exception:
            continue
    return None


def _activity_v2(gcs: Any) -> Activity | None:
    from ray.core.generated import autoscaler_pb2

    reply = autoscaler_pb2.GetClusterStatusReply.FromString(gcs.get_cluster_status(timeout_s=_TIMEOUT_S))
    state = reply.autoscaling_state
    if not state.ByteSize():
        return None
    launching = Counter(instance.ray_node_type_name for instance in state.pending_instances)
    for request in state.pending_instance_requests:
        launching[request.ray_node_type_name] += request.count
    failures = sorted(state.failed_instance_requests, key=lambda failure: failure.failed_ts)
    recent = (each for each in failures if each.failed_ts > time.time() - _FAILURES_KEPT_S)
    return Activity(dict(launching), {each.ray_node_type_name: _cause_in(each.reason) for each in recent})


def _cause_in(reason: str) -> str:
    """Without the request's id, which would make every retry look like news."""
    cause = _brief(re.sub(r"(?s)^.*? with request id [^:]*:", "", reason))
    return cause or "the provider's error is in monitor.log on the head"


def _activity_v1(gcs: Any) -> Activity | None:
    status = gcs.internal_kv_get(b"__autoscaling_status", None, timeout=_TIMEOUT_S)
    report = json.loads(status or "{}").get("autoscaler_report")
    if not report:
        return None
    launching = Counter(report["pending_launches"]) + Counter(node[1] for node in report["pending_nodes"])
    failed = {kind: f"the node at {ip} did not come up" for ip, kind in report["failed_nodes"]}
    for kind, record in report["node_availability_summary"]["node_availabilities"].items():
        if why := record["unavailable_node_information"]:
            failed[kind] = _brief(f"{why['category']}: {why['description']}")
    return Activity(dict(launching), failed)


def _brief(reason: str) -> str:
    return " ".join(reason.split())[:_MAX_REASON].rstrip(".")
