"""Results as a web page, or as a notebook's output. Either holds all that it needs."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib.resources import files
from itertools import count
from pathlib import Path
from uuid import uuid4

from faithsum_fast.results.markup import article
from faithsum_fast.results.summary import Summary

# Everything comes before the first result, and the closing tags are optional: a page cut short still works.
_OPENING = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Summaries and their sources</title>
<style>{style}</style>
<script>{script}</script>
</head><body class="faithsum">
<nav id="batch" aria-label="Results" hidden>
<button id="previous" aria-label="Previous result" title="Previous result (←)">‹</button>
<select id="results" aria-label="Result"></select>
<button id="next" aria-label="Next result" title="Next result (→)">›</button>
<label><input id="only-flagged" type="checkbox" autocomplete="off"> <span id="flagged"></span></label>
<span id="keys"><kbd>←</kbd> <kbd>→</kbd> results <kbd>↑</kbd> <kbd>↓</kbd> sentences</span>
</nav>
<p id="unfinished" class="fs-note" hidden><b>Incomplete:</b> the run was stopped, or is still going.</p>
<main>
"""
_CLOSING = '</main><footer id="finished" hidden></footer></body></html>\n'


def fragment(result: Summary) -> str:
    # Without the last two classes, a notebook sets the text between two dollar signs as a formula.
    return (
        f'<div class="faithsum tex2jax_ignore mathjax_ignore"><style>{data("result.css")}</style>'
        f"{article(result, f'fs{uuid4().hex[:12]}')}<script>{data('result.js')}</script></div>"
    )


@contextmanager
def page_writer(path: Path) -> Iterator[Callable[[Summary], None]]:
    """Yields a function that adds one result to the file at once."""
    numbers = count(1)
    with path.open("w", encoding="utf-8", newline="\n") as file:

        def write(text: str) -> None:
            file.write(text)
            file.flush()

        write(_opening())
        yield lambda result: write(article(result, f"r{next(numbers)}"))
        write(_CLOSING)


def whole_page(markup: str) -> str:
    """What `page_writer` writes around this `article`."""
    return _opening() + markup + _CLOSING


def own_files(name: str) -> dict[str, str]:
    """A page's `style` and `script`, with those of a result, and the `policy` that lets nothing else run or load."""
    style, script = (data(f"result.{kind}") + data(f"{name}.{kind}") for kind in ("css", "js"))
    allowed = f"style-src {_digest(style)}; script-src {_digest(script)}"
    policy = f"default-src 'none'; base-uri 'none'; form-action 'none'; {allowed}"
    return {"policy": policy, "style": style, "script": script}


def _opening() -> str:
    return _OPENING.format(**own_files("page"))


def is_page(path: Path) -> bool:
    """Whether `page_writer` began the file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<title>Summaries and their sources</title>" in file.read(1024)


def data(name: str) -> str:
    return (files("faithsum_fast") / "data" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
