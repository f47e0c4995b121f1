"""Entity coverage (Nan et al. 2021): which named entities a summary shares with its reference and its document."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values

TYPES = ("PERSON", "FAC", "GPE", "ORG", "NORP", "LOC", "EVENT")


def load(options: Options) -> Scorer:
    spacy, name = optional_module("spacy", "evaluate", "entity coverage"), options.entities_model
    try:
        pipeline = spacy.load(name)
    except (OSError, ValueError, AttributeError) as error:
        raise FaithsumError(
            f"cannot load the spaCy pipeline {name}: name its folder, or install it with `python -m spacy download`"
        ) from error
    if not any(label in TYPES for labels in pipeline.pipe_labels.values() for label in labels):
        raise FaithsumError(f"the spaCy pipeline {name} finds no entities of the types {', '.join(TYPES)}")
    return partial(map, partial(_score, pipeline))


def _score(pipeline: Any, example: Example) -> Values:
    reference, stop_words = example.reference or "", pipeline.Defaults.stop_words
    written, wanted = (
        [_forms(entity.text.split(), stop_words) for entity in pipeline(text).ents if entity.label_ in TYPES]
        for text in (example.summary, reference)
    )
    counts = {
        "summary": len(written),
        "summary_in_reference": _count_matching(written, reference),
        "summary_in_document": _count_matching(written, example.document),
        "reference": len(wanted),
        "reference_in_summary": _count_matching(wanted, example.summary),
    }
    return {"entity_counts": counts}


def _forms(words: Sequence[str], stop_words: Collection[str]) -> list[str]:
    """A text matches a mention if it holds any of these: single words, and pairs, which cover longer runs too."""
    alone = [word for word in words if word == "US" or word.lower() not in stop_words]
    return [form.lower() for form in (*alone, *map(" ".join, pairwise(words)))]


def _count_matching(mentions: Sequence[Sequence[str]], text: str) -> int:
    """By substring, as the metric is defined: `US` matches `business`."""
    text = " ".join(text.lower().split())
    return sum(any(form in text for form in forms) for forms in mentions)
