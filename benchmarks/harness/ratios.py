"""The ratios that the suite reports, with their goals. Both sides of one come from the same round of the same run."""

import statistics
from collections.abc import Iterator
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
    label: str = ""  # a ratio that has one is drawn in the chart
    figure: str = "seconds"

    @property
    def goal(self) -> str:
        return f"at least {self.least:g}" if self.least else f"at most {self.most:g}" if self.most else ""

    def met_by(self, values: list[float]) -> bool:
        return (self.least or 0) <= statistics.median(values) <= (self.most or float("inf"))


RATIOS = [
    Ratio("summaries", "reference", "attribution-cd", 15, label="attribution-cd, over transformers"),
    Ratio("summaries", "tuned reference", "attribution-cd", label="attribution-cd, over batched transformers"),
    Ratio("summaries", "attribution-cd", FLOOR, most=1.5),
    Ratio("summaries", "llama.cpp", "attribution-cd", 1, label="attribution-cd, over llama.cpp's one plain pass"),
    Ratio("summaries", "llama.cpp", "plain", 2, label="plain, over llama.cpp"),
    Ratio("summaries", "vLLM", "plain", label="plain, over vLLM"),
    Ratio("summaries", "plain", FLOOR),
    Ratio("one_article", "llama.cpp", "ours", 1.8, label="Decoding one article, over llama.cpp"),
    Ratio("one_article", "llama.cpp look-up", "ours", label="Decoding one article, over llama.cpp's look-up"),
    Ratio("one_article", "llama.cpp", "ours, no speculation"),
    Ratio("one_article", "transformers", "ours"),
    Ratio("one_article", "llama.cpp", "ours", figure="first_token_seconds"),
    Ratio("one_article", "transformers", "ours", figure="first_token_seconds"),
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
    Ratio("beam_search", "CTranslate2, float32", "BART, float32", 1.5),
    Ratio("beam_search", "CTranslate2, int8", "BART, bfloat16", 1.5),
    Ratio("beam_search", "PROM, bfloat16", "BART, bfloat16", most=1.1),
    Ratio("copy_mixture", "copy, one-hot", "copy", 50),
    Ratio("copy_mixture", "copy, scatter_add", "copy", 1),
    Ratio("kernel", "flash-attn", "decode attention, single"),
]


def measured_ratios(run: Results) -> Iterator[tuple[Ratio, list[float], str | None]]:
    """Each ratio that the run took up: its value in every round, or else the peer that was missing."""
    sides = run.sides()
    twins = [Ratio(test, side, side.removesuffix(TWIN)) for test, side in sides if side.endswith(TWIN)]
    for ratio in RATIOS + twins:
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
