"""Checks ContextCiter's scores against the library's, in fp32 on the CPU.

python -m benchmarks.quality.citer_check --help
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import ContextCiter
from faithsum_fast.models.loading import load
from faithsum_fast.reference.library_citer import library_citer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document` in each row")
    parser.add_argument("--articles", type=int, default=3)
    args = parser.parse_args()
    loaded, errors = load(args.model, "float32", "cpu"), []
    for document in read_articles(args.data, args.articles):
        arguments, options = (*loaded, document, "Summarise the article."), {"max_new_tokens": 32, "do_sample": False}
        ours, theirs = (make(*arguments, generate_kwargs=options) for make in (ContextCiter, library_citer))
        for start, end in ((None, None), (len(ours.response) // 3, len(ours.response) // 2)):
            found, expected = (citer.get_attributions(start, end, verbose=False) for citer in (ours, theirs))
            errors.append(np.abs(found - expected).max())
            print(
                f"{len(found)} sources, span {start} to {end}: best score {expected.max():.2f}, error {errors[-1]:.1e}",
                flush=True,
            )
    return int(not np.max(errors) <= 1e-3)


if __name__ == "__main__":
    sys.exit(main())
