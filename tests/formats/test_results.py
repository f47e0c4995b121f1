"""Documents go in by the command and from Python, and their locations come out."""

import gzip
import json
import pickle
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main
from faithsum_fast.corpus.reading import Input
from tests.formats.support import FILES, PICTURE, line, pdf

TEXTS = ["It fell. Many fled.", "The pool closed."]
REPORT = pdf([line("It fell.", 300), PICTURE, line("Many fled.", 300)])


@pytest.fixture
def faithsum(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=None):
        options = ["--model", model_folder, "--dtype", "float32", "--max-new-tokens", "2"]
        return CliRunner().invoke(main, ["summarize", *options, *arguments], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def summarize(llama, tokenizer):
    return lambda items, **options: Summarizer(llama, tokenizer).summarize(items, max_new_tokens=2, **options)


def test_a_folder_of_every_format(faithsum, tmp_path):
    (folder := tmp_path / "in").mkdir()
    files = {name: (FILES / name).read_bytes() for name in ("harbour.docx", "html.html", "subtitles.srt")}
    files |= {"a.PDF": REPORT, "b.pdf": pdf([PICTURE]), "c.csv.gz": gzip.compress(b"id,text\nc,It fell.\n")}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert faithsum("in", "-o", "out.jsonl").exit_code == 1
    written = (tmp_path / "out.jsonl").read_text("utf-8")
    report, scan, table, word, page, subtitles = map(json.loads, written.splitlines())
    assert report["input"] == {"id": "in/a.PDF", "document": "It fell.\n\nMany fled."}
    assert (report["spans"], report["locations"]) == ([[0, 8], [10, 20]], [{"page": 1}, {"page": 3}])
    assert "were not read: 2" in report["warnings"][0] and "a scanned PDF" in scan["error"]
    assert table["input"] == {"id": "c", "text": "It fell."} and word["input"]["document"].startswith("Harbour report")
    assert "locations" not in page and [each["time"] for each in subtitles["locations"]] == [1, 3.6, 12]

    (tmp_path / "out.jsonl").write_text("".join(written.splitlines(keepends=True)[:2]), "utf-8")
    faithsum("in", "-o", "out.jsonl", "--resume", "--html", "page.html")
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 6
    assert ">p. 3<" in (tmp_path / "page.html").read_text("utf-8")


def test_a_pipe_is_read_as_a_file_is(faithsum):
    assert "  [1] (p. 3) Many fled.\n" in faithsum(stdin=REPORT).stdout
    assert (
        "  [2] (0:12) Two sailings were cancelled.\n" in faithsum(stdin=(FILES / "subtitles.srt").read_bytes()).stdout
    )
    rows = "".join(json.dumps({"id": text, "text": text}) + "\n" for text in TEXTS)
    assert f"== {TEXTS[1]} ==" in faithsum(stdin=gzip.compress(rows.encode())).stdout
    refused = faithsum(stdin=r"{\rtf1\ansi It fell.}")
    assert refused.exit_code == 2 and "an RTF file" in refused.stderr


def test_markup_is_read_as_text_if_that_is_asked_for():
    (row,) = Input([str(FILES / "html.html")], input_format="text")
    assert row["document"] == (FILES / "html.html").read_text("utf-8")


def test_a_path(summarize, llama, tokenizer, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(REPORT)
    result = summarize(path)
    assert (result.id, result.sentence(1), result.locations[1]) == (str(path), "Many fled.", {"page": 3})
    (row,) = Input([str(path)])
    assert summarize(pickle.loads(pickle.dumps(row))).locations == result.locations  # as a row reaches a worker
    named, missing = summarize([{"id": 7, "article": path, "cover": tmp_path}, tmp_path / "b.pdf"])
    assert (named.id, named.locations) == (7, result.locations) and "b.pdf: No such file" in missing.error
    assert Summarizer(llama, tokenizer).cite(path, "Many fled.").locations == result.locations
    assert summarize(str(path)).input == {"document": str(path)}


class LangChainDocument(SimpleNamespace):
    def __iter__(self):
        return iter(vars(self).items())


def test_a_langchain_document(summarize):
    documents = [LangChainDocument(id=None, metadata={"n": 1}, page_content=text, type="Document") for text in TEXTS]
    assert summarize(documents[0]).input == {"document": TEXTS[0], "metadata": {"n": 1}}
    assert [each.input["document"] for each in summarize(documents)] == TEXTS


def test_a_data_frame_its_column_and_its_row(summarize):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": pandas.array([5, None, 7], "Int64"), "article": [*TEXTS, None]})
    first, second, third = summarize(frame)
    assert (first.input, second.id, third.error) == ({"id": 5, "article": TEXTS[0]}, 1, "the document is empty")
    assert [each.input["document"] for each in summarize(frame["article"][:2])] == TEXTS
    assert summarize(frame.iloc[0]).input == first.input


def test_a_data_set(summarize):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"article": TEXTS})
    for each in (data, data.with_format("pandas"), data.to_iterable_dataset(), data.data.table):
        assert [result.input for result in summarize(each)] == [{"article": text} for text in TEXTS]
    with pytest.raises(FaithsumError, match="splits, which are: test"):
        summarize(datasets.DatasetDict(test=data))


def test_a_named_column_may_hold_sentences(summarize):
    assert summarize({"paper": TEXTS}, document_column="paper").sentence(0) == TEXTS[0]


def test_each_sentence_of_a_transcript_knows_its_speaker(summarize):
    result = summarize("Chair: We begin. Is it ready?\nClerk: It is.\nChair: Good.\nClerk: Thank you.")
    assert [each["speaker"] for each in result.locations] == ["Chair", "Chair", "Clerk", "Chair", "Clerk"]
    assert summarize(TEXTS[0]).locations is None
