"""Beam search in CTranslate2, with a checkpoint's own settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.probe import Settings
from faithsum_fast.models.info import ModelInfo


def convert(name: str, folder: Path) -> None:
    from ctranslate2 import converters

    converters.TransformersConverter(name).convert(str(folder))


class CTranslate2:
    """Owns a loaded translator. Its `workers` share the threads, and each takes a `batch` at a time."""

    def __init__(
        self, folder: Path, dtype: str, settings: Settings, tokenizer: Any, info: ModelInfo, limit: int
    ) -> None:
        """`limit` is the most tokens that the encoder reads."""
        from ctranslate2 import Translator

        workers, device = int(settings["workers"]), "cuda" if torch.cuda.is_available() else "cpu"
        cores = torch.get_num_threads()
        threads = {"inter_threads": workers, "intra_threads": max(1, cores // workers)}
        self._translator = Translator(str(folder), device, compute_type=dtype, **threads)
        torch.set_num_threads(cores)  # CTranslate2 changes OpenMP's count for everyone
        self._batch, self._tokenizer, self._info, self._limit = int(settings["batch"]), tokenizer, info, limit

    def summarize(self, texts: Sequence[str]) -> list[str]:
        tokenizer, generation = self._tokenizer, self._info.generation or {}
        prefix = generation.get("prefix", self._info.prefix)
        encoded = tokenizer([prefix + text for text in texts], truncation=True, max_length=self._limit).input_ids
        forced = generation.get("forced_bos_token_id")
        results = self._translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in encoded],
            target_prefix=None if forced is None else [tokenizer.convert_ids_to_tokens([forced])] * len(texts),
            max_batch_size=self._batch,  # it sorts them by length first
            max_input_length=0,
            beam_size=generation.get("num_beams", 1),
            length_penalty=generation.get("length_penalty", 1),
            no_repeat_ngram_size=generation.get("no_repeat_ngram_size", 0),
            min_decoding_length=generation.get("min_length", 1) - 1,  # transformers counts the decoder's start token
            max_decoding_length=generation["max_length"] - 2,
        )
        tokens = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)
