"""One result as HTML that reads well even with no styles or scripts.

Text is cut by its offsets here and escaped afterwards, so the browser, which counts in UTF-16, never sees an offset.
"""

import html
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from faithsum_fast.results.claims import NO_SOURCES, Claim, claims_of
from faithsum_fast.results.copied import copied_phrases
from faithsum_fast.results.locations import location_label
from faithsum_fast.results.summary import Summary, question_of, source_of

_UNSHOWABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff]")
_LINE_BREAK = re.compile("[\n\r\x0b\x0c\x85\u2028\u2029]")
_LONGEST_PARAGRAPH = 5000  # characters; lighting a sentence makes the browser lay out its paragraph again
_COPIED, _MISSING = '<u class="fs-copied">{}</u>', '<mark class="fs-missing">{}</mark>'

Mark = tuple[Sequence[int], str]  # a range of a text, and the element that goes round it
Linked = Mapping[int, str]  # each source sentence that is linked to, and the HTML of its number and location


def article(result: Summary, name: str) -> str:
    """`name` begins every id, and must be the only one of its kind on the page."""
    claims = claims_of(result)
    flags = ["failed"] if result.error is not None else _flags(claims)
    settings = (result.settings.get(key) for key in ("model", "method", "attribution", "checker"))
    passed = not flags and {claim.kind for claim in claims} == {"supported"}
    return "".join(
        [
            f'<article class="fs-result" id="{name}"><header class="fs-head">',
            f'<h2 class="fs-id" dir="auto">{_escaped(result.id)}</h2>',
            *(f' <strong class="fs-flag{" fs-doubt" * flag.endswith("unsure")}">{flag}</strong>' for flag in flags),
            ' <span class="fs-passed">every sentence supported</span>' * passed,
            f'<p class="fs-settings">{" · ".join(_escaped(value) for value in settings if value)}</p></header>',
            *(f'<p class="fs-note"><b>Note:</b> {_escaped(warning)}</p>' for warning in result.warnings),
            _panes(result, claims, name)
            if result.error is None
            else f'<p class="fs-note fs-error"><b>Error:</b> {_escaped(result.error)}</p>',
            "</article>\n",
        ]
    )


def _flags(claims: Sequence[Claim]) -> list[str]:
    counts = {
        "unsupported": sum(claim.kind == "unsupported" for claim in claims),
        "unsure": sum(claim.kind == "unsure" for claim in claims),
        "not in the document": sum(len(claim.missing) for claim in claims),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def _panes(result: Summary, claims: Sequence[Claim], name: str) -> str:
    summary, spans, keys = str(result), result.spans or [], result.key_sentences or []
    document = source_of(result)
    copied = [] if result.copy_gates is None else list(copied_phrases(summary, claims, document, spans))
    cited = {*keys, *(index for claim in claims for index in claim.sources)}
    linked = {index: _number(index, location_label(result, index)) for index in cited}
    items = [_claim(summary, claim, [(own, _COPIED) for own, _ in copied], linked, name) for claim in claims]
    if keys:
        items.append(f'<li class="fs-claim fs-keys" tabindex="0">{_links("Key sentences", keys, linked, name)}</li>')
    source = _source(result, linked, [(theirs, _COPIED) for _, theirs in copied], name)
    question = question_of(result)
    asked = f'<p class="fs-question" dir="auto"><b>Question:</b> {_escaped(question)}</p>' if question else ""
    legend = f' <span class="fs-legend">{_COPIED.format("copied from the source")}</span>' * bool(copied)
    return (
        f'<div class="fs-panes"><section class="fs-pane"><h3 class="fs-title">Summary{legend}</h3>{asked}'
        f'<ul class="fs-claims">{"".join(items)}</ul></section>'
        f'<section class="fs-pane"><h3 class="fs-title">Source</h3>'
        f'<div class="fs-source" tabindex="0" role="region" aria-label="Source">{source}</div></section></div>'
    )


def _number(index: int, label: str) -> str:
    return f'{index} <bdi class="fs-location">{_escaped(label)}</bdi>' if label else str(index)


def _claim(summary: str, claim: Claim, marks: Sequence[Mark], linked: Linked, name: str) -> str:
    text = _marked(summary, claim.span, [*marks, *((span, _MISSING) for span in claim.missing)])
    tag = "strong" if claim.kind == "unsupported" else "span"
    mood = " fs-flagged" if claim.flagged else " fs-doubted" * (claim.kind == "unsure")
    label = "sources" if claim.sources else NO_SOURCES if claim.cited else "no sources"
    missing = ", ".join(f"<bdi>{_marked(summary, span, ())}</bdi>" for span in claim.missing)
    return (
        f'<li class="fs-claim{mood}" tabindex="0"><p class="fs-text" dir="auto">{text}</p>'
        f'<p class="fs-facts"><{tag} class="fs-{claim.kind}">{claim.verdict}</{tag}> '
        + f'<strong class="fs-lacks">not in the document: {missing}</strong> ' * bool(missing)
        + f"{_links(label, claim.sources, linked, name)}</p></li>"
    )


def _links(label: str, sources: Sequence[int], linked: Linked, name: str) -> str:
    links = (f' <a class="fs-link" href="#{name}-{index}" data-to="{index}">{linked[index]}</a>' for index in sources)
    return f'<span class="fs-links">{label}{"".join(links)}</span>'


def _source(result: Summary, linked: Linked, marks: Sequence[Mark], name: str) -> str:
    """Only the sentences that are linked to get an element, which keeps a long document light."""
    document, parts, done, paragraph_start = source_of(result), [], 0, 0
    members = [None, *(location.get("document") for location in result.locations or ())]
    for index, (start, end) in enumerate(result.spans or ()):
        if headed := result.source is not None and members[index + 1] != members[index]:
            parts.append('</p><p class="fs-heading" dir="auto">')
        parts.append(_marked(document, (done, start), marks))
        too_long = start - paragraph_start > _LONGEST_PARAGRAPH
        if headed or (index and (too_long or _LINE_BREAK.search(document, done, start))):
            parts.append('</p><p dir="auto">')
            paragraph_start = start
        text, done = _marked(document, (start, end), marks), end
        if index in linked:
            number = f'<sup class="fs-number">{linked[index]}</sup>'
            text = f'<span class="fs-sentence" id="{name}-{index}" data-index="{index}">{number}{text}</span>'
        parts.append(text)
    return f'<p dir="auto">{"".join(parts)}{_marked(document, (done, len(document)), marks)}</p>'


def _marked(text: str, span: Sequence[int], marks: Sequence[Mark]) -> str:
    """A range of the text, escaped. Marks may overlap each other and the range's ends."""
    cuts = sorted({*span, *(cut for marked, _ in marks for cut in marked if span[0] < cut < span[1])})
    pieces = []
    for start, end in pairwise(cuts):
        piece = _escaped(text[start:end])
        for element in dict.fromkeys(element for (first, last), element in marks if first <= start < last):
            piece = element.format(piece)
        pieces.append(piece)
    return "".join(pieces)


def _escaped(value: object) -> str:
    """Control characters and lone surrogates, which HTML or UTF-8 cannot hold, are spelled out."""
    return html.escape(_UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], _LINE_BREAK.sub("\n", str(value))))
