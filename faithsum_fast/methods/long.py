"""Documents past the model's context: read in parts, cut, or refused."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from faithsum_fast.engine.requests import Fork, Recipe
from faithsum_fast.errors import INPUT_CUT, TOO_LONG, FaithsumError
from faithsum_fast.methods.answers import is_unanswered, refuse
from faithsum_fast.methods.base import MethodContext, Recipes
from faithsum_fast.methods.keys import has_own_keys
from faithsum_fast.methods.listener import Progress
from faithsum_fast.methods.parts import Origin, Text, no_room
from faithsum_fast.methods.rows import error_text
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.tasks import Task
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import BLOCK
from faithsum_fast.text.overlap import Overlap, ranked, words_of
from faithsum_fast.text.sentences import Document

IN_PARTS = "the document is too long for the model's context, so"
LEAST_ROOM = 32  # tokens that the context must leave for a part
LEAST_SHRINKING = 0.9  # a round's notes may be at most this share of its input, or the rounds might never end
MOST_CHARACTERS_A_TOKEN = 64  # a text with more characters than this for each token of context cannot fit
ENOUGH_CONTEXTS = 4  # sentences that have this many contexts' tokens one by one cannot fit together

# The fields of a result that hold no sentence index, and so are copied from the last pass as they are.
_BROUGHT_BACK = ("summary", "token_ids", "finish_reason", "draft", "copy_gates", "logprobs", "prompts", "warnings")


class _Note(NamedTuple):
    """A sentence that stands for some of a part in the next round."""

    text: str
    origin: Origin


class LongDocumentHandler:
    """Runs a task on a document of any length. One that does not fit is read in parts, cut or refused, by `long`."""

    def __init__(
        self, task: Task, settings: Settings, context: MethodContext, make: Callable[[Settings, MethodContext], Recipes]
    ) -> None:
        """Parts and notes are read unchecked. The check comes last, and reads the user's whole document."""
        self._task, self._recipes, self._encoder = task, make(settings, context), context.encoder
        unchecked, self._listener = replace(settings, check=False), context.listener
        self._fill, self._fill_last = task.fill(self._recipes), task.fill(make(unchecked, context))
        self._fill_part = task.fill(make(replace(unchecked, bullets=False), context._replace(listener=None)))
        self._repeated_sentences = task.repeated_sentences(self._recipes)

    def fits(self, document: Document) -> bool:
        """For a summary that is yet to be written."""
        return self._fits(None, document)

    def check(self, document: Document, result: Summary) -> Recipe[None]:
        return self._recipes.check_again(document, result)

    def fill(self, document: Document, result: Summary, progress: Progress | None = None) -> Recipe[None]:
        recipes, mode = self._recipes, self._recipes.settings.long
        reply = self._task.given_tokens(self._encoder, result)
        fits = partial(self._fits, reply)
        if mode == "error" and len(document.text) > MOST_CHARACTERS_A_TOKEN * recipes.context:
            raise FaithsumError(
                f"{TOO_LONG}: {len(document.text):,} characters exceed a context of {recipes.context:,} tokens"
            )
        cuts_by_itself = mode == "truncate" and recipes.cuts_by_itself
        if cuts_by_itself and len(document.text) > MOST_CHARACTERS_A_TOKEN * recipes.context + BLOCK:
            return (yield from self._fill_from_opening(document, result))
        if mode == "error" or cuts_by_itself or fits(document):
            return (yield from self._fill(document, result))
        if (room := recipes.room(reply)) < LEAST_ROOM:
            raise no_room()
        if recipes.settings.decoding.drafts and has_own_keys(result):
            raise FaithsumError(f"{TOO_LONG} for the model's context, and given key sentences or scores need it whole")
        # A prompt holds its key sentences twice, so each sentence must be short enough to leave room for that.
        longest = room // (2 + 2 * self._repeated_sentences)
        origins = ([index] for index in range(len(document.spans)))
        text: Text | None
        if mode == "truncate":
            opening = Text.of(document, origins, self._encoder, longest, ENOUGH_CONTEXTS * recipes.context)
            text, warning = self._cut(document, opening, fits)
        else:
            whole = Text.of(document, origins, self._encoder, longest)
            progress = progress or Progress(self._listener, result)
            text, warning = yield from self._condense(whole, result, fits, room, longest, progress)
        if text is None:
            refuse(result, recipes.settings)
        else:
            yield from self._fill_from(text.document, text.origins, document, result)
        result.warnings.insert(0, warning)

    def _fill_from(self, read: Document, origins: Sequence[Origin], whole: Document, result: Summary) -> Recipe[None]:
        """Fills in the result for a whole document from a shorter text that stands for it."""
        # From the locations, a refusal knows whether there were several documents.
        final = replace(blank(result), locations=result.locations)
        yield from self._fill_last(read, final)
        self._bring_back(final, origins, result, len(whole.spans))
        yield from self._recipes.check_again(whole, result)

    def _fill_from_opening(self, document: Document, result: Summary) -> Recipe[None]:
        """For recipes that cut at a token. They would tokenise all of a huge document at once to find it."""
        opening = document.opening(MOST_CHARACTERS_A_TOKEN * self._recipes.context)
        yield from self._fill_from(opening, [[index] for index in range(len(opening.spans))], document, result)
        (tokens,) = self._encoder.counts([document.text])
        others = [warning for warning in result.warnings if not warning.startswith(INPUT_CUT)]
        result.warnings = [f"{INPUT_CUT} to the first {self._recipes.context:,} of about {tokens:,} tokens", *others]

    def _cut(self, document: Document, opening: Text, fits: Callable[[Document], bool]) -> tuple[Text, str]:
        """The sentences that fit, and the warning. `opening` is a start of the document that does not."""
        ends = range(1, len(opening.sizes) + 1)
        if not (count := bisect_left(ends, True, key=lambda end: not fits(opening.document.part(0, end)))):
            raise no_room()
        kept, unread = opening.part(0, count), document.text[opening.document.spans[-1][1] :].strip()
        tokens = sum(opening.sizes) + self._encoder.counts([unread])[0]
        share = f"about {tokens - sum(kept.sizes):,} of its {tokens:,} tokens were dropped"
        return kept, f"{INPUT_CUT} after {kept.origins[-1][0] + 1:,} of its {len(document.spans):,} sentences: {share}"

    def _fits(self, reply: int | None, document: Document) -> bool:
        text, context = document.text, self._recipes.context
        too_long = len(text) > MOST_CHARACTERS_A_TOKEN * context or self._encoder.surely_exceeds(text, context)
        return not too_long and self._recipes.fits(document, reply)

    def _condense(
        self, text: Text, result: Summary, fits: Callable[[Document], bool], room: int, longest: int, progress: Progress
    ) -> Recipe[tuple[Text | None, str]]:
        """Replaces each part by notes on it, until all the notes fit. None if no part answers the question."""
        counts: list[int] = []
        while not fits(text.document):
            repeated = sorted(text.sizes, reverse=True)[: self._repeated_sentences]
            parts = text.parts(fits, room - sum(repeated))
            progress.add(len(parts))
            (results,) = yield [Fork([self._read(part, result, progress) for part in parts])]
            for number, each in enumerate(results, 1):
                if each.error is not None:
                    raise FaithsumError(f"in part {number} of {len(parts)}: {each.error}")
            if not counts:
                result.parts = [
                    {"sentences": [part.origins[0][0], part.origins[-1][0] + 1]} | self._task.written(each)
                    for part, each in zip(parts, results, strict=True)
                ]
            counts.append(len(parts))
            if not (
                notes := [self._notes(*pair) for pair in zip(parts, results, strict=True) if not is_unanswered(pair[1])]
            ):
                break
            joined = Document.in_paragraphs([[note.text for note in own] for own in notes])
            before, origins = sum(text.sizes), [note.origin for note in chain(*notes)]
            text = Text.of(joined, origins, self._encoder, longest)
            if sum(text.sizes) > LEAST_SHRINKING * before and not fits(text.document):
                raise no_room()
        rounds = "".join(f", their notes in {count}" for count in counts[1:])
        how = f"it was read in {counts[0]} parts{rounds}" if counts else "its longest sentences were read in pieces"
        return (text if fits(text.document) else None), f"{IN_PARTS} {how}"

    def _read(self, part: Text, whole: Summary, progress: Progress) -> Recipe[Summary]:
        result = blank(whole)
        try:
            yield from self._fill_part(part.document, result)
        except Exception as error:
            result.error = error_text(error)
        result.scores = result.prompts = None  # unused, and over a book's parts they would take much memory
        progress.advance()
        return result

    def _notes(self, part: Text, result: Summary) -> list[_Note]:
        """The part's summary, then its key sentences in their order, as far as half the part's length allows."""
        overlap, most = Overlap(part.document.sentences), self._recipes.settings.key_sentences
        notes, room = [], sum(part.sizes) // 2
        # An invented answer would pass for the document's own words, so a question's notes are only what it cites.
        if self._task.written(result) and self._recipes.settings.question is None:
            summary = Document.split(str(result), splitter=self._recipes.settings.splitting)
            cited = {tuple(citation["span"]): citation["sources"] for citation in result.citations or ()}
            for span, sentence in zip(summary.spans, summary.sentences, strict=True):
                sources = cited.get(span) or ranked(overlap.scores(words_of(sentence)))[:1]
                notes.append(_Note(sentence, _interleaved(part.origins[index] for index in sources)[:most]))
            keys = result.key_sentences or ranked(overlap.scores(words_of(summary.text)))[:most]
            room -= self._encoder.counts([summary.text])[0]
        else:
            keys = _interleaved(citation["sources"] for citation in result.citations or ())
            keys = keys or result.key_sentences or ranked(overlap.scores(words_of(str(result))))[:most]
        kept: list[int] = []
        for index in keys or [0]:
            if part.sizes[index] <= room or not (notes or kept):
                kept, room = [*kept, index], room - part.sizes[index]
        return notes + [_Note(part.document.sentence(index), part.origins[index]) for index in sorted(kept)]

    def _bring_back(self, final: Summary, origins: Sequence[Origin], result: Summary, sentences: int) -> None:
        """Copies the last pass's result, mapping its sentence indices from the notes to the user's document."""

        def sources(indices: Iterable[int]) -> list[int]:
            return _interleaved(origins[index] for index in indices)[: self._recipes.settings.key_sentences]

        for name in _BROUGHT_BACK:
            setattr(result, name, getattr(final, name))
        if final.scores is not None:
            result.scores = [0.0] * sentences
            for origin, score in zip(origins, final.scores, strict=True):
                result.scores[origin[0]] += score
        if final.key_sentences is not None:
            result.key_sentences = sources(final.key_sentences)
        if final.quotes is not None:
            result.quotes = [
                q if q["source"] is None else q | {"source": origins[q["source"]][0]} for q in final.quotes
            ]
        if final.citations is not None:
            result.citations = [_traced(each, origins, sources(each["sources"])) for each in final.citations]


def _traced(citation: dict[str, Any], origins: Sequence[Origin], sources: list[int]) -> dict[str, Any]:
    """A citation of notes, as one of the sentences behind them. A note's weight is split evenly among those."""
    weights = dict.fromkeys(sources, 0.0)
    for note, weight in zip(citation["sources"], citation["weights"], strict=True):
        for index in weights.keys() & origins[note]:
            weights[index] += weight / len(weights.keys() & origins[note])
    return {"span": citation["span"], "sources": sources, "weights": list(weights.values())}


def blank(result: Summary) -> Summary:
    """A result for some text that stands for the same row."""
    return Summary(result.id, result.input, result.settings)


def _interleaved(rankings: Iterable[Sequence[int]]) -> list[int]:
    """The first of each, then the second of each, and so on, without repeats."""
    return [index for index in dict.fromkeys(chain(*zip_longest(*rankings))) if index is not None]
