"""Random tables read back as they were written, and damaged ones give rows or errors, never an exception."""

import csv
import io
import json
import random
import zipfile

import pytest

from faithsum_fast.corpus import json_rows
from faithsum_fast.corpus.reading import Input
from faithsum_fast.corpus.writing import as_line
from faithsum_fast.methods.rows import Unreadable, input_of
from tests.corpus.test_tables import workbook

PIECES = ["text", "id", "Article", "It fell", "7", "é", "語", "😀", ". ", ", ", *" ,;\t|\"\n\\[]{}:'\u2028"]
DAMAGE = [
    *(piece.encode() for piece in PIECES),
    *(b"\0", b"\xff", b"\r", b"\xef\xbb\xbf", b"1e999", b"NaN", rb"\ud800", b"9" * 5000, b"[" * 2000, b"<", b"&"),
]
KINDS = ("csv", "json", "jsonl", "xlsx")


def random_file(rng, kind):
    """Its rows, and its bytes."""
    names = rng.sample(["id", "text", "Title", "note"], 4)
    names = [name for name in names if name == "text" or rng.random() < 0.7]
    rows = [
        {name: "".join([*rng.choices(PIECES, k=rng.randrange(6)), "x"]) for name in names}
        for _ in range(rng.randint(1, 5))
    ]
    if kind == "xlsx":
        return rows, workbook(one=[names, *(list(row.values()) for row in rows)])
    options = {"ensure_ascii": rng.random() < 0.5}
    if kind == "json":
        return rows, json.dumps(rows, indent=rng.choice([None, 1]), **options).encode()
    if kind == "jsonl":
        return rows, "\n".join(json.dumps(row, **options) for row in rows).encode()
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=rng.choice(",;\t|") if names[1:] else ",")
    writer.writeheader()
    writer.writerows(rows)
    return rows, text.getvalue().encode()


def damaged(rng, data):
    if data.startswith(b"PK") and rng.random() < 0.8:
        with zipfile.ZipFile(io.BytesIO(data)) as before, zipfile.ZipFile(saved := io.BytesIO(), "w") as after:
            for name in before.namelist():
                after.writestr(name, damaged(rng, before.read(name)) if "sheet1" in name else before.read(name))
        return saved.getvalue()
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        data = data[:start] + rng.choice([b"", *DAMAGE]) + data[start + rng.choice([0, 0, 1, 5, 10**6]) :]
    return data


def check(folder, kind, seed):
    rng, path = random.Random(seed), folder / f"a.{kind}"
    rows, data = random_file(rng, kind)
    path.write_bytes(data)
    assert list(Input([str(path)])) == rows, data
    for _ in range(5):
        path.write_bytes(broken := damaged(rng, data))
        found = list(Input([str(path)]))
        for row in found:
            json.loads(as_line(input_of(row)).encode(errors="backslashreplace"), parse_constant=pytest.fail)
        if kind == "json" and not any(isinstance(row, Unreadable) for row in found):
            assert_read_whole(broken, found)


def assert_read_whole(data, found):
    try:
        expected = json.loads(data)
    except ValueError:
        return  # we also take a comma too many, and several values in a row
    assert len(found) == (len(expected) if isinstance(expected, list) else 1), data


@pytest.mark.parametrize("kind", KINDS)
def test_random_files(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(json_rows, "BLOCK", 5)
    for seed in range(5 if kind == "xlsx" else 60):
        check(tmp_path, kind, seed)
