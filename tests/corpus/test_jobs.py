"""Runs that are stopped and resumed, and runs on Ray."""

import errno
import fcntl
import json
import os
import random
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest
from click.testing import CliRunner

from faithsum_fast.cli import main
from faithsum_fast.corpus.results import ResultFile
from tests.support import ARTICLES, DOCUMENTS

ROWS = [{"document": f"{number}. {DOCUMENTS[number % 4]}" if number != 2 else ""} for number in range(8)]


@pytest.fixture
def arguments(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    heads = {"format": 1, "model": "m", "fingerprint": "0", "heads": [[0, 1]], "statements": 1}
    (tmp_path / "heads.json").write_text(json.dumps(heads))
    return f"summarize in.jsonl --model {model_folder} --dtype float32 --max-new-tokens 6 --heads heads.json".split()


def faithsum(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def rows_in(path):
    """Scores depend on the batch in their last digits."""
    rows = map(json.loads, path.read_bytes().splitlines())
    return [row | {"scores": pytest.approx(row.get("scores", []), rel=1e-3)} for row in rows]


def assert_same(path, expected):
    found = [{"scores": []} | json.loads(line) for line in path.read_bytes().splitlines()]
    assert found == rows_in(expected)


def test_a_file_cut_anywhere_resumes_to_the_whole(arguments, tmp_path):
    assert faithsum(*arguments, "-o", "whole.jsonl").exit_code == 1
    whole, rng = (tmp_path / "whole.jsonl").read_bytes(), random.Random(0)
    for cut in (0, 5, whole.index(b"\n"), whole.index(b"\n") + 1, *rng.sample(range(len(whole)), 3), len(whole)):
        (tmp_path / "out.jsonl").write_bytes(whole[:cut] + b"\0" * (cut % 2))
        assert faithsum(*arguments, "-o", "out.jsonl", "--resume", "--html", "page.html").exit_code == 1
        assert_same(tmp_path / "out.jsonl", tmp_path / "whole.jsonl")
        assert (tmp_path / "page.html").read_text("utf-8").count("<article") == len(ROWS)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted, after 3 rows"), (OSError(errno.ENOSPC, "Full"), 2, "Full, after 3 rows")],
)
def test_a_stopped_run_says_how_to_go_on(arguments, monkeypatch, error, status, message):
    add = ResultFile.add

    def add_or_stop(self, result):
        if result.id == 3:
            raise error
        add(self, result)

    monkeypatch.setattr(ResultFile, "add", add_or_stop)
    done = faithsum(*arguments, "-o", "out.jsonl")
    assert done.exit_code == status and message in done.stderr and "--resume" in done.stderr


def test_resume_never_mixes_or_spoils(arguments, tmp_path):
    faithsum(*arguments, "-o", "out.jsonl")
    (tmp_path / "out.jsonl").write_bytes(before := (tmp_path / "out.jsonl").read_bytes()[:-9])
    (tmp_path / "mine.txt").write_text("my notes")
    for more, message in [
        (["--alpha", "2"], "alpha was 0.5 and is now 2.0"),
        (["--html", "mine.txt"], "mine.txt exists"),
        (["-o", "mine.txt"], "line 1 is not a result"),
    ]:
        done = faithsum(*arguments, "-o", "out.jsonl", "--resume", *more)
        assert done.exit_code == 2 and message in done.stderr
    with (tmp_path / "out.jsonl").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in faithsum(*arguments, "-o", "out.jsonl", "--overwrite").stderr
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:1] + ROWS[3:]))
    assert "differs at row 2" in faithsum(*arguments, "-o", "out.jsonl", "--resume").stderr
    assert (tmp_path / "out.jsonl").read_bytes() == before and (tmp_path / "mine.txt").read_text() == "my notes"


def command(*arguments):
    pytest.importorskip("ray")
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = os.environ | {"PYTHONPATH": root, "HF_HUB_OFFLINE": "1"}
    return psutil.Popen([sys.executable, "-m", "faithsum_fast", *arguments], env=environment, stderr=subprocess.PIPE)


def test_ray_gives_the_same_rows_though_a_worker_is_killed(arguments, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS * 20))
    arguments, output = [*arguments, "--batch-size", "2"], tmp_path / "out.jsonl"
    faithsum(*arguments, "-o", "whole.jsonl")
    with command(*arguments, "-o", "out.jsonl", "--workers", "2") as run:
        while run.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.01)
        titles = {child: " ".join(child.cmdline()) for child in run.children(recursive=True)}
        workers = [child for child, title in titles.items() if title.startswith("ray::MapWorker")]
        workers[0].kill()
        assert len(workers) == 2 and len(output.read_bytes().splitlines()) < 8 * 20
        assert not any("dashboard/dashboard.py" in title for title in titles.values())  # it would call out
        errors = run.communicate()[1]
    assert run.returncode == 1 and b"Traceback" not in errors, errors.decode()
    assert_same(output, tmp_path / "whole.jsonl")


@pytest.mark.slow
def test_prom_prepare_on_ray(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("\n\n".join(" ".join(ARTICLES[n % 6].split())[n:] for n in range(300)), "utf-8")
    arguments = ["prom", "prepare", "in.txt", "--min-density", "1", "--set", "lead"]
    assert faithsum(*arguments, "-o", "alone.jsonl").exit_code == 0
    with command(*arguments, "-o", "ray.jsonl", "--workers", "2") as run:
        assert b"Passages read: 300." in run.communicate()[1]
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


def test_a_pipe_that_waits_for_each_result_and_is_left_open(arguments):
    piped = [sys.executable, "-m", "faithsum_fast", "summarize", *arguments[2:], "--input-format", "jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell leaves Ctrl-C ignored in a background job, and a child would inherit that.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*piped, "-o", "/dev/stdout"], **pipes, bufsize=0) as run:
        for row in ROWS[:2]:
            run.stdin.write(json.dumps(row).encode() + b"\n")
            assert select.select([run.stdout], [], [], 120)[0] and json.loads(run.stdout.readline())["input"] == row
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130, run.stderr.read()
