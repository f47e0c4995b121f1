"""Training pairs as token ids, with PROM's n-gram copy labels."""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.prom import IGNORED
from faithsum_fast.prom.pairs import OPENING, SETS


def copy_labels(source: Sequence[int], target: Sequence[int], n: int) -> list[int]:
    """1 for each source token inside a run of n ids that the target has too."""
    wanted = {tuple(target[start : start + n]) for start in range(len(target) - n + 1)}
    labels = [0] * len(source)
    for start in range(len(source) - n + 1):
        if tuple(source[start : start + n]) in wanted:
            labels[start : start + n] = [1] * n
    return labels


PREFIX = " "  # a trained model's config records it, so that summarising reads text the same way


def encode(tokenizer: Any, text: str, most: int) -> tuple[list[int], bool]:
    """As PROM's authors do: after a space, between the start and end tokens, cut to `most`. And whether it was cut."""
    ids = tokenizer(PREFIX + text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
    return [tokenizer.bos_token_id, *ids[: most - 2], tokenizer.eos_token_id], len(ids) > most - 2


class Examples(torch.utils.data.Dataset[dict[str, list[int]]]):
    """The rows of a JSON Lines file. All are checked at once, and only their offsets are held."""

    def __init__(self, path: Path, tokenizer: Any, most_source: int, most_target: int, n: int | None) -> None:
        """With no `n` there are no copy labels."""
        self._path, self._tokenizer, self._limits, self._n = path, tokenizer, (most_source, most_target), n
        self._offsets, self.cut = array("q"), 0
        self.moved = self.openings = 0  # the two kinds of rows that `prom prepare` writes
        with path.open("rb") as lines:
            offset = 0
            for number, line in enumerate(lines, 1):
                if line.strip():
                    try:
                        row = json.loads(line)
                        self.cut += any(cut for _, cut in self._encoded(row))
                    except (ValueError, TypeError) as error:
                        raise FaithsumError(f"{path}, line {number}: {error}") from error
                    self.moved += row.get("set") in SETS
                    self.openings += row.get("set") == OPENING
                    self._offsets.append(offset)
                offset += len(line)
        if not self._offsets:
            raise FaithsumError(f"{path} has no rows")

    def _encoded(self, row: Any) -> list[tuple[list[int], bool]]:
        texts = (row.get("document"), row.get("reference", row.get("summary"))) if isinstance(row, dict) else (None,)
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError("a row needs some text in both `document` and `reference`")
        return [encode(self._tokenizer, str(text), most) for text, most in zip(texts, self._limits, strict=True)]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            (source, _), (target, _) = self._encoded(json.loads(file.readline()))
        example = {"input_ids": source, "attention_mask": [1] * len(source), "labels": target}
        return example if self._n is None else example | {"copy_labels": copy_labels(source, target, self._n)}

    def collate(self, examples: Sequence[dict[str, list[int]]]) -> dict[str, Tensor]:
        padding = {"input_ids": self._tokenizer.pad_token_id, "labels": IGNORED}
        return {
            name: pad_sequence([torch.tensor(example[name]) for example in examples], True, padding.get(name, 0))
            for name in examples[0]
        }
