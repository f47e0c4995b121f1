"""The recipes for decoder-only models, which are told what to do in a prompt."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from faithsum_fast.attribution import attention, contextcite, generative
from faithsum_fast.engine.requests import Generate, Generation, Recipe, Rule, Score
from faithsum_fast.methods.base import Recipes, Scorer
from faithsum_fast.methods.dola import candidate_layers
from faithsum_fast.methods.settings import GUIDED, Settings
from faithsum_fast.models.base import Shape
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder, Encoded
from faithsum_fast.text.endings import paper_clean_up, whole_sentences
from faithsum_fast.text.sentences import Document, Range


class PromptedRecipes(Recipes):
    def __init__(self, settings: Settings, encoder: ChatEncoder, shape: Shape, end_tokens: Collection[int]) -> None:
        super().__init__(settings, encoder, shape, end_tokens)
        self._wording = settings.wording
        self._rule = Rule(settings.alpha, penalty=settings.repetition_penalty)
        dola_layers = candidate_layers(settings.dola_layers, shape)
        if settings.method == "adacad":
            self._rule = replace(self._rule, alpha=settings.alpha_floor, adaptive=True)
        elif settings.method == "dola":
            self._rule = replace(self._rule, dola_layers=dola_layers, convention="transformers")

    def summarize(self, document: Document, result: Summary) -> Recipe[None]:
        points: list[str] = []
        draft: list[int] = []
        if self.settings.method in GUIDED:
            find = self._extract if self.settings.attribution == "generative" else self._draft
            points, draft = yield from find(document, result)
        positive, negative = self._messages(document, points)
        request = self._request(self._prompt(result, "positive", positive))
        negative_ids = None if negative is None else self._prompt(result, "negative", negative).ids
        # With no key sentences this is the plain method, which the paper does not penalise.
        unpenalised = self.settings.preset == "paper" and self.settings.method in GUIDED and not points
        rule = Rule() if unpenalised else self._rule
        (final,) = yield [replace(request, negative=negative_ids, rule=rule, likely=draft)]
        self._end(result, final)

    def _attribute(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        prompt = self._prompt(result, "positive", self._wording.base(document.text))
        reply, sentences = self._encoder.encode_reply(summary), self._sentence_tokens(prompt, document)
        if self.settings.attribution != "attention":
            return reply, (yield from self._ablate(document, prompt, reply.ids))
        # One token more makes the summary's last token a query. Which one does not matter: it is never read.
        (mass,) = yield [Score(prompt.ids, [*reply.ids, 0], Pooling(sentences, self._head_weights))]
        return reply, partial(attention.sentence_scores, mass, sentences)

    def _messages(self, document: Document, points: Sequence[str]) -> tuple[str, str | None]:
        """The positive message and the negative one, if the method contrasts."""
        wording, method, base = self._wording, self.settings.method, self._wording.base(document.text)
        if method in ("cad", "adacad"):
            return base, wording.without_document()
        if not points:
            return base, None
        if method == "attribution-prefix":
            return wording.focus_before(document.text, points), None
        if method == "attribution-only":
            return wording.points_only(points), None
        if method == "attribution-cd-mask":
            return base, wording.base(document.masking(points))
        return wording.focus_after(document.text, points), base if method == "attribution-cd" else None

    def _draft(self, document: Document, result: Summary) -> Recipe[tuple[list[str], list[int]]]:
        """The key sentences, and the tokens written to find them."""
        prompt = self._prompt(result, "draft", self._wording.base(document.text))
        request = replace(self._request(prompt), keep=True)
        if self.settings.attribution == "attention":
            sentences = self._sentence_tokens(prompt, document)
            (draft,) = yield [replace(request, pooling=Pooling(sentences, self._head_weights))]
            result.scores = attention.sentence_scores(draft.mass, sentences, (0, len(draft.tokens)))
        else:
            (draft,) = yield [request]
            # ContextCite scores the response as it tokenises from its text, end token included.
            text = self._encoder.decode(draft.tokens, keep_controls=True)
            response = self._encoder.reencode_reply(prompt, text).ids or draft.tokens
            result.scores = (yield from self._ablate(document, prompt, response))((0, len(response)))
        result.draft, result.key_sentences = self._text(draft.tokens), self._best(result.scores)
        return [document.sentence(index) for index in result.key_sentences], draft.tokens

    def _ablate(self, document: Document, prompt: Encoded, response: Sequence[int]) -> Recipe[Scorer]:
        masks = contextcite.ablation_masks(len(document.spans))
        if self.settings.attribution == "contextcite":
            prompts = [self._encoder.encode(self._wording.base(document.keeping(mask))).ids for mask in masks]
            log_odds = yield from contextcite.exact_log_odds(prompts, lambda ids: Score(ids, response))
        else:
            sentences = self._sentence_tokens(prompt, document)
            log_odds = yield from contextcite.cached_log_odds(prompt.ids, sentences, masks, response)
        return partial(contextcite.sentence_scores, masks, log_odds)

    def _extract(self, document: Document, result: Summary) -> Recipe[tuple[list[str], list[int]]]:
        count, sentences = self.settings.key_sentences, document.sentences
        prompt = self._prompt(result, "draft", self._wording.extraction(document.text, count))
        room = max(1, min(generative.NEW_TOKENS, self._context - len(prompt.ids)))
        (listing,) = yield [Generate(prompt.ids, room, end_tokens=self._end_tokens)]
        quotes, result.draft = generative.parse(self._text(listing.tokens), count)
        sources = [generative.locate(quote, sentences) for quote in quotes]
        result.quotes = [{"text": quote, "source": source} for quote, source in zip(quotes, sources, strict=True)]
        result.key_sentences = list(dict.fromkeys(source for source in sources if source is not None))
        result.scores = [float(index in sources) for index in range(len(sentences))]
        if not quotes:
            result.warnings.append("the model listed no key sentences, so this is a plain summary")
        return quotes, listing.tokens

    def _end(self, result: Summary, final: Generation) -> None:
        settings, text = self.settings, self._text(final.tokens)
        whole = (final.finish_reason == "length" and settings.style == "brief" and whole_sentences(text)) or text
        summary = paper_clean_up(text, settings.style) if settings.preset == "paper" else whole
        self._finish(result, final, summary, dropped_end=whole != text)

    def _prompt(self, result: Summary, name: str, message: str) -> Encoded:
        return self._show(result, name, self._encoder.encode(message))

    def _request(self, prompt: Encoded) -> Generate:
        return Generate(prompt.ids, self.settings.max_new_tokens, self.settings.min_new_tokens, self._end_tokens)

    def _sentence_tokens(self, prompt: Encoded, document: Document) -> list[Range]:
        return prompt.token_ranges(document.spans, self._wording.document_start)
