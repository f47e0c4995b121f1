"""A result as readable text."""

import re

from faithsum_fast.results.claims import NO_SOURCES, claims_of
from faithsum_fast.results.locations import location_label
from faithsum_fast.results.summary import Summary

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(result: Summary, with_heading: bool) -> str:
    lines = [f"== {result.id} =="] if with_heading else []
    for name, prompt in (result.prompts or {}).items():
        lines += [f"-- {name} prompt --", prompt, ""]
    for claim in claims_of(result):
        lines.append(str(result)[slice(*claim.span)])
        if claim.support is not None:
            missing = ", ".join(str(result)[start:end] for start, end in claim.missing)
            verdict = claim.verdict.upper() if claim.kind == "unsupported" else claim.verdict
            lines.append(f"  {verdict}; not in the document: {missing}" if missing else f"  {verdict}")
        lines += [_source(result, index) for index in claim.sources]
        if claim.cited and not claim.sources:
            lines.append(f"  ({NO_SOURCES})")
    if result.quotes or result.key_sentences:
        lines += ["", "Key sentences:"]
        lines += [_source(result, index) for index in result.key_sentences or ()]
        lines += [
            f"  [not in the document] {quote['text']}" for quote in result.quotes or () if quote["source"] is None
        ]
    if result.warnings:
        lines += ["", *(f"Note: {warning}" for warning in result.warnings)]
    return printable("\n".join(lines))


def printable(text: str) -> str:
    """Spells out control characters, so that a document cannot send commands to the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _source(result: Summary, index: int) -> str:
    label = location_label(result, index)
    return "  " + " ".join(f"[{index}] {label and f'({label})'} {result.sentence(index)}".split())
