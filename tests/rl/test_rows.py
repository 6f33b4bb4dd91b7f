"""Data sets in CSV, Arrow and gzip, as people save them."""

import csv
import gzip
import io
import json
import re

import pandas as pd
import pyarrow.feather
import pytest

from trialhead.rl._rows import read_rows

ROWS = [
    {"prompt": 'Café, "1";\n2 =', "answer": "007"},
    {"prompt": "NA", "answer": "1.10"},
    {"prompt": "3 =", "answer": ""},
]


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.columns for row in read_rows(tmp_path / name, "dataset")]


def as_csv(**dialect):
    writer = csv.DictWriter(text := io.StringIO(), ["answer", "prompt"], **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


SAVED = {
    "plain": as_csv(lineterminator="\n"),
    "Excel": as_csv().encode("utf-8-sig"),
    "semicolons": as_csv(delimiter=";"),
    "Unicode text": as_csv(delimiter="\t").encode("utf-16"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "a title, and empty rows": "Sums, week 3\n,\n" + as_csv() + ",\n\n",
    "a separator line": "sep=;\n" + as_csv(delimiter=";"),
    "spaces after commas": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "an empty last column": as_csv().replace("\r\n", ",\r\n"),
    "an index": pd.DataFrame(ROWS).to_csv(),
    "gzip": gzip.compress(as_csv().encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_csv_keeps_every_value_as_it_was_typed(how, tmp_path):
    assert read(tmp_path, "rows.csv.gz" if how == "gzip" else "Rows.CSV", SAVED[how]) == ROWS


def test_joined_files_and_long_values_and_messages_are_read(tmp_path):
    assert read(tmp_path, "rows.csv", as_csv() + "\ufeff" + as_csv()) == ROWS * 2
    assert read(tmp_path, "rows.csv", "prompt\n" + "x" * 200_000) == [{"prompt": "x" * 200_000}]
    messages = [{"role": "user", "content": "Hi"}]
    assert read(tmp_path, "rows.csv", pd.DataFrame({"prompt": [json.dumps(messages)]}).to_csv()) == [
        {"prompt": messages}
    ]


def test_arrow_files_and_streams_and_gzipped_lines_are_read(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "1"}, {"role": "tool", "content": "2", "name": "add"}]}]
    pyarrow.feather.write_feather(table := pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    with pyarrow.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    for data in (file.getvalue(), stream.getvalue(), gzip.compress(json.dumps(rows[0]).encode())):
        assert read(tmp_path, "rows", data) == rows
        with pytest.raises(ValueError, match=r"is a damaged (Arrow|gzip) file"):
            read(tmp_path, "rows", data[: len(data) // 2])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ('prompt,answer\n"a\nb",1\n1,2,3\n', "line 4: the row has 3 values, and the header names 2"),
        ("prompt,answer\na\n", "line 2: the row has 1 value"),
        ('prompt,answer\n"a,1\nb,2\n', "line 2: the quotes are not valid"),
        ("prompt,a,a\n1,2,3\n", "two columns are named 'a'"),
        ("Prompt;answer\n1;2\n", "Did you mean 'Prompt'?"),
        ("prompt\n\"[{'role': 'user', 'content': 'Hi'}]\"\n", "looks like messages"),
        ("prompt\ncafé\n".encode("cp1252"), "Save the file as UTF-8"),
        ("prompt,answer\n", "has no rows"),
        (b"PK\x03\x04...", "Excel workbook"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(data, problem, tmp_path):
    with pytest.raises(ValueError, match=re.escape(problem)):
        read(tmp_path, "rows.csv", data)
