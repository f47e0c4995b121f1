"""A chat's `documents`: how they enter the prompt, and which of their sentences an answer cites."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from faithsum_fast.attribution import evidence, heads
from faithsum_fast.engine.requests import Generation
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.openai_schema import Source
from faithsum_fast.text.chat import ChatEncoder, Turn
from faithsum_fast.text.prompts import about
from faithsum_fast.text.sentences import SENTENCEX, Document

MOST_SOURCES = 3  # for one sentence


class Grounding:
    def __init__(self, documents: Sequence[str | Source], encoder: ChatEncoder) -> None:
        self._sources = [Source(document=each) if isinstance(each, str) else each for each in documents]
        split, titles = (
            [Document.split(each.document) for each in self._sources],
            [s.title or "" for s in self._sources],
        )
        if empty := [number for number, each in enumerate(split) if not each.spans]:
            raise ApiError(400, f"`documents.{empty[0]}` is empty", f"documents.{empty[0]}")
        self.whole = Document.under_headings(titles, split) if split[1:] or titles[0] else split[0]
        self._places = [(number, span) for number, each in enumerate(split) for span in each.spans]
        self._encoder = encoder

    def inserted(self, turns: Sequence[Turn]) -> tuple[list[Turn], int]:
        """The documents open the first user turn, so every later question finds them cached. Returns its number too."""
        first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise ApiError(400, "`documents` need a user's message to go with", "documents")
        opened = Turn("user", about(self.whole.text, turns[first].content).text)
        return [*turns[:first], opened, *turns[first + 1 :]], first

    def citations(self, text: str, written: Generation, first: int, ended: bool) -> list[dict[str, Any]]:
        """From the sentence numbered `first` on. Until the text has `ended`, its last sentence may yet grow."""
        assert written.mass is not None
        spans, found = list(SENTENCEX.spans(text)), []
        score = partial(heads.sentence_scores, written.mass)
        for index, (start, end) in list(enumerate(spans if ended else spans[:-1]))[first:]:
            scores = score(self._encoder.tokens_at(written.tokens, start, end))
            sources, weights = evidence.cited(scores, MOST_SOURCES, by_heads=True)
            if not evidence.has_evidence(text[start:end], map(self.whole.sentence, sources), sum(scores)):
                sources, weights = [], []
            found.append({"index": index, "span": [start, end], "sources": list(map(self._source, sources, weights))})
        return found

    def _source(self, sentence: int, weight: float) -> dict[str, Any]:
        number, span = self._places[sentence]
        named = self._sources[number].model_dump(include={"id", "title"}, exclude_none=True)
        return {
            "document": number,
            **named,
            "span": list(span),
            "text": self.whole.sentence(sentence),
            "weight": weight,
        }
