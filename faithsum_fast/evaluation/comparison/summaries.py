"""The stages that need the summariser: writing what the folder lacks, and timing each variant alone."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from tqdm import tqdm

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.comparison.folder import Folder
from faithsum_fast.evaluation.comparison.variants import LEAD, Variant
from faithsum_fast.methods.rows import Unreadable, document_of, id_of, input_of
from faithsum_fast.models.loading import hardware_of
from faithsum_fast.options import Options
from faithsum_fast.results.columns import Columns
from faithsum_fast.results.summary import Summary
from faithsum_fast.summarizer import Summarizer, prepare_method, summarize_variants
from faithsum_fast.text.sentences import Splitter

LEAD_SENTENCES = 3


@dataclass
class Writer:
    """Owns the summariser, which is loaded only if there is work for it and is freed with the writer."""

    folder: Folder
    rows: Sequence[Any]
    model: str
    dtype: torch.dtype
    device: torch.device
    options: Mapping[Variant, Options]
    columns: Columns
    limits: Mapping[str, Any]  # `batch_size` and `memory` as given, which a stored time depends on
    revision: str | None = None
    quantize: str | None = None

    @cached_property
    def _summarizer(self) -> Summarizer:
        return Summarizer.from_pretrained(self.model, self.dtype, self.device, self.revision, self.quantize)

    def write(self, variants: Sequence[Variant]) -> None:
        lacking = {
            index: missing
            for index in range(len(self.rows))
            if (missing := [variant for variant in variants if self.folder.lacks(variant, index)])
        }
        with tqdm(desc="summaries", total=len(lacking), unit=" articles", disable=None, leave=False) as progress:
            for missing, run in groupby(lacking, lacking.__getitem__):
                indices, options = list(run), [self.options[variant] for variant in missing]
                rows = [self.rows[index] for index in indices]
                outcomes = summarize_variants(self._summarizer, rows, options, indices)
                for index, results in zip(indices, outcomes, strict=True):
                    for variant, result in zip(missing, results, strict=True):
                        self.folder.put(variant, index, result)
                    progress.update()
        splitter = next(iter(self.options.values())).settings.splitting
        for index, row in enumerate(self.rows):
            if self.folder.lacks(LEAD, index):
                self.folder.put(LEAD, index, _lead(row, index, self.columns, splitter))

    def time(self, variants: Sequence[Variant], indices: Sequence[int]) -> dict[Variant, float]:
        """Seconds per article. A stored time counts only if it is of these rows, this hardware and these limits."""
        rows, seconds = [self.rows[index] for index in indices], {}
        conditions = {"hardware": hardware_of(self.device), **self.limits}
        for variant in tqdm(variants if rows else (), desc="timing", unit=" variants", disable=None, leave=False):
            key = [variant.name, rows, conditions]
            if key not in self.folder.times:
                self._seconds(variant, rows[:1])  # loads and compiles all that this variant uses
                taken = self._seconds(variant, rows)
                self.folder.times.add(key, variant=variant.name, articles=len(rows), seconds=taken, **conditions)
            seconds[variant] = self.folder.times[key]["seconds"] / len(rows)
        return seconds

    def _seconds(self, variant: Variant, rows: Sequence[Any]) -> float:
        self._summarizer.clear_cache()  # or a variant would find the documents that the last one encoded
        summarizer, start = self._summarizer, time.perf_counter()
        for result in prepare_method(summarizer, self.options[variant]).results(rows):
            if result.error is not None:
                raise FaithsumError(f"cannot time {variant.label}: {result.error}")
        return time.perf_counter() - start


def _lead(row: dict[str, Any] | Unreadable, index: int, columns: Columns, splitter: Splitter) -> Summary:
    result = Summary(index, input_of(row), {"method": LEAD.method} | ({"columns": columns} if columns else {}))
    try:
        result.id, document = id_of(row, index, columns), document_of(row, columns, splitter=splitter)
    except FaithsumError as error:
        result.error = str(error)
    else:
        result.summary = document.keeping([True] * min(LEAD_SENTENCES, len(document.spans)))
    return result
