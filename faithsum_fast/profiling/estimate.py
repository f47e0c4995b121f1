"""One document's peak memory from a config alone, by the same accounting that sizes a run's cache."""

from bisect import bisect_right
from functools import cached_property

import torch

from faithsum_fast.checking.asking import AskedModel
from faithsum_fast.checking.readers import models_in
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.kvcache.budget import FIRST_USE_BYTES, RUNTIME, Footprint, Sizes, resident_bytes
from faithsum_fast.kvcache.pool import size_on_gpu
from faithsum_fast.methods.table import METHODS
from faithsum_fast.models.deberta import DebertaClassifier
from faithsum_fast.models.loading import loading, without_weights
from faithsum_fast.models.sizes import model_config_of, weight_bytes
from faithsum_fast.profiling.plan import Plan
from faithsum_fast.text.sentences import SENTENCEX

PROMPT_TOKENS, KEY_SENTENCE_TOKENS = 48, 120  # typical tokens of the instruction, and of the key sentences
READ_ROWS = 8  # rows of logits in one document's decoding step, speculated tokens included
TOKENIZER_BYTES = 1600  # for each entry of the vocabulary, in all the copies that a run holds


class Estimator:
    """Estimates memory for one plan. It holds the model's sizes, and never its weights."""

    def __init__(self, plan: Plan) -> None:
        self._plan, config = plan, plan.config()
        weights, self._loading = weight_bytes(config, plan.torch_dtype, plan.on_gpu, plan.quantize)
        shape, itemsize = model_config_of(config.get_text_config()), plan.torch_dtype.itemsize
        self._footprint = Footprint(shape, itemsize, weights, plan.on_gpu, by_flash=plan.on_gpu and itemsize == 2)
        self.most_tokens = shape.context - PROMPT_TOKENS - KEY_SENTENCE_TOKENS - plan.new_tokens
        if plan.random_weights:
            without_weights(config, plan.torch_dtype)  # imports the model code that makes random weights
        SENTENCEX.load()  # imports what a run would, so that the resident size below counts it
        tokenizer = 0 if plan.random_weights else TOKENIZER_BYTES * shape.vocabulary
        self._runtime = {} if plan.on_gpu else {RUNTIME: resident_bytes() + FIRST_USE_BYTES + tokenizer}

    def components(self, method: str, length: int) -> Sizes:
        plan, usual = self._plan, EngineConfig.usual("cuda" if self._plan.on_gpu else "cpu")
        prompt, entry = length + PROMPT_TOKENS, METHODS[method]
        quoted = KEY_SENTENCE_TOKENS if entry.two_passes else 0
        tokens = entry.document_copies * prompt + quoted + entry.sequences * plan.new_tokens
        slots = size_on_gpu(tokens) if plan.on_gpu else tokens
        sizes = self._runtime | self._footprint.parts(slots, min(prompt, usual.step_tokens), READ_ROWS, plan.new_tokens)
        if entry.repairs:
            sizes["checker"] = self._checker_bytes
        working = sum(size for name, size in sizes.items() if name not in (RUNTIME, "weights"))
        return sizes | ({"loading": self._loading - working} if self._loading > working else {})

    def longest(self, method: str, cap: int) -> int:
        """The most tokens of a document that fit the cap and the context."""
        lengths = range(1, self.most_tokens + 1)
        return bisect_right(lengths, cap, key=lambda length: sum(self.components(method, length).values()))

    @cached_property
    def _checker_bytes(self) -> int:
        from transformers import AutoConfig, AutoModelForSequenceClassification

        values = 0
        for name in models_in(self._plan.checker):
            with loading(name), torch.device("meta"):
                config = AutoConfig.from_pretrained(name)
                model = AutoModelForSequenceClassification.from_config(config)
            # On the CPU, a checker that runs in transformers keeps its own weights beside the packed ones.
            is_ours = config.model_type == "bart" or DebertaClassifier.runs(config) or AskedModel.runs(config)
            values += (1 if self._plan.on_gpu or is_ours else 2) * model.num_parameters()
        return values * self._plan.torch_dtype.itemsize
