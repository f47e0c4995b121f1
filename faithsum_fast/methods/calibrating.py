"""Picks a model's citing heads with no labels.

The model summarises short passages. A head is good if, while a summary sentence is written, its attention on the
passage falls on the sentence that shares the most words with it.
"""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain, islice, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from faithsum_fast.attribution import heads
from faithsum_fast.attribution.heads import Calibration, Head
from faithsum_fast.calls.ordered import in_order
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Recipe
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.base import Recipes
from faithsum_fast.methods.settings import Settings
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.overlap import Overlap, ranked, words_of
from faithsum_fast.text.sentences import Document, split_sentences

HEADS = 16
PASSAGES = 24
PASSAGE_TOKENS = 384
SUMMARY_TOKENS = 80
LEAST_SENTENCES = 3
BATCH_SIZE = 8  # small, since a passage's attention mass is kept for every head apart

_log = logging.getLogger("faithsum_fast")


class Calibrations:
    """Finds a model's calibration, or has one made and stores it. It owns those that could not be written to disk."""

    def __init__(self) -> None:
        self._unstored: dict[str, Calibration] = {}

    def find(
        self, info: ModelInfo, path: str | os.PathLike[str] | None, calibrate: Callable[[], Calibration]
    ) -> Calibration:
        """The one at `path`, else the user's or the shipped one, else a new one from `calibrate`."""
        if path is not None:
            named = Calibration.read(Path(path))
            if named.fingerprint != info.fingerprint:
                _log.warning("%s was made for %s, whose weights are not those of this model.", path, named.model)
            return named
        if found := heads.stored(info.fingerprint) or self._unstored.get(info.fingerprint):
            return found
        _log.warning("%s has no calibration of its citing heads. Making one, once; it may take minutes.", info.name)
        found, path = calibrate(), heads.own_path(info.fingerprint)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            found.write(path)
        except OSError as error:
            _log.warning("The calibration cannot be stored, so the next process will make it again: %s", error)
            self._unstored[info.fingerprint] = found
        return found


def bundled_documents() -> list[Document]:
    lines = (files("faithsum_fast") / "data" / "samples.jsonl").read_bytes().splitlines()
    return [Document.split(json.loads(line)["document"]) for line in lines]


def settings_for(config: ModelConfig) -> Settings:
    """For the passages' summaries: greedy, whatever the model's own generation config says."""
    new_tokens = min(SUMMARY_TOKENS, config.context // 6)
    return Settings("plain", "attention", style="brief", citations=False, max_new_tokens=new_tokens)


def passages_of(documents: Iterable[Document], encoder: ChatEncoder, context: int) -> list[Document]:
    """Every document's first passage, then the second ones, and so on."""
    size = min(PASSAGE_TOKENS, context // 3)
    rounds = zip_longest(*(_passages(document, encoder, size) for document in documents))
    if not (passages := list(islice(filter(None, chain.from_iterable(rounds)), PASSAGES))):
        raise FaithsumError(f"calibration needs a document with {LEAST_SENTENCES} sentences in a row in {size} tokens")
    return passages


def _passages(document: Document, encoder: ChatEncoder, size: int) -> Iterator[Document]:
    sentences: list[str] = []
    room = size
    for sentence in (*(each for each in document.sentences if each.strip()), None):
        tokens = size + 1 if sentence is None else len(encoder.encode_reply(sentence).ids)
        if tokens > room:
            if len(sentences) >= LEAST_SENTENCES:
                yield Document.joined(sentences)
            sentences, room = [], size
        if sentence is not None and tokens <= room:
            sentences, room = [*sentences, sentence], room - tokens


def choose_heads(
    engine: Engine, recipes: Recipes, passages: Sequence[Document], memory: Budget
) -> tuple[list[Head], int]:
    """The best heads, and how many statements they were chosen on."""
    quota = engine.quota(BATCH_SIZE, memory)
    shares = torch.cat(list(in_order(engine, quota, passages, lambda passage, _: _shares(recipes, passage))))
    best = ranked(shares.mean(0).flatten().tolist())[: min(HEADS, max(1, shares[0].numel() // 2))]
    return [list(divmod(index, engine.model.config.heads)) for index in best], len(shares)


def _shares(recipes: Recipes, passage: Document) -> Recipe[Tensor]:
    """[statements, layers, heads]: how much of a head's attention on the passage is on the best-matching sentence."""
    result, overlap = Summary(None, {}, {}), Overlap(passage.sentences)
    yield from recipes.summarize(passage, result, pin_prompt=True)
    text = str(result)
    if not any(overlap.scores(words_of(text))):  # the summary shares no word with the passage, so read a quote
        text = passage.sentence(len(passage.spans) // 2)
    reply, mass = yield from recipes.read_by_head(passage, text)
    spans, shares = split_sentences(text), []
    for (start, end), (first, last) in zip(spans, reply.token_ranges(spans), strict=True):
        if any(scores := overlap.scores(words_of(text[start:end]))):
            total = mass[first:last].sum(0)
            shares.append(total[..., ranked(scores)[0]] / total.sum(-1).clamp(min=1e-30))
    return torch.stack(shares) if shares else mass[:0, ..., 0]
