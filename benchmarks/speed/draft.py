"""A draft model against look-up alone, one article at a time: python -m benchmarks.speed.draft DATA --help"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness.articles import read_articles
from benchmarks.harness.checkouts import in_turn, ratios, spread
from faithsum_fast import Summarizer
from faithsum_fast.engine.batch import BatchBuilder
from faithsum_fast.engine.runner import ModelRunner
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.methods.table import METHODS
from faithsum_fast.models.loading import hardware_of
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.summarizer import owning

CANDIDATES = 200  # rows, among which the articles nearest to the wanted length are taken
LOOK_UP, DRAFT = "look-up", "draft model"


def measure(summarizer: Summarizer, article: str, options: dict[str, Any]) -> tuple[Any, dict[str, float]]:
    """The tokens, and seconds by what they went on. Every pass that holds prefill counts as prefill alone."""
    summarizer.clear_cache()
    engine, run, spent = summarizer._engine()[0], ModelRunner.run, defaultdict[str, float](float)

    def timed(runner: ModelRunner, batch: BatchBuilder, *slots: int) -> Callable[[], Any]:
        start, collect = time.perf_counter(), run(runner, batch, *slots)
        if not batch.prefill:
            spent["steps"] += runner is engine.runner
            return collect
        output = collect()
        spent["prefill" if runner is engine.runner else "draft's prefill"] += time.perf_counter() - start
        return lambda: output

    with patch.object(ModelRunner, "run", timed):
        start = time.perf_counter()
        tokens = summarizer.summarize(article, **options).token_ids
        spent["whole"] = time.perf_counter() - start
    spent["decoding"] = spent["whole"] - spent["prefill"] - spent["draft's prefill"]
    return tokens, spent


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the same")
    parser.add_argument("--dtype", default="bfloat16", help="in float32, tokens that differ are an error")
    parser.add_argument("--quantize", help="the main model")
    parser.add_argument("--method", choices=METHODS, default="plain", help="to time")
    parser.add_argument("--tokens", type=int, default=900, help="of an article, about")
    parser.add_argument("--new-tokens", type=int, default=64, help="in each pass")
    parser.add_argument("--rounds", type=int, default=7, help="each on another article")
    args = parser.parse_args(arguments)
    options = {
        "method": args.method,
        "style": "brief",
        "min_new_tokens": args.new_tokens,
        "max_new_tokens": args.new_tokens,
    }
    loaded = load_model(args.model, args.dtype, quantize=args.quantize)
    sides = {LOOK_UP: owning(loaded), DRAFT: owning(loaded, draft_model=args.draft_model)}
    encode = loaded.tokenizer.backend_tokenizer.encode
    articles = sorted(read_articles(args.data, CANDIDATES), key=lambda text: abs(len(encode(text)) - args.tokens))

    for side in sides.values():  # calibrating and first calls are not timed
        side.summarize(articles[0][:200], args.method, max_new_tokens=4)
    rounds = [
        {name: measure(sides[name], article, options) for name in in_turn(list(sides), turn)}
        for turn, article in enumerate(articles[: args.rounds])
    ]
    print(f"{hardware_of(loaded.model.device)}\n\n| Seconds | Look-up | With the draft model | Times as fast |")
    print("| --- | --- | --- | --- |")
    for part in ("prefill", "draft's prefill", "decoding", "whole", "steps"):
        alone, drafted = ([each[name][1][part] for each in rounds] for name in sides)
        gain = spread(ratios(alone, drafted), 2) if all(alone) and all(drafted) else ""
        name, digits = ("Decoding steps, counted", 0) if part == "steps" else (part.capitalize(), 2)
        print(f"| {name} | {spread(alone, digits)} | {spread(drafted, digits)} | {gain} |")
    same = sum(each[LOOK_UP][0] == each[DRAFT][0] for each in rounds)
    print(f"\nThe same tokens on {same} of {len(rounds)} articles.")
    if args.dtype == "float32" and not args.quantize and same < len(rounds):
        raise SystemExit("In float32 the tokens must be the same.")


if __name__ == "__main__":
    main()
