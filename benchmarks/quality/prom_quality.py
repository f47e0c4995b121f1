"""Scores BART and PROM models on unseen articles: python -m benchmarks.quality.prom_quality --help

The loss on the reference's own tokens needs no decoding, and sees far smaller differences than ROUGE does.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from benchmarks.harness.articles import SAMPLES, read_articles
from benchmarks.harness.intervals import RESAMPLES, with_intervals
from faithsum_fast import Summarizer
from faithsum_fast.evaluation.scoring import Evaluator, Example
from faithsum_fast.models.loading import load, load_tokenizer
from faithsum_fast.prom.examples import PREFIX, copy_labels, encode
from faithsum_fast.text.sentences import Document

METRICS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeLsum": "ROUGE-Lsum", "copied_2gram_f1": "Copied-bigram F1"}
KINDS = ("All tokens", "Copied phrases", "Names", "Numbers")
_WORD = re.compile(r"\d+(?:[.,:]\d+)*|[^\W\d_]+")
_INSIDE_A_SENTENCE = re.compile(r"(?<=[a-z,] )[^\W\d_]+")
_CAPITALS = re.compile(r"[A-Z][^\W\d_]+(?: [A-Z][^\W\d_]+)+")


class Pair(NamedTuple):
    text: str  # as much of the article as the models read
    reference: str
    source: list[int]
    target: list[int]
    kinds: np.ndarray  # [target tokens, KINDS]: whether the token counts in that column

    @classmethod
    def of(cls, tokenizer: Any, article: str, reference: str, most_source: int, most_target: int) -> "Pair":
        """A name or number counts if the source has it too, since only then can it be copied."""
        source, target = encode(tokenizer, article, most_source)[0], encode(tokenizer, reference, most_target)[0]
        text, wanted = tokenizer.decode(source[1:-1]).strip(), PREFIX + reference
        held, both = set(_WORD.findall(text)), f"{article}\n{reference}"
        # A capital marks a name only where no sentence starts.
        inside = {*_INSIDE_A_SENTENCE.findall(both), *(w for run in _CAPITALS.findall(both) for w in run.split()[1:])}
        characters = np.zeros((len(wanted), 2), bool)
        for found in _WORD.finditer(wanted):
            if (word := found[0]) in held:
                is_name = word[0].isupper() and len(word) > 1 and word in inside and word.lower() not in held
                characters[slice(*found.span())] = is_name, word[0].isdigit()
        spans = tokenizer(wanted, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
        kinds = np.zeros((len(target), len(KINDS)), bool)
        kinds[1:, 0] = True  # decoding forces the start token
        kinds[1:-1, 1] = copy_labels(target[1:-1], source[1:-1], 2)
        kinds[1:-1, 2:] = [characters[start:end].any(0) for start, end in spans.offset_mapping[: len(target) - 2]]
        return cls(text, reference, source, target, kinds)


@torch.inference_mode()
def read_references(model: Any, pairs: Sequence[Pair]) -> tuple[np.ndarray, np.ndarray]:
    """Summed losses [articles, KINDS], and [articles, 1]: how well an indicator ranks tokens by their copy labels."""
    losses, aucs = [], []
    for pair in pairs:
        source, target = (torch.tensor([ids], device=model.device) for ids in (pair.source, pair.target))
        out = model(source, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(target), use_cache=False)
        losses.append(F.cross_entropy(out.logits[0].float(), target[0], reduction="none").cpu().numpy() @ pair.kinds)
        labels = copy_labels(pair.source, pair.target, 2)
        if hasattr(model, "copy_indicator") and 0 < sum(labels) < len(labels):
            aucs.append([roc_auc_score(labels, model.indicators(out.encoder_last_hidden_state)[0, :, 1].tolist())])
    return np.array(losses), 100 * np.array(aucs)


def per_token(sums: np.ndarray, counts: np.ndarray) -> str:
    """Both are [articles, KINDS]. Whole articles are resampled, since an article's tokens are not independent."""
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    cells = []
    for total, count in zip(sums.T, counts.T, strict=True):
        if not count.any():
            cells.append("no tokens")
            continue
        filled = draws[count[draws].any(1)]
        low, high = np.percentile(total[filled].sum(1) / count[filled].sum(1), [2.5, 97.5])
        cells.append(f"{total.sum() / count.sum():.3f} ({low:.3f} to {high:.3f})")
    return " | ".join(cells)


def scores(evaluator: Evaluator, pairs: Sequence[Pair], summaries: Sequence[str]) -> np.ndarray:
    """[articles, METRICS and the summary's words]"""
    examples = [Example(pair.text, summary, pair.reference) for pair, summary in zip(pairs, summaries, strict=True)]
    rows = zip(evaluator.score(examples), summaries, strict=True)
    return np.array([[*(values[name] for name in METRICS), len(summary.split())] for values, summary in rows])


def summaries_of(summarizer: Summarizer, pairs: Sequence[Pair], memory: str | None) -> list[str]:
    # No citation is scored, and `attention` needs no calibration.
    options: dict[str, Any] = {"long": "truncate", "attribution": "attention", "citations": False, "memory": memory}
    results = list(summarizer.summarize([pair.text for pair in pairs], **options))
    assert not any(result.error for result in results)
    return [str(result) for result in results]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or hub names; the others are compared with the first")
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with `document` and `reference`")
    parser.add_argument("--articles", type=int, default=400)
    parser.add_argument("--summaries", type=int, help="summarise only this many of them; 0 gives the losses alone")
    parser.add_argument("--source-tokens", type=int, default=1024, help="how much of an article every system reads")
    parser.add_argument("--target-tokens", type=int, default=128, help="how much of a reference the loss covers")
    parser.add_argument("--dtype", help="of the weights")
    parser.add_argument("--quantize", help="for the summaries; the losses are never quantised")
    parser.add_argument("--memory", help="the engine's budget")
    parser.add_argument("--output", type=Path, help="write each model's summaries here, as JSON")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    first, tokenizer = args.models[0], load_tokenizer(args.models[0])
    texts = zip(*(read_articles(args.data, args.articles, name) for name in ("document", "reference")), strict=True)
    pairs = [Pair.of(tokenizer, text, wanted, args.source_tokens, args.target_tokens) for text, wanted in texts]
    counts, summarised = np.array([pair.kinds.sum(0) for pair in pairs]), pairs[: args.summaries]
    print(f"| Loss per token, {len(pairs)} articles | {' | '.join(KINDS)} | Indicator AUC |")
    print(f"| tokens | {' | '.join(map(str, counts.sum(0)))} | |")
    losses = {}
    for name in args.models:
        losses[name], aucs = read_references(load(name, args.dtype, None)[0], pairs)
        print(f"| {name} | {per_token(losses[name], counts)} | {with_intervals(aucs) if len(aucs) else ''} |")
        if name != first:
            print(f"| {name} minus {first} | {per_token(losses[name] - losses[first], counts)} | |", flush=True)
    if not summarised:
        return

    evaluator, tables = Evaluator(["rouge", "copied"], stem=True, copy_tokenizer=first), {}
    leads = [" ".join(Document.split(pair.text).sentences[:3]) for pair in summarised]
    print(f"\n| Summaries, {len(summarised)} articles | {' | '.join(METRICS.values())} | Words |")
    print(f"| lead-3 | {with_intervals(scores(evaluator, summarised, leads))} |")
    written: dict[str, list[str]] = {}
    for name in args.models:
        model, own_tokenizer = load(name, args.dtype, None)
        model.config.prefix = PREFIX  # so that an untrained model reads the same tokens
        written[name] = summaries_of(Summarizer(model, own_tokenizer, args.quantize), summarised, args.memory)
        if args.output:
            args.output.write_text(json.dumps(written, indent=2), "utf-8")
        tables[name] = scores(evaluator, summarised, written[name])
        print(f"| {name} | {with_intervals(tables[name])} |", flush=True)
        if name != first:
            print(f"| {name} minus {first} | {with_intervals(tables[name] - tables[first])} |", flush=True)


if __name__ == "__main__":
    main()
