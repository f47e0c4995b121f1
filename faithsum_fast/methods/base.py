"""What the recipes for every kind of model share: citing, and how a summary ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from faithsum_fast.attribution import attention
from faithsum_fast.engine.requests import Generation, Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.settings import Settings
from faithsum_fast.models.base import Shape
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder, Encoded
from faithsum_fast.text.sentences import Document, Range, split_sentences

Scorer = Callable[[Range], list[float]]  # from a range of a summary's tokens to a score for each source sentence


class Recipes(ABC):
    """A recipe asks the engine for work on one document, and holds no loop over tokens."""

    def __init__(self, settings: Settings, encoder: ChatEncoder, shape: Shape, end_tokens: Collection[int]) -> None:
        self.settings, self._encoder, self._context, self._end_tokens = settings, encoder, shape.context, end_tokens
        self._head_weights = attention.head_weights(shape, settings.attention_layers)

    @abstractmethod
    def summarize(self, document: Document, result: Summary) -> Recipe[None]: ...

    @abstractmethod
    def _attribute(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        """Reads the summary as the model's answer. Returns its tokens, and what scores the source for some of them."""

    def cite(self, document: Document, result: Summary) -> Recipe[None]:
        summary = result.input.get("summary")
        if not isinstance(summary, str) or not summary.strip():
            raise FaithsumError("there is no `summary` to cite: it must be some text")
        reply, score = yield from self._attribute(document, summary, result)
        spans = split_sentences(summary)
        result.summary, result.scores = summary, score((0, len(reply.ids)))
        result.citations = [
            {"span": list(span), "sources": self._best(score(tokens))}
            for span, tokens in zip(spans, reply.token_ranges(spans), strict=True)
        ]

    def _finish(self, result: Summary, final: Generation, summary: str, dropped_end: bool = False) -> None:
        result.summary, result.token_ids, result.finish_reason = summary, final.tokens, final.finish_reason
        if final.finish_reason == "length":
            warning = f"the summary was cut at the limit of {self.settings.max_new_tokens} new tokens"
            result.warnings.append(f"{warning}; its unfinished last sentence was dropped" if dropped_end else warning)
        if not summary:
            result.warnings.append("the summary is empty")

    def _show(self, result: Summary, name: str, prompt: Encoded) -> Encoded:
        if self.settings.show_prompts:
            result.prompts = (result.prompts or {}) | {name: prompt.text}
        return prompt

    def _text(self, tokens: Sequence[int]) -> str:
        return self._encoder.decode(tokens[:-1] if tokens[-1] in self._end_tokens else tokens).strip()

    def _best(self, scores: Sequence[float]) -> list[int]:
        """By falling score; the sort is stable, so ties go to the earlier sentence."""
        return sorted(range(len(scores)), key=lambda index: -scores[index])[: self.settings.key_sentences]
