"""Scores BART and PROM models on unseen articles, beside lead-3: python -m benchmarks.quality.prom_quality --help"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

from benchmarks.harness.articles import SAMPLES, read_articles
from benchmarks.harness.intervals import with_intervals
from faithsum_fast import Summarizer
from faithsum_fast.evaluation.scoring import Evaluator, Example
from faithsum_fast.models.loading import load
from faithsum_fast.prom.examples import copy_labels, encode
from faithsum_fast.text.sentences import Document

COLUMNS = ("rouge1", "rouge2", "rougeLsum", "copied_2gram_f1")


def scores(
    evaluator: Evaluator, sources: Sequence[str], references: Sequence[str], summaries: Sequence[str]
) -> np.ndarray:
    """[articles, columns]"""
    scored = evaluator.score([Example(*texts) for texts in zip(sources, summaries, references, strict=True)])
    return np.array([[values[name] for name in COLUMNS] for values in scored])


@torch.inference_mode()
def indicator_aucs(model: Any, tokenizer: Any, sources: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """[articles, 1]: how well the indicator ranks an article's tokens by their bigram copy labels."""
    aucs, most = [], model.config.max_position_embeddings
    for source, reference in zip(sources, references, strict=True):
        ids, target = encode(tokenizer, source, most)[0], encode(tokenizer, reference, most)[0]
        states = model.model.encoder(torch.tensor([ids], device=model.device))[0]
        labels = copy_labels(ids, target, 2)
        if 0 < sum(labels) < len(labels):
            aucs.append([roc_auc_score(labels, model.indicators(states)[0, :, 1].tolist())])
    return 100 * np.array(aucs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or hub names; the others are compared with the first")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with `document` and `reference`")
    parser.add_argument("--articles", type=int, default=200)
    parser.add_argument("--source-tokens", type=int, default=1024, help="how much of an article every system reads")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.models[0])
    evaluator = Evaluator(["rouge", "copied"], stem=True, copy_tokenizer=args.models[0])
    documents, references = (read_articles(args.data, args.articles, name) for name in ("document", "reference"))
    cut = (encode(tokenizer, text, args.source_tokens)[0][1:-1] for text in documents)
    sources = [tokenizer.decode(ids).strip() for ids in cut]
    leads = [" ".join(Document.split(text).sentences[:3]) for text in sources]
    print("| System | ROUGE-1 | ROUGE-2 | ROUGE-Lsum | Copied-bigram F1 |")
    print(f"| lead-3 | {with_intervals(scores(evaluator, sources, references, leads))} |")
    first = None
    for name in args.models:
        model, own_tokenizer = load(name, None, None)
        results = list(Summarizer(model, own_tokenizer).summarize(sources, long="truncate"))
        assert not any(result.error for result in results)
        table = scores(evaluator, sources, references, [str(result) for result in results])
        print(f"| {name} | {with_intervals(table)} |", flush=True)
        if first is None:
            first = table
        else:
            print(f"| {name} minus {args.models[0]} | {with_intervals(table - first)} |")
        if hasattr(model, "copy_indicator"):
            print(f"indicator AUC of {name}: {with_intervals(indicator_aucs(model, tokenizer, sources, references))}")


if __name__ == "__main__":
    main()
