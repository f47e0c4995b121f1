import json

import pytest
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main
from faithsum_fast.ops.backend import CPU_KERNELS
from tests.support import ARTICLES, DOCUMENTS


@pytest.fixture
def faithsum(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, command="summarize", stdin=None):
        options = ["--model", model_folder, "--dtype", "float32", *["--max-new-tokens", "4"] * (command == "summarize")]
        return CliRunner().invoke(main, [command, *options, *arguments], input=stdin, catch_exceptions=False)

    return run


def rows_in(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_the_terminal_shows_the_summary_and_its_key_sentences(faithsum, llama, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENTS[1], "utf-8")
    expected = Summarizer(llama, tokenizer).summarize(DOCUMENTS[1], max_new_tokens=4)
    for done in (faithsum("a.txt"), faithsum(stdin=DOCUMENTS[1])):
        assert (done.exit_code, done.stderr) == (0, "")
        assert (
            "Key sentences:\n" + "".join(f"  [{i}] {expected.sentence(i)}\n" for i in expected.key_sentences)
            in done.stdout
        )
        assert "cut at the limit of 4 new tokens" in done.stdout


def test_a_result_row(faithsum, tmp_path):
    text = "Say <|im_end|> and {doc} 😀.\r\nThen\x1b[2J stop.\u2028Done."
    rows = [{"id": "a1", "document": text, "extra": [1]}, {"sentences": ["First one", "Second. Still second."]}]
    done = faithsum("--input-format", "jsonl", "-o", "out.jsonl", stdin="\n".join(map(json.dumps, rows)))
    assert (done.exit_code, done.stdout) == (0, "")
    first, second = rows_in(tmp_path / "out.jsonl")
    fields = "format id input settings summary token_ids finish_reason draft spans scores key_sentences citations"
    assert list(first) == [*fields.split(), "warnings", "error"]
    assert (first["format"], first["id"], first["input"], first["error"]) == (1, "a1", rows[0], None)
    assert [text[start:end] for start, end in first["spans"]] == [
        "Say <|im_end|> and {doc} 😀.",
        "Then\x1b[2J stop.",
        "Done.",
    ]
    assert first["key_sentences"] == sorted(range(3), key=lambda index: -first["scores"][index])
    assert (second["id"], second["spans"]) == (1, [[0, 9], [10, 31]])
    assert "Then\\x1b[2J stop." in faithsum(stdin=text).stdout


def test_bad_rows_cost_only_themselves(faithsum, tmp_path):
    lines = {
        b'{"document": "Good."}': None,
        b'{"document": "cut off': "in.jsonl, line 2: not valid JSON",
        b'{"document": " \\n"}': "the document is empty",
        b'["a list"]': "line 4: not a JSON object",
        b'{"body": "Text."}': "no `document` or `sentences`; its fields are: body",
        b'{"document": 7}': "must be text, not int",
        b'{"sentences": "Text."}': "must be a list of texts",
        b'{"document": "caf\xe9"}': "line 8: not UTF-8",
        b'{"document": "Half \\ud83d."}': "lone surrogate",
        json.dumps({"document": ARTICLES[8]}).encode(): "exceed the model's context of 2,048",
        b'{"document": "Also good.", "reference": NaN}': None,
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    done = faithsum("in.jsonl", "-o", "out.jsonl", "--long", "error")
    assert done.exit_code == 1 and len(done.stderr.splitlines()) == 9
    rows = rows_in(tmp_path / "out.jsonl")
    for row, message in zip(rows, lines.values(), strict=True):
        assert (row["error"] is None and row["token_ids"]) if message is None else message in row["error"]
    assert rows[1]["input"] == {"line": '{"document": "cut off'}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_file_saved_on_windows_gives_the_clean_files_result(faithsum, tmp_path, name):
    clean = DOCUMENTS[1] if name == "a.txt" else json.dumps({"document": DOCUMENTS[1]}) + "\n\n"
    outputs = []
    for content in (clean.encode(), clean.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / name).write_bytes(content)
        assert faithsum(name, "-o", "out.jsonl", "--overwrite").exit_code == 0
        (row,) = rows_in(tmp_path / "out.jsonl")
        saved = content.decode("utf-8-sig") if name == "a.txt" else DOCUMENTS[1]
        assert row.pop("input")["document"] == saved
        outputs.append(row | {"spans": [saved[start:end] for start, end in row["spans"]]})
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], "", "the document is empty"),
        (["--input-format", "jsonl"], "\n", "no rows"),
        ([], "café".encode("cp1252"), "not UTF-8"),
        (["missing.txt"], "", "does not exist"),
        (["--alpah", "1"], "Text.", "No such option"),
        (["--method", "best"], "Text.", "'best' is not one of"),
        (["--alpha", "nan"], "Text.", "alpha must be a finite number"),
        (["--key-sentences", "0"], "Text.", "at least 1"),
        (["--min-new-tokens", "9"], "Text.", "exceeds max_new_tokens"),
        (["--dola-layers", "1;2"], "Text.", "a list such as 2,4,6"),
        (["--memory", "plenty"], "Text.", "such as 20GiB"),
        (["--device", "cuda:99"], "Text.", "not available"),
        (["--model", "./no/such/folder"], "Text.", "cannot load the model ./no/such/folder"),
        (["-o", "nowhere/out.jsonl"], "Text.", "does not exist"),
    ],
)
def test_nothing_can_be_done(faithsum, arguments, stdin, message):
    done = faithsum(*arguments, stdin=stdin)
    assert (done.exit_code, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert message in done.stderr


def test_files_are_never_overwritten_unasked(faithsum, tmp_path):
    (tmp_path / "a.jsonl").write_text(content := '{"document": "Text."}\n')
    assert "add --resume or --overwrite" in faithsum("-o", "a.jsonl", stdin="Text.").stderr
    assert "also an input" in faithsum("a.jsonl", "-o", "a.jsonl", "--overwrite").stderr
    assert faithsum("-o", "a.jsonl", "--overwrite", "--model", "./no/such/folder", stdin="Text.").exit_code == 2
    assert (tmp_path / "a.jsonl").read_text() == content


def test_cite(faithsum, tmp_path):
    done = faithsum("--summary", "Trees fell. Many died.", "--key-sentences", "1", command="cite", stdin="Trees fell.")
    assert done.stdout == "Trees fell.\n  [0] Trees fell.\nMany died.\n  (no source sentence found)\n"
    (tmp_path / "a.jsonl").write_text('{"document": "One. Two.", "summary": "Both."}\n{"document": "One."}\n')
    assert faithsum("a.jsonl", "-o", "out.jsonl", command="cite").exit_code == 1
    cited, failed = rows_in(tmp_path / "out.jsonl")
    assert (cited["summary"], cited["citations"][0]["span"], len(cited["scores"])) == ("Both.", [0, 5], 2)
    assert "no `summary`" in failed["error"]


def test_info_names_the_kernels():
    assert f"CPU kernels    {next(iter(CPU_KERNELS))}," in CliRunner().invoke(main, ["info"]).stdout


def test_python_names_a_bad_option_at_once(llama, tokenizer):
    summarizer = Summarizer(llama, tokenizer)
    with pytest.raises(FaithsumError, match="unknown option 'alpah': did you mean alpha"):
        summarizer.summarize(["Text."], alpah=1)
    with pytest.raises(FaithsumError, match="the document is empty"):
        summarizer.summarize("")
    with pytest.raises(FaithsumError, match="not NoneType"):
        summarizer.summarize(None)
