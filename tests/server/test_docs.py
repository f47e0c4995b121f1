"""Runs the examples of docs/server.md against a server, with only its address changed."""

import re
import subprocess

import pytest

from faithsum_fast.server.config import Limits
from tests.server.support import serving
from tests.test_docs import DOCS

PAGE = (DOCS / "server.md").read_text("utf-8")
ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def server(model_folder):
    with serving(model_folder, limits=Limits(new_tokens=40)) as running:
        yield running


def test_the_python_examples(server, capsys, monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    names = {}
    for example in re.findall(r"```py\n(.*?)```", PAGE, re.S):
        exec(example.replace(ADDRESS, server.url), names)
        assert capsys.readouterr().out.strip()
    assert names["reply"].usage_metadata["output_tokens"] > 0 and names["message"].citations


def test_the_curl_examples(server):
    examples = re.findall(r"^curl (?:.*\\\n)*.*", PAGE, re.M)
    for example in examples:
        command = example.replace(ADDRESS, f"--fail-with-body {server.url}")
        done = subprocess.run(command, shell=True, capture_output=True, text=True, cwd=DOCS.parent)
        assert done.returncode == 0 and re.search('"(choices|citations)"', done.stdout), done.stdout + done.stderr
    assert len(examples) == 4
