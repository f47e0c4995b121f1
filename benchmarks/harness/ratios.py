"""The ratios that the suite reports, with their goals. Both sides of one come from the same round of the same run."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.harness.results import Results

SPECULATION_BATCHES = (1, 2, 8, 32)
FLOOR, TWIN = "floor", ", twin"


class Ratio(NamedTuple):
    test: str
    over: str
    under: str
    least: float | None = None
    most: float | None = None
    label: str = ""  # the work. A ratio that has one is in the headline and the chart
    figure: str = "seconds"
    against: str = ""  # the first side, in the words of the headline. A peer's own name is in its figures

    @property
    def goal(self) -> str:
        return f"at least {self.least:g}" if self.least else f"at most {self.most:g}" if self.most else ""

    def met_by(self, values: list[float]) -> bool:
        return (self.least or 0) <= statistics.median(values) <= (self.most or float("inf"))


class Headline(NamedTuple):
    work: str
    against: str
    values: list[float]
    run: Results


ARTICLES, WHOLE, FIRST = "{model}, {count} articles", "article_seconds", "first_token_seconds"
ALONE, COMMAND, BEAMS = "{model}, one article", "{model}, whole command", "{bart}, beam search"
IN_BITS = {"ours": "16-bit peer", "ours, int8": "8-bit peer", "ours, int4": "4-bit peer"}
RATIOS = [
    Ratio("summaries", "reference", "default", label=f"{ARTICLES}, attribution-cd", against="transformers"),
    Ratio(
        "summaries", "tuned reference", "default", label=f"{ARTICLES}, attribution-cd", against="batched transformers"
    ),
    Ratio(
        "summaries", "reference", "attribution-cd", 15, label=f"{ARTICLES}, the paper's score", against="transformers"
    ),
    Ratio("summaries", "tuned reference", "attribution-cd"),
    Ratio("summaries", "16-bit peer", "plain", label=f"{ARTICLES}, plain"),
    Ratio("summaries", "vLLM", "plain", label=f"{ARTICLES}, plain"),
    Ratio("one_article", "16-bit peer", "ours", label=f"{ALONE}, plain", figure=WHOLE),
    Ratio("command", "16-bit peer", "ours", label=f"{COMMAND}, plain"),
    Ratio("summaries", "8-bit peer", "plain, int8", 1.8, label=f"{ARTICLES}, plain, int8"),
    Ratio("summaries", "4-bit peer", "plain, int4", label=f"{ARTICLES}, plain, int4"),
    Ratio("one_article", "8-bit peer", "ours, int8", 2, label=f"{ALONE}, plain, int8", figure=WHOLE),
    Ratio("one_article", "4-bit peer", "ours, int4", 1.5, label=f"{ALONE}, plain, int4", figure=WHOLE),
    Ratio("beam_search", "CTranslate2, int8", "ours, int8", 2.2, label=f"{BEAMS}, int8"),
    Ratio("summaries", "default", "default, int8", 1.4),
    Ratio("summaries", "plain", "plain, int8"),
    Ratio("summaries", "8-bit peer", "plain"),
    Ratio("summaries", "16-bit peer", "default"),
    Ratio("summaries", "attribution-cd", FLOOR, most=1.5),
    Ratio("summaries", "plain", FLOOR),
    Ratio("one_article", "4-bit peer", "ours, int8", figure=WHOLE),
    Ratio("one_article", "4-bit peer", "ours", figure=WHOLE),
    *(Ratio("one_article", peer, ours, figure=each) for ours, peer in IN_BITS.items() for each in (FIRST, "seconds")),
    Ratio("one_article", "ours, int8", "ours", most=0.55, figure="weight_bytes"),
    Ratio("one_article", "ours, int4", "ours", most=0.35, figure="weight_bytes"),
    Ratio("one_article", "ours, no speculation", "ours"),
    Ratio("one_article", "transformers", "ours"),
    Ratio("one_article", "transformers", "ours", figure=FIRST),
    Ratio("command", "8-bit peer", "ours, int8"),
    Ratio("command", "4-bit peer", "ours, int4"),
    *(Ratio("speculation", f"on, batch {n}", f"off, batch {n}", most=1.02) for n in SPECULATION_BATCHES),
    Ratio("scale", "tenfold", "base", most=1.1),
    Ratio("scale", "tenfold", "base", most=1.1, figure="peak_bytes"),
    Ratio("scale", "tenfold", "base", figure="added_bytes"),
    *(Ratio("ablation", f"no {part}", "whole") for part in ("batching", "cache sharing", "fusion", "speculation")),
    Ratio("cost_over_plain", "pooled draft", "plain", most=1.05),
    Ratio("cost_over_plain", "citations", "plain", most=1.05),
    Ratio("cost_over_plain", "cad", "plain", most=1.25),
    *(Ratio("generate", f"model.generate, batch {n}", f"generate, batch {n}", 2) for n in (1, 8)),
    *(Ratio("generate", f"model.generate tuned, batch {n}", f"generate, batch {n}") for n in (1, 8)),
    Ratio("contextcite", "context-cite", "contextcite", 1.5),
    Ratio("contextcite", "context-cite", "contextcite-cached", 10),
    Ratio("contextcite", "context-cite tuned", "contextcite"),
    Ratio("contextcite", "context-cite tuned", "contextcite-cached"),
    Ratio("beam_search", "CTranslate2, float32", "ours, float32", 1.5),
    Ratio("beam_search", "CTranslate2, int8", "ours", 1.5),
    Ratio("beam_search", "ours", "ours, int8"),
    Ratio("beam_search", "PROM", "ours", most=1.1),
    Ratio("copy_mixture", "copy, one-hot", "copy", 50),
    Ratio("copy_mixture", "copy, scatter_add", "copy", 1),
    Ratio("kernel", "flash-attn", "decode attention, single"),
]
FORMAT_1_RATIOS = [  # of sides that only such files have
    Ratio("summaries", "llama.cpp", "attribution-cd", 1),
    Ratio("summaries", "llama.cpp", "plain", 2, label=f"{ARTICLES}, plain"),
    Ratio("one_article", "llama.cpp", "ours", 1.8, label=f"{ALONE}, decoding"),
    Ratio("one_article", "llama.cpp look-up", "ours", label=f"{ALONE}, decoding"),
    Ratio("one_article", "llama.cpp", "ours, no speculation"),
    Ratio("one_article", "llama.cpp", "ours", figure=FIRST),
    Ratio("beam_search", "CTranslate2, float32", "BART, float32", 1.5),
    Ratio("beam_search", "CTranslate2, int8", "BART, bfloat16", 1.5),
    Ratio("beam_search", "PROM, bfloat16", "BART, bfloat16", most=1.1),
]


def measured_ratios(run: Results) -> Iterator[tuple[Ratio, list[float], str | None]]:
    """Each ratio that the run took up: its value in every round, or else the peer that was missing."""
    sides = run.sides()
    twins = [Ratio(test, side, side.removesuffix(TWIN)) for test, side in sides if side.endswith(TWIN)]
    for ratio in RATIOS + FORMAT_1_RATIOS + twins:
        over = sides.get((ratio.test, ratio.over), [])
        if ratio.under == FLOOR:
            under = {row["round"]: run.floor_seconds(row) for row in over}
        else:
            under = {row["round"]: row.get(ratio.figure, 0) for row in sides.get((ratio.test, ratio.under), [])}
        paired = [row for row in over if ratio.figure in row and under.get(row["round"])]
        if paired:
            yield ratio, [row[ratio.figure] / under[row["round"]] for row in paired], None
        elif over and "missing" in over[0]:
            yield ratio, [], over[0]["missing"]


def headlines(runs: Sequence[Results]) -> list[Headline]:
    """Those with default settings first. Of two runs that made the same comparison, the later one counts."""
    found, order = {}, RATIOS + FORMAT_1_RATIOS
    for run in runs:
        sides, models = run.sides(), {name: run.options[name].rpartition("/")[2] for name in ("model", "bart")}
        for ratio, values, _ in measured_ratios(run):
            if ratio.label and values:
                work = ratio.label.format(**models, count=sides[ratio.test, ratio.under][0]["count"])
                peer = sides[ratio.test, ratio.over][0].get("peer")
                against = f"{peer}, {ratio.over.removesuffix(' peer')}" if peer else ratio.against or ratio.over
                found[order.index(ratio), work] = Headline(work, against, values, run)
    return [found[key] for key in sorted(found)]
