"""The URIs of object stores."""

from __future__ import annotations

import os
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from trialhead._storage.base import join
from trialhead._storage.errors import PROVIDERS
from trialhead._storage.redaction import keep_secret, redact

OPTIONS = {
    "s3": ("endpoint_override", "scheme", "region", "tls_ca_file_path"),
    "gcs": ("endpoint_override", "scheme"),
    "azure": ("endpoint_override", "scheme"),
}


class Address(NamedTuple):
    """A bucket and how to reach it."""

    scheme: str
    bucket: str
    options: tuple[tuple[str, str], ...] = ()
    account_host: str = ""  # Azure's container@account.dfs.core.windows.net.
    anonymous: bool = False
    keys: tuple[str, str] | None = None  # From the URI itself.
    opened_in: str = ""  # The folder to which a credentials file's path is relative. Workers have another.

    @property
    def provider(self) -> str:
        return PROVIDERS[self.scheme]

    def option(self, name: str) -> str | None:
        return dict(self.options).get(name)

    @property
    def endpoint(self) -> str | None:
        host = self.option("endpoint_override")
        if not host or "://" in host:
            return host and host.rstrip("/")
        return f"{self.option('scheme') or 'https'}://{host.rstrip('/')}"

    def uri(self, key: str) -> str:
        """Without the keys."""
        host = f"{self.bucket}@{self.account_host}" if self.account_host else self.bucket
        query = "?" + urlencode(self.options, safe=":/") if self.options else ""
        key = key.replace("%", "%25").replace("?", "%3F")
        return f"{self.scheme}://{'anonymous@' * self.anonymous}{host}/{key}".rstrip("/") + query

    def __repr__(self) -> str:
        return self.uri("")


def parse_uri(uri: str) -> tuple[Address, str]:
    """The address, and the key prefix within its bucket."""
    scheme, _, rest = uri.partition("://")
    scheme = scheme.lower()
    if scheme not in PROVIDERS:
        raise ValueError(
            f"{redact(uri)} has an unknown scheme. Use a local path, s3://, gs:// or az://, "
            "or pass a pyarrow or fsspec filesystem as storage_filesystem."
        )
    provider = PROVIDERS[scheme]
    rest, _, query = rest.partition("?")
    user = ""
    authority = rest.partition("/")[0]
    if "@" in authority or (":" in authority and "@" in rest):  # A secret key may hold a slash.
        user, _, rest = rest.partition("@")
    bucket, _, key = rest.partition("/")
    name, colon, secret = user.partition(":")
    keep_secret(secret, unquote(secret))
    options = tuple(parse_qsl(query, keep_blank_values=True))
    for option, value in options:
        if option not in OPTIONS[provider] or (option == "scheme" and value not in ("http", "https")):
            shown = f"scheme={value}" if option == "scheme" else option
            raise ValueError(
                f"The URI of the bucket {bucket!r} has {shown!r}, which is not supported. It may have "
                f"{', '.join(OPTIONS[provider])}, with a scheme of http or https. For other settings, pass a "
                "filesystem as storage_filesystem."
            )
    if not bucket or ":" in bucket:
        raise ValueError(
            f"{redact(uri)} names no bucket. Write {scheme}://bucket/prefix, and give a server of your own "
            "as ?endpoint_override=http://host:port."
        )
    address = Address(scheme, bucket, options)
    if provider == "gcs" and not os.path.isabs(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or "/"):
        address = address._replace(opened_in=os.getcwd())
    if provider == "s3" and colon:
        address = address._replace(keys=(unquote(name), unquote(secret)))
    elif user == "anonymous":
        address = address._replace(anonymous=True)
    elif provider == "azure" and user and not colon:
        address = address._replace(bucket=user, account_host=bucket)
    elif user:
        raise ValueError(f"The URI of {bucket!r} has a user name. Give credentials through the environment.")
    return address, join(unquote(key))
