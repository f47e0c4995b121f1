"""SummaC (Laban et al. 2022): entailment between every sentence of the document and every sentence of the summary."""

from functools import partial
from itertools import product

import numpy as np

from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values
from faithsum_fast.text.sentences import PUNKT, Document

SHORTEST_SENTENCE = 11  # characters
DOCUMENT_SENTENCES, CONV_SENTENCES, PAIR_TOKENS = 100, 10, 500

# The authors' trained weights, with the last layer folded into one sigmoid; see data/CREDITS.md.
# fmt: off
BIN_EDGES = (
    0, 0.01, 0.02, 0.03, 0.04, 0.07, 0.13, 0.37, 0.90, 0.91, 0.92, 0.93,
    0.94, 0.95, 0.955, 0.96, 0.965, 0.97, 0.975, 0.98, 0.985, 0.99, 0.995, 1,
)
BIN_WEIGHTS = (
    -0.004523744, -0.01479747, -0.02235859, 0.02125911, -0.01098505, -0.07957377, -0.05585573, -0.08419596,
    -0.2454244, -0.5175526, -0.3847576, -0.4863939, -0.6250595, -0.477515, -0.7723823, -0.9258637,
    -1.000946, -1.09226, -1.116759, -1.111119, -1.599286, -2.034039, -2.36703,
)
# fmt: on
BIN_BIAS, FINAL_WEIGHT, FINAL_BIAS = 0.6317588, -1.6173017, -0.3711861


def load(options: Options) -> Scorer:
    # float32 by default: the histogram's top bins are 0.005 wide, about the precision of bfloat16 near 1.
    classifier = PairClassifier.load(options.summac_model, options.dtype or "float32", options.device)
    # For its own model, SummaC takes the classes by position and not by label.
    is_papers = options.summac_model == Options.summac_model
    classes = [0, 1] if is_papers else [classifier.index_of("entail"), classifier.index_of("contradict")]
    return partial(map, partial(_score, classifier, classes))


def zero_shot(entailment: np.ndarray, contradiction: np.ndarray) -> float:
    """Both are [document sentences, summary sentences]."""
    return float((entailment.max(0) - contradiction.max(0)).mean())


def conv(entailment: np.ndarray) -> float:
    """entailment: [document sentences, summary sentences]."""
    counts = np.array([np.histogram(column, BIN_EDGES)[0] for column in entailment.T[:CONV_SENTENCES]])
    logit = FINAL_WEIGHT * (counts @ BIN_WEIGHTS + BIN_BIAS).mean() + FINAL_BIAS
    return float(1 / (1 + np.exp(-logit)))


def _score(classifier: PairClassifier, classes: list[int], example: Example) -> Values:
    premises, claims = _sentences(example.document)[:DOCUMENT_SENTENCES], _sentences(example.summary)
    entailment = contradiction = np.zeros((1, 1))  # what the metric puts in place of no pairs
    if premises and claims:
        probabilities = classifier.probabilities(list(product(premises, claims)), PAIR_TOKENS)
        entailment, contradiction = (probabilities[:, each].reshape(len(premises), len(claims)) for each in classes)
    return {"summac_zs": 100 * zero_shot(entailment, contradiction), "summac_conv": 100 * conv(entailment)}


def _sentences(text: str) -> list[str]:
    return [
        sentence for sentence in Document.split(text, splitter=PUNKT).sentences if len(sentence) >= SHORTEST_SENTENCE
    ]
