"""Credentials, endpoints, outages and forks, against real servers."""

import json
import os
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.s3 import KEY, SECRET, free_ports, point_at, refusal, scripted_server
from trialhead._storage import StorageError, open_storage
from trialhead._storage.address import parse_uri
from trialhead._storage.client import QUICK, Client


def failure_of(uri):
    with pytest.raises(StorageError) as raised:
        open_storage(uri).probe()
    assert SECRET not in str(raised.value)
    return raised.value


EMPTY_LISTING = (200, "<ListBucketResult></ListBucketResult>", {})


def test_the_probe_tells_missing_credentials(bucket, monkeypatch):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"  # Or botocore would ask for an instance role.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    error = failure_of(bucket.uri)
    assert error.kind == "credentials" and "none were found" in str(error)


def test_the_probe_tells_a_wrong_secret_and_does_not_show_it(bucket):
    error = failure_of(bucket.uri.replace("s3://", f"s3://{KEY}:wrong-secret@"))
    assert error.kind == "credentials" and "SignatureDoesNotMatch" in str(error)
    assert "wrong-secret" not in str(error)


def test_the_probe_tells_a_missing_bucket_and_does_not_create_it(bucket):
    assert failure_of("s3://no-such-bucket/runs").kind == "bucket"
    assert "no-such-bucket" not in str(bucket.client.list_buckets())


@pytest.mark.parametrize(
    ("status", "code", "kind"), [(403, "AccessDenied", "denied"), (507, "XMinioStorageFull", "full")]
)
def test_the_probe_tells_a_refused_write(monkeypatch, status, code, kind):
    with scripted_server(lambda it: EMPTY_LISTING if it.command == "GET" else refusal(status, code)) as url:
        point_at(url, monkeypatch)
        error = failure_of("s3://b/timeout-study")
    assert error.kind == kind and code in str(error)


def test_the_probe_tells_a_wrong_endpoint(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        scripted_server(lambda it: (404, "<html>", {})) as web,
    ):
        for endpoint in (
            f"http://127.0.0.1:{free_ports()}",
            f"http://127.0.0.1:{mute.getsockname()[1]}",
            web,
        ):
            point_at(endpoint, monkeypatch)
            error = failure_of("s3://b/runs")
            assert error.kind == "endpoint" and endpoint in str(error)


def test_throttling_is_retried_and_told(monkeypatch):
    answers = [refusal(503, "SlowDown"), refusal(429, "TooManyRequests"), (200, "", {})]
    with scripted_server(lambda it: EMPTY_LISTING if it.command == "GET" else answers.pop(0)) as url:
        point_at(url, monkeypatch)
        storage, told = open_storage("s3://b/runs"), []
        storage.on_retry = told.append
        storage.write("a", b"1")
    assert answers == [] and len(told) == 2 and "SlowDown" in told[0]


def test_a_bucket_in_another_region_is_found(monkeypatch):
    def answer(request):
        if "/eu-west-3/" in request.headers.get("Authorization", ""):
            return EMPTY_LISTING
        return 301, "", {"x-amz-bucket-region": "eu-west-3"}

    with scripted_server(answer) as url:
        point_at(url, monkeypatch)
        assert list(open_storage("s3://b/runs").list()) == []


@pytest.mark.parametrize("query", ["endpoint_override=http://{}", "scheme=http&endpoint_override={}"])
def test_the_endpoint_and_keys_in_a_uri_win_over_the_environment(bucket, monkeypatch, query):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_ports()}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "another-token")
    uri = f"s3://{KEY}:{SECRET}@{bucket.name}/{bucket.prefix}?" + query.format(
        f"127.0.0.1:{bucket.server.port}"
    )
    pickle.loads(pickle.dumps(open_storage(uri))).write("a", b"1")
    assert bucket.keys() == [f"{bucket.prefix}/a"]


@pytest.mark.parametrize("source", ["keys", "process"])
def test_a_profile_gives_credentials_and_the_endpoint(bucket, monkeypatch, tmp_path, source):
    (tmp_path / "keys.json").write_text(
        f'{{"Version": 1, "AccessKeyId": "{KEY}", "SecretAccessKey": "{SECRET}"}}'
    )
    keys = {
        "keys": f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}",
        "process": f"credential_process = cat {tmp_path / 'keys.json'}",
    }
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {bucket.server.endpoint}\n{keys[source]}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    open_storage(bucket.uri).write("a", b"1")
    assert bucket.keys() == [f"{bucket.prefix}/a"]
    monkeypatch.setenv("AWS_PROFILE", "lob")
    assert "(lob)" in str(failure_of(bucket.uri))


def test_listing_and_deleting_go_past_one_page(bucket):
    storage, names = open_storage(bucket.uri), {f"many/{number}" for number in range(1100)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: storage.write(name, b""), names))
    assert {entry.path for entry in storage.list("many")} == names
    storage.remove_folder("many")
    assert list(storage.list()) == []


def test_folder_markers_of_other_tools_are_not_files(moto_bucket):
    for key in ("c/", "c/sub/", "c/sub/a"):
        moto_bucket.client.put_object(Bucket=moto_bucket.name, Key=f"runs/{key}", Body=b"")
    assert [entry.path for entry in open_storage(moto_bucket.uri).child("c").list()] == ["sub/a"]


def test_a_name_that_no_object_can_have_is_refused(bucket):
    with pytest.raises(ValueError, match="Rename"):
        open_storage(bucket.uri).write("a\nb", b"")


def test_a_worker_that_starts_during_an_outage_waits_it_out(bucket, relay):
    storage = open_storage(bucket.uri)
    storage.probe()
    relay.cut()
    script = "import pickle, sys; s = pickle.load(sys.stdin.buffer); s.on_retry = print; s.write('a', b'1')"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=-1, stdout=-1) as worker:
        worker.stdin.write(pickle.dumps(storage))
        worker.stdin.close()
        assert all(b"Could not write" in worker.stdout.readline() for _ in range(6))
        relay.mend()
        assert worker.wait() == 0
    assert storage.read("a") == b"1"


def test_retries_end_after_the_stated_time(bucket, relay, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_STORAGE_RETRY_S", "0.5")
    storage = open_storage(bucket.uri)
    storage.write("a", b"1")
    relay.cut()
    with pytest.raises(StorageError, match="TRIALHEAD_STORAGE_RETRY_S") as raised:
        storage.read("a")
    assert (raised.value.kind, raised.value.operation) == ("unavailable", "read")


def test_a_create_whose_answer_was_lost_is_not_taken_for_a_rivals(bucket, relay):
    storage = open_storage(bucket.uri)
    storage.write("warm", b"")

    def mend_with_it_stored(text):
        bucket.client.put_object(Bucket=bucket.name, Key=f"{bucket.prefix}/a", Body=b"mine")
        retries.append(text)
        relay.mend()

    retries = []
    relay.cut()
    storage.on_retry = mend_with_it_stored
    storage.create("a", b"mine")
    assert retries and storage.read("a") == b"mine"


FORKS = """
import multiprocessing, os, sys
from trialhead._storage import open_storage

storage, big = open_storage(sys.argv[1]), os.urandom(9_000_000)
storage.write("parent", b"1")

def work(name, depth):
    assert storage.read("parent") == b"1"
    try:
        storage.create("parent", b"2")
    except FileExistsError:
        storage.write(name, big)
    if depth:
        fork(name + "+", depth - 1)
    assert storage.read(name) == big

def fork(name, depth):
    child = multiprocessing.get_context("fork").Process(target=work, args=(name, depth))
    child.start()
    child.join()
    assert child.exitcode == 0

fork("child", 1)
print(*sorted(entry.path for entry in storage.list()))
"""


def test_forked_children_and_their_parent_all_keep_working(bucket):
    output = subprocess.check_output([sys.executable, "-c", FORKS, bucket.uri], text=True, timeout=120)
    assert output.split() == ["child", "child+", "parent"]


def set_rules(place, *rules):
    rules = [{"Status": "Enabled", **rule} for rule in rules]
    place.client.put_bucket_lifecycle_configuration(
        Bucket=place.name, LifecycleConfiguration={"Rules": rules}
    )


def test_the_probe_warns_only_of_lifecycle_rules_that_reach_the_run(moto_bucket):
    week = {"Expiration": {"Days": 7}}
    set_rules(
        moto_bucket,
        {"ID": "tidy", "Filter": {"Prefix": "ru"}, **week},
        {"ID": "freeze", "Filter": {"Prefix": ""}, "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}]},
        {"ID": "elsewhere", "Filter": {"Prefix": "runs/ab"}, **week},
        {"ID": "off", "Filter": {"Prefix": ""}, "Status": "Disabled", **week},
        {"ID": "tagged", "Filter": {"Tag": {"Key": "k", "Value": "v"}}, **week},
        {
            "ID": "parts",
            "Filter": {"Prefix": ""},
            "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
        },
    )
    storage = open_storage(moto_bucket.uri).child("a")
    tidy, freeze = storage.probe()
    assert "'tidy'" in tidy and "after 7 days" in tidy and "'freeze'" in freeze and "GLACIER" in freeze
    assert "which fits" in storage.removal_clues("c", time.time() - 8 * 86_400)[0]
    assert "not due" in storage.removal_clues("c", time.time())[0]


@pytest.fixture
def fake_cloud_keys(monkeypatch, tmp_path):
    """With these, neither client has a reason to look for credentials anywhere else."""
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "fake")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps({**account, "disable_oauth": True}))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "dGVzdC1rZXk=")
    monkeypatch.setenv("HOME", str(tmp_path))  # Away from gcloud's login.
    monkeypatch.setenv("TRIALHEAD_STORAGE_RETRY_S", "0")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_anonymous_access_leaves_obstore_no_credentials_to_look_for(fake_cloud_keys, monkeypatch, scheme):
    """No request is made."""
    point_at(endpoint := f"http://127.0.0.1:{free_ports()}", monkeypatch)
    address, _ = parse_uri(f"{scheme}://anonymous@place/runs?endpoint_override={endpoint}")
    assert not any(Client(address)._build(QUICK).credential_provider().values())


def test_anonymous_azure_gives_no_pyarrow_filesystem_that_would_look_for_an_identity(fake_cloud_keys):
    with pytest.raises(ValueError, match="as_directory"):
        _ = open_storage("az://anonymous@place/runs").filesystem


@pytest.mark.parametrize("start", ["az://", "gs://", "az://anonymous@", "gs://anonymous@", "s3://anonymous@"])
def test_other_uris_reach_their_endpoints(fake_cloud_keys, monkeypatch, start):
    writes = []

    def answer(request):
        if request.command == "PUT":
            writes.append((request.path.replace("%2F", "/"), request.headers.get("Authorization", "")))
        return 200, "<EnumerationResults><Blobs></Blobs></EnumerationResults>", {}

    with scripted_server(answer) as url:
        point_at(url, monkeypatch)
        open_storage(f"{start}place/runs?endpoint_override={url}").write("a", b"1")
    ((path, authorization),) = writes
    assert path == "/place/runs/a"
    assert bool(authorization.removeprefix("Bearer").strip()) == (start == "az://")  # Google's fake is empty.
