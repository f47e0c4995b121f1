"""The flags for length, questions, templates and sampling reach the settings, and come back with --resume."""

import json
import shlex

import pytest
from click.testing import CliRunner

from faithsum_fast.cli import main
from tests.support import DOCUMENTS, recorded_steps, tiny_bart

ASK = "--question 'What fell?' --question 'Who\x1b[2J fled?'"
TEMPLATES = {"prompt": "{document}\n{question}", "system": "Be exact.", "question": "What fell?"}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 5, "logprobs": True}


@pytest.fixture
def faithsum(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(DOCUMENTS[1], "utf-8")
    rows = [{"text": text, "summary": "It fell."} for text in ("It fell. Many fled.", "The pool closed.")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(line, status=0):
        options = ["--model", model_folder, "--dtype", "float32", *["--max-new-tokens", "4"] * ("summarize" in line)]
        command, *flags = shlex.split(line)
        done = CliRunner().invoke(main, [command, *options, *flags], catch_exceptions=False)
        assert done.exit_code == status, done.stderr
        return done

    return run


def rows_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def cut(path):
    """Leaves one row, and returns all that there were."""
    whole = rows_in(path)
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    return whole


def decided(rows):
    return [(row["id"], row["input"], row["settings"], row.get("token_ids")) for row in rows]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("summarize", {"max_sentences": 2, "max_words": 30, "bullets": True, **SAMPLING}),
        ("summarize", {**TEMPLATES, "negative_prompt": "{question}"}),
        ("cite", TEMPLATES),
    ],
)
def test_flags_are_stored_and_resumed(faithsum, tmp_path, command, settings):
    flags = (f"--{name.replace('_', '-')} " + f"'{value}'" * (value is not True) for name, value in settings.items())
    faithsum(f"{command} in.jsonl -o out.jsonl {' '.join(flags)}")
    whole = cut(tmp_path / "out.jsonl")
    assert settings.items() <= whole[1]["settings"].items() and ("logprobs" in whole[1]) == ("logprobs" in settings)
    assert "other settings (system was" in faithsum(f"{command} in.jsonl -o out.jsonl --resume --system No.", 2).stderr
    faithsum(f"{command} in.jsonl -o out.jsonl --resume")
    assert decided(rows_in(tmp_path / "out.jsonl")) == decided(whole)


def test_each_question_stands_above_its_answer(faithsum):
    first, second = (faithsum(f"summarize a.txt --question {each}").stdout for each in ("Why?", "'Who\x1b[2J?'"))
    assert first.startswith("Question: Why?\n") and second.startswith("Question: Who\\x1b[2J?\n")
    assert faithsum("summarize a.txt --question Why? --question 'Who\x1b[2J?'").stdout == f"{first}\n{second}"


@pytest.mark.parametrize(
    ("flags", "read"),
    [
        ("", True),
        ("--style brief", False),
        ("--prompt {document}{{question}}", False),
        ("--prompt '{document}{ question }'", True),
    ],
)
def test_a_rows_question_is_shown_only_if_the_model_read_it(faithsum, tmp_path, flags, read):
    (tmp_path / "q.jsonl").write_text(json.dumps({"text": "It fell.", "question": "Whence?"}))
    first, rest = faithsum(f"summarize q.jsonl --show-prompts {flags}").stdout.split("\n", 1)
    assert (first == "Question: Whence?", "Whence?" in rest) == (read, read)


def test_bart_takes_no_questions(faithsum, tmp_path, bart_tokenizer):
    tiny_bart().save_pretrained(tmp_path / "bart")
    bart_tokenizer.save_pretrained(tmp_path / "bart")
    for flags in (ASK, "--question Why?"):
        assert "does not apply to" in faithsum(f"summarize a.txt --model bart {flags}", 2).stderr


def test_each_row_gives_a_result_for_each_question(faithsum, tmp_path):
    faithsum(f"summarize in.jsonl -o out.jsonl {ASK}")
    whole = cut(tmp_path / "out.jsonl")
    assert [(row["id"], row["input"]["question"][:3]) for row in whole] == [
        (0, "Wha"),
        (0, "Who"),
        (1, "Wha"),
        (1, "Who"),
    ]
    assert "other input" in faithsum("summarize in.jsonl -o out.jsonl --resume --question A? --question B?", 2).stderr
    faithsum(f"summarize in.jsonl -o out.jsonl --resume {ASK}")
    assert decided(rows_in(tmp_path / "out.jsonl")) == decided(whole)


def test_ten_questions_encode_the_document_once(faithsum, tokenizer):
    def tokens(questions):
        with recorded_steps() as steps:
            faithsum("summarize a.txt --method plain " + " ".join(f"--question {n}?" for n in range(questions)))
        return sum(len(step.tokens) for step in steps)

    one, document = tokens(1), len(tokenizer.encode(DOCUMENTS[1].strip()))
    assert document > 100 and tokens(10) <= document + 10 * (one - document)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--question A? --question ' '", "question must be some text"),
        (f"{ASK} --style xsum", "a question needs"),
        ("--question A? --question-column q", "not both"),
        ("--max-sentences 0", "at least 1"),
    ],
)
def test_bad_flags_are_refused_before_any_row(faithsum, flags, message):
    done = faithsum(f"summarize in.jsonl {flags}", 2)
    assert message in done.stderr and done.stderr.count("Error:") == 1
