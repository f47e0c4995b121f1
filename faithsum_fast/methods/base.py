"""What the recipes for every kind of model share: citing, checking, and how a summary ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from faithsum_fast.attribution import attention, evidence, heads
from faithsum_fast.attribution.heads import Head
from faithsum_fast.checking.support import Checker, Verdict
from faithsum_fast.engine.requests import Generation, Recipe
from faithsum_fast.methods.checks import Checks
from faithsum_fast.methods.listener import Listener
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.tasks import summary_to_cite
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder, Encoded
from faithsum_fast.text.overlap import ranked
from faithsum_fast.text.sentences import Document, Range

Scorer = Callable[[Range], list[float]]  # from a range of a summary's tokens to a score for each source sentence


class MethodContext(NamedTuple):
    """What recipes know of the model. `heads` and `checker` are None unless the settings need them."""

    encoder: ChatEncoder
    config: ModelConfig
    end_tokens: Collection[int]
    heads: Sequence[Head] | None = None
    checker: Checker | None = None
    listener: Listener | None = None


class Sentence(NamedTuple):
    """One sentence of a summary, with the source sentences that it cites."""

    text: str
    start: int  # the offset of its first character in the summary
    tokens: Range  # of the generated or given tokens
    sources: list[int]
    weights: Sequence[float] = ()  # one for each source
    attention: float | None = None  # of the citing heads, on the whole document; other scores have no such scale


class Recipes(ABC):
    """The recipes for one kind of model under one call's settings. It owns the head weights that they pool with.

    A recipe is a generator that asks the engine for work on one document, and holds no loop over tokens. All that
    is known about a document lives in its recipe, so one object serves every document of a call.
    """

    cuts_by_itself = False  # whether it shortens a long document itself under `long="truncate"`
    repeated_sentences = 0  # the most of a document's sentences that one prompt holds twice

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        self.settings, self._encoder, self._end_tokens = settings, context.encoder, context.end_tokens
        self.context, self._checks = context.config.context, Checks(settings, context)
        self._all_heads = attention.head_weights(context.config, settings.attention_layers)
        self._chosen_heads = (
            self._all_heads if context.heads is None else heads.head_weights(context.config, context.heads)
        )

    @abstractmethod
    def summarize(self, document: Document, result: Summary, pin_prompt: bool = False) -> Recipe[None]:
        """Fills in the result. With `pin_prompt`, the prompt stays cached for the caller's next request."""

    @abstractmethod
    def fits(self, document: Document, reply: int | None) -> bool:
        """Whether the longest prompt and its output fit the context. `reply` counts a given summary's tokens."""

    @abstractmethod
    def room(self, reply: int | None) -> int:
        """About how many tokens are left for a document and its repeated sentences."""

    @abstractmethod
    def _read(
        self, document: Document, summary: str, result: Summary, weights: Tensor, by_head: bool = False
    ) -> Recipe[tuple[Encoded, list[Range], Tensor]]:
        """Reads the summary as the model's answer. Returns its tokens, those of the source sentences, and the mass.

        Row t of the mass predicted token t, and one more row has the last token as its query.
        """

    @abstractmethod
    def _ablate_summary(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        """The summary's tokens, and a function that gives ContextCite's scores for any range of them."""

    def read_by_head(self, document: Document, summary: str) -> Recipe[tuple[Encoded, Tensor]]:
        """The summary's tokens, and the mass [tokens + 1, layers, heads, sentences]."""
        reply, _, mass = yield from self._read(document, summary, Summary(None, {}, {}), self._all_heads, by_head=True)
        return reply, mass

    def cite(self, document: Document, result: Summary) -> Recipe[None]:
        summary = summary_to_cite(result)
        if self.settings.source.pools:
            reply, sources, mass = yield from self._read(document, summary, result, self._scoring_heads)
            score = self._scorer(mass, sources)
        else:
            reply, score = yield from self._ablate_summary(document, summary, result)
        spans, by_heads = self.settings.splitting.spans(summary), self.settings.source.calibrated
        result.summary, result.scores = summary, padded(score((0, len(reply.ids))), document)
        sentences = [
            self._sentence(summary[start:end], start, tokens, score, by_heads)
            for (start, end), tokens in zip(spans, reply.token_ranges(spans), strict=True)
        ]
        yield from self._set_citations(document, result, sentences, {})

    def check_again(self, document: Document, result: Summary) -> Recipe[None]:
        """Checks the result's citations against this document, if the settings check."""
        if self.settings.checks:
            spans = [(*citation["span"], citation["sources"]) for citation in result.citations or ()]
            sentences = [Sentence(str(result)[start:end], start, (0, 0), sources) for start, end, sources in spans]
            yield from self._checks.annotate(document, result, sentences, {})

    @property
    def _scoring_heads(self) -> Tensor:
        return self._chosen_heads if self.settings.source.calibrated else self._all_heads

    def _scorer(self, mass: Tensor, sentences: Sequence[Range]) -> Scorer:
        """Scores sentences from attention mass [tokens, sentences] that was pooled with `_scoring_heads`."""
        if self.settings.source.calibrated:
            return partial(heads.sentence_scores, mass)
        return partial(attention.sentence_scores, mass, sentences)

    def _best(self, scores: Sequence[float]) -> list[int]:
        return ranked(scores)[: self.settings.key_sentences]

    def _sentence(self, text: str, start: int, tokens: Range, score: Scorer, by_heads: bool) -> Sentence:
        scores = score(tokens)
        sources, weights = evidence.cited(scores, self.settings.key_sentences, by_heads)
        return Sentence(text, start, tokens, sources, weights, sum(scores) if by_heads else None)

    def _sentences(
        self, tokens: Sequence[int], kept: Sequence[Range], score: Scorer, by_heads: bool = True
    ) -> list[Sentence]:
        """The summary's sentences. The summary is the `kept` ranges of the decoded tokens, joined by spaces."""
        whole = self._encoder.decode(self._unended(tokens))
        margin, start, sentences = len(whole) - len(whole.lstrip()), 0, []
        for low, high in kept:
            piece = whole[margin + low : margin + high]
            for first, last in self.settings.splitting.spans(piece):
                own = self._encoder.tokens_at(tokens, margin + low + first, margin + low + last)
                sentences.append(self._sentence(piece[first:last], start + first, own, score, by_heads))
            start += len(piece) + 1
        return sentences

    def _set_citations(
        self, document: Document, result: Summary, sentences: Sequence[Sentence], known: dict[str, Verdict]
    ) -> Recipe[None]:
        result.citations = [citation_of(document, sentence) for sentence in sentences]
        if self.settings.checks:
            yield from self._checks.annotate(document, result, sentences, known)

    def _finish(self, result: Summary, final: Generation, summary: str, dropped_end: bool = False) -> None:
        result.summary, result.token_ids, result.finish_reason = summary, list(final.tokens), final.finish_reason
        if final.finish_reason == "length":
            warning = f"the summary was cut at the limit of {self.settings.max_new_tokens} new tokens"
            result.warnings.append(f"{warning}; its unfinished last sentence was dropped" if dropped_end else warning)
        if not summary:
            result.warnings.append("the summary is empty")

    def _show(self, result: Summary, name: str, prompt: Encoded) -> Encoded:
        if self.settings.show_prompts:
            result.prompts = (result.prompts or {}) | {name: prompt.text}
        return prompt

    def _unended(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[:-1] if tokens[-1] in self._end_tokens else tokens

    def _text(self, tokens: Sequence[int]) -> str:
        return self._encoder.decode(self._unended(tokens)).strip()


def citation_of(document: Document, sentence: Sentence) -> dict[str, Any]:
    """Some source always scores best, so a sentence with no evidence loses its sources here."""
    text, start, _, sources, weights, attention = sentence
    if attention is not None and not evidence.has_evidence(text, map(document.sentence, sources), attention):
        sources, weights = [], []
    return {"span": [start, start + len(text)], "sources": sources, "weights": list(weights)}


def padded(scores: list[float], document: Document) -> list[float]:
    """A score for every sentence: those that were cut off the end of a long document get 0."""
    return scores + [0.0] * (len(document.spans) - len(scores))
