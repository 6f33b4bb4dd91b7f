"""Finds the account, endpoint and key in a connection string or the az CLI's variables.

obstore reads its own variables, and those for service principals and managed identities.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from trialhead._os.variables import first_from_env
from trialhead._storage.address import Address
from trialhead._storage.retry import RequestError

PUBLIC_SUFFIX = "core.windows.net"
EMULATOR_ACCOUNT = "devstoreaccount1"
_KEY_VARIABLES = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY")


class AzureSettings:
    """An account that the URI or AZURE_STORAGE_ACCOUNT_NAME names is never given another account's key."""

    def __init__(self, address: Address) -> None:
        in_uri, _, domain = address.account_host.partition(".")
        named = in_uri or first_from_env("AZURE_STORAGE_ACCOUNT_NAME")
        own_key = first_from_env(*_KEY_VARIABLES)
        self._uses_login = (first_from_env("AZURE_STORAGE_AUTH_MODE") or "").lower() == "login"
        is_settled = named and (own_key or first_from_env("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_TOKEN"))
        sources = [] if is_settled else [_connection_string(), _cli_variables()]
        found = next((it for it in sources if it and (not named or _may_be_for(it, named))), {})
        self.account = named or _account(found)
        if not self.account and (found.get("sharedaccesssignature") and found.get("blobendpoint")):
            self.account = "unnamed"  # Behind a custom domain. Only a key's signature needs the name.
        self._is_emulated = found.get("usedevelopmentstorage", "").lower() == "true"
        if not self.account and not first_from_env("AZURE_STORAGE_USE_EMULATOR", "AZURE_ACCOUNT_NAME"):
            raise RequestError("credentials", "neither the URI nor a variable names the storage account")

        self.key = self.sas = None
        if not (address.anonymous or self._uses_login):
            self.sas = None if found.get("accountkey") else found.get("sharedaccesssignature")
            self.key = None if self.sas else found.get("accountkey") or own_key
        suffix = found.get("endpointsuffix") or domain.partition(".")[2]
        protocol = found.get("defaultendpointsprotocol", "https").lower()
        self.endpoint = (
            address.endpoint
            or found.get("blobendpoint", "").rstrip("/")
            or first_from_env("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
        )
        is_public = suffix in ("", PUBLIC_SUFFIX) or not (
            found.get("endpointsuffix") or suffix[:5] == "core."
        )
        if not self.endpoint and (protocol != "https" or not is_public):
            self.endpoint = f"{protocol}://{self.account}.blob.{suffix or PUBLIC_SUFFIX}"

    @property
    def config(self) -> dict[str, Any]:
        config = {
            "account_name": self.account,
            "endpoint": self.endpoint,
            "use_emulator": self._is_emulated and not self.endpoint,
            "use_azure_cli": self._uses_login,
        }
        return {name: value for name, value in config.items() if value}

    def credentials(self) -> dict[str, Any]:
        """In the form of an obstore credential provider."""
        secret = {"access_key": self.key} if self.key else {"sas_token": (self.sas or "").lstrip("?")}
        return {**secret, "expires_at": None}


def _connection_string() -> dict[str, str]:
    """Its fields, by their names in lower case."""
    text = first_from_env("AZURE_STORAGE_CONNECTION_STRING") or ""
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if text and not (all(it[1] for it in pairs) and (_account(fields) or fields.get("blobendpoint"))):
        raise RequestError(
            "credentials",
            "AZURE_STORAGE_CONNECTION_STRING is not Name=value pairs with an AccountName or a BlobEndpoint; "
            "in a shell, it needs quotes",
        )
    return fields


def _cli_variables() -> dict[str, str]:
    """As the fields of a connection string."""
    fields = {
        "accountname": first_from_env("AZURE_STORAGE_ACCOUNT"),
        "accountkey": first_from_env("AZURE_STORAGE_KEY"),
        "sharedaccesssignature": first_from_env("AZURE_STORAGE_SAS_TOKEN"),
        "blobendpoint": first_from_env("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_URL"),
    }
    return {name: value for name, value in fields.items() if value}


def _may_be_for(fields: dict[str, str], account: str) -> bool:
    return _account(fields) == account or not fields.keys() & {
        "accountname",
        "blobendpoint",
        "usedevelopmentstorage",
    }


def _account(fields: dict[str, str]) -> str | None:
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return EMULATOR_ACCOUNT
    url = urlsplit(fields.get("blobendpoint", ""))
    in_host, is_azure, _ = url.netloc.partition(".blob.")
    in_url = in_host.partition(".")[0] if is_azure else url.path.strip("/").partition("/")[0]
    return fields.get("accountname") or in_url or None
