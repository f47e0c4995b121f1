"""Checks in fp32 that the methods give the reference's tokens and scores.

python -m benchmarks.quality.agreement --help
"""

import argparse
import hashlib
import pickle
import sys
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer
from faithsum_fast.methods.table import GUIDED, METHODS
from faithsum_fast.models.loading import load
from faithsum_fast.reference.agreement import SCORE_TOLERANCE, score_error, verdict
from faithsum_fast.reference.methods import Decoded, Reference

REFERENCE_METHODS = [method for method in METHODS if method != "verified"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document` in each row")
    parser.add_argument("--articles", type=int, default=20)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument(
        "--methods", nargs="+", choices=REFERENCE_METHODS, default=["plain", "cad", "attribution", "attribution-cd"]
    )
    parser.add_argument("--sources", nargs="+", choices=list(SCORE_TOLERANCE), default=["attention"])
    parser.add_argument(
        "--keep-in", type=Path, help="a folder of your own that keeps the reference's results between runs"
    )
    args = parser.parse_args()

    documents = read_articles(args.data, args.articles)
    model, tokenizer = load(args.model, "float32", None)
    summarizer, reference = Summarizer(model, tokenizer), Reference(model, tokenizer, max_new_tokens=args.new_tokens)
    draft = cache(reference.draft)

    def expected(document: str, method: str, source: str) -> Decoded:
        key = hashlib.sha256(repr((args.model, args.new_tokens, method, source, document)).encode()).hexdigest()
        if args.keep_in and (args.keep_in / key).exists():
            return pickle.loads((args.keep_in / key).read_bytes())
        decoded = reference.summarize(document, method, source, draft(document, source) if method in GUIDED else None)
        if args.keep_in:
            args.keep_in.mkdir(exist_ok=True)
            (args.keep_in / key).write_bytes(pickle.dumps(decoded))
        return decoded

    failed = False
    for source, method in product(args.sources, args.methods):
        if method not in GUIDED and source != args.sources[0]:
            continue
        options = {"attribution": source, "style": "brief", "citations": False, "max_new_tokens": args.new_tokens}
        results = list(summarizer.summarize(documents, method, **options))
        pairs = [(result, expected(text, method, source)) for result, text in zip(results, documents, strict=True)]
        verdicts = Counter(verdict(result.token_ids, decoded) for result, decoded in pairs)
        error = np.max([score_error(result, decoded, source) for result, decoded in pairs])
        same_alone = summarizer.summarize(documents[-1], method, **options).token_ids == results[-1].token_ids
        failed |= bool(verdicts["different"]) or not error <= SCORE_TOLERANCE[source] or not same_alone
        name = f"{method} with {source}" if method in GUIDED else method
        plain = sum(not decoded.points for _, decoded in pairs) if method in GUIDED else 0
        print(f"{name}: {dict(verdicts)}; score error {error:.1e}; the same alone: {same_alone}", end="")
        print(f"; {plain} with no key sentences" if plain else "", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
