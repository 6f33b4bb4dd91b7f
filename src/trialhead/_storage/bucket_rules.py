"""What an S3 bucket does to objects by itself, and the traces that a delete leaves in it."""

from __future__ import annotations

import time
from typing import Any

from trialhead._model.units import count_of, format_bytes
from trialhead._storage.aws import AwsSettings, botocore_session

DAY_S = 86_400
ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")  # Objects there must be thawed before they can be read.


class BucketRules:
    """Reading these needs permissions that many users lack, so a refusal only means less to tell."""

    def __init__(self, settings: AwsSettings, bucket: str) -> None:
        session = botocore_session()
        from botocore.config import Config

        keys = settings.credentials()
        self._bucket = bucket
        self._client = session.create_client(
            "s3",
            region_name=settings.region or "us-east-1",
            endpoint_url=settings.endpoint,
            verify=settings.ca_file,
            aws_access_key_id=keys["access_key_id"],
            aws_secret_access_key=keys["secret_access_key"],
            aws_session_token=keys["token"],
            config=Config(connect_timeout=2, read_timeout=3, retries={"total_max_attempts": 1}),
        )
        answer = self._ask("get_bucket_lifecycle_configuration")
        self._rules = [rule for rule in answer.get("Rules", []) if rule.get("Status") == "Enabled"]

    def _ask(self, operation: str, **arguments: Any) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return dict(getattr(self._client, operation)(Bucket=self._bucket, **arguments))
        except (BotoCoreError, ClientError):
            return {}

    def _fitting(self, key: str) -> list[tuple[dict[str, Any], str]]:
        """Rules that reach objects below the key, each with the start of a sentence about it."""
        found, folder = [], f"{key}/" if key else ""
        for rule in self._rules:
            where = rule.get("Filter") or {}
            where = where.get("And") or where
            prefix = where.get("Prefix") or rule.get("Prefix") or ""
            if where.get("Tag") or where.get("Tags"):
                continue  # We tag nothing.
            if folder.startswith(prefix) or prefix.startswith(folder):
                sizes = "".join(
                    f" {word} than {format_bytes(where[name])}"
                    for name, word in (("ObjectSizeGreaterThan", "larger"), ("ObjectSizeLessThan", "smaller"))
                    if where.get(name)
                )
                subject = f"The lifecycle rule {rule.get('ID', '')!r} of the bucket {self._bucket}"
                found.append((rule, f"{subject} {{}} objects{sizes} under {prefix or '/'!r}"))
        return found

    def warnings(self, key: str) -> list[str]:
        found = []
        for rule, sentence in self._fitting(key):
            if when := _when(rule.get("Expiration", {})):
                found.append(
                    f"{sentence.replace(' {} ', ' deletes ')} {when}, and this run's checkpoints and journal "
                    "will be among them. Store the run under another prefix, or change the rule."
                )
            found += [
                f"{sentence.replace(' {} ', ' moves ')} to {move['StorageClass']} {_when(move)}. "
                "From then on, this run can't be read until it is thawed."
                for move in rule.get("Transitions", [])
                if move.get("StorageClass") in ARCHIVES
            ]
        return found

    def clues(self, key: str, stored_at: float) -> list[str]:
        found = []
        versions = self._ask("list_object_versions", Prefix=f"{key}/")
        if markers := [marker for marker in versions.get("DeleteMarkers", []) if marker.get("IsLatest")]:
            first = min(markers, key=lambda marker: marker["LastModified"])
            kept = {version["Key"] for version in versions.get("Versions", [])}
            can_undo = all(marker["Key"] in kept for marker in markers)
            found.append(
                f"The bucket has a delete marker on {count_of(len(markers), 'file')} of it, the first from "
                f"{first['LastModified']:%Y-%m-%d %H:%M:%S} UTC (version {first['VersionId']} "
                f"of {first['Key']})."
                + (" The data is still there, and deleting the markers brings it back." if can_undo else "")
            )
        for rule, sentence in self._fitting(key):
            expiration = rule.get("Expiration", {})
            if when := _when(expiration):
                date = expiration.get("Date")
                due = date.timestamp() if date else stored_at + expiration["Days"] * DAY_S
                verdict = "which fits" if due <= time.time() else "though by our clock it was not due yet"
                found.append(f"{sentence.replace(' {} ', ' deletes ')} {when}, {verdict}.")
        return found


def _when(action: dict[str, Any]) -> str | None:
    if action.get("Date"):
        return f"from {action['Date']:%Y-%m-%d} on"
    return f"after {count_of(action['Days'], 'day')}" if "Days" in action else None
