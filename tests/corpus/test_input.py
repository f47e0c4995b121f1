"""Every kind of input gives the clean rows, or says why not."""

import csv
import datetime
import io
import json

import pytest
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main
from faithsum_fast.corpus import json_rows
from faithsum_fast.corpus.reading import Input
from faithsum_fast.corpus.tables import DataSet
from faithsum_fast.formats import limits
from faithsum_fast.methods.rows import Unreadable

ROWS = [
    {"id": "a", "document": 'It fell; "all" fled,\nat café time.\tThen | rain.', "reference": "It fell."},
    {"id": "b", "document": "Many died.", "reference": ""},
]


def table(delimiter=",", rows=ROWS, **more):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n", **more)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = Input([str(tmp_path / name)], **options)
        return [row.error if isinstance(row, Unreadable) else row for row in rows]

    return read


CLEAN = {
    "a.csv": table(),
    "semicolons.CSV": table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "Text\nsep=;\n;;\n" + table(";") + ";;\n\n",
    "short.csv": table().removesuffix(",\n"),
    "repeated.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "a.tsv": table("\t"),
    "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(read, name):
    text = CLEAN[name]
    assert read(name, text) == read(name, text.replace("\n", "\r\n").encode("utf-8-sig")) == ROWS
    for encoding in ("cp1252", "utf-16"):
        assert read(name, text.encode(encoding), encoding=encoding) == ROWS
        found = read(name, text.encode(encoding))
        assert found == ROWS or ("--encoding" in found[0] and found[1:] in ([], ROWS[1:]))


@pytest.mark.parametrize(
    ("old", "new"),
    [("\n", "  \n"), ("\n", "\r"), (" ", "\xa0"), ("é", "e\u0301"), ("left.\n", "left."), ("left.", "left.\n \n")],
)
def test_the_model_reads_a_text_file_the_same_however_it_was_saved(read, llama, tokenizer, old, new):
    clean = "A title\n\nThe café shut. All\tleft.\n"
    (row,) = read("a.txt", clean.replace(old, new))
    result = Summarizer(llama, tokenizer).summarize(row, "plain", max_new_tokens=1, style="brief", show_prompts=True)
    assert f":\n{clean.strip()}<|im_end|>" in result.prompts["positive"]
    assert [result.sentence(index) for index in (0, 2)] == ["A title".replace(old, new), "All\tleft."]


def test_one_column_and_cells_of_megabytes(read):
    assert read("a.csv", 'Text\nOne, two; three.\n"Four,\nfive."\n') == [
        {"Text": "One, two; three."},
        {"Text": "Four,\nfive."},
    ]
    rows = [{"id": "a", "document": "It fell, again. " * 300_000}]
    assert read("a.csv", table(rows=rows)) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,body\n1,Text.\n", ["no header names `document`"]),
        ("a.csv", "text,text\nA.,B.\n", ["two columns are named `text`"]),
        ("a.csv", "id,text\n1,One, two.\n2,Fine.\n", ["line 2: the header has 2 cells and this row 3", None]),
        ("a.tsv", 'text\tid\n"Hi," he said.\t1\nthe rest\nFine.\t2\n', ["starts with a quote", "this row 1", None]),
        ("a.json", '[{"text": "A."}, 7, {"text": ', [None, "item 2: not a JSON object", "not valid JSON"]),
        ("a.jsonl", json.dumps(ROWS, indent=1), ["add --input-format json"]),
        ("a.csv", "text\nA.\0\nB.\n", ["line 2: it holds a zero byte", None]),
        ("a.parquet", "PAR1", ["cannot read"]),
        ("a.docx", b"PK\x03\x04\x00\x00", ["not the word file"]),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, name, content, expected):
    for found, message in zip(read(name, content), expected, strict=True):
        assert isinstance(found, dict) if message is None else message in found


def test_what_is_past_the_limit_is_not_read(read, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CHARACTERS", 30)
    monkeypatch.setattr(json_rows, "LONGEST_ROW", 30)
    assert "which is the limit" in read("a.txt", "a" * 31)[0]
    first, second = read("a.jsonl", json.dumps({"text": "a" * 99}) + '\n{"text": "b"}')
    assert "line 1: the row has over" in first and second == {"text": "b"}


def test_a_folder(tmp_path, caplog):
    for name in ("b.md", "a/z.txt", "a/.hidden.txt", "c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "d.csv").write_text(table(), "utf-8")
    source = Input([str(tmp_path)])
    assert [row["document"] for row in source] == ["a/z.txt", "b.md", *(row["document"] for row in ROWS)]
    assert source.count() == 4 and "c.png" in caplog.text


def test_parquet_and_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    data = datasets.Dataset.from_list([row | {"day": datetime.date(2020, 1, 2), "x": float("nan")} for row in ROWS])
    expected = [row | {"day": "2020-01-02", "x": None} for row in ROWS]
    for split in ("train", "test"):
        data.to_parquet(tmp_path / "hub" / f"{split}.parquet")
    data.save_to_disk(tmp_path / "saved")
    assert list(Input([str(tmp_path / "hub/test.parquet")])) == list(Input([str(tmp_path / "saved")])) == expected
    assert list(Input([], dataset=DataSet(str(tmp_path / "hub"), split="test"))) == expected
    with pytest.raises(FaithsumError, match="it has train, test"):
        list(Input([], dataset=DataSet(str(tmp_path / "hub"))))


def test_columns_are_found_or_named(llama, tokenizer):
    summarizer, text = Summarizer(llama, tokenizer), "It fell. Many died."
    expected = summarizer.summarize(text, max_new_tokens=3)
    for row, options in [
        ({"ID": 7, "ARTICLE": text}, {}),
        ({"id": 7, "document": text, "text": "Other."}, {}),
        ({"key": 7, "Body": text, "document": "a.pdf"}, {"document_column": "body", "id_column": "key"}),
    ]:
        result = summarizer.summarize(row, max_new_tokens=3, **options)
        assert (result.id, result.input, result.token_ids) == (7, row, expected.token_ids)
        assert result.sentence(1) == "Many died." and "Many died." in result._repr_html_()
    with pytest.raises(FaithsumError, match="the document is empty"):
        summarizer.summarize({"Article": None})
    with pytest.raises(FaithsumError, match="could be in `article` or in `Text`"):
        summarizer.summarize({"article": "a.pdf", "Text": text})


def test_a_table_goes_from_summarize_to_evaluate(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("Body;Highlights\nIt fell. Many died.;It fell.\n")
    arguments = [
        "a.csv",
        "-o",
        "out.jsonl",
        "--document-column",
        "Body",
        "--model",
        model_folder,
        "--max-new-tokens",
        "3",
    ]
    assert CliRunner().invoke(main, ["summarize", *arguments]).exit_code == 0
    assert "rouge1" in CliRunner().invoke(main, ["evaluate", "out.jsonl"]).stdout
