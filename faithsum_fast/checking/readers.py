"""The models that read a premise and a statement, taken as one."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from faithsum_fast.checking.asking import AskedModel
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.engine.requests import NotFiniteError
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.disk_cache import DiskCache
from faithsum_fast.models.loading import choose_device, choose_dtype, load_tokenizer, loading
from faithsum_fast.models.pretrained import checkpoint_weights
from faithsum_fast.models.snapshot import Snapshot
from faithsum_fast.models.t5_answers import T5Answers

Reader = PairClassifier | AskedModel
LEAST = 1e-3  # no model is believed beyond this probability, so that one cannot drown the others
COMMON_TOKENS = 51_000


def models_in(checker: str | os.PathLike[str]) -> list[str]:
    """The setting is one name or folder, or several with commas between them."""
    whole = os.fspath(checker)
    names = [whole] if os.path.isdir(whole) else [name.strip() for name in whole.split(",")]
    if not all(names):
        raise FaithsumError(f"the checker must be a model, or several with commas between them, not {whole!r}")
    return names


def load_reader(name: str, dtype: str | torch.dtype | None, device: Any, quantize: str | None) -> Reader:
    import transformers

    snapshot = Snapshot(name)
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, revision=snapshot.commit, trust_remote_code=False)
    if not AskedModel.runs(config):
        return PairClassifier.load(name, dtype, device, quantize)
    device, layout = choose_device(device), T5Answers.layout(config)
    dtype = choose_dtype(dtype, device)
    weights, _ = checkpoint_weights(snapshot, DiskCache(snapshot), config, layout, dtype, device, quantize)
    reader = AskedModel(name, config, T5Answers(config, weights), load_tokenizer(name, snapshot.commit))
    reader.require_answers()
    return reader


class Readers:
    """Their answers are averaged, since models of different kinds miss different errors."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = [(reader, reader.index_of("entail")) for reader in readers]
        self.is_common = lru_cache(4096)(partial(_is_common, readers[0].tokenizer))

    def fitted(self, text: Callable[[list[int]], str], evidence: list[int], statement: str) -> tuple[list[int], bool]:
        """As much of the evidence as all can read, and whether even its first sentence is too much."""
        while (cut := self._too_long(text(evidence), statement)) and evidence[1:]:
            evidence = evidence[:-1]
        return evidence, cut

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return self._entailments(pairs).mean(0).tolist()

    def log_odds(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        each = self._entailments(pairs).clip(LEAST, 1 - LEAST)
        return np.log(each / (1 - each)).mean(0).tolist()

    def _too_long(self, premise: str, statement: str) -> bool:
        return any(reader.length(premise, statement) > reader.most_tokens for reader, _ in self._readers)

    def _entailments(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """[readers, pairs]."""
        found = np.array([reader.probabilities(pairs)[:, column] for reader, column in self._readers], np.float64)
        if not np.isfinite(found).all():
            raise NotFiniteError
        return found


def _is_common(tokenizer: Any, word: str) -> bool:
    """A vocabulary is in order of frequency, and the end of a large one holds names in lower case."""
    ids = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(f" {word}"))
    return len(ids) == 1 and ids[0] < COMMON_TOKENS
