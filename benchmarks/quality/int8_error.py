"""How far int8 and bfloat16 move a model's next-token distribution from float32's, along float32's own summaries.

python -m benchmarks.quality.int8_error DATA --help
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
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.prompts import STYLES

MODES = {"int8": ("bfloat16", "int8"), "bfloat16": ("bfloat16", None)}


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
    """Prompts, summaries and their log-probabilities in float32, until the summaries have so many tokens."""
    model, tokenizer, info = load_model(name, "float32")
    engine, encoder = Engine(model), ChatEncoder(tokenizer, enable_thinking=False)
    found: list[tuple[list[int], list[int], Tensor]] = []
    for start in range(0, len(articles), 2):  # so few that their prompts are still cached when they are scored
        prompts = [encoder.encode(STYLES["brief"].base(text)).ids for text in articles[start : start + 2]]
        requests = [Generate(prompt, 128, end_tokens=info.end_tokens) for prompt in prompts]
        written = list(in_order(engine, engine.quota(), requests, lambda request, _: single(request)))
        for prompt, (tokens, *_) in zip(prompts, written, strict=True):
            found.append((prompt, tokens, log_probabilities(engine, prompt, tokens)))
        if sum(len(tokens) for _, tokens, _ in found) >= positions:
            break
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with a `document` in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--positions", type=int, default=2000, help="summary tokens to compare, at least")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="to compare with float32")
    args = parser.parse_args(arguments)
    summaries = exact_summaries(args.model, read_articles(args.data, args.positions), args.positions)
    print(f"{sum(len(tokens) for _, tokens, _ in summaries)} positions in {len(summaries)} articles\n")
    print("| Mode | Mean KL from float32 | Its 99th percentile | Same best token, % |\n| --- | --- | --- | --- |")
    for mode in args.modes:
        dtype, quantize = MODES[mode]
        engine, divergences, same = Engine(load_model(args.model, dtype, quantize=quantize).model), [], []
        for prompt, tokens, exact in summaries:
            found = log_probabilities(engine, prompt, tokens)
            divergences += (exact.exp() * (exact - found)).sum(1).tolist()
            same += (exact.argmax(1) == found.argmax(1)).tolist()
        figures = f"{np.mean(divergences):.4f} | {np.quantile(divergences, 0.99):.4f} | {100 * np.mean(same):.1f}"
        print(f"| {mode} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
