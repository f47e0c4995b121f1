"""The form and the reach of two runs' summaries of the same rows: python -m benchmarks.quality.form_check --help

A summary is finished prose if it ends in a stop, was not cut by a limit, and has no list, label or line break.
Punkt counts its sentences, so that the count does not come from the splitter that enforced the limit. For ROUGE-1 at
equal length, the longer of a row's two summaries is cut to the words of the shorter.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from benchmarks.harness.intervals import with_intervals
from faithsum_fast import Summary
from faithsum_fast.text.sentences import split_sentences

COLUMNS = (
    *("Finished prose within its length, %", "Words", "Best sources in every third, %"),
    *("ROUGE-1", "ROUGE-1 at equal length"),
)
_NO_PROSE = re.compile(r"\n|^(?:[-*•#]|\d+[.)] |(?:here|summary|sure)\b[^.]*:)|\. \d\. ", re.IGNORECASE)
_ENDED = re.compile(r"[.!?][\"'”’)]*$")


def is_finished_prose(result: Summary, sentences: int) -> bool:
    text = str(result)
    is_whole = result.finish_reason == "stop" and _ENDED.search(text) and not _NO_PROSE.search(text)
    return bool(is_whole) and len(split_sentences(text, by_line=True)) <= sentences


def thirds_cited(result: Summary) -> int:
    """By each sentence's best source alone, and by its place in characters."""
    spans = result.spans or []
    best = [citation["sources"][0] for citation in result.citations or () if citation["sources"]]
    return len({3 * spans[index][0] // spans[-1][1] for index in best})


def read(path: Path) -> list[Summary]:
    rows = map(json.loads, path.read_bytes().splitlines())
    return [Summary(**{name: value for name, value in row.items() if name != "format"}) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs=2, help="files from `summarize -o`, whose rows had a `reference`")
    parser.add_argument("--sentences", type=int, default=3, help="the most that were asked for")
    args = parser.parse_args()
    first, second = map(read, args.results)
    if [each.input for each in first] != [each.input for each in second]:
        parser.error("the two files are not of the same rows")
    scorer = RougeScorer(["rouge1"], use_stemmer=True)

    def measures(result: Summary, other: Summary) -> list[float]:
        words = str(result).split()
        texts = (" ".join(words[:count]) for count in (None, len(str(other).split())))
        rouge = [100 * scorer.score(result.input["reference"], text)["rouge1"].fmeasure for text in texts]
        return [100 * is_finished_prose(result, args.sentences), len(words), 100 * (thirds_cited(result) == 3), *rouge]

    values = [np.array(list(map(measures, *pair))) for pair in ((first, second), (second, first))]
    print(f"{len(first)} rows\n| Results | {' | '.join(COLUMNS)} |")
    for name, own in (*zip(args.results, values, strict=True), ("The second minus the first", values[1] - values[0])):
        print(f"| {name} | {with_intervals(own)} |")


if __name__ == "__main__":
    main()
