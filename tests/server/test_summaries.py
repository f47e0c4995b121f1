"""/v1/summarize and /v1/cite, against the command."""

import gzip
import json

import pytest
from click.testing import CliRunner

from faithsum_fast.cli import main
from faithsum_fast.server import uploads
from faithsum_fast.server.config import Limits
from tests.checking.test_checking import classifier_parts
from tests.formats.support import FILES, lines, pdf
from tests.server.support import HELLO, events_of, is_idle, refusal, serving, until
from tests.support import ARTICLES, DOCUMENTS, tiny_bart

ROW = {"id": "a", "document": DOCUMENTS[0], "reference": "Kept.", "desk": {"name": "news"}}
PDF = pdf([lines(["A storm closed the harbour on Friday."]), lines(["Two ferries were cancelled."])])


def by_command(model, folder, *arguments):
    flags = ["--model", str(model), "--dtype", "float32", "--device", "cpu", "-o", str(folder / "out.jsonl")]
    done = CliRunner().invoke(main, [*map(str, arguments), *flags])
    assert done.exit_code == 0, done.output
    return json.loads((folder / "out.jsonl").read_text("utf-8"))


def rounded(row):
    return json.loads(json.dumps(row), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


@pytest.mark.parametrize(
    "task, row, options",
    [
        ("summarize", ROW, {}),
        ("summarize", ROW, {"method": "cad", "alpha": 0.8, "style": "brief", "max_new_tokens": 20}),
        ("summarize", ROW, {"preset": "paper", "max_new_tokens": 20}),
        ("summarize", ROW, {"question": "Who won?", "max_sentences": 1}),
        ("summarize", {"document": ARTICLES[6]}, {"max_sentences": 2, "max_new_tokens": 100}),
        ("summarize", {"documents": DOCUMENTS[:2]}, {"temperature": 0.7, "seed": 3}),
        ("summarize", {"body": DOCUMENTS[1]}, {"document_column": "body", "max_words": 10}),
        ("cite", ROW | {"summary": "It happened. Then it ended."}, {"attribution": "contextcite-cached"}),
    ],
)
def test_rows_are_the_commands_whole_or_streamed(server, model_folder, tmp_path, task, row, options):
    (path := tmp_path / "in.jsonl").write_text(json.dumps(row))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = rounded(by_command(model_folder, tmp_path, task, path, *flags))
    assert server.http.post(f"/v1/{task}", json=row | options).json() == expected
    text, citations = "", {}
    for name, data in events_of(server.http.post(f"/v1/{task}", json=row | options | {"stream": True})):
        if name == "text":
            text = text[: data["start"]] + data["text"]
        elif name == "citation":
            citations[data["index"]] = {key: data[key] for key in ("span", "sources", "weights")}
    assert (name, data, text) == ("result", expected, expected["summary"])
    assert list(citations.values())[: len(data["citations"])] == data["citations"]


@pytest.mark.parametrize(
    "name, content",
    [("a.pdf", PDF), ("b.docx", (FILES / "harbour.docx").read_bytes()), ("c.txt.gz", gzip.compress(b"One.\r\nTwo."))],
    ids=["pdf", "word", "gzip"],
)
def test_a_file_gives_the_commands_row(server, model_folder, tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    found = server.http.post("/v1/summarize", files={"file": (name, content)}, data={"max_sentences": "1"})
    assert found.json() == rounded(by_command(model_folder, tmp_path, "summarize", name, "--max-sentences=1"))


def test_several_files_are_one_summary_whose_citations_name_them(server):
    files = [("file", ("a.pdf", PDF)), ("file", ("b.txt", "Café prices rose.".encode("cp1252")))]
    assert "`encoding`" in refusal(server.http.post("/v1/summarize", files=files))["message"]
    row = server.http.post("/v1/summarize", files=files, data={"encoding": "cp1252"}).json()
    pages = [{"document": "a.pdf", "page": page} for page in (1, 2)]
    assert row["locations"] == [*pages, {"document": "b.txt"}] and "Café" in row["source"]


def test_a_bad_file_costs_only_its_request(server, monkeypatch):
    def message(name, content):
        return refusal(server.http.post("/v1/summarize", files={"file": (name, content)}))["message"]

    assert "cannot read a.pdf" in message("a.pdf", PDF[:200]) and "holds rows" in message("a.csv", b"a,b\n1,2")
    monkeypatch.setattr(uploads, "READER_SECONDS", 0.001)
    assert "seconds" in message("a.pdf", PDF)
    assert server.http.post("/v1/summarize", json=ROW).status_code == 200


@pytest.mark.parametrize(
    "given, cause",
    [
        *(({name: "x"}, "when the server starts") for name in ("heads", "checker", "model", "draft_model", "memory")),
        ({"check": True}, "--check"),
        ({"method": "verified"}, "--check"),
        ({"alpah": 1}, "did you mean `alpha`"),
        ({"method": "best"}, "attribution-cd"),
        ({"max_new_tokens": 5000}, "limit is 2,048"),
        ({"num_beams": 2}, "does not apply"),
        ({"document": " "}, "empty"),
        ({"document": 3}, "`document`"),
        ({"document": ARTICLES[6], "long": "error"}, "too long"),
    ],
)
def test_refusals_name_their_cause(server, given, cause):
    assert cause in refusal(server.http.post("/v1/summarize", json=ROW | given))["message"]
    until(lambda: is_idle(server))


def test_a_path_or_a_template_is_only_text(server, tmp_path):
    (path := tmp_path / "own.txt").write_text("Not to be read.")
    asked = {"document": str(path), "prompt": "{{ 7 * 7 }} {0.__class__} {document}", "show_prompts": True}
    row = server.http.post("/v1/summarize", json=asked | {"max_new_tokens": 2, "row": {"prompt": "mine"}}).json()
    assert f"{{{{ 7 * 7 }}}} {{0.__class__}} {path}" in row["prompts"]["positive"]
    assert row["input"] == {"document": str(path), "prompt": "mine"}


def test_a_failure_in_a_stream_is_its_last_event(server):
    ((name, data),) = events_of(server.http.post("/v1/cite", json={"document": "One.", "stream": True}))
    assert name == "error" and "no `summary`" in data["error"]["message"]


def test_a_checker_loaded_at_the_start_and_lower_limits(model_folder, tmp_path):
    for part in classifier_parts():
        part.save_pretrained(tmp_path)
    limits = Limits(input_tokens=1000, new_tokens=30)
    with serving(model_folder, limits=limits, check=True, checker=str(tmp_path)) as server:
        row = server.http.post("/v1/summarize", json=ROW | {"check": True}).json()
        assert 0 <= row["citations"][0]["support"] <= 1 and row["settings"]["max_new_tokens"] == 30
        error = refusal(server.http.post("/v1/summarize", json={"document": "\n".join(ARTICLES[:2])}))
        assert error["code"] == "context_length_exceeded" and "1,000 tokens" in error["message"]


def test_bart_summarises_and_takes_no_chat(bart_tokenizer, tmp_path):
    for part in (tiny_bart(), bart_tokenizer):
        part.save_pretrained(tmp_path)
    (path := tmp_path / "in.jsonl").write_text(json.dumps(row := {"document": DOCUMENTS[2]}))
    with serving(tmp_path) as server:
        found = server.http.post("/v1/summarize", json=row | {"num_beams": 2}).json()
        assert found == rounded(by_command(tmp_path, tmp_path, "summarize", path, "--num-beams=2"))
        assert "/v1/summarize" in refusal(server.http.post("/v1/chat/completions", json={"messages": HELLO}))["message"]
