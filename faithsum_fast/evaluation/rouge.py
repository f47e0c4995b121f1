"""ROUGE F1, by rouge-score."""

from collections.abc import Iterator, Sequence

from faithsum_fast.errors import optional_module
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values
from faithsum_fast.text.sentences import Document

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")


def load(options: Options) -> Scorer:
    optional_module("rouge_score", "evaluate", "ROUGE")
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to make its own tokenizer, the library logs that, and so configures the caller's root logger.
    scorer = RougeScorer(KINDS, tokenizer=DefaultTokenizer(options.stem))

    def score(examples: Sequence[Example]) -> Iterator[Values]:
        for example in examples:
            found = scorer.score(_by_line(example.reference or ""), _by_line(example.summary))
            yield {kind: 100.0 * found[kind].fmeasure for kind in KINDS}

    return score


def _by_line(text: str) -> str:
    """Puts each sentence on its own line, which is how ROUGE-Lsum finds them."""
    return "\n".join(Document.split(text, by_line=True).sentences)
