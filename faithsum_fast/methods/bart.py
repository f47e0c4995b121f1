"""The recipes for BART and PROM, which read the bare document and decode by their generation config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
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

    KIND: ClassVar[str] = "BART or PROM, which decode by their generation config"  # for messages

    generation: Mapping[str, Any]  # the settings that are not None
    prefix: str  # goes before every text; PROM is trained with a space

    @classmethod
    def of(cls, info: ModelInfo) -> "Checkpoint | None":
        """None for a decoder-only model."""
        return None if info.generation is None else cls(info.generation, info.prefix)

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
        ids = self.generation.get(name, [])
        return [ids] if isinstance(ids, int) else list(ids)


class BartRecipes(Recipes):
    """Summarises by one beam search, and cites by the decoder's attention on the encoded document."""

    cuts_by_itself = True  # it truncates at a token and not at a sentence, as transformers does

    def __init__(self, settings: Settings, context: MethodContext, checkpoint: Checkpoint) -> None:
        super().__init__(settings, context)
        self._checkpoint, self._start = checkpoint, checkpoint.tokens("decoder_start_token_id")
        if context.encoder.tokenizer.bos_token_id is None or context.encoder.tokenizer.eos_token_id is None:
            raise FaithsumError("BART's tokenizer must have a start token and an end token")

    def fits(self, document: Document, reply: int | None) -> bool:
        return len(self._encoded(document.text).ids) <= self.room(reply)

    def room(self, reply: int | None) -> int:
        return self.context - 2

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
                replace(generate, source=source, beams=settings.num_beams, pooling=pooling),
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
        result.copy_gates = final.gates
        self._finish(result, final, text)
        if settings.citations:
            written = self._sentences(final.tokens, [(0, len(text))], score, settings.source.calibrated)
            yield from self._set_citations(document, result, written, {})

    def _read(
        self, document: Document, summary: str, result: Summary, weights: Tensor, by_head: bool = False
    ) -> Recipe[tuple[Encoded, list[Range], Tensor]]:
        (source, sentences), reply = self._source(document, result), self._encoded(summary)
        # A dummy token at the end makes the summary's last token a query too.
        answer = [self._encoder.tokenizer.bos_token_id, *reply.ids, 0]
        (mass,) = yield [Score(self._start, answer, Pooling(sentences, weights), source=source, by_head=by_head)]
        return reply, sentences, mass[1:]

    def _ablate_summary(self, document: Document, summary: str, result: Summary) -> Recipe[tuple[Encoded, Scorer]]:
        if self.settings.source.masks_cache:
            name = self.settings.attribution
            raise FaithsumError(f"{name} needs a decoder-only model: use heads, attention or contextcite")
        (_, sentences), reply = self._source(document, result), self._encoded(summary)
        answer = [self._encoder.tokenizer.bos_token_id, *reply.ids]
        masks = contextcite.ablation_masks(len(sentences))
        unread = [False] * (len(document.spans) - len(sentences))
        sources = [self._wrapped(self._encoded(document.keeping([*mask, *unread]))) for mask in masks]
        log_odds = yield from contextcite.exact_log_odds(sources, lambda ids: Score(self._start, answer, source=ids))
        return reply, partial(contextcite.sentence_scores, masks, log_odds[:, 1:])

    def _source(self, document: Document, result: Summary) -> tuple[list[int], list[Range]]:
        """The encoder's input, and the token range of each sentence that was not cut off."""
        text, room = self._show(result, "positive", self._encoded(document.text)), self.context - 2
        if len(text.ids) > room:
            length = f"{len(text.ids) + 2:,} tokens"
            if self.settings.long != "truncate":
                raise FaithsumError(
                    f"{TOO_LONG}: the document has {length} and the model reads {self.context:,}. "
                    "Set `long` to `chunk` to read it in parts, or to `truncate` to drop its end"
                )
            result.warnings.append(f"{INPUT_CUT} to the first {self.context:,} of its {length}")
        sentences = [
            (start + 1, min(end, room) + 1) for start, end in text.token_ranges(document.spans) if start < room
        ]
        if not sentences:
            raise FaithsumError(f"the first {self.context:,} tokens of the document are only white space")
        return self._wrapped(text), sentences

    def _encoded(self, text: str) -> Encoded:
        prefix = self._checkpoint.prefix
        return replace(self._encoder.encode_reply(prefix + text), message_start=len(prefix))

    def _wrapped(self, text: Encoded) -> list[int]:
        tokenizer = self._encoder.tokenizer
        return [tokenizer.bos_token_id, *text.ids[: self.context - 2], tokenizer.eos_token_id]
