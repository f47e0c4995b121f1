"""A comparison from start to end: summaries, times, scores, and then the report."""

import gc
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.evaluation.base import Example, Values
from faithsum_fast.evaluation.comparison import bootstrap
from faithsum_fast.evaluation.comparison.folder import FORMAT, Earlier, Folder, located
from faithsum_fast.evaluation.comparison.scores import score
from faithsum_fast.evaluation.comparison.summaries import Writer
from faithsum_fast.evaluation.comparison.table import as_markdown
from faithsum_fast.evaluation.comparison.variants import LEAD, Variant, shared_settings
from faithsum_fast.evaluation.rows import example_of
from faithsum_fast.evaluation.scoring import Evaluator
from faithsum_fast.methods.rows import Unreadable, input_of
from faithsum_fast.methods.table import METHODS, PLAIN
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.models.loading import choose_device, choose_dtype, hardware_of
from faithsum_fast.options import Options
from faithsum_fast.results.columns import take_columns
from faithsum_fast.results.summary import Summary


@dataclass
class Comparison:
    """One run of `faithsum compare`. It owns the rows and the list of those left out; the folder owns the work."""

    data: str  # its name, for the report
    rows: Sequence[dict[str, Any] | Unreadable]
    variants: Sequence[Variant]
    model: str
    dtype: str | None
    device: str | None
    options: Mapping[str, Any]  # of `summarize`, the same for every variant
    limits: Mapping[str, Any]
    metrics: Sequence[str]
    metric_options: Mapping[str, Any]
    timed_articles: int
    earlier: Earlier
    revision: str | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        """Checks the options and the rows before any model is loaded."""
        self._options = {
            variant: Options.parse(
                SUMMARIZE, {**variant.keywords(self.options), **self.limits}, self.earlier.settings_of(variant)
            )
            for variant in self.variants
        }
        self._evaluator = Evaluator(self.metrics, **self.metric_options)
        self._device = choose_device(self.device)
        self._dtype = choose_dtype(self.dtype, self._device)
        self._columns = take_columns(dict(self.options))
        self._shown = [*self.variants, LEAD]
        self._examples: dict[int, Example] = {}
        self.left_out: dict[int, str] = {}  # by row number, with the cause
        for index, row in enumerate(self.rows):
            try:
                self._examples[index] = self._example(row)
            except FaithsumError as error:
                self.left_out[index] = str(error)
        self._need_an_article()
        optional_module("matplotlib", "evaluate", "the chart")

    def run(self, path: Path) -> dict[str, Any]:
        """Does what the folder lacks, writes the report there in its three forms, and returns it."""
        from faithsum_fast.evaluation.comparison.chart import as_svg

        settings = {"model": self.model, "dtype": str(self._dtype).removeprefix("torch.")}
        settings |= shared_settings(self.options, self.earlier.shared)
        settings |= {name: value for name in ("revision", "quantize") if (value := getattr(self, name))}
        inputs = [input_of(row) for row in self.rows]
        with Folder.claimed(path, settings | {"model": located(self.model)}, inputs) as folder:
            timing, seconds = self._summarize(folder)
            report = self._report(folder, settings, self._score(folder), timing, seconds)
            folder.write("table.json", json.dumps(report, indent=1))
            folder.write("table.md", as_markdown(report))
            folder.write("chart.svg", as_svg(report))
        return report

    def _example(self, row: dict[str, Any] | Unreadable) -> Example:
        """The row's document and reference, with an empty summary that each variant's will replace."""
        example = example_of(
            row if isinstance(row, Unreadable) else Summary(None, row, {}, "", []).to_dict(), self._columns
        )
        if (needing := self._evaluator.needing_reference) and not (example.reference or "").strip():
            raise FaithsumError(f"there is no `reference` for {', '.join(needing)}: add one, or name other --metrics")
        return example

    @property
    def _kept(self) -> list[int]:
        return [index for index in range(len(self.rows)) if index not in self.left_out]

    def _need_an_article(self) -> None:
        if not self._kept:
            raise FaithsumError(f"no article can be compared. Row 0: {self.left_out[0]}")

    def _summarize(self, folder: Folder) -> tuple[dict[str, Any] | None, dict[Variant, float]]:
        """Returns the conditions of the timing, and each variant's seconds per article."""
        writer = Writer(
            folder,
            self.rows,
            self.model,
            self._dtype,
            self._device,
            self._options,
            self._columns,
            self.limits,
            self.revision,
            self.quantize,
        )
        writer.write(self.variants)
        for index in self._kept:
            for variant in self.variants:
                if (error := folder.result(variant, index).error) is not None:
                    self.left_out.setdefault(index, f"{variant.label}: {error}")
        self._need_an_article()
        timed = self._kept[: self.timed_articles]
        return {"articles": len(timed), **self.limits} if timed else None, writer.time(self.variants, timed)

    def _score(self, folder: Folder) -> list[list[Values]]:
        """Values [variants][articles], of the articles that nothing failed on."""
        scored: dict[tuple[Variant, int], Values] = defaultdict(dict)
        for metric in self._evaluator.metrics:
            gc.collect()  # frees the previous metric's model before the next one loads
            torch.cuda.empty_cache()
            articles = {index: self._examples_of(folder, index) for index in self._kept}
            for index, outcome in score(folder.scores, metric, self.metric_options, articles).items():
                if isinstance(outcome, FaithsumError):
                    self.left_out[index] = str(outcome)
                    continue
                for variant, values in zip(self._shown, outcome, strict=True):
                    scored[variant, index] |= values
            self._need_an_article()
        return [[scored[variant, index] for index in self._kept] for variant in self._shown]

    def _examples_of(self, folder: Folder, index: int) -> list[Example]:
        """An article with each variant's summary."""
        return [self._examples[index]._replace(summary=folder.result(each, index).summary) for each in self._shown]

    def _report(
        self,
        folder: Folder,
        settings: dict[str, Any],
        scored: list[list[Values]],
        timing: dict[str, Any] | None,
        seconds: Mapping[Variant, float],
    ) -> dict[str, Any]:
        baseline = next((each for each in self.variants if METHODS[each.method] is PLAIN), self.variants[0])
        estimates = bootstrap.estimates(scored, self._shown.index(baseline))
        variants = [
            {
                "name": variant.name,
                "label": variant.label,
                **variant._asdict(),
                "seconds_per_article": seconds.get(variant),
                "warnings": Counter(text for index in self._kept for text in folder.result(variant, index).warnings),
                "values": values,
                "differences": None if variant == baseline else differences,
            }
            for variant, (values, differences) in zip(self._shown, estimates, strict=True)
        ]
        evaluator = self._evaluator
        return {
            "format": FORMAT,
            "data": self.data,
            "articles": len(self._kept),
            "left_out": [{"id": folder.result(LEAD, i).id, "error": text} for i, text in sorted(self.left_out.items())],
            "settings": settings,
            "hardware": hardware_of(self._device),
            "timing": timing,
            "metrics": evaluator.metrics,
            "stem": evaluator.options.stem,
            "metric_models": evaluator.models,
            "notes": evaluator.notes_on([each for i in self._kept for each in self._examples_of(folder, i)]),
            "bootstrap": {"resamples": bootstrap.RESAMPLES, "seed": bootstrap.SEED, "confidence": bootstrap.CONFIDENCE},
            "baseline": baseline.label,
            "variants": variants,
        }
