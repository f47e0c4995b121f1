"""Reads a web page's main text, with Resiliparse.

What is left out follows from the page's own markup. Resiliparse's guess at the main content is not used, since it
drops plain lists, a date inside a sentence, and sections with names such as "related-work".
"""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree
from w3lib.encoding import html_body_declared_encoding

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import RAISED, FileText, Piece
from faithsum_fast.formats.decoding import text_of
from faithsum_fast.formats.streams import Stream, whole

_ROLES = ("navigation", "banner", "contentinfo", "complementary", "search", "menu", "menubar", "dialog")
_NAMES = """
    nav navbar navigation menu breadcrumb breadcrumbs sidebar footer site-header site-footer skip-link headerlink
    comments share share-buttons social newsletter related ad ads advert advertisement cookie-banner cookie-notice
    cookie-consent
"""
_AROUND_THE_TEXT = ", ".join(
    [
        "nav, aside, footer, dialog, button, body > header, div[title=header], div[title=footer]",
        *(f"[role={role}]" for role in _ROLES),
        *(f".{name}, div#{name}" for name in _NAMES.split()),
    ]
)
_HIDDEN = '[hidden]:not([hidden=until-found]), [style*="display:none"], [style*="display: none"]'
_MAIN = "main, [role=main]"


def read_html(stream: Stream, encoding: str) -> FileText:
    tree = HTMLTree.parse(_decoded(whole(stream, limits.MOST_MARKUP_BYTES), encoding))
    if tree.body is not None:
        _remove(_all(tree.body, _HIDDEN))
        # A wrapper of the whole page may carry such a name too.
        _remove([node for node in _all(tree.body, _AROUND_THE_TEXT) if not _holds(node, f"h1, {_MAIN}")])
        _remove_menus(tree.body)
        if main := [node.html for node in _all(tree.body, _MAIN)[:1] if node.text.strip()]:
            tree = HTMLTree.parse(main[0])
    if not (text := plain_text(tree)):
        raise FaithsumError("it is a web page with no text: if scripts fill it in, save it from a browser")
    return text


def plain_text(tree: Any) -> FileText:
    """With a blank line between paragraphs, a bullet or a number before a list's item, and a line for a table's row."""
    for node in _all(tree.document, "sup"):
        if node.text.strip().isdecimal():
            node.text = node.text.translate(RAISED)
    text = extract_plain_text(tree, alt_texts=False, hidden_elements=True)
    lines = "\n".join(re.sub("\t+", "\t", line.strip()) for line in text.splitlines())
    return FileText.of([Piece("", re.sub("\n{3,}", "\n\n", lines).strip(), {})])


def _decoded(data: bytes, encoding: str) -> str:
    """An editor that saves a page in another encoding leaves its declaration as it was, so `encoding` comes first."""
    if declared := html_body_declared_encoding(data):
        with suppress(FaithsumError):
            return text_of(data, declared if declared.startswith("iso2022") else encoding)  # which is valid as ASCII
    return text_of(data, declared or encoding)


def _all(node: Any, selector: str) -> Any:
    """As a tuple, since Resiliparse's own collection makes all of its items for each one that is asked for."""
    return node.query_selector_all(selector)[:]


def _holds(node: Any, selector: str) -> bool:
    return node.query_selector(selector) is not None


def _remove_menus(body: Any) -> None:
    """A menu is a list, a row or a block that has several links, and no word outside them."""
    links = defaultdict[Any, list[int]](list)
    for link in _all(body, "a[href]"):
        links[link.parent.parent if link.parent.tag in ("li", "td") else link.parent].append(_letters(link))
    for node, letters in reversed(links.items()):  # a menu's inner lists go first
        if len(letters) > 1 and node.tag in ("ul", "ol", "tr", "div", "p") and _letters(node) == sum(letters):
            _remove([node])


def _letters(node: Any) -> int:
    return sum(map(str.isalnum, node.text))


def _remove(nodes: Any) -> None:
    for node in reversed(nodes):
        if node.parent is not None:
            node.parent.remove_child(node)
