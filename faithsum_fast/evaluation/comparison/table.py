"""A comparison's report as Markdown, aligned so that it also reads on a terminal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from faithsum_fast.evaluation.comparison.bootstrap import excludes_zero
from faithsum_fast.evaluation.comparison.presets import PAPER_COLUMNS
from faithsum_fast.evaluation.comparison.variants import WORDING
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.markdown import code_span
from faithsum_fast.results.terminal import printable

COLUMNS_AT_ONCE = 4
FEW_ARTICLES = 30
WARNINGS_SHOWN = 5
_NO_MARKUP = re.compile(r"(?!.*www\.)[^\W_]+(?:(?:[-._/ ]|, )[^\W_]+)*", re.IGNORECASE)


def measures_of(report: dict[str, Any]) -> list[str]:
    """The table's columns. With a preset, the paper's measures come first."""
    names = list(report["variants"][0]["values"])
    first = [name for name in PAPER_COLUMNS if name in names and report["settings"]["preset"]]
    return list(dict.fromkeys(first + names))


def as_markdown(report: dict[str, Any]) -> str:
    names, variants = measures_of(report), report["variants"]
    blocks = [names[start : start + COLUMNS_AT_ONCE] for start in range(0, len(names), COLUMNS_AT_ONCE)]
    parts = ["## Scores"]
    for block in blocks:
        columns = {name: [_interval(each["values"][name], "") for each in variants] for name in block}
        if report["timing"] and block is blocks[0]:
            columns["seconds per article"] = [_seconds(each["seconds_per_article"]) for each in variants]
        parts.append(_table(variants, columns))
    others = [each for each in variants if each["differences"]]
    parts.append(f"## Differences from {_text(report['baseline'])}")
    for block in blocks:
        columns = {name: [_difference(each["differences"][name]) for each in others] for name in block}
        parts.append(_table(others, columns))
    parts += ["## Notes", "\n".join(f"- {' '.join(note.split())}" for note in _notes(report))]
    return printable("\n\n".join(parts))


def models_of(report: dict[str, Any]) -> list[str]:
    """Those that wrote the table's summaries. There are none if all were made elsewhere."""
    return list(dict.fromkeys(each["model"] for each in report["variants"] if "model" in each))


def _text(label: str) -> str:
    """A label may hold the name of a user's prompt, model or file."""
    return label if _NO_MARKUP.fullmatch(label) else code_span(label)


def _interval(estimate: dict[str, float], sign: str) -> str:
    value, low, high = (f"{estimate[part]:{sign}z.2f}" for part in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def _difference(estimate: dict[str, float]) -> str:
    return f"**{_interval(estimate, '+')}**" if excludes_zero(estimate) else _interval(estimate, "+")


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.2f}" if seconds >= 0.1 else f"{seconds:.2g}"


def _table(variants: Sequence[dict[str, Any]], columns: dict[str, list[str]]) -> str:
    labels = ["variant", *(printable(_text(each["label"])).replace("|", r"\|") for each in variants)]
    padded = [[label.ljust(max(map(len, labels))) for label in labels]]
    padded += [
        [cell.rjust(max(map(len, [name, *cells]))) for cell in [name, *cells]] for name, cells in columns.items()
    ]
    heading, *rows = zip(*padded, strict=True)
    rule = ["-" * len(heading[0]), *("-" * (len(name) - 1) + ":" for name in heading[1:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *rows))


def _notes(report: dict[str, Any]) -> Iterator[str]:
    bootstrap, count = report["bootstrap"], report["articles"]
    yield f"Data: the first {count + len(report['left_out'])} rows of {code_span(report['data'])}."
    if report["left_out"]:
        yield f"Left out of every figure, since a summary or a score failed: {len(report['left_out'])}. {count} remain."
    yield from _origins(report)
    yield (
        f"In brackets: {bootstrap['confidence']}% intervals from {bootstrap['resamples']:,} resamples of the articles, "
        "the same for every variant. A difference is bold where its interval excludes 0."
        + " With so few articles the intervals are too narrow."
        * (count < FEW_ARTICLES)
    )
    if timing := report["timing"]:
        limits = "".join(f", {name} {timing[name]}" for name in ("batch_size", "memory") if timing[name] is not None)
        yield (
            f"Time: the variants share work, so each was timed alone in a separate run, once, on the first "
            f"{timing['articles']} of these articles together{limits}. Loading and a warm-up are not counted."
        )
    if "rouge" in report["metrics"]:
        yield f"rouge: {'with' if report['stem'] else 'without'} stemming."
    yield from (f"{metric}: {code_span(model)}." for metric, model in report["metric_models"].items())
    yield from (f"{note}." for note in report["notes"])
    yield from _warnings(report["variants"])


def _origins(report: dict[str, Any]) -> Iterator[str]:
    """What wrote the summaries. A setting that varies is in the labels instead."""
    settings, ours = report["settings"], [each for each in report["variants"] if "model" in each]
    styled = [each for each in ours if each["prompt_name"] is None]
    varying = {name for name in (*WORDING, "quantize") if len({each[name] for each in styled}) > 1}
    changed = "".join(
        f", {name} {code_span(value)}"
        for name, value in settings.items()
        if value is not None and name not in varying
        if name in ("style", "quantize") or value != getattr(Settings, name, value)
    )
    if models := models_of(report):
        named = f"Model{'s' * (len(models) > 1)}: {', '.join(map(code_span, models))}"
        yield f"{named} in {settings['dtype']}{changed}. Hardware: {report['hardware']}."
    for name, variant in {each["prompt_name"]: each for each in ours if each["prompt_name"]}.items():
        texts = (f"{part} {code_span(variant[part])}" for part in WORDING if variant[part] is not None)
        yield f"Prompt {_text(name)}: {', '.join(texts)}."
    for variant in report["variants"]:
        if (source := variant.get("outside")) and "column" in source:
            yield f"Made elsewhere, {_text(variant['label'])}: a column of the data."
        elif source:
            file = code_span(source["file"])
            yield f"Made elsewhere, {_text(variant['label'])}: {file}, matched by {source['matched_by']}."


def _warnings(variants: Sequence[dict[str, Any]]) -> Iterator[str]:
    struck: dict[str, dict[str, int]] = defaultdict(dict)
    for variant in variants:
        for text, count in variant["warnings"].items():
            struck[text][variant["label"]] = count
    for text in sorted(struck, key=lambda text: -sum(struck[text].values()))[:WARNINGS_SHOWN]:
        counts = "; ".join(f"{count} of {_text(label)}" for label, count in struck[text].items())
        yield f"Warning, {code_span(text)}: {counts}."
    if len(struck) > WARNINGS_SHOWN:
        yield "Rarer warnings are in table.json."
