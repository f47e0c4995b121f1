"""How closely `contextcite-cached` follows the exact method: python -m benchmarks.quality.cached_agreement --help"""

import argparse
import statistics
from pathlib import Path

import numpy as np

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document` in each row")
    parser.add_argument("--articles", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()

    summarizer, documents = Summarizer.from_pretrained(args.model), read_articles(args.data, args.articles)
    options = {"max_new_tokens": args.new_tokens, "min_new_tokens": args.new_tokens, "style": "cnndm"}
    correlations, same_top = [], 0
    for document in documents:
        summary = summarizer.summarize(document, "plain", **options).summary
        exact, cached = (
            summarizer.cite(document, summary, attribution=source, style="cnndm").scores or []
            for source in ("contextcite", "contextcite-cached")
        )
        correlations.append(statistics.correlation(exact, cached))
        same_top += int(np.argmax(exact) == np.argmax(cached))
        print(f"{len(exact)} sentences: correlation {correlations[-1]:.3f}", flush=True)
    print(
        f"mean {statistics.mean(correlations):.3f}, least {min(correlations):.3f}; the same top sentence in {same_top}"
    )


if __name__ == "__main__":
    main()
