"""Whether a failure is retried follows from its type or status, whatever words its message has."""

import errno

import pytest
from botocore import exceptions as botocore
from google.auth import exceptions as google
from obstore import exceptions as obstore

from trialhead._storage.retry import kind_of_error


def answer(status, code):
    return botocore.ClientError(
        {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "Put"
    )


def caused_by(cause):
    error = OSError("it failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ConnectionResetError(), "unavailable"),
        (OSError(errno.ETIMEDOUT, "Zeit abgelaufen"), "unavailable"),
        (botocore.ReadTimeoutError(endpoint_url="forbidden"), "unavailable"),
        (google.TransportError("no route"), "unavailable"),
        (google.RefreshError("later", retryable=True), "unavailable"),
        (caused_by(answer(502, "Odd")), "unavailable"),
        (answer(403, "Please try again"), "denied"),
        (answer(403, "SignatureDoesNotMatch"), "credentials"),
        (answer(400, "RequestTimeout"), "unavailable"),
        (obstore.PermissionDeniedError("not on this connection"), "denied"),
        (obstore.UnauthenticatedError("session timed out"), "credentials"),
        (AttributeError("no attribute 'connection'"), "other"),
        (OSError("AWS Error SLOW_DOWN during PutObject operation"), "unavailable"),
    ],
    ids=repr,
)
def test_the_kind_of_an_error(error, kind):
    assert kind_of_error(error, str(error)) == kind
