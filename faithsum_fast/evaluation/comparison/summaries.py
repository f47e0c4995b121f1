"""The stages that need a model: writing what the folder lacks, and timing each variant alone."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from tqdm import tqdm

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.comparison.folder import Folder
from faithsum_fast.evaluation.comparison.variants import LEAD, Entry, Variant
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
    """For the variants of one model in one quantisation. It owns the summariser, which is loaded only for work."""

    folder: Folder
    rows: Sequence[Any]
    entries: Sequence[Entry]
    options: Mapping[Variant, Options]
    dtype: torch.dtype
    device: torch.device
    limits: Mapping[str, Any]  # `batch_size` and `memory` as given, which a stored time depends on
    _loaded: Summarizer | None = field(default=None, init=False)

    @property
    def _summarizer(self) -> Summarizer:
        if self._loaded is None:
            model, variant = self.entries[0].model, self.entries[0].variant
            self._loaded = Summarizer.from_pretrained(
                model, self.dtype, self.device, variant.revision, variant.quantize
            )
        return self._loaded

    def close(self) -> None:
        """Frees the model. More work would load it again."""
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    def write(self) -> None:
        names = self.folder.names
        lacking = {
            index: missing
            for index in range(len(self.rows))
            if (missing := [each.variant for each in self.entries if self.folder.lacks(names[each.variant], index)])
        }
        with tqdm(desc="summaries", total=len(lacking), unit=" articles", disable=None, leave=False) as progress:
            for missing, run in groupby(lacking, lacking.__getitem__):
                indices, options = list(run), [self.options[variant] for variant in missing]
                rows = [self.rows[index] for index in indices]
                outcomes = summarize_variants(self._summarizer, rows, options, indices)
                for index, results in zip(indices, outcomes, strict=True):
                    for variant, result in zip(missing, results, strict=True):
                        self.folder.put(names[variant], index, result)
                    progress.update()

    def time(self, indices: Sequence[int]) -> dict[Variant, float]:
        """Seconds per article. A stored time counts only if it is of these rows, this hardware and these limits."""
        rows, seconds = [self.rows[index] for index in indices], {}
        conditions = {"hardware": hardware_of(self.device), **self.limits}
        for entry in tqdm(self.entries if rows else (), desc="timing", unit=" variants", disable=None, leave=False):
            name = self.folder.names[entry.variant]
            key = [name, rows, conditions]
            if key not in self.folder.times:
                self._seconds(entry, rows[:1])  # loads and compiles all that this variant uses
                taken = self._seconds(entry, rows)
                self.folder.times.add(key, variant=name, articles=len(rows), seconds=taken, **conditions)
            seconds[entry.variant] = self.folder.times[key]["seconds"] / len(rows)
        return seconds

    def _seconds(self, entry: Entry, rows: Sequence[Any]) -> float:
        self._summarizer.clear_cache()  # or a variant would find the documents that the last one encoded
        summarizer, start = self._summarizer, time.perf_counter()
        for result in prepare_method(summarizer, self.options[entry.variant]).results(rows):
            if result.error is not None:
                raise FaithsumError(f"cannot time {entry.label}: {result.error}")
        return time.perf_counter() - start


def write_lead(folder: Folder, rows: Sequence[Any], columns: Columns, splitter: Splitter) -> None:
    for index, row in enumerate(rows):
        if folder.lacks(LEAD, index):
            folder.put(LEAD, index, _lead(row, index, columns, splitter))


def _lead(row: dict[str, Any] | Unreadable, index: int, columns: Columns, splitter: Splitter) -> Summary:
    result = Summary(index, input_of(row), {"method": LEAD} | ({"columns": columns} if columns else {}))
    try:
        result.id, document = id_of(row, index, columns), document_of(row, columns, splitter=splitter)
    except FaithsumError as error:
        result.error = str(error)
    else:
        result.summary = document.keeping([True] * min(LEAD_SENTENCES, len(document.spans)))
    return result
