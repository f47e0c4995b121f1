"""One summary of several documents, whose citations name their document."""

import json
from itertools import repeat

import pytest
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.calls.inputs import characters
from faithsum_fast.cli import main
from faithsum_fast.evaluation.rows import example_of
from faithsum_fast.methods.rows import as_one
from faithsum_fast.methods.sections import SENTENCE_TOKENS
from faithsum_fast.text.sentences import Document
from tests.formats.support import FILES, PICTURE, line, pdf
from tests.support import ARTICLES

REPORT = pdf([line("It fell.", 300), PICTURE, line("Many fled.", 300)])
TALK = "Ann: Shall we go?\nBob: We shall.\nAnn: Good.\nBob: Yes."


@pytest.fixture
def faithsum(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pdf").write_bytes(REPORT)
    (tmp_path / "b.txt").write_bytes(b"The pool closed.\r\nNobody swam.\r\n")

    def run(*arguments, command="summarize", stdin=None):
        options = ["--model", model_folder, "--dtype", "float32", *["--max-new-tokens", "2"] * (command == "summarize")]
        return CliRunner().invoke(main, [command, *options, *arguments], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def summarize(llama, tokenizer):
    summarizer = Summarizer(llama, tokenizer)
    return lambda documents, **options: summarizer.summarize(
        {"documents": documents}, **{"max_new_tokens": 2} | options
    )


def sentences_of(result):
    return [result.sentence(index) for index in range(len(result.spans))]


def names_of(result):
    return [location["document"] for location in result.locations]


@pytest.mark.parametrize("options", [{"style": "brief"}, {"preset": "paper"}, {"max_sentences": 1}])
def test_each_document_is_split_alone_and_a_heading_is_no_sentence(summarize, options):
    documents = ["it ends with no stop", {"id": "b", "title": "The\n pool", "document": "and goes on. Done."}]
    result = summarize([*documents, {"sentences": ["One. Two", "Three"]}], show_prompts=True, **options)
    assert sentences_of(result) == ["it ends with no stop", "and goes on.", "Done.", "One. Two", "Three"]
    assert names_of(result) == [1, "b", "b", 3, 3] and len(result.scores) == 5
    whole = "Document 1\nit ends with no stop\n\nThe pool\nand goes on. Done.\n\nDocument 3\nOne. Two Three"
    assert result.to_dict()["source"] == whole and whole in result.prompts["draft"]
    assert example_of(result.to_dict()).document == whole


def test_a_document_that_is_summarised_apart_keeps_its_title(summarize):
    documents = [{"title": "The pool", "text": "It closed."}, "Many fled."]
    result = summarize(documents, show_prompts=True, max_new_tokens=2 * SENTENCE_TOKENS)
    assert len(result.parts) == 2 and "user\nThe pool\nIt closed.\n" in result.prompts["draft"]
    whole = Document.under_headings(["T", ""], [Document.joined(["A.", "B."]), Document.joined(["C."])])
    parts = [whole.part(1, 2), whole.part(1, 3), whole.part(2, 3)]
    assert [part.text for part in parts] == ["T\nB.", "T\nB.\n\nDocument 2\nC.", "C."]
    assert [part.sentences for part in parts] == [["B."], ["B.", "C."], ["C."]]


def test_pages_times_and_speakers_stay_with_their_own_document(summarize, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(REPORT)
    given = [TALK, "Plain words.", path, {"title": "Film", "document": FILES / "subtitles.srt"}]
    result = summarize(given, show_prompts=True)
    assert result.locations[3:8] == [
        {"document": 1, "speaker": "Bob"},
        {"document": 2},
        {"document": str(path), "page": 1},
        {"document": str(path), "page": 3},
        {"document": "Film", "time": 1},
    ]
    assert f"document 3 ({path}): " in result.warnings[0] and "a.pdf" not in result.prompts["draft"]
    stored = json.loads(json.dumps(result.to_dict()))["input"]["documents"]
    assert stored[:3] == [TALK, "Plain words.", {"id": str(path), "document": "It fell.\n\nMany fled."}]
    assert given[2] is path and given[3]["document"] == FILES / "subtitles.srt"


@pytest.mark.parametrize(
    ("members", "names"),
    [
        ([{"id": 0}, {"id": "", "title": "T"}, {"id": None, "title": None}], [0, "T", 3]),
        ([{"title": "T"}, {"title": "T"}, {"id": "T (2)"}], ["T (1)", "T (2) (2)", "T (2) (3)"]),
        ([{"id": "2"}, {}], ["2 (1)", "2 (2)"]),
        ([{"title": "word " * 100}], ["word " * 23 + "word…"]),
    ],
)
def test_names_are_unique_and_short(summarize, members, names):
    assert names_of(summarize([member | {"text": "It fell."} for member in members])) == names


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([], "there are no documents"),
        ("It fell.", "must be a list of texts or of objects, not str"),
        (["It fell.", " \n"], "document 2: the document is empty"),
        (["It fell.", None], "document 2: the document is empty"),
        ([{"id": "a", "body": "It fell."}], r"document 1 \(a\): the row has no `document`"),
        ([7], "document 1: the document must be text, not int"),
        (["It fell.", FILES / "missing.txt"], r"document 2 \(.*missing.txt\): cannot read"),
    ],
)
def test_an_error_names_the_member(summarize, documents, message):
    with pytest.raises(FaithsumError, match=message):
        summarize(documents)


def test_the_limit_holds_for_all_the_text_together(summarize, monkeypatch):
    monkeypatch.setattr("faithsum_fast.methods.rows.MOST_CHARACTERS", 20)
    with pytest.raises(FaithsumError, match="together has over"):
        summarize(["It fell."] * 3)
    for endless in (repeat("It fell."), repeat({"sentences": ["It fell."]})):
        with pytest.raises(FaithsumError, match="together has over"):
            as_one(endless, {})


def test_the_text_of_members_counts_towards_what_is_read_ahead():
    row = {"documents": ["12", {"document": "345"}, {"sentences": ["6", "78"]}], "tokens": [1, 2]}
    assert characters(row) == 8


def test_a_rows_own_document_comes_first(llama, tokenizer):
    result = Summarizer(llama, tokenizer).summarize({"text": "It fell.", "documents": 3}, max_new_tokens=2)
    assert (sentences_of(result), result.source, result.locations) == (["It fell."], None, None)


def test_together_in_python_gives_one_result(llama, tokenizer):
    summarizer, documents = Summarizer(llama, tokenizer), ["It fell.", {"id": "b", "text": "Many fled."}]
    result = summarizer.summarize(iter(documents), together=True, max_new_tokens=2)
    assert (result.input, names_of(result)) == ({"documents": documents}, [1, "b"])
    assert summarizer.cite(documents, "They fled.", together=True).source == result.source


def test_documents_past_the_context_are_read_in_parts(summarize):
    result = summarize([ARTICLES[8], "The pool closed."])
    assert result.parts[-1]["sentences"][1] == len(result.spans) == len(result.locations) == len(result.scores)
    assert (sentences_of(result)[-1], names_of(result)[-1]) == ("The pool closed.", 2)


def test_the_command_names_each_source_and_resumes(faithsum, tmp_path):
    shown = faithsum("a.pdf", "b.txt", "--together", "--key-sentences", "4").stdout
    assert "  [1] (a.pdf, p. 3) Many fled.\n" in shown and "  [3] (b.txt) Nobody swam.\n" in shown
    arguments = [
        "a.pdf",
        "b.txt",
        "--together",
        "-o",
        "out.jsonl",
        "--resume",
        "--style",
        "brief",
        "--key-sentences",
        "4",
    ]
    assert faithsum(*arguments, "--show-prompts").exit_code == 0
    row = json.loads(written := (tmp_path / "out.jsonl").read_bytes())
    assert [row["source"][start:end] for start, end in row["spans"]][1:3] == ["Many fled.", "The pool closed."]
    assert "closed.\r\n" in row["source"] and "Document 2\nThe pool closed.\nNobody swam." in row["prompts"]["draft"]
    assert faithsum(*arguments, "--html", "page.html").exit_code == 0
    assert (tmp_path / "out.jsonl").read_bytes() == written
    assert ">a.pdf, p. 3<" in (tmp_path / "page.html").read_text("utf-8")
    assert "made from other input" in faithsum(*arguments[1:]).stderr
    scored = CliRunner().invoke(main, ["evaluate", "out.jsonl", "--metrics", "fragments"])
    assert scored.exit_code == 0, scored.output


def test_the_command_cites_the_rows_of_a_table_by_their_named_columns(faithsum):
    flags = ["--input-format", "csv", "--document-column", "body", "--id-column", "key", "--summary", "It fell."]
    done = faithsum("--together", *flags, command="cite", stdin="key,body\nx,It fell.\ny,Many fled.\n")
    assert done.exit_code == 0 and {"  [0] (x) It fell.", "  [1] (y) Many fled."} & set(done.stdout.splitlines())


def test_a_file_that_cannot_be_read_fails_the_whole(faithsum, tmp_path):
    (tmp_path / "scan.pdf").write_bytes(pdf([PICTURE]))
    (tmp_path / "empty.txt").write_text("")
    for name in ("scan.pdf", "empty.txt"):
        done = faithsum("b.txt", name, "--together")
        assert (done.exit_code, done.stdout) == (2, "") and name in done.stderr
