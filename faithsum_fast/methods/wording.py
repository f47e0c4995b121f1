"""Turns a call's settings into prompts: a style, a length and the user's own templates."""

from collections.abc import Sequence
from dataclasses import replace

from faithsum_fast.methods.table import Method, Prompt
from faithsum_fast.text.limits import ARTICLE, Length
from faithsum_fast.text.prompts import Message, Style
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.templates import DOCUMENT, KEY_SENTENCES, Template, TemplateStyle


def method_for(positive: Template, negative: Template | None) -> str:
    """The method that runs the user's templates and no other prompt of ours."""
    if any(KEY_SENTENCES in each for each in (positive, negative) if each):
        return "attribution-cd" if negative else "attribution"
    return "cad" if negative else "plain"


def with_templates(method: Method, positive: Template | None, negative: Template | None) -> Method:
    """A `positive` with no key sentences stands for BASE, to which the method adds them in the paper's layout."""
    if negative and positive and KEY_SENTENCES in negative:
        method = replace(method, positive=_prompt(positive, shares=True))
    if positive and KEY_SENTENCES in positive:
        method = replace(method, positive=_prompt(positive), drafts=True)
    if negative:
        method = replace(method, negative=_prompt(negative), drafts=method.drafts or KEY_SENTENCES in negative)
    return method


def wording_for(style: Style, instruction: str | None, length: Length, templates: Sequence[Template | None]) -> Style:
    """The first template with the document and no key sentences is BASE, which the draft is written from."""
    style = style.asking_for(length) if length else style
    if instruction is not None:
        asks = length and length is not ARTICLE  # the user's words may ask for less
        style = style.instructed(f"{instruction.rstrip()} Write it {length.phrase()}." if asks else instruction)
    base = next((each for each in templates if each and DOCUMENT in each and KEY_SENTENCES not in each), None)
    return (
        TemplateStyle(style.instruction, f"Summarise the following points{style.length}:", style.length, base)
        if base
        else style
    )


def _prompt(template: Template, shares: bool = False) -> Prompt:
    def write(_: Style, document: Document, keys: Sequence[str]) -> Message:
        return template.filled(document.text, keys)

    return Prompt(write, copies_document=DOCUMENT in template and not shares)
