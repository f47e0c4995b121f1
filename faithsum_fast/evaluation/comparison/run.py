"""A comparison from start to end: summaries, times, scores, and then the report."""

import gc
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.evaluation.base import Example, Values
from faithsum_fast.evaluation.comparison import bootstrap
from faithsum_fast.evaluation.comparison.baseline import baseline_among
from faithsum_fast.evaluation.comparison.folder import FORMAT, Earlier, Folder, Stored
from faithsum_fast.evaluation.comparison.outside import Given, Outside
from faithsum_fast.evaluation.comparison.scores import score
from faithsum_fast.evaluation.comparison.summaries import Writer, write_lead
from faithsum_fast.evaluation.comparison.table import as_markdown
from faithsum_fast.evaluation.comparison.variants import DECODING, LEAD, Entry, Grid, Variant, located, shared_settings
from faithsum_fast.evaluation.rows import example_of
from faithsum_fast.evaluation.scoring import Evaluator
from faithsum_fast.methods.rows import Unreadable, input_of
from faithsum_fast.models.loading import choose_device, choose_dtype, hardware_of
from faithsum_fast.options import Options
from faithsum_fast.results.columns import could_be, field_of, take_columns
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.sentences import Splitter


class Line(NamedTuple):
    """A row of the table, wherever its summaries came from."""

    name: str | None  # of its file in the folder
    label: str
    fields: Mapping[str, Any]  # what the report says of it
    results: Sequence[Stored | Given]
    seconds: float | None = None


@dataclass
class Comparison:
    """One run of `faithsum compare`. It owns the rows and the list of those left out; the folder owns the work."""

    data: str  # its name, for the report
    rows: Sequence[dict[str, Any] | Unreadable]
    grid: Grid
    outside: Sequence[Outside]
    baseline: str | None
    model: str  # with `revision` and `quantize`, the folder's own
    dtype: str | None
    device: str | None
    options: Mapping[str, Any]  # of `summarize`, for every variant that has none of its own
    limits: Mapping[str, Any]
    metrics: Sequence[str]
    metric_options: Mapping[str, Any]
    timed_articles: int
    earlier: Earlier
    revision: str | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        """Checks the options and the rows before any model is loaded."""
        self._device = choose_device(self.device)
        self._dtype = choose_dtype(self.dtype, self._device)
        self._settings = {"model": self.model, "dtype": str(self._dtype).removeprefix("torch.")}
        self._settings |= shared_settings(self.options, self.earlier.shared)
        self._settings |= {name: value for name in ("revision", "quantize") if (value := getattr(self, name))}
        self._entries = self.grid.entries(self._settings)
        self._options = {each.variant: self._options_for(each) for each in self._entries}
        labels = [*(each.label for each in self._entries), *(each.label for each in self.outside), LEAD]
        self._baseline = baseline_among(labels, self.baseline, "plain" in (self.grid.methods or ()))
        self._evaluator = Evaluator(self.metrics, **self.metric_options)
        self._columns = take_columns(dict(self.options))
        self._examples: dict[int, Example] = {}
        self.left_out: dict[int, str] = {}  # by row number, with the cause
        for index, row in enumerate(self.rows):
            try:
                self._examples[index] = self._example(row)
            except FaithsumError as error:
                self.left_out[index] = str(error)
        for each in self.outside:
            self._leave_out_failed(each.label, each.results)
        self._need_an_article()
        optional_module("matplotlib", "evaluate", "the chart")

    def run(self, path: Path) -> dict[str, Any]:
        """Does what the folder lacks, writes the report there in its three forms, and returns it."""
        from faithsum_fast.evaluation.comparison.chart import as_svg

        inputs = [input_of(row) for row in self.rows]
        with Folder.claimed(path, self._settings | {"model": located(self.model)}, self._entries, inputs) as folder:
            lines = self._summarize(folder)
            timed = len(self._timed)  # scoring may leave more articles out
            report = self._report(folder, lines, self._score(folder, lines), timed)
            folder.write("table.json", json.dumps(report, indent=1))
            folder.write("table.md", as_markdown(report))
            folder.write("chart.svg", as_svg(report))
        return report

    def _options_for(self, entry: Entry) -> Options:
        try:
            return self.earlier.options_for(entry.variant, {**self.options, **entry.keywords, **self.limits})
        except FaithsumError as error:
            raise FaithsumError(f"{entry.label}: {error}" if entry.suffixes else str(error)) from None

    def _example(self, row: dict[str, Any] | Unreadable) -> Example:
        """The row's document and reference, with an empty summary that each variant's will replace."""
        if isinstance(row, Unreadable):
            raise FaithsumError(row.error)
        example = example_of(Summary(None, row, {}, "", []).to_dict(), self._columns)
        # The data's `summary` stands in for a missing reference, but not while it is itself being scored.
        if any(could_be("summary", each.source.get("column", ""), self._columns) for each in self.outside):
            example = example._replace(reference=field_of(row, "reference", self._columns))
        if (needing := self._evaluator.needing_reference) and not (example.reference or "").strip():
            raise FaithsumError(f"there is no `reference` for {', '.join(needing)}: add one, or name other --metrics")
        return example

    @property
    def _kept(self) -> list[int]:
        return [index for index in range(len(self.rows)) if index not in self.left_out]

    @property
    def _timed(self) -> list[int]:
        return self._kept[: self.timed_articles] if self._entries else []

    def _leave_out_failed(self, label: str, results: Sequence[Stored | Given]) -> None:
        self.left_out |= {i: f"{label}: {results[i].error}" for i in self._kept if results[i].error is not None}

    def _need_an_article(self) -> None:
        if not self._kept:
            raise FaithsumError(f"no article can be compared. Row 0: {self.left_out[0]}")

    def _summarize(self, folder: Folder) -> list[Line]:
        """Writes and times with one model at a time."""
        writers = [
            Writer(folder, self.rows, list(entries), self._options, self._dtype, self._device, self.limits)
            for _, entries in groupby(self._entries, lambda each: (each.model, each.variant.quantize))
        ]
        for writer in writers:
            with closing(writer):
                writer.write()
                for each in writer.entries:
                    self._leave_out_failed(each.label, folder.results(folder.names[each.variant]))
                self._need_an_article()
                writer.time(self._timed)
        seconds: dict[Variant, float] = {}
        for writer in writers:  # the times are stored, unless a later model has failed on a timed article
            with closing(writer):
                seconds |= writer.time(self._timed)
        write_lead(folder, self.rows, self._columns, Splitter.of(self._settings))
        lines, unused = [], dict.fromkeys(DECODING)
        for each in self._entries:
            name, fields = folder.names[each.variant], each.variant._asdict() | {"model": each.model}
            fields |= {"prompt_name": each.prompt_name}
            lines.append(Line(name, each.label, fields, folder.results(name), seconds.get(each.variant)))
        lines += [Line(None, each.label, unused | {"outside": each.source}, each.results) for each in self.outside]
        return [*lines, Line(LEAD, LEAD, unused | {"method": LEAD}, folder.results(LEAD))]

    def _score(self, folder: Folder, lines: Sequence[Line]) -> list[list[Values]]:
        """Values [lines][articles], of the articles that nothing failed on."""
        scored: list[dict[int, Values]] = [defaultdict(dict) for _ in lines]
        for metric in self._evaluator.metrics:
            gc.collect()  # frees the previous metric's model before the next one loads
            torch.cuda.empty_cache()
            articles = {index: self._examples_of(lines, index) for index in self._kept}
            for index, outcome in score(folder.scores, metric, self.metric_options, articles).items():
                if isinstance(outcome, FaithsumError):
                    self.left_out[index] = str(outcome)
                    continue
                for own, values in zip(scored, outcome, strict=True):
                    own[index] |= values
            self._need_an_article()
        return [[own[index] for index in self._kept] for own in scored]

    def _examples_of(self, lines: Sequence[Line], index: int) -> list[Example]:
        """An article with each line's summary."""
        return [self._examples[index]._replace(summary=line.results[index].summary) for line in lines]

    def _report(self, folder: Folder, lines: Sequence[Line], scored: list[list[Values]], timed: int) -> dict[str, Any]:
        baseline = lines[self._baseline]
        variants = [
            {
                "name": line.name,
                "label": line.label,
                **line.fields,
                "seconds_per_article": line.seconds,
                "warnings": Counter(text for index in self._kept for text in line.results[index].warnings),
                "values": values,
                "differences": None if line is baseline else differences,
            }
            for line, (values, differences) in zip(lines, bootstrap.estimates(scored, self._baseline), strict=True)
        ]
        # The run may leave out the folder's own model or wording, so the report gives its first variant's.
        first = lines[0].fields if self._entries else {}
        own = {name: value for name, value in first.items() if name in Variant._fields and name not in DECODING}
        settings = self._settings | {name: value for name, value in own.items() if value or name in self._settings}
        evaluator = self._evaluator
        return {
            "format": FORMAT,
            "data": self.data,
            "articles": len(self._kept),
            "left_out": [{"id": folder.results(LEAD)[i].id, "error": why} for i, why in sorted(self.left_out.items())],
            "settings": settings,
            "hardware": hardware_of(self._device),
            "timing": {"articles": timed, **self.limits} if timed else None,
            "metrics": evaluator.metrics,
            "stem": evaluator.options.stem,
            "metric_models": evaluator.models,
            "notes": evaluator.notes_on([each for i in self._kept for each in self._examples_of(lines, i)]),
            "bootstrap": {"resamples": bootstrap.RESAMPLES, "seed": bootstrap.SEED, "confidence": bootstrap.CONFIDENCE},
            "baseline": baseline.label,
            "variants": variants,
        }
