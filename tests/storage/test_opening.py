import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from trialhead._storage import StorageError, open_storage, redact


def test_local_paths_become_absolute_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for given in ("./o ut", Path("o ut"), "~/o ut/", (tmp_path / "o ut").as_uri()):
        storage = open_storage(given)
        assert storage.path == storage.uri == storage.local_root == str(tmp_path / "o ut")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("uri", "path", "child_uri"),
    [
        ("s3://b/p/", "b/p", "s3://b/p/r"),
        ("s3://b", "b", "s3://b/r"),
        ("s3://b/a%20b@c", "b/a b@c", "s3://b/a b@c/r"),
        ("s3://b/p?endpoint_override=http://h:9", "b/p", "s3://b/p/r?endpoint_override=http://h:9"),
        (
            "s3://b/p?scheme=http&endpoint_override=h%3A9",
            "b/p",
            "s3://b/p/r?scheme=http&endpoint_override=h:9",
        ),
        ("s3://key:very/secret+text@b/p", "b/p", "s3://b/p/r"),
        ("s3://anonymous@b/p", "b/p", "s3://anonymous@b/p/r"),
        ("gs://b/p", "b/p", "gs://b/p/r"),
        ("abfs://c@me.dfs.core.windows.net/p", "c/p", "abfs://c@me.dfs.core.windows.net/p/r"),
    ],
)
def test_a_uri_gives_rays_path_and_can_be_opened_again(uri, path, child_uri):
    storage = open_storage(uri)
    assert (storage.path, storage.child("r").uri, storage.local_root) == (path, child_uri, None)
    assert open_storage(storage.child("50%?").uri).path == f"{path}/50%?"


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("ftp://me:hunter2hunter2@host/p", "storage_filesystem"),
        ("s3:///p", "no bucket"),
        ("s3://host:9000/bucket", "endpoint_override"),
        ("s3://b/p?endpoint=hunter2hunter2", "'endpoint'"),
        ("s3://b/p?scheme=ftp", "scheme=ftp"),
        (Path("s3://b/p"), "pathlib"),
    ],
)
def test_a_bad_uri_is_refused_without_showing_secrets(uri, words):
    with pytest.raises(ValueError, match=words) as raised:
        open_storage(uri)
    assert "hunter2" not in str(raised.value)


def test_something_that_is_no_filesystem_is_refused():
    with pytest.raises(TypeError, match="is a str"):
        open_storage("a", "s3")


def test_a_path_beneath_a_file_fails_the_probe_with_an_error_that_survives_pickling(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "a" / "b"):
        with pytest.raises(StorageError, match="Not a directory") as raised:
            open_storage(path).probe()
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.kind, error.uri, str(error)) == ("not-a-folder", str(path), str(raised.value))


def test_secrets_are_taken_out_of_text(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "tok3n-tok3n")
    text = "s3://id:pa/ss@b http://h:9000/a@b?X-Amz-Signature=abc&x=1 tok3n-tok3n"
    assert redact(text) == "s3://***@b http://h:9000/a@b?X-Amz-Signature=***&x=1 ***"


def test_local_storage_imports_nothing_heavy(tmp_path):
    script = """
import sys
from trialhead._checkpoints import Checkpoint
from trialhead._journal import JournalWriter
from trialhead._storage import open_storage
JournalWriter(open_storage(sys.argv[1])).close()
repr(Checkpoint.from_directory(sys.argv[1]))
print({"pyarrow", "obstore", "botocore", "numpy", "asyncio"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "set()"
