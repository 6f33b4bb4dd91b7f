"""Finds the credentials, region and endpoint that the user's other AWS tools would use."""

from __future__ import annotations

import os
from datetime import datetime, timedelta, timezone
from typing import Any

from trialhead._model.errors import MissingExtraError
from trialhead._os.variables import first_from_env
from trialhead._storage.address import Address
from trialhead._storage.redaction import keep_secret
from trialhead._storage.retry import RequestError, kind_of_error

# obstore asks again five minutes before this runs out; botocore never hands out less than ten.
CREDENTIAL_LIFE = timedelta(minutes=6)


def botocore_session() -> Any:
    try:
        import botocore.session
    except ImportError as error:
        raise MissingExtraError("Finding AWS credentials", "botocore", "s3") from error
    return botocore.session.get_session()


class AwsSettings:
    """botocore is slow to import, so it is asked only for what the URI and the variables leave open."""

    def __init__(self, address: Address) -> None:
        self.endpoint = address.endpoint or first_from_env(
            "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
        )
        self.region = address.option("region") or first_from_env("AWS_REGION", "AWS_DEFAULT_REGION")
        self.ca_file = address.option("tls_ca_file_path") or first_from_env("AWS_CA_BUNDLE")
        key, secret = address.keys or (
            first_from_env("AWS_ACCESS_KEY_ID"),
            first_from_env("AWS_SECRET_ACCESS_KEY"),
        )
        self._fixed = (key, secret, None if address.keys else first_from_env("AWS_SESSION_TOKEN"))
        self._refreshing: Any = None
        lacks_keys = not (key and secret) and not address.anonymous
        has_config = os.path.isfile(os.path.expanduser(first_from_env("AWS_CONFIG_FILE") or "~/.aws/config"))
        if lacks_keys or (has_config and not (self.endpoint and self.region)):
            self._ask_botocore(lacks_keys)
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise RequestError("endpoint", f"{self.endpoint!r} does not begin with http:// or https://")

    def _ask_botocore(self, lacks_keys: bool) -> None:
        session = botocore_session()
        try:
            profile = session.get_scoped_config()
            service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
            self._refreshing = session.get_credentials() if lacks_keys else None
        except Exception as error:
            raise RequestError("credentials", str(error)) from None
        self.endpoint = self.endpoint or service.get("endpoint_url") or profile.get("endpoint_url")
        self.region = self.region or profile.get("region")
        self.ca_file = self.ca_file or profile.get("ca_bundle")
        if lacks_keys and self._refreshing is None:
            raise RequestError(
                "credentials", "none were found in variables, profiles, SSO or an instance role"
            )

    def credentials(self) -> dict[str, Any]:
        """In the form of an obstore credential provider."""
        (key, secret, token), expiry = self._fixed, None
        if self._refreshing is not None:
            try:
                frozen = self._refreshing.get_frozen_credentials()
            except Exception as error:
                passing = kind_of_error(error, str(error)) == "unavailable"
                raise RequestError("unavailable" if passing else "credentials", str(error)) from None
            key, secret, token = frozen.access_key, frozen.secret_key, frozen.token
            expiry = datetime.now(timezone.utc) + CREDENTIAL_LIFE
        keep_secret(secret, token)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    def find_region(self, bucket: str) -> bool:
        """S3 names a bucket's region to anyone who asks. True if it is another than we assumed."""
        import urllib.error
        import urllib.request

        base = self.endpoint or f"https://s3.{self.region or 'us-east-1'}.amazonaws.com"
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{base}/{bucket}", method="HEAD"), None, 3
            ) as it:
                region = it.headers.get("x-amz-bucket-region")
        except urllib.error.HTTPError as refusal:
            region = refusal.headers.get("x-amz-bucket-region")
        except OSError:
            return False
        if not region or region == (self.region or "us-east-1"):
            return False
        self.region = region
        return True
