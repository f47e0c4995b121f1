"""Checks in fp32 that an encoder-decoder model, such as BART, PROM or T5, gives transformers' beam-search tokens.

python -m benchmarks.quality.bart_check --help
"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer, generate
from faithsum_fast.methods.bart import Checkpoint
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.loading import load


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document` in each row")
    parser.add_argument("--articles", type=int, default=10)
    args = parser.parse_args()

    (model, tokenizer), documents = load(args.model, "float32", None), read_articles(args.data, args.articles)
    info, summarizer = ModelInfo.of(model, tokenizer), Summarizer.from_pretrained(args.model, "float32")
    cut = {"long": "truncate", "attribution": "attention"}  # this attribution needs no calibration
    checkpoint = Checkpoint(info.generation or {}, info.prefix)
    options = {name: value for name, value in checkpoint.defaults(None).items() if name != "method"}
    limit = {"truncation": True, "max_length": info.trained_length or model.config.max_position_embeddings}
    inputs = [torch.tensor([tokenizer(checkpoint.prefix + text, **limit).input_ids]) for text in documents]
    expected = [model.generate(ids.to(model.device), **options)[0, 1:].tolist() for ids in inputs]
    batched = [result.token_ids for result in summarizer.summarize(documents, **cut)]
    equal = sum(ours == theirs for ours, theirs in zip(batched, expected, strict=True))
    alone = summarizer.summarize(documents[-1], **cut).token_ids == expected[-1]
    dropped_in = generate(model, inputs[0].to(model.device), **options)[0, 1:].tolist() == expected[0]
    print(f"{equal} of {len(documents)} equal in a batch; one alone: {alone}; one through generate: {dropped_in}")
    return int(equal < len(documents) or not alone or not dropped_in)


if __name__ == "__main__":
    sys.exit(main())
