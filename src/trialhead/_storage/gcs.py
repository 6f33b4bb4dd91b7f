"""Finds Google's default credentials, and gets tokens for the kinds that obstore can't read."""

from __future__ import annotations

import importlib
import json
import os
import threading
from datetime import timezone
from functools import partial
from typing import Any

from trialhead._model.errors import MissingExtraError
from trialhead._os.variables import first_from_env
from trialhead._storage.address import Address
from trialhead._storage.redaction import keep_secret
from trialhead._storage.retry import RequestError, kind_of_error

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
TOKEN_TIMEOUT_S = 20
_READ_BY_OBSTORE = ("service_account", "authorized_user")
_PREFERRED_BY_OBSTORE = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)


class GoogleSettings:
    """Makes no request until `credentials` is called."""

    def __init__(self, address: Address) -> None:
        self.config: dict[str, Any] = {"base_url": address.endpoint} if address.endpoint else {}
        self.refreshing: Any = None
        self._lock = threading.Lock()
        if address.anonymous or first_from_env(*_PREFERRED_BY_OBSTORE):
            return
        gcloud = first_from_env("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
        given = first_from_env("GOOGLE_APPLICATION_CREDENTIALS")
        path = os.path.join(address.opened_in, given or f"{gcloud}/application_default_credentials.json")
        if not given and not os.path.isfile(path):
            return
        try:
            with open(path, "rb") as file:
                info = json.load(file, object_hook=_with_secrets_kept)
            if info["type"] in _READ_BY_OBSTORE:
                self.config["application_credentials"] = path
            else:
                self.refreshing = _credentials_from(info)
        except ImportError as error:
            raise MissingExtraError(f"Reading the credentials in {path}", "google-auth", "s3") from error
        except Exception as error:
            raise RequestError(
                "credentials", f"{path} can't be used: {type(error).__name__}: {error}"
            ) from None

    def credentials(self) -> dict[str, Any]:
        """In the form of an obstore credential provider."""
        from google.auth.transport.requests import Request

        with self._lock:
            try:
                if not self.refreshing.valid:
                    self.refreshing.refresh(partial(Request(), timeout=TOKEN_TIMEOUT_S))
            except Exception as error:
                text = f"Google gave no token: {error}"
                passing = kind_of_error(error, text) == "unavailable"
                raise RequestError("unavailable" if passing else "credentials", text) from None
            token, expiry = self.refreshing.token, self.refreshing.expiry
        keep_secret(token)
        return {"token": token, "expires_at": expiry and expiry.replace(tzinfo=timezone.utc)}


def _with_secrets_kept(fields: dict[str, Any]) -> dict[str, Any]:
    keep_secret(*map(fields.get, ("private_key", "client_secret", "refresh_token", "Authorization")))
    return fields


def _credentials_from(info: dict[str, Any]) -> Any:
    """google-auth's loader for any file is deprecated, and it makes requests to find a project."""

    def made_by(module: str) -> Any:
        return importlib.import_module(f"google.{module}").Credentials

    kind = info["type"]
    if kind == "impersonated_service_account":
        url = info["service_account_impersonation_url"]
        account = url.rpartition("/")[2].partition(":")[0]
        source = _credentials_from(info["source_credentials"])
        return made_by("auth.impersonated_credentials")(
            source, account, SCOPES, info.get("delegates"), iam_endpoint_override=url
        )
    if kind == "external_account":
        source = info["credential_source"]
        is_aws = source.get("environment_id", "").startswith("aws")
        module = "aws" if is_aws else "pluggable" if "executable" in source else "identity_pool"
        return made_by(f"auth.{module}").from_info(info, scopes=SCOPES)
    if kind == "external_account_authorized_user":
        return made_by(f"auth.{kind}").from_info(info)
    if kind == "service_account":
        return made_by(f"oauth2.{kind}").from_service_account_info(info, scopes=SCOPES)
    if kind == "authorized_user":
        return made_by("oauth2.credentials").from_authorized_user_info(info)
    raise ValueError(f"credentials of the type {kind!r} are not supported")
