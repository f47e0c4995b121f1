"""Scores summaries by the metrics that were asked for, and pools the examples' values into a corpus's."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tqdm import tqdm

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import PAPER_JUDGE, Example, Options, Scorer, Values, ratio
from faithsum_fast.methods.settings import DEFAULT_MODEL, check_choice, check_count

EXAMPLES_AT_ONCE = 64
LOST_WORDS = 0.1  # the share of a text's words that ROUGE may misread before a note says so


class Metric(NamedTuple):
    loader: str  # a function in this package from Options to a Scorer, imported only when it is used
    needs_reference: bool = False
    model_option: str | None = None
    reads: str | None = None  # how much of its input, where the metric's definition cuts it
    edition: int = 1  # goes up when the values change, so that `compare` does not mix stored ones with new ones
    stored: bool = True  # false if `compare` can count it as quickly as look it up


METRICS = {
    "rouge": Metric("rouge:load", True),
    "fragments": Metric("extractive:load_fragments"),
    "novelty": Metric("extractive:load_novelty"),
    "length": Metric("extractive:load_length", stored=False),
    "copied": Metric("extractive:load_copied", True, "copy_tokenizer"),
    "positions": Metric("extractive:load_positions", False, "copy_tokenizer"),
    "entities": Metric("entities:load", True, "entities_model"),
    "bertscore": Metric("bertscore:load", True, "bertscore_model", "as much of a text as its model takes", 2),
    "summac": Metric("summac:load", False, "summac_model", "a document's first 100 sentences", 2),
    "factcc": Metric("factcc:load", False, "factcc_model", "512 tokens of a document and a sentence together", 2),
    "support": Metric("support:load", False, "support_model", edition=3),
    "factscore": Metric("factscore:load", False, "factscore_model", "a document's first 3,000 words"),
}
DEFAULT_METRICS = tuple(name for name, metric in METRICS.items() if metric.model_option is None)
OPTIONS = tuple(field.name for field in fields(Options))


class Evaluator:
    """Names and options are checked at once; models load at the first scoring, even of no examples.

    `models` names the model of each metric that has one, and `notes` belong beside any report of the values.
    """

    def __init__(self, metrics: Sequence[str] = DEFAULT_METRICS, **options: Any) -> None:
        """`options` are the fields of Options. None stands for a default."""
        if not metrics:
            raise FaithsumError("name at least one metric")
        for name in metrics:
            check_choice("metric", name, (*METRICS, "all"))
        self.options = given = _checked(options)
        if "factcc" in metrics and not given.factcc_model:
            raise FaithsumError("factcc has no default checkpoint: name one with --factcc-model")
        everything = {name for name in METRICS if "all" in metrics and (name != "factcc" or given.factcc_model)}
        self.metrics = tuple(name for name in METRICS if name in everything or name in metrics)
        self.needing_reference = tuple(name for name in self.metrics if METRICS[name].needs_reference)
        self.models = {name: getattr(given, option) for name in self.metrics if (option := METRICS[name].model_option)}
        if "bertscore" in self.models and given.bertscore_layer is not None:
            self.models["bertscore"] += f", layer {given.bertscore_layer}"
        if "factscore" in self.models and given.factscore_url:
            self.models["factscore"] += f" at {given.factscore_url}"
        self.notes = [f"{name} reads only {reads}" for name in self.metrics if (reads := METRICS[name].reads)]
        if "summac" in self.metrics and given.summac_model != Options.summac_model:
            self.notes.append(f"summac_conv's weights suit {Options.summac_model}, not {given.summac_model}")
        if everything and not given.factcc_model:
            self.notes.append("factcc is left out, since it needs --factcc-model")

    def score(self, examples: Sequence[Example]) -> list[Values]:
        """Each example's values, fit for JSON. Raises FaithsumError if any example cannot be scored."""
        if problem := next(filter(None, map(self._problem, examples)), None):
            raise problem
        scored = []
        for outcome in self.attempt(examples):
            if isinstance(outcome, FaithsumError):
                raise outcome
            scored.append(outcome)
        return scored

    def attempt(self, examples: Sequence[Example | FaithsumError]) -> list[Values | FaithsumError]:
        """Each example's values by all the metrics, or else its error. An error in the input keeps its place."""
        scored: list[Values] = [{} for _ in examples]
        errors = {index: problem for index, each in enumerate(examples) if (problem := self._problem(each))}
        if examples and len(errors) == len(examples):
            return list(errors.values())  # nothing can be scored, so no model is loaded
        for name, scorer in self._scorers.items():
            live = {i: each for i, each in enumerate(examples) if isinstance(each, Example) and i not in errors}
            for index, outcome in zip(live, _outcomes(name, scorer, list(live.values())), strict=True):
                if isinstance(outcome, FaithsumError):
                    errors[index] = FaithsumError(f"{name}: {outcome}")
                else:
                    scored[index] |= outcome
        return [errors.get(index, values) for index, values in enumerate(scored)]

    def notes_on(self, examples: Sequence[Example]) -> list[str]:
        """`notes`, and what else to know in reading the values of these examples."""
        lost = sum(map(_is_lost_on_rouge, examples)) if "rouge" in self.metrics else 0
        note = (
            f"rouge reads only a-z and 0-9, so it means little for {lost:,} of the {len(examples):,} summaries: "
            "they or their references are written with other letters"
        )
        return self.notes + [note] * bool(lost)

    def _problem(self, example: Example | FaithsumError) -> FaithsumError | None:
        if isinstance(example, FaithsumError):
            return example
        if self.needing_reference and not (example.reference or "").strip():
            return FaithsumError(f"there is no `reference`, which is needed for {', '.join(self.needing_reference)}")
        if any(re.search("[\ud800-\udfff]", text or "") for text in example):
            return FaithsumError("the text is not valid Unicode: it holds a lone surrogate")
        return None

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        """All scorers are loaded before any runs, so that a missing model fails before work is spent."""
        return {name: resolve_name(f"{__package__}.{METRICS[name].loader}")(self.options) for name in self.metrics}


def _is_lost_on_rouge(example: Example) -> bool:
    texts = (re.findall(r"\w+", text) for text in (example.summary, example.reference or ""))
    return any(sum(not word.isascii() for word in words) > LOST_WORDS * len(words) for words in texts)


def _checked(given: dict[str, Any]) -> Options:
    for name in given:
        check_choice("option", name, OPTIONS)
    options = Options(**{name: value for name, value in given.items() if value is not None})
    if options.bertscore_layer is not None:
        check_count("bertscore_layer", options.bertscore_layer, 0)
    if options.factscore_url is not None and not _is_plain_address(options.factscore_url):
        raise FaithsumError(
            "--factscore-url must be an http:// or https:// address with no password or query; "
            "a key goes in OPENAI_API_KEY"
        )
    judge = options.factscore_model or (PAPER_JUDGE if options.factscore_url else DEFAULT_MODEL)
    return replace(options, factscore_model=judge)


def _is_plain_address(url: str) -> bool:
    """The address is printed and stored, so it must hold no secret."""
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and url.isprintable() and "@" not in parts.netloc and not parts.query


def _outcomes(name: str, scorer: Scorer, examples: Sequence[Example]) -> list[Values | FaithsumError]:
    outcomes: list[Values | FaithsumError] = []
    with tqdm(desc=name, total=len(examples), unit=" summaries", disable=None, leave=False, delay=1) as progress:
        try:
            for start in range(0, len(examples), EXAMPLES_AT_ONCE):
                for outcome in scorer(examples[start : start + EXAMPLES_AT_ONCE]):
                    outcomes.append(outcome)
                    progress.update()
        except FaithsumError as error:  # what was scored before is kept
            outcomes += [error] * (len(examples) - len(outcomes))
    return outcomes


def corpus_values(scored: Sequence[Values]) -> dict[str, float]:
    """The mean of each number, and the figures that come from pooled counts."""
    corpus: dict[str, float] = {}
    for name, first in scored[0].items() if scored else ():
        if isinstance(first, int | float):
            corpus[name] = sum([values[name] for values in scored]) / len(scored)
        if name == "unsupported_sentences":
            corpus["unsupported_percent"] = 100 * ratio(corpus[name], corpus["sentences"])
        elif name == "entity_counts":
            corpus |= _entity_coverage({key: sum([values[name][key] for values in scored]) for key in first})
        elif name == "position_counts":
            bins = [sum(counts) for counts in zip(*(values[name] for values in scored), strict=True)]
            width, total = 100 // len(bins), sum(bins)
            corpus |= {f"position_{width * index:02}": 100 * ratio(count, total) for index, count in enumerate(bins)}
    return corpus


def _entity_coverage(counts: dict[str, int]) -> dict[str, float]:
    precision = 100 * ratio(counts["summary_in_reference"], counts["summary"])
    recall = 100 * ratio(counts["reference_in_summary"], counts["reference"])
    return {
        "entity_precision": precision,
        "entity_recall": recall,
        "entity_f1": ratio(2 * precision * recall, precision + recall),
        "entity_source_precision": 100 * ratio(counts["summary_in_document"], counts["summary"]),
    }
