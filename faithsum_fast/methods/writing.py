"""How a prompted model's text is asked for, stopped at its length and made into a summary."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from faithsum_fast.attribution import heads
from faithsum_fast.checking.support import Verdict
from faithsum_fast.engine.requests import Generate, Generation, Recipe
from faithsum_fast.methods.base import MethodContext, Recipes, Scorer, Sentence, citation_of
from faithsum_fast.methods.listener import CitationListener
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.stopping import Stop
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import Encoded
from faithsum_fast.text.endings import paper_clean_up, whole_sentences
from faithsum_fast.text.sentences import Document, Range


class WritingRecipes(Recipes):
    """The part of a decoder-only model's recipes that does not depend on the method."""

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self._length, self._listener = settings.length, context.listener

    def _request(self, prompt: Encoded) -> Generate:
        settings = self.settings
        stop = self._stop() if self._length else None
        return Generate(prompt.ids, settings.max_new_tokens, settings.min_new_tokens, self._end_tokens, stop=stop)

    def _final_request(self, prompt: Encoded, result: Summary | None = None) -> Generate:
        """The listener hears its text, if it is a `result`'s."""
        request = replace(self._request(prompt), seed=self.settings.seed, logprobs=self.settings.logprobs)
        if not (result and (listener := self._listener)):
            return request

        def tell(sentences: Sequence[str]) -> None:
            listener.text(result, self._length.laid_out(sentences)[0])

        return replace(request, stop=replace(self._stop(), tell=tell))

    def _citing_early(
        self, request: Generate, by_source: Callable[[Generation], Generation], document: Document, result: Summary
    ) -> Generate:
        """Tells a listener of each sentence's citation once the next has begun. A part's result has no spans."""
        listener, told = self._listener, 0
        if not (isinstance(listener, CitationListener) and request.pooling and result.spans):
            return request

        def watch(written: Generation) -> None:
            nonlocal told
            if len(self.settings.splitting.spans(self._text(written.tokens))) - 1 > told:
                told += 1
                sentences = self._kept_sentences(by_source(written)._replace(finish_reason="stop"))[:told]
                listener.cited(result, [citation_of(document, sentence) for sentence in sentences])

        return replace(request, watch=watch)

    def _stop(self) -> Stop:
        return Stop(self._length, self.settings.splitting, self._encoder)

    def _kept(self, written: Generation) -> tuple[str, list[Range], bool]:
        """The decoded text, the ranges of it that the summary keeps, and whether an unfinished end was dropped."""
        settings, text = self.settings, self._text(written.tokens)
        if settings.preset == "paper" and not self._length:
            return text, paper_clean_up(text, settings.style), False
        is_cut = written.finish_reason == "length" and (settings.style == "brief" or bool(self._length))
        whole = (is_cut and whole_sentences(text, settings.splitting)) or text
        kept = self._length.keep(whole, settings.splitting).sentences if self._length else [(0, len(whole))]
        return text, kept, whole != text

    def _citing_scorer(self, written: Generation) -> Scorer:
        assert written.mass is not None
        return partial(heads.sentence_scores, written.mass)

    def _kept_sentences(self, written: Generation) -> list[Sentence]:
        (text, kept, _), score = self._kept(written), self._citing_scorer(written)
        if not self._length:
            return self._sentences(written.tokens, kept, score)
        summary, spans = self._length.laid_out([text[start:end] for start, end in kept])
        places = zip(spans, self._token_ranges(written.tokens, kept), strict=True)
        return [self._sentence(summary[start:end], start, tokens, score, True) for (start, end), tokens in places]

    def _end(self, document: Document, result: Summary, final: Generation, known: dict[str, Verdict]) -> Recipe[None]:
        text, kept, dropped_end = self._kept(final)
        summary = self._length.laid_out([text[start:end] for start, end in kept])[0]
        self._finish(result, final, summary, dropped_end)
        result.logprobs = final.logprobs
        if self._length.words and self._length.keep(text, self.settings.splitting).cut:
            result.finish_reason = "length"
            result.warnings.append(self._length.cut_warning)
        if self.settings.citations:
            yield from self._set_citations(document, result, self._kept_sentences(final), known)

    def _token_ranges(self, tokens: Sequence[int], kept: Sequence[Range]) -> list[Range]:
        """The tokens that write each of these ranges of the stripped text."""
        whole = self._encoder.decode(tokens)
        margin = len(whole) - len(whole.lstrip())
        return [self._encoder.tokens_at(tokens, margin + start, margin + end) for start, end in kept]
