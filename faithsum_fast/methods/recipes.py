"""Summarising and citing one document. A recipe asks the engine for work and holds no loop over tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from faithsum_fast.attribution import attention, contextcite, generative
from faithsum_fast.engine.requests import Generate, Recipe, Rule, Score
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.dola import candidate_layers
from faithsum_fast.methods.settings import GUIDED, Settings
from faithsum_fast.models.base import Shape
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder, Encoded
from faithsum_fast.text.endings import paper_clean_up, whole_sentences
from faithsum_fast.text.sentences import Document, Range, split_sentences

Scorer = Callable[[Range], list[float]]  # from a range of a summary's tokens to a score for each source sentence


class Recipes:
    def __init__(self, settings: Settings, encoder: ChatEncoder, shape: Shape, end_tokens: Collection[int]) -> None:
        self._settings, self._encoder, self._context, self._end_tokens = settings, encoder, shape.context, end_tokens
        self._wording = settings.wording
        self._head_weights = attention.head_weights(shape, settings.attention_layers)
        self._rule = Rule(settings.alpha, penalty=settings.repetition_penalty)
        dola_layers = candidate_layers(settings.dola_layers, shape)
        if settings.method == "adacad":
            self._rule = replace(self._rule, alpha=settings.alpha_floor, adaptive=True)
        elif settings.method == "dola":
            self._rule = replace(self._rule, dola_layers=dola_layers, convention="transformers")

    def summarize(self, document: Document, result: Summary) -> Recipe[None]:
        points: list[str] = []
        if self._settings.method in GUIDED:
            find = self._extract if self._settings.attribution == "generative" else self._draft
            points = yield from find(document, result)
        positive, negative = self._messages(document, points)
        request = self._request(self._prompt(result, "positive", positive))
        negative_ids = None if negative is None else self._prompt(result, "negative", negative).ids
        # With no key sentences this is the plain method, which the paper does not penalise.
        unpenalised = self._settings.preset == "paper" and self._settings.method in GUIDED and not points
        (final,) = yield [replace(request, negative=negative_ids, rule=Rule() if unpenalised else self._rule)]
        result.token_ids, result.finish_reason = final.tokens, final.finish_reason
        self._finish(result, self._text(final.tokens))

    def cite(self, document: Document, result: Summary) -> Recipe[None]:
        summary = result.input.get("summary")
        if not isinstance(summary, str) or not summary.strip():
            raise FaithsumError("there is no `summary` to cite: it must be some text")
        prompt = self._prompt(result, "positive", self._wording.base(document.text))
        reply, sentences = self._encoder.encode_reply(summary), self._sentence_tokens(prompt, document)
        if self._settings.attribution == "attention":
            # One token more makes the summary's last token a query. Which one does not matter: it is never read.
            (mass,) = yield [Score(prompt.ids, [*reply.ids, 0], Pooling(sentences, self._head_weights))]
            score: Scorer = partial(attention.sentence_scores, mass, sentences)
        else:
            score = yield from self._ablate(document, prompt, reply.ids)
        spans = split_sentences(summary)
        result.summary, result.scores = summary, score((0, len(reply.ids)))
        result.citations = [
            {"span": list(span), "sources": self._best(score(tokens))}
            for span, tokens in zip(spans, reply.token_ranges(spans), strict=True)
        ]

    def _messages(self, document: Document, points: Sequence[str]) -> tuple[str, str | None]:
        """The positive message and the negative one, if the method contrasts."""
        wording, method, base = self._wording, self._settings.method, self._wording.base(document.text)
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

    def _draft(self, document: Document, result: Summary) -> Recipe[list[str]]:
        prompt = self._prompt(result, "draft", self._wording.base(document.text))
        request = replace(self._request(prompt), keep=True)
        if self._settings.attribution == "attention":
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
        return [document.sentence(index) for index in result.key_sentences]

    def _ablate(self, document: Document, prompt: Encoded, response: Sequence[int]) -> Recipe[Scorer]:
        masks = contextcite.ablation_masks(len(document.spans))
        if self._settings.attribution == "contextcite":
            prompts = [self._encoder.encode(self._wording.base(document.keeping(mask))).ids for mask in masks]
            log_odds = yield from contextcite.exact_log_odds(prompts, response)
        else:
            sentences = self._sentence_tokens(prompt, document)
            log_odds = yield from contextcite.cached_log_odds(prompt.ids, sentences, masks, response)
        return partial(contextcite.sentence_scores, masks, log_odds)

    def _extract(self, document: Document, result: Summary) -> Recipe[list[str]]:
        count, sentences = self._settings.key_sentences, document.sentences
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
        return quotes

    def _finish(self, result: Summary, text: str) -> None:
        settings = self._settings
        if result.finish_reason == "length":
            warning = f"the summary was cut at the limit of {settings.max_new_tokens} new tokens"
            if settings.style == "brief" and (whole := whole_sentences(text)) and whole != text:
                text, warning = whole, f"{warning}; its unfinished last sentence was dropped"
            result.warnings.append(warning)
        result.summary = paper_clean_up(text, settings.style) if settings.preset == "paper" else text
        if not result.summary:
            result.warnings.append("the summary is empty")

    def _prompt(self, result: Summary, name: str, message: str) -> Encoded:
        prompt = self._encoder.encode(message)
        if self._settings.show_prompts:
            result.prompts = (result.prompts or {}) | {name: prompt.text}
        return prompt

    def _request(self, prompt: Encoded) -> Generate:
        return Generate(prompt.ids, self._settings.max_new_tokens, self._settings.min_new_tokens, self._end_tokens)

    def _sentence_tokens(self, prompt: Encoded, document: Document) -> list[Range]:
        return prompt.token_ranges(document.spans, self._wording.document_start)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._encoder.decode(tokens[:-1] if tokens[-1] in self._end_tokens else tokens).strip()

    def _best(self, scores: Sequence[float]) -> list[int]:
        """By falling score; the sort is stable, so ties go to the earlier sentence."""
        return sorted(range(len(scores)), key=lambda index: -scores[index])[: self._settings.key_sentences]
