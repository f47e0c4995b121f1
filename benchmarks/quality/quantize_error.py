"""How far fewer bits move a model's next-token distribution from float32's, along the model's own summaries.

python -m benchmarks.quality.quantize_error DATA --help
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.articles import read_articles
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, Score, single
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.prompts import STYLES

MODES = ("bfloat16", *QUANTIZATIONS)
BATCH = 8


def log_probabilities(engine: Engine, prompt: Sequence[int], summary: Sequence[int]) -> Tensor:
    """[summary tokens, vocabulary], with the summary given."""
    parts, step_logits = [], engine.model.step_logits

    def keep(*args: Any) -> Tensor:
        parts.append((logits := step_logits(*args)).float().log_softmax(-1))
        return logits

    with patch.object(engine.model, "step_logits", keep):
        engine.run(single(Score(prompt, summary)), engine.quota())
    return torch.cat(parts)


def exact_summaries(name: str, articles: Sequence[str], positions: int) -> list[tuple[list[int], list[int], Tensor]]:
    """Prompts, summaries written in bfloat16 until they have so many tokens, and their float32 log-probabilities."""
    model, tokenizer, info = load_model(name, "bfloat16")
    engine, encoder = Engine(model), ChatEncoder(tokenizer, enable_thinking=False)
    found: list[tuple[list[int], list[int]]] = []
    for start in range(0, len(articles), BATCH):
        prompts = [encoder.encode(STYLES["brief"].base(text)).ids for text in articles[start : start + BATCH]]
        requests = [Generate(prompt, 128, end_tokens=info.end_tokens) for prompt in prompts]
        written = in_order(engine, engine.quota(), requests, lambda request, _: single(request))
        for prompt, (tokens, *_) in zip(prompts, written, strict=True):
            if positions > 0:
                found.append((list(prompt), list(tokens)))
                positions -= len(tokens)
        if positions <= 0:
            break
    del model, engine
    exact = Engine(load_model(name, "float32").model)
    return [(prompt, tokens, log_probabilities(exact, prompt, tokens)) for prompt, tokens in found]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--positions", type=int, default=2000, help="summary tokens to compare, at least")
    parser.add_argument("--modes", nargs="*", default=MODES, help="or GGUF files of the model, run in bfloat16")
    parser.add_argument("--keep", type=Path, help="a folder that keeps float32's side for a later run")
    args = parser.parse_args(arguments)
    kept = args.keep and args.keep / f"{Path(args.model).name}.{args.data.stem}.{args.positions}.pt"
    if kept and kept.exists():
        summaries = torch.load(kept)
    else:
        summaries = exact_summaries(args.model, read_articles(args.data, args.positions), args.positions)
        if kept:
            args.keep.mkdir(parents=True, exist_ok=True)
            torch.save(summaries, kept)
    print(f"{sum(len(tokens) for _, tokens, _ in summaries)} positions in {len(summaries)} articles\n")
    print("| Mode | Weights, MiB | Mean KL from float32 | Its 99th percentile | Same best token, % |")
    print("| --- | --- | --- | --- | --- |")
    for mode in args.modes:
        name, quantize = args.model if mode in MODES else mode, mode if mode in QUANTIZATIONS else None
        engine, divergences, same = Engine(load_model(name, "bfloat16", quantize=quantize).model), [], []
        for prompt, tokens, exact in summaries:
            found = log_probabilities(engine, prompt, tokens)
            divergences += (exact.exp() * (exact - found)).sum(1).tolist()
            same += (exact.argmax(1) == found.argmax(1)).tolist()
        size = engine.model.weight_bytes if mode in MODES else Path(mode).stat().st_size
        figures = f"{np.mean(divergences):.4f} | {np.quantile(divergences, 0.99):.4f} | {100 * np.mean(same):.1f}"
        print(f"| {Path(mode).name} | {size / 2**20:,.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
