"""Runs the Python examples in the docs. A page's examples build on each other."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in DOCS.glob("*.md")}


@pytest.mark.parametrize("page", sorted(name for name, examples in EXAMPLES.items() if examples))
def test_examples_run(page, capsys):
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {})
    assert capsys.readouterr().out.strip()
