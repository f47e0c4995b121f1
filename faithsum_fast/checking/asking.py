"""An instruction-tuned T5 that is asked whether a premise bears a statement out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from faithsum_fast.checking.classifier import BATCH_TOKENS, by_batches
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.t5 import trained_length
from faithsum_fast.models.t5_answers import T5Answers

# One of the wordings in which Flan was trained on ANLI.
QUESTION = (
    'Based on the paragraph above, can we conclude that "{}"?\n\nOPTIONS:\n- Yes\n- It\'s impossible to say\n- No'
)
ANSWERS = {"entail": "Yes", "neutral": "It", "contradict": "No"}


class AskedModel:
    """Owns the model and its tokenizer, and stands in for a PairClassifier."""

    deterministic = False  # its one decoded token attends in torch

    @staticmethod
    def runs(config: Any) -> bool:
        return config.model_type == "t5" and "T5ForSequenceClassification" not in (config.architectures or ())

    def __init__(self, name: str, config: Any, model: T5Answers, tokenizer: Any) -> None:
        self.name, self.tokenizer, self._model = name, tokenizer, model
        self.most_tokens, self._batch_tokens = trained_length(config) or 0, BATCH_TOKENS[model.device.type]
        self.weight_bytes, self.batch_bytes = model.weight_bytes, 4 * self._batch_tokens * 16 * config.d_model
        self._answers = [tokenizer(word, add_special_tokens=False).input_ids[0] for word in ANSWERS.values()]

    def require_answers(self) -> None:
        with torch.inference_mode():
            (logits,) = self._model.first_logits([self._encoded("The shop is shut.", "The shop is closed.")])
        if int(logits.argmax()) not in self._answers:
            raise FaithsumError(f"{self.name} cannot check: it does not answer yes or no, as a Flan-T5 does")

    def index_of(self, kind: str) -> int:
        return list(ANSWERS).index(kind)

    def length(self, premise: str, statement: str) -> int:
        return len(self._encoded(premise, statement, cut=False)["input_ids"])

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """[pairs, answers]. Of a pair that is too long, the longer text is trimmed first."""
        if not (distinct := {pair: row for row, pair in enumerate(dict.fromkeys(pairs))}):
            return np.zeros((0, len(ANSWERS)), np.float32)
        inputs = [self._encoded(*pair) for pair in distinct]
        found = by_batches(lambda batch: self._model.first_logits(batch)[:, self._answers], inputs, self._batch_tokens)
        return found[[distinct[pair] for pair in pairs]]

    def _encoded(self, premise: str, statement: str, cut: bool = True) -> Mapping[str, Sequence[int]]:
        limit = {"truncation": True, "max_length": self.most_tokens - 1} if cut else {}
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        ids = self.tokenizer(premise, QUESTION.format(statement), **options, **limit).input_ids
        return {"input_ids": [*ids, self.tokenizer.eos_token_id]}
