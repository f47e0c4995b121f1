"""A model that classifies pairs of texts, such as a premise and a hypothesis."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.classifiers import BartClassifier, Inputs, PaddedClassifier, most_tokens_of, reads_segments
from faithsum_fast.models.deberta import DebertaClassifier
from faithsum_fast.models.disk_cache import DiskCache
from faithsum_fast.models.loading import choose_device, choose_dtype, load_tokenizer, load_weights, loading
from faithsum_fast.models.pretrained import checkpoint_weights
from faithsum_fast.models.snapshot import Snapshot
from faithsum_fast.ops.buffers import BufferPool

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_LABELS = {"entail": "entail.*|support.*", "contradict": "contradict.*|refute.*"}


class PairClassifier:
    """Owns a sequence classifier and its tokenizer, and batches the pairs that it is given."""

    def __init__(self, name: str, model: Any, tokenizer: Any, quantize: str | None = None) -> None:
        """`model` is one of our classifiers, or a transformers model, which is taken over."""
        config = model.config
        self.name, self.tokenizer = name, tokenizer
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]
        self.most_tokens = most_tokens_of(model, tokenizer)
        # Some tokenizers, such as ALBERT's, give segment ids only when asked. None leaves it to the tokenizer.
        self._segments = reads_segments(config) or None
        self._batch_tokens = BATCH_TOKENS[model.device.type]
        self.batch_bytes = 4 * self._batch_tokens * (16 * config.hidden_size + self.most_tokens)
        if not isinstance(model, BartClassifier | DebertaClassifier):
            is_bart = config.model_type == "bart"
            model = (
                BartClassifier.from_module(model, quantize) if is_bart else PaddedClassifier(model, tokenizer, quantize)
            )
        self._classify, self.weight_bytes = model, model.weight_bytes
        self.deterministic = isinstance(model, BartClassifier)  # the others attend in torch

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype | None = None,
        device: Any = None,
        quantize: str | None = None,
    ) -> "PairClassifier":
        """`dtype` applies to BART and DeBERTa-v3, whose sums our kernels keep in fp32. Other models run in float32."""
        import transformers

        name, device = os.fspath(name), choose_device(device)
        dtype, snapshot = choose_dtype(dtype, device), Snapshot(name)
        with loading(name):
            config = transformers.AutoConfig.from_pretrained(name, revision=snapshot.commit, trust_remote_code=False)
        if config.model_type == "bart" or DebertaClassifier.runs(config):
            kind = BartClassifier if config.model_type == "bart" else DebertaClassifier
            layout = kind.layout(config)
            weights, _ = checkpoint_weights(snapshot, DiskCache(snapshot), config, layout, dtype, device, quantize)
            model = kind(config, weights)
        else:
            auto_class = transformers.AutoModelForSequenceClassification
            model = load_weights(auto_class, name, torch.float32, snapshot.commit).to(device)
        return cls(name, model, load_tokenizer(name, snapshot.commit), quantize)

    def index_of(self, kind: str) -> int:
        """Of the label that means `entail` or `contradict`."""
        for index, label in enumerate(self.labels):
            if re.fullmatch(_LABELS[kind], label, re.IGNORECASE):
                return index
        raise FaithsumError(
            f"{self.name} is no entailment model: none of its config's labels, {', '.join(self.labels)}, means `{kind}`"
        )

    def length(self, *texts: str) -> int:
        """The tokens of a text or a pair, the model's own included."""
        return len(self.tokenizer(*texts, split_special_tokens=True, verbose=False).input_ids)

    def probabilities(self, pairs: Sequence[tuple[str, str]], most_tokens: int | None = None) -> np.ndarray:
        """[pairs, labels]. Of a pair that is too long, the longer text is trimmed first."""
        limit = min(most_tokens or self.most_tokens, self.most_tokens)
        distinct = list(dict.fromkeys(pairs))
        if not distinct:
            return np.zeros((0, len(self.labels)), np.float32)
        firsts, seconds = map(list, zip(*distinct, strict=True))
        encoded = self.tokenizer(
            firsts,
            seconds,
            truncation=True,
            max_length=limit,
            split_special_tokens=True,
            return_token_type_ids=self._segments,
        )
        inputs = [{name: rows[index] for name, rows in encoded.items()} for index in range(len(distinct))]
        found = by_batches(self._classify, inputs, self._batch_tokens)
        row_of = {pair: row for row, pair in enumerate(distinct)}
        return found[[row_of[pair] for pair in pairs]]


def by_batches(classify: Callable[[Inputs], Tensor], inputs: Inputs, most_tokens: int) -> np.ndarray:
    """Probabilities [inputs, labels], from a function that gives a batch's logits."""
    rows: dict[int, np.ndarray] = {}
    with torch.inference_mode(), BufferPool().in_use():
        for batch in _batches([len(each["input_ids"]) for each in inputs], most_tokens):
            found = classify([inputs[index] for index in batch]).float().softmax(1).cpu().numpy()
            rows.update(zip(batch, found, strict=True))
    return np.stack([rows[index] for index in range(len(inputs))])


def _batches(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Indices of texts of like length, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, most_tokens // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
