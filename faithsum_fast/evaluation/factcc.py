"""FactCC: the share of a summary's sentences that a classifier finds correct, given the document."""

from functools import partial

from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values, ratio
from faithsum_fast.text.sentences import PUNKT, Document

PAIR_TOKENS = 512


def load(options: Options) -> Scorer:
    classifier = PairClassifier.load(options.factcc_model, options.dtype or "float32", options.device)
    labels = [label.lower() for label in classifier.labels]
    if len(labels) != 2 or ("correct" not in labels and labels != ["label_0", "label_1"]):
        raise FaithsumError(
            f"{options.factcc_model} is no FactCC checkpoint: its classes are {', '.join(classifier.labels)}, "
            "where FactCC has CORRECT and INCORRECT, or two without names"
        )
    return partial(map, partial(_score, classifier, labels.index("correct") if "correct" in labels else 0))


def _score(classifier: PairClassifier, correct: int, example: Example) -> Values:
    pairs = [(example.document, claim) for claim in Document.split(example.summary, splitter=PUNKT).sentences]
    verdicts = classifier.probabilities(pairs, PAIR_TOKENS).argmax(1).tolist() if pairs else []
    return {"factcc": 100 * ratio(verdicts.count(correct), len(verdicts))}
