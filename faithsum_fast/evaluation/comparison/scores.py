"""The scoring stage: each distinct summary of an article once by each metric, one metric's model at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Example, Values
from faithsum_fast.evaluation.comparison.folder import Log
from faithsum_fast.evaluation.scoring import METRICS, Evaluator


def score(
    log: Log, metric: str, options: Mapping[str, Any], articles: Mapping[int, Sequence[Example]]
) -> dict[int, list[Values] | FaithsumError]:
    """For each article, by its row number, the values of its examples or why one has none."""
    evaluator = Evaluator([metric], **options)
    measure: dict[str, Any] = {"metric": metric, "model": evaluator.models.get(metric)}
    if metric == "rouge":
        measure["stem"] = evaluator.options.stem
    if METRICS[metric].edition > 1:
        measure["edition"] = METRICS[metric].edition
    outcomes: dict[int, list[Values] | FaithsumError] = {}
    # One article a batch, so that a resumed run has the same padding and rounding as an unbroken one.
    for index, examples in tqdm(articles.items(), desc=metric, unit=" articles", disable=None, leave=False):
        distinct, stored = dict.fromkeys(examples), METRICS[metric].stored
        known = {each: log[measure, each]["values"] for each in distinct if stored and [measure, each] in log}
        new = [example for example in distinct if example not in known]
        for example, outcome in zip(new, evaluator.attempt(new) if new else (), strict=True):
            if isinstance(outcome, FaithsumError):
                outcomes[index] = outcome
                continue
            known[example] = outcome
            if stored:
                log.add([measure, example], **measure, row=index, summary=example.summary, values=outcome)
        if index not in outcomes:
            outcomes[index] = [known[example] for example in examples]
    return outcomes
