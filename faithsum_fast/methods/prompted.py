"""The recipes for decoder-only models, which are told what to do in a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from faithsum_fast.attribution import contextcite, generative
from faithsum_fast.engine.requests import Generate, Generation, Recipe, Rule, Score
from faithsum_fast.methods.base import MethodContext, Scorer
from faithsum_fast.methods.dola import candidate_layers
from faithsum_fast.methods.keys import Keys, checked_keys, checked_scores, covering, given, reads_draft, scores_from
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import PLAIN, Contrast
from faithsum_fast.methods.writing import WritingRecipes
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import SEAM_TOKENS, Encoded
from faithsum_fast.text.prompts import Message
from faithsum_fast.text.sentences import Document, Range


def _rule(settings: Settings, dola_layers: tuple[int, ...]) -> Rule:
    fixed = Rule(
        settings.alpha, penalty=settings.repetition_penalty, temperature=settings.temperature, top_p=settings.top_p
    )
    return {
        Contrast.FIXED: fixed,
        Contrast.ADAPTIVE: replace(fixed, alpha=settings.alpha_floor, adaptive=True),
        Contrast.LAYERS: replace(fixed, dola_layers=dola_layers, convention="transformers"),
    }[settings.decoding.rule]


class PromptedRecipes(WritingRecipes):
    """Follows a method's entry in the table: draft if it drafts, then decode its prompts under its rule."""

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self._wording, self._method = settings.wording, settings.decoding
        self._spreads_keys = settings.sizes_itself
        self._rule = _rule(settings, candidate_layers(settings.dola_layers, context.config))
        self.repeated_sentences = self._method.repeated_sentences(settings.key_sentences)

    def fits(self, document: Document, reply: int | None) -> bool:
        sentences, count = document.sentences, 0 if reply else self.repeated_sentences
        # A token has at least a byte, which settles most documents without tokenising.
        sizes = sorted((len(text.encode(errors="replace")) for text in sentences), reverse=True)
        if len(document.text.encode(errors="replace")) + sum(sizes[:count]) <= self.room(reply):
            return True
        repeated = sum(sorted(self._encoder.counts(sentences), reverse=True)[:count]) if count else 0
        return len(self._encoder.encode_reply(document.text).ids) + repeated <= self.room(reply)

    def room(self, reply: int | None) -> int:
        if reply:
            return self.context - self._bare_tokens - SEAM_TOKENS - reply
        return self.context - self._longest_frame - self.settings.max_new_tokens

    @cached_property
    def _bare_tokens(self) -> int:
        return len(self._encoder.encode(self._wording.base("")).ids)

    @cached_property
    def _longest_frame(self) -> int:
        """The most tokens that a prompt has besides the document and its repeated sentences."""
        count, wording = self.repeated_sentences, self._wording
        messages = [*self._messages(Document("", []), [""] * count), wording.base_message("")]
        messages += [wording.focus_after("", [""] * count)] * bool(count)
        frame = max(len(self._encoder.encode(each.text).ids) for each in messages if each) + SEAM_TOKENS * (1 + count)
        if self.settings.source.quotes and self._method.drafts:
            listing = min(generative.NEW_TOKENS, self.context // 4)
            return max(frame, len(self._encoder.encode(wording.extraction("", count)).ids)) + listing
        return frame

    def summarize(self, document: Document, result: Summary, pin_prompt: bool = False) -> Recipe[None]:
        keys = (yield from self._find_keys(document, result)) if self._method.drafts else Keys([], [])
        final = yield from self._write(document, result, keys, pin_prompt)
        yield from self._end(document, result, final, {})

    def _write(self, document: Document, result: Summary, keys: Keys, pin_prompt: bool = False) -> Recipe[Generation]:
        """The final pass. Its mass is [tokens, source sentences]."""
        positive, negative = self._messages(document, keys.points)
        prompt = self._prompt(result, "positive", positive)
        # With no key sentences this is the plain method, which the paper does not penalise.
        unpenalised = self.settings.preset == "paper" and self._method.drafts and not keys.points
        request = replace(
            self._final_request(prompt, result),
            negative=None if negative is None else self._prompt(result, "negative", negative).ids,
            rule=replace(self._rule, penalty=1.0) if unpenalised else self._rule,
            draft_hint=keys.draft,
            pin_prompt=pin_prompt,
        )
        request, by_source = self._citing(request, prompt, positive, document, keys.sources)
        (final,) = yield [self._citing_early(request, by_source, document, result)]
        return by_source(final)

    def _citing(
        self, request: Generate, prompt: Encoded, message: Message, document: Document, sources: Sequence[int | None]
    ) -> tuple[Generate, Callable[[Generation], Generation]]:
        """Adds pooling for citations to the request. Also returns a function that regroups its mass by source sentence.

        `sources` are the sentences that the message's points quote. Attention on a point counts for its sentence.
        """
        if not self.settings.citations:
            return request, lambda written: written
        places = [(span, index) for span, index in zip(message.points, sources, strict=False) if index is not None]
        if (shift := message.document_start) is not None:
            places += [((start + shift, end + shift), index) for index, (start, end) in enumerate(document.spans)]
        places.sort()
        columns = torch.tensor([index for _, index in places], dtype=torch.int64, device="cpu")

        def by_source(written: Generation) -> Generation:
            mass = torch.zeros(len(written.tokens), len(document.spans), dtype=torch.float32, device="cpu")
            return written._replace(mass=mass if written.mass is None else mass.index_add_(1, columns, written.mass))

        pooling = Pooling(prompt.token_ranges([span for span, _ in places]), self._chosen_heads) if places else None
        return replace(request, pooling=pooling), by_source

    def _read(
        self, document: Document, summary: str, result: Summary, weights: Tensor, by_head: bool = False
    ) -> Recipe[tuple[Encoded, list[Range], Tensor]]:
        prompt = self._prompt(result, "positive", self._wording.base_message(document.text))
        reply, sentences = self._encoder.encode_reply(summary), self._sentence_tokens(prompt, document)
        # A dummy token at the end makes the summary's last token a query too. Its id is never read.
        (mass,) = yield [Score(prompt.ids, [*reply.ids, 0], Pooling(sentences, weights), by_head=by_head)]
        return reply, sentences, mass

    def _ablate_summary(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        prompt = self._prompt(result, "positive", self._wording.base_message(document.text))
        reply = self._encoder.encode_reply(summary)
        return reply, (yield from self._ablate(document, prompt, reply.ids))

    def _messages(self, document: Document, points: Sequence[str]) -> tuple[Message, Message | None]:
        """The positive message and the negative one, if the method contrasts."""
        method = PLAIN if self._method.drafts and not points else self._method
        negative = method.negative and method.negative.write(self._wording, document, points)
        return method.positive.write(self._wording, document, points), negative

    def _find_keys(self, document: Document, result: Summary) -> Recipe[Keys]:
        """The user's own key sentences or scores win over the attribution source."""
        function, sentences = self.settings.attribution, document.sentences
        if (listed := given(result, "key_sentences")) is not None:
            return self._quoted(result, checked_keys(listed, sentences, "the column of key sentences"))
        if (scores := given(result, "scores")) is not None:
            return self._scored(document, result, checked_scores(scores, len(sentences), "the column of scores"))
        if callable(function) and not reads_draft(function):
            return self._scored(document, result, scores_from(function, sentences))
        return (yield from (self._extract if self.settings.source.quotes else self._draft)(document, result))

    def _quoted(self, result: Summary, quotes: Sequence[tuple[str, int | None]], draft: Sequence[int] = ()) -> Keys:
        result.quotes = [{"text": text, "source": source} for text, source in quotes]
        result.key_sentences = list(dict.fromkeys(source for _, source in quotes if source is not None))
        return Keys([text for text, _ in quotes], [source for _, source in quotes], draft)

    def _scored(
        self,
        document: Document,
        result: Summary,
        scores: list[float],
        by_sentence: Sequence[Sequence[float]] = (),
        draft: Sequence[int] = (),
    ) -> Keys:
        """`by_sentence` has the scores for each sentence of the draft."""
        result.scores, result.key_sentences = scores, covering(scores, by_sentence, self.settings.key_sentences)
        shown = sorted(result.key_sentences) if self._spreads_keys else result.key_sentences
        return Keys([document.sentence(index) for index in shown], shown, draft)

    def _draft(self, document: Document, result: Summary) -> Recipe[Keys]:
        """Writes a plain summary, and scores the source sentences for it."""
        prompt = self._prompt(result, "draft", self._wording.base_message(document.text))
        sentences = self._sentence_tokens(prompt, document)
        request = replace(
            self._request(prompt), pin_prompt=True, reserve_tokens=self._second_pass_slots(prompt, document)
        )
        pooling = Pooling(sentences, self._scoring_heads) if self.settings.source.pools else None
        (draft,) = yield [replace(request, pooling=pooling)]
        text, kept, _ = self._kept(draft) if self._length else (self._text(draft.tokens), [], False)
        result.draft = self._length.laid_out([text[start:end] for start, end in kept])[0] if kept else text
        if callable(function := self.settings.attribution):
            return self._scored(
                document, result, scores_from(function, document.sentences, result.draft), (), draft.tokens
            )
        if pooling:
            score, tokens = self._scorer(draft.mass, sentences), draft.tokens
        else:
            # The context-cite library tokenises the response again from its text, end token included, so we do too.
            reply = self._encoder.decode_reply(prompt, draft.tokens)
            tokens = self._encoder.reencode_reply(prompt, reply).ids or draft.tokens
            score = yield from self._ablate(document, prompt, tokens)
        own = self._token_ranges(tokens, kept) if self._spreads_keys else []
        return self._scored(document, result, score((0, len(tokens))), list(map(score, own)), draft.tokens)

    def _second_pass_slots(self, prompt: Encoded, document: Document) -> int:
        """The most cache slots that the final pass needs besides the draft's prompt."""
        method, sizes = self._method, [end - start for start, end in self._sentence_tokens(prompt, document)]
        written = self.settings.max_new_tokens * method.sequences
        if method.negative and method.negative.copies_document:
            return len(prompt.ids) + written
        return sum(sorted(sizes, reverse=True)[: self.repeated_sentences]) + written

    def _ablate(self, document: Document, prompt: Encoded, response: Sequence[int]) -> Recipe[Scorer]:
        masks = contextcite.ablation_masks(len(document.spans))
        if self.settings.source.masks_cache:
            sentences = self._sentence_tokens(prompt, document)
            log_odds = yield from contextcite.cached_log_odds(prompt.ids, sentences, masks, response)
        else:
            prompts = [self._encoder.encode(self._wording.base(document.keeping(mask))).ids for mask in masks]
            log_odds = yield from contextcite.exact_log_odds(prompts, lambda ids: Score(ids, response))
        return partial(contextcite.sentence_scores, masks, log_odds)

    def _extract(self, document: Document, result: Summary) -> Recipe[Keys]:
        """Asks the model to list the key sentences."""
        count, sentences = self.settings.key_sentences, document.sentences
        prompt = self._prompt(result, "draft", Message(self._wording.extraction(document.text, count)))
        room = max(1, min(generative.NEW_TOKENS, self.context - len(prompt.ids)))
        (listing,) = yield [Generate(prompt.ids, room, end_tokens=self._end_tokens)]
        quotes, result.draft = generative.parse(self._text(listing.tokens), count)
        sources = [generative.locate(quote, sentences) for quote in quotes]
        result.scores = [float(index in sources) for index in range(len(sentences))]
        if not quotes:
            result.warnings.append("the model listed no key sentences, so this is a plain summary")
        return self._quoted(result, list(zip(quotes, sources, strict=True)), listing.tokens)

    def _prompt(self, result: Summary, name: str, message: Message) -> Encoded:
        return self._show(result, name, self._encoder.encode(message.text))

    def _sentence_tokens(self, prompt: Encoded, document: Document) -> list[Range]:
        return prompt.token_ranges(document.spans, self._wording.base_message("").document_start or 0)
