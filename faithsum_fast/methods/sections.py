"""Summarises a long document section by section, so that each one has its place in the summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Fork, Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.coverage import Section, is_long, members_of, sections_of
from faithsum_fast.methods.keys import has_own_keys
from faithsum_fast.methods.listener import CitationListener, Listener, Progress
from faithsum_fast.methods.long import IN_PARTS, LongDocumentHandler, blank
from faithsum_fast.methods.rows import error_text
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.endings import whole_sentences
from faithsum_fast.text.limits import count_words, repeats
from faithsum_fast.text.sentences import Document

SENTENCE_TOKENS = 48  # that a limit of tokens must leave for each sentence, or sections would be cut short


class _Sentence(NamedTuple):
    text: str
    citation: dict[str, Any] | None  # its sources index the whole document


class SectionWriter:
    """Asked for all of a long document at once, a small model writes about one stretch of it and stops."""

    def __init__(
        self,
        settings: Settings,
        whole: LongDocumentHandler,
        handler_for: Callable[[Settings, Listener | None], LongDocumentHandler],
        listener: Listener | None,
    ) -> None:
        """`whole` takes the documents that need no sections."""
        self._settings, self._whole, self._handler_for, self._listener = settings, whole, handler_for, listener
        self._count = min(settings.length.expected_sentences, max(1, settings.max_new_tokens // SENTENCE_TOKENS))

    def fill(self, document: Document, result: Summary) -> Recipe[None]:
        members, fits = members_of(result), self._whole.fits(document)
        wanted = (members or is_long(document.text)) if fits else self._settings.long == "chunk"
        sections = sections_of(document, members, self._count) if wanted else []
        if len(sections) < 2 or (self._settings.decoding.drafts and has_own_keys(result)):
            return (yield from self._whole.fill(document, result))
        stream, progress = _Stream(self._settings, self._listener, result, sections), Progress(self._listener, result)
        progress.add(len(sections))
        (written,) = yield [Fork([self._write(document, result, each, stream, progress) for each in sections])]
        for number, each in enumerate(written, 1):
            if each.error is not None:
                raise FaithsumError(f"in part {number} of {len(sections)}: {each.error}")
        self._join(result, sections, written)
        if not fits:
            result.warnings.insert(0, f"{IN_PARTS} it was read in {len(sections)} parts")
        yield from self._whole.check(document, result)

    def _write(
        self, document: Document, whole: Summary, section: Section, stream: "_Stream", progress: Progress
    ) -> Recipe[Summary]:
        # The limit of words is kept when the sections are joined. A section's share of it would cut sentences.
        own = replace(self._settings, max_sentences=section.sentences, max_words=None, bullets=False, check=False)
        least, most = (tokens * section.sentences // self._count for tokens in (own.min_new_tokens, own.max_new_tokens))
        is_set = self._settings.max_new_tokens != self._settings.default_new_tokens
        most = max(1, least, most if is_set else own.default_new_tokens)
        own = replace(own, min_new_tokens=least, max_new_tokens=most)
        result, handler = blank(whole), self._handler_for(own, self._listener and _Ear(stream, section))
        try:
            yield from handler.fill(document.part(section.first, section.end), result, progress)
        except Exception as error:
            result.error = error_text(error)
        stream.end(section, str(result), self._sentences(section, result))
        progress.advance()
        return result

    def _join(self, result: Summary, sections: Sequence[Section], written: Sequence[Summary]) -> None:
        pairs, length = list(zip(sections, written, strict=True)), self._settings.length
        splitter = self._settings.splitting
        ended = [(s, each) for s, each in pairs if each.finish_reason == "stop" or whole_sentences(str(each), splitter)]
        sentences = _fitting(self._settings, [s for pair in ended or pairs for s in self._sentences(*pair)])
        result.summary, spans = length.laid_out([sentence.text for sentence in sentences])
        if self._settings.citations:
            result.citations = [
                (s.citation or {}) | {"span": list(span)} for s, span in zip(sentences, spans, strict=True)
            ]
        for name in ("token_ids", "logprobs", "scores"):
            if all(values := [getattr(each, name) for each in written]):
                setattr(result, name, list(chain(*values)))
        if any(each.key_sentences is not None for each in written):
            result.key_sentences = [s.first + index for s, each in pairs for index in each.key_sentences or ()]
        if any(each.quotes is not None for each in written):
            quotes = [(section.first, quote) for section, each in pairs for quote in each.quotes or ()]
            result.quotes = [q if q["source"] is None else q | {"source": first + q["source"]} for first, q in quotes]
        result.draft = " ".join(each.draft for each in written if each.draft) or None
        result.finish_reason = "length" if any(each.finish_reason == "length" for each in written) else "stop"
        result.parts = [{"sentences": [s.first, s.end], "summary": each.summary} for s, each in pairs]
        result.prompts = written[0].prompts
        for number, each in enumerate(written, 1):
            result.warnings += [f"in part {number}, {text}" for text in each.warnings if not text.startswith(IN_PARTS)]
        if length.words and count_words(result.summary) > length.words:
            self._cut(result)

    def _sentences(self, section: Section, written: Summary) -> list[_Sentence]:
        text = str(written)
        if written.citations is None:
            return [_Sentence(text[start:end], None) for start, end in self._settings.splitting.spans(text)]
        return [
            _Sentence(text[slice(*each["span"])], each | {"sources": [section.first + i for i in each["sources"]]})
            for each in written.citations
        ]

    def _cut(self, result: Summary) -> None:
        """For a summary whose one sentence alone is over the limit of words."""
        length = self._settings.length
        ((start, end),) = length.keep(str(result), self._settings.splitting).sentences
        result.summary, (span,) = length.laid_out([str(result)[start:end]])
        result.citations = result.citations and [result.citations[0] | {"span": list(span)}]
        result.finish_reason = "length"
        result.warnings.append(length.cut_warning)


def _fitting(settings: Settings, sentences: Sequence[_Sentence]) -> list[_Sentence]:
    """Without repetitions. While they have too many words the longest goes, but not the first, which sets the scene."""
    kept: list[_Sentence] = []
    for sentence in sentences:
        if not repeats(sentence.text, [each.text for each in kept]):
            kept.append(sentence)
    length = settings.length
    while length.words and kept[1:] and count_words(length.laid_out([each.text for each in kept])[0]) > length.words:
        kept.remove(max(kept[1:], key=lambda each: count_words(each.text)))
    return kept


class _Stream:
    """Sections are written side by side, and the listener hears each once those before it have ended."""

    def __init__(self, settings: Settings, listener: Listener | None, result: Summary, sections: Sequence[Section]):
        self._settings, self._listener, self._result = settings, listener, result
        self._texts, self._open = dict.fromkeys(sections, ""), list(sections)
        self._ended: dict[Section, Sequence[_Sentence]] = {}

    def hear(self, section: Section, text: str) -> None:
        self._texts[section] = text
        if section == self._open[0]:
            self._tell()

    def end(self, section: Section, text: str, sentences: Sequence[_Sentence]) -> None:
        self._texts[section], self._ended[section], is_heard = text, sentences, section == self._open[0]
        self._open.remove(section)
        if is_heard:
            self._tell()

    def _tell(self) -> None:
        if not (listener := self._listener):
            return
        heard = [each for each in self._texts if not self._open or each <= self._open[0]]
        ended = [sentence for each in heard for sentence in self._ended.get(each, ())]
        growing = self._texts[self._open[0]] if self._open else ""
        sentences = [each.text for each in ended] + [growing[a:b] for a, b in self._settings.splitting.spans(growing)]
        text, spans = self._settings.length.laid_out(sentences)
        listener.text(self._result, text)
        if isinstance(listener, CitationListener):
            pairs = zip(ended, spans, strict=False)
            listener.cited(self._result, [s.citation | {"span": list(span)} for s, span in pairs if s.citation])


@dataclass(frozen=True)
class _Ear:
    """The listener of one section."""

    stream: _Stream
    section: Section

    def part(self, result: Summary, done: int, total: int) -> None:
        """Its parts are counted in the whole document's progress."""

    def text(self, result: Summary, text: str) -> None:
        self.stream.hear(self.section, text)
