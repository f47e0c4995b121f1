"""The public interface of context-cite 0.0.4, on our engine."""

import warnings
from bisect import bisect_right
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from faithsum_fast.attribution import contextcite
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.context_partitioner import BaseContextPartitioner, SimpleContextPartitioner
from faithsum_fast.dropin.generation import generate
from faithsum_fast.engine.requests import Score
from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.models.loading import choose_device, loading
from faithsum_fast.solver import BaseSolver, LassoRegression
from faithsum_fast.text.chat import ChatEncoder, Encoded
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.words import split_words


def _refuse_encoder(config: Any) -> None:
    if config.is_encoder_decoder:
        raise FaithsumError("ContextCiter needs a decoder-only model: for one with an encoder, use Summarizer.cite")


class ContextCiter:
    """Attributes a model's response to the parts of its context. Nothing is computed until it is asked for.

    `batch_size` cannot change the result and is only stored: the engine packs ablations by itself.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        context: str,
        query: str,
        source_type: str = "sentence",
        generate_kwargs: dict[str, Any] | None = None,
        num_ablations: int = contextcite.ABLATIONS,
        ablation_keep_prob: float = contextcite.KEEP_PROBABILITY,
        batch_size: int = 1,
        solver: BaseSolver | None = None,
        prompt_template: str = "Context: {context}\n\nQuery: {query}",
        partitioner: BaseContextPartitioner | None = None,
        quantize: str | None = None,
    ) -> None:
        _refuse_encoder(model.config)
        if partitioner is not None and partitioner.context != context:
            raise FaithsumError("the partitioner was built on another context")
        self.model, self.tokenizer, self.query, self.quantize = model, tokenizer, query, quantize
        self.partitioner = SimpleContextPartitioner(context, source_type) if partitioner is None else partitioner
        self.generate_kwargs = generate_kwargs or {"max_new_tokens": 512, "do_sample": False}
        self.num_ablations, self.ablation_keep_prob, self.batch_size = num_ablations, ablation_keep_prob, batch_size
        self.solver, self.prompt_template = solver or LassoRegression(), prompt_template

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        context: str,
        query: str,
        device: str | None = None,
        model_kwargs: dict[str, Any] | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> "ContextCiter":
        """`device` is a GPU if there is one, and else the CPU."""
        name, chosen = pretrained_model_name_or_path, choose_device(device)
        with loading(name):
            _refuse_encoder(AutoConfig.from_pretrained(name, **model_kwargs or {}))  # BART would load without it
            model = AutoModelForCausalLM.from_pretrained(name, **model_kwargs or {})
            tokenizer = AutoTokenizer.from_pretrained(name, **tokenizer_kwargs or {})
        tokenizer.padding_side = "left"
        return cls(model.to(chosen), tokenizer, context, query, **kwargs)

    @property
    def num_sources(self) -> int:
        return self.partitioner.num_sources

    @property
    def sources(self) -> list[str]:
        return self.partitioner.sources

    @property
    def response(self) -> str:
        """With its special tokens, the end token included."""
        return self._response.text

    @property
    def response_with_indices(self) -> str:
        """Each word after its offset, for choosing `start_idx` and `end_idx`."""
        words = Document(self.response, split_words(self.response))
        marked = (f"\x1b[36m[{start}]\x1b[0m{self.response[start:end]}" for start, end in words.spans)
        return "".join(words.separator(index) + word for index, word in enumerate(marked))

    def get_attributions(
        self,
        start_idx: int | None = None,
        end_idx: int | None = None,
        as_dataframe: bool = False,
        top_k: int | None = None,
        verbose: bool = True,
    ) -> Any:
        """A score for each source, for the response's characters [start_idx, end_idx) or else all of it.

        Returns an array, or with `as_dataframe` a pandas Styler of the `top_k` sources, best first.
        """
        if not self.num_sources:
            return np.array([])
        if top_k is not None and not as_dataframe:
            warnings.warn("top_k applies only with as_dataframe=True", stacklevel=2)
        if start_idx is None or end_idx is None:
            start_idx, end_idx = 0, len(self.response)
        if not 0 <= start_idx < end_idx <= len(self.response):
            raise FaithsumError(f"the range ({start_idx}, {end_idx}) is not within (0, {len(self.response)})")
        starts = [start for start, _ in self._response.offsets]
        first, end = max(0, bisect_right(starts, start_idx) - 1), max(1, bisect_right(starts, end_idx - 1))
        if verbose:
            print(f"Attributed: {self._encoder.decode(self._response.ids[first:end], keep_controls=True).strip()}")
        masks, log_odds = self._ablations
        scores, _ = self.solver.fit(masks, contextcite.span_log_odds(log_odds[:, first:end]), end - first)
        return self._table(scores, top_k) if as_dataframe else scores

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def _prompt(self, mask: Any = None) -> Encoded:
        context = self.partitioner.get_context(mask)
        return self._encoder.encode(self.prompt_template.format(context=context, query=self.query))

    @cached_property
    def _response(self) -> Encoded:
        prompt = self._prompt()
        ids = torch.tensor([prompt.ids], device=self.model.device)
        output = generate(
            self.model,
            ids,
            **{"attention_mask": torch.ones_like(ids), "quantize": self.quantize} | self.generate_kwargs,
        )[0]
        # Decoded together with the prompt, since some tokenizers drop a leading space.
        whole, before = (self._encoder.decode(part, keep_controls=True) for part in (output.tolist(), prompt.ids))
        return self._encoder.reencode_reply(prompt, whole[len(before) :])

    @cached_property
    def _ablations(self) -> tuple[np.ndarray, np.ndarray]:
        """The masks [ablations, sources] and the log-odds [ablations, response tokens]."""
        masks = contextcite.ablation_masks(self.num_sources, self.num_ablations, self.ablation_keep_prob)
        prompts = [self._prompt(mask).ids for mask in masks]
        recipe = contextcite.exact_log_odds(prompts, partial(Score, continuation=self._response.ids))
        engine = engine_for(self.model, self.quantize)
        return masks, engine.run(recipe, engine.quota())

    def _table(self, scores: np.ndarray, top_k: int | None) -> Any:
        order = np.argsort(-scores, kind="stable")[:top_k]
        columns = {"Score": scores[order], "Source": [self.partitioner.get_source(int(index)) for index in order]}
        frame = optional_module("pandas", "contextcite", "as_dataframe").DataFrame(columns)
        full = max(float(scores.max()), np.log(10))  # a source that makes the response ten times likelier is full green

        def shade(score: float) -> str:
            return f"background-color: rgba(80, 180, 80, {max(0, score) / full:.2f})"

        return frame.style.map(shade, subset=["Score"]).format(precision=3, escape="html")
