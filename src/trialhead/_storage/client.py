"""Single requests to an object store, through obstore. No other module imports it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

from trialhead._model.errors import MissingExtraError
from trialhead._storage.address import Address
from trialhead._storage.aws import AwsSettings
from trialhead._storage.azure import AzureSettings
from trialhead._storage.base import Entry
from trialhead._storage.bucket_rules import BucketRules
from trialhead._storage.gcs import GoogleSettings
from trialhead._storage.redaction import redact
from trialhead._storage.retry import RequestError, kind_of_error

SMALL_BYTES = 1 << 20
MAX_ERROR_CHARS = 400
_WRONG_REGION = re.compile(r"redirect|AuthorizationHeaderMalformed|IllegalLocationConstraint", re.IGNORECASE)
# `skip_signature` is not enough: Google's writes ignore it, and ask the instance's metadata service for a
# token. A provider of our own takes the place of every such lookup.
_NO_CREDENTIALS: dict[str, dict[str, Any]] = {
    "s3": {"access_key_id": "", "secret_access_key": "", "token": None},
    "gcs": {"token": ""},
    "azure": {"sas_token": []},
}


class Pace(NamedTuple):
    timeout_s: float  # For an answer to begin, which includes sending the body.
    retries: int  # Within obstore, where they save the parts that a large file has already sent.
    deletes_singly: bool = False


FIRST_CONTACT, QUICK, SLOW, MULTIPART = Pace(3.5, 0), Pace(20, 0), Pace(300, 0), Pace(300, 6)


class Block(NamedTuple):
    data: bytes
    file_size: int
    version: str | None


class Client:
    """Raises `FileNotFoundError`, `FileExistsError` or `RequestError`. All that passes can be pickled."""

    def __init__(self, address: Address) -> None:
        try:
            import obstore.store
        except ImportError as error:
            raise MissingExtraError(f"Storage at {address.scheme}://", "obstore", "s3") from error
        self._obstore: Any = obstore
        self._address = address
        self._aws = AwsSettings(address) if address.provider == "s3" else None
        self._azure = AzureSettings(address) if address.provider == "azure" else None
        self._google = GoogleSettings(address) if address.provider == "gcs" else None
        self._delete_pace = QUICK
        self._stores: dict[Pace, Any] = {}

    def _build(self, pace: Pace) -> Any:
        address, stores = self._address, self._obstore.store
        aws, azure, google = self._aws, self._azure, self._google
        endpoint = aws.endpoint if aws else azure.endpoint if azure else address.endpoint
        is_plain = bool(endpoint and endpoint.startswith("http://"))
        client: dict[str, Any] = {
            "connect_timeout": timedelta(seconds=min(pace.timeout_s, 5)),
            "read_timeout": timedelta(seconds=pace.timeout_s),
            "timeout": timedelta(hours=1),
            **({"allow_http": True} if is_plain else {}),
        }
        backoff = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=4), "base": 2}
        retry = {"max_retries": pace.retries, "retry_timeout": timedelta(seconds=30), "backoff": backoff}
        config: dict[str, Any] = {"skip_signature": True} if address.anonymous else {}
        shared: dict[str, Any] = {"config": config, "client_options": client, "retry_config": retry}
        if address.anonymous:
            shared["credential_provider"] = lambda: {**_NO_CREDENTIALS[address.provider], "expires_at": None}
        if google:
            config.update(google.config)
            if google.refreshing:
                shared["credential_provider"] = google.credentials
            return stores.GCSStore(address.bucket, **shared)
        if azure:
            config.update(azure.config)
            if azure.key or azure.sas:
                shared["credential_provider"] = azure.credentials
            return stores.AzureStore(address.bucket, **shared)
        assert aws
        config.update({"disable_bulk_delete": True} if pace.deletes_singly else {})
        # TLS protects the body, and hashing it again for the signature would take most of an upload's CPU.
        config.update(region=aws.region or "us-east-1", unsigned_payload=not is_plain)
        if endpoint:
            config.update(endpoint=endpoint, aws_endpoint_url_s3=endpoint)
        if aws.ca_file:
            with open(aws.ca_file, "rb") as certificates:
                client["root_certificate"] = certificates.read()
        if not address.anonymous:
            aws.credentials()  # So that a failure is raised as it is, not wrapped by obstore.
            shared["credential_provider"] = aws.credentials
        return stores.S3Store(address.bucket, **shared)

    @contextmanager
    def _request(self, pace: Pace) -> Iterator[Any]:
        errors = self._obstore.exceptions
        if pace not in self._stores:
            if self._google and self._google.refreshing:
                self._google.credentials()  # So that a failure is raised as it is, not wrapped by obstore.
            try:
                self._stores[pace] = self._build(pace)
            except (errors.BaseError, OSError) as error:
                raise RequestError("credentials", _summary(error)) from None
        try:
            yield self._stores[pace]
        except errors.AlreadyExistsError:
            raise FileExistsError from None
        except (errors.BaseError, FileNotFoundError, NotImplementedError) as error:
            text = _summary(error)
            if self._aws and _WRONG_REGION.search(text) and self._aws.find_region(self._address.bucket):
                self._stores = {}
                raise RequestError("unavailable", f"the bucket is in {self._aws.region}") from None
            kind = kind_of_error(error, re.sub(r"(https?://|location |path )\S+", "", text))
            if isinstance(error, FileNotFoundError) and kind == "other":
                raise FileNotFoundError from None
            # Our own error, wrapped: credentials could not be refreshed, and the user may yet log in again.
            raise RequestError("unavailable" if "RequestError" in text else kind, text) from None

    def contact(self, key: str) -> None:
        """A listing, since only that tells a missing bucket on every server."""
        with self._request(FIRST_CONTACT) as store:
            next(iter(store.list(f"{key}/_trialhead/contact".lstrip("/"))), None)

    def get(self, key: str, start: int, end: int) -> Block:
        try:
            return self._get(key, options={"range": (start, end)})
        except RequestError as error:
            if error.kind != "other" or start:
                raise
        return self._get(key)  # No range fits an empty object.

    def _get(self, key: str, **arguments: Any) -> Block:
        with self._request(QUICK) as store:
            found = store.get(key, **arguments)
            size, version = found.meta["size"], found.meta["e_tag"]
            return Block(bytes(found.bytes()), size, version)

    def put(self, key: str, data: bytes, exclusive: bool) -> None:
        with self._request(QUICK if len(data) <= SMALL_BYTES else SLOW) as store:
            store.put(key, data, mode="create" if exclusive else "overwrite", use_multipart=False)

    def put_parts(self, key: str, part_bytes: int, at_once: int, parts: Iterable[bytes]) -> None:
        with self._request(MULTIPART) as store:
            store.put(key, iter(parts), chunk_size=part_bytes, max_concurrency=at_once)

    def put_one_part(self, key: str) -> None:
        with self._request(QUICK) as store:
            store.put(key, iter([b"1"]), use_multipart=True)

    def size(self, key: str) -> int:
        with self._request(QUICK) as store:
            return int(store.head(key)["size"])

    def entries(self, key: str, first_only: bool) -> list[Entry]:
        found: list[Entry] = []
        with self._request(QUICK) as store:
            for page in store.list(key or None, chunk_size=1 if first_only else 1000):
                found += (Entry(it["path"], it["size"], it["last_modified"].timestamp()) for it in page)
                if first_only:
                    break
        return found

    def folders(self, key: str) -> list[str]:
        with self._request(QUICK) as store:
            return list(store.list_with_delimiter(key or None)["common_prefixes"])

    def copy(self, key: str, to_key: str) -> None:
        with self._request(SLOW) as store:
            store.copy(key, to_key)

    def delete(self, keys: list[str]) -> None:
        try:
            with self._request(self._delete_pace) as store:
                store.delete(keys)
        except RequestError as error:
            if not self._aws or error.kind not in ("unsupported", "other"):
                raise
            singly = QUICK._replace(deletes_singly=True)
            with self._request(singly) as store:
                store.delete(keys)
            self._delete_pace = singly

    @cached_property
    def _rules(self) -> BucketRules | None:
        return (
            BucketRules(self._aws, self._address.bucket)
            if self._aws and not self._address.anonymous
            else None
        )

    def rule_warnings(self, key: str) -> list[str]:
        self.__dict__.pop("_rules", None)  # A new run reads them anew.
        return self._rules.warnings(key) if self._rules else []

    def removal_clues(self, key: str, stored_at: float) -> list[str]:
        return self._rules.clues(key, stored_at) if self._rules else []


def _summary(error: Exception) -> str:
    """obstore's text holds the server's whole XML answer and a dump of its own structures."""
    text, _, dump = str(error).partition("Debug source:")
    text, _, answer = text.replace("<Error>", "<?xml><Error>").partition("<?xml")
    details = (
        re.findall(r"<(?:Code|Message)>([^<]*)<", answer) or re.findall(r'message: "([^"]*)"', dump)[-1:]
    )
    if not details and "TimedOut" in dump:
        details = ["timed out"]
    text = re.sub(
        r"^.*(?=Error performing [A-Z]+ )| in [\d.]+[µnm]?s\b|(?<=\S)\?\S+", "", " ".join(text.split())
    )
    request, dash, outcome = redact(text).partition(" - ")
    return ": ".join([request + dash + outcome[:MAX_ERROR_CHARS].rstrip(": "), *map(redact, details)])
