"""The recipes for encoder-decoder models, which read the bare document and decode by their generation config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, ClassVar

from torch import Tensor

from faithsum_fast.attribution import contextcite
from faithsum_fast.engine.requests import Generate, Recipe, Rule, Score, Search
from faithsum_fast.errors import INPUT_CUT, TOO_LONG, FaithsumError
from faithsum_fast.methods.base import MethodContext, Recipes, Scorer, padded
from faithsum_fast.methods.settings import Settings
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import Encoded
from faithsum_fast.text.sentences import Document, Range

_FOLLOWED = ("num_beams", "length_penalty", "no_repeat_ngram_size", "early_stopping", "repetition_penalty")
# Generation settings that we do not implement, each with the value at which it has no effect.
_NOT_FOLLOWED = {
    "do_sample": False,
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "renormalize_logits": False,
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "penalty_alpha", "watermarking_config")),
}


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint says about summarising with it."""

    KIND: ClassVar[str] = "BART, T5 or the like, which decode by their generation config"  # for messages

    generation: Mapping[str, Any]  # the settings that are not None
    prefix: str  # goes before every text; PROM is trained with a space, and T5 with "summarize: "
    trained_length: int | None = None  # of the input, for a model that can read longer ones

    @classmethod
    def of(cls, info: ModelInfo) -> "Checkpoint | None":
        """None for a decoder-only model."""
        return None if info.generation is None else cls(info.generation, info.prefix, info.trained_length)

    def defaults(self, max_new_tokens: int | None) -> dict[str, Any]:
        """The generation config as our settings. Its `max_length` and `min_length` count the start token."""
        config = self.generation
        most = config.get("max_new_tokens", config.get("max_length", Settings.max_new_tokens + 1) - 1)
        least = config.get("min_new_tokens", max(0, config.get("min_length", 0) - 1))
        lengths = {"max_new_tokens": most, "min_new_tokens": min(least, max_new_tokens or most)}
        return {"method": "plain", **lengths, **{name: config[name] for name in _FOLLOWED if name in config}}

    def refuse_unfollowed(self) -> None:
        for name, harmless in _NOT_FOLLOWED.items():
            if self.generation.get(name, harmless) != harmless:
                raise FaithsumError(f"the model's generation config sets `{name}`, which only `generate` can honour")

    def tokens(self, name: str) -> list[int]:
        ids = self.generation.get(name)
        return [ids] if isinstance(ids, int) else list(ids or ())

    def start(self) -> list[int]:
        """The decoder's first input."""
        if not (start := self.tokens("decoder_start_token_id") or self.tokens("bos_token_id")):
            raise FaithsumError("the model's config has no `decoder_start_token_id`")
        return start


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that go before and after an encoder's text. mBART's include the text's language."""
    probe = tokenizer.backend_tokenizer.encode("a")  # it has any padding that the caller's last use left on
    ids = list(compress(probe.ids, probe.attention_mask))
    added = list(compress(probe.special_tokens_mask, probe.attention_mask))
    if any(added):
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
    if tokenizer.eos_token_id is None:
        raise FaithsumError("the tokenizer of an encoder-decoder model must have an end token")
    return [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id], [tokenizer.eos_token_id]


class BartRecipes(Recipes):
    """Summarises by one beam search, and cites by the decoder's attention on the encoded document."""

    cuts_by_itself = True  # it truncates at a token and not at a sentence, as transformers does

    def __init__(self, settings: Settings, context: MethodContext, checkpoint: Checkpoint) -> None:
        super().__init__(settings, context)
        self._checkpoint, self._start = checkpoint, checkpoint.start()
        self._opening, self._closing = _frame(context.encoder.tokenizer)
        self._answer_opening = checkpoint.tokens("forced_bos_token_id")[:1] or self._opening
        # T5 reads past the length that it was trained on, and transformers' truncation cuts there.
        self._most_tokens = (settings.long == "truncate" and checkpoint.trained_length) or self.context

    def fits(self, document: Document, reply: int | None) -> bool:
        return len(self._encoded(document.text).ids) <= self.room(reply)

    def room(self, reply: int | None) -> int:
        return self._most_tokens - len(self._opening) - len(self._closing)

    def summarize(self, document: Document, result: Summary, pin_prompt: bool = False) -> Recipe[None]:
        settings = self.settings
        source, sentences = self._source(document, result)
        # transformers penalises logits when it decodes greedily, and log-probabilities when it searches.
        searching = settings.num_beams > 1
        rule = Rule(penalty=settings.repetition_penalty, convention="transformers", log_probabilities=searching)
        generate = Generate(self._start, settings.max_new_tokens, settings.min_new_tokens, self._end_tokens, rule=rule)
        pooling = Pooling(sentences, self._scoring_heads)
        (final,) = yield [
            Search(
                replace(generate, source=source, beams=settings.num_beams, pooling=pooling, logprobs=settings.logprobs),
                settings.no_repeat_ngram_size,
                settings.length_penalty,
                settings.early_stopping,
                forced_first=self._checkpoint.tokens("forced_bos_token_id"),
                forced_last=self._checkpoint.tokens("forced_eos_token_id"),
            )
        ]
        if not final.tokens:
            raise FaithsumError("the generation settings left no token to choose")
        score, text = self._scorer(final.mass, sentences), self._text(final.tokens)
        scores = score((0, len(final.tokens)))
        result.scores, result.key_sentences = padded(scores, document), self._best(scores)
        result.copy_gates, result.logprobs = final.gates, final.logprobs
        self._finish(result, final, text)
        if settings.citations:
            written = self._sentences(final.tokens, [(0, len(text))], score, settings.source.calibrated)
            yield from self._set_citations(document, result, written, {})

    def _read(
        self, document: Document, summary: str, result: Summary, weights: Tensor, by_head: bool = False
    ) -> Recipe[tuple[Encoded, list[Range], Tensor]]:
        (source, sentences), reply = self._source(document, result), self._reply(summary)
        # A dummy token at the end makes the summary's last token a query too.
        answer = [*self._answer_opening, *reply.ids, 0]
        (mass,) = yield [Score(self._start, answer, Pooling(sentences, weights), source=source, by_head=by_head)]
        return reply, sentences, mass[len(self._answer_opening) :]

    def _ablate_summary(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        if self.settings.source.masks_cache:
            name = self.settings.attribution
            raise FaithsumError(f"{name} needs a decoder-only model: use heads, attention or contextcite")
        (_, sentences), reply = self._source(document, result), self._reply(summary)
        answer = [*self._answer_opening, *reply.ids]
        masks = contextcite.ablation_masks(len(sentences))
        unread = [False] * (len(document.spans) - len(sentences))
        sources = [self._wrapped(self._encoded(document.keeping([*mask, *unread]))) for mask in masks]
        log_odds = yield from contextcite.exact_log_odds(sources, lambda ids: Score(self._start, answer, source=ids))
        return reply, partial(contextcite.sentence_scores, masks, log_odds[:, len(self._answer_opening) :])

    def _source(self, document: Document, result: Summary) -> tuple[list[int], list[Range]]:
        """The encoder's input, and the token range of each sentence that was not cut off."""
        text = self._show(result, "positive", self._encoded(document.text))
        most, room, shift = self._most_tokens, self.room(None), len(self._opening)
        if len(text.ids) > room:
            length = f"{len(text.ids) + most - room:,} tokens"
            if self.settings.long != "truncate":
                raise FaithsumError(
                    f"{TOO_LONG}: the document has {length} and the model reads {most:,}. "
                    "Set `long` to `chunk` to read it in parts, or to `truncate` to drop its end"
                )
            result.warnings.append(f"{INPUT_CUT} to the first {most:,} of its {length}")
        ranges = text.token_ranges(document.spans)
        if not (sentences := [(start + shift, min(end, room) + shift) for start, end in ranges if start < room]):
            raise FaithsumError(f"the first {most:,} tokens of the document are only white space")
        return self._wrapped(text), sentences

    def _reply(self, summary: str) -> Encoded:
        """PROM's space goes before a summary too. A prefix that names the task, as T5's does, is for the source."""
        prefix = self._checkpoint.prefix
        return self._encoded(summary, prefix if prefix.isspace() else "")

    def _encoded(self, text: str, prefix: str | None = None) -> Encoded:
        prefix = self._checkpoint.prefix if prefix is None else prefix
        return replace(self._encoder.encode_reply(prefix + text), message_start=len(prefix))

    def _wrapped(self, text: Encoded) -> list[int]:
        return [*self._opening, *text.ids[: self.room(None)], *self._closing]
