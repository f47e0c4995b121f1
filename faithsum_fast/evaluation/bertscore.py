"""BERTScore against the reference, by bert-score."""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GPT2Tokenizer, RobertaTokenizer

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values
from faithsum_fast.models.classifiers import most_tokens_of
from faithsum_fast.models.loading import choose_device, load_tokenizer, loading

NAMES = ("bertscore_precision", "bertscore_recall", "bertscore_f1")


def load(options: Options) -> Scorer:
    library, name = optional_module("bert_score", "evaluate", "BERTScore"), options.bertscore_model
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        load_tokenizer(name)  # fails if there is none, where the library would silently use an empty one
        if "t5" in name and "t5" not in config.model_type:
            raise FaithsumError(f"bert-score takes any name with `t5` in it for a T5 model: rename {name}")
        layer = _layer(options, library.utils.model2layers, config)
        scorer = library.BERTScorer(name, layer, device=str(choose_device(options.device)))
        # With these two, BERTScore reads the first word after a space. The library asks for that in each call, and
        # transformers 5 heeds it only when the tokenizer is made.
        if isinstance(scorer._tokenizer, GPT2Tokenizer | RobertaTokenizer):
            scorer._tokenizer = AutoTokenizer.from_pretrained(name, add_prefix_space=True, trust_remote_code=False)
    # A tokenizer that names no limit has one of 1e30, which overflows in the library.
    scorer._tokenizer.model_max_length = most_tokens_of(scorer._model, scorer._tokenizer)

    def score(examples: Sequence[Example]) -> Iterator[Values]:
        # The library fails on an empty text.
        pairs = list(dict.fromkeys((each.summary, each.reference) for each in examples if each.summary.strip()))
        columns = (
            scorer.score([summary for summary, _ in pairs], [reference for _, reference in pairs]) if pairs else ()
        )
        found = dict(zip(pairs, zip(*(column.tolist() for column in columns), strict=True), strict=True))
        for example in examples:
            values = found.get((example.summary, example.reference), (0.0, 0.0, 0.0))
            yield {key: 100 * value for key, value in zip(NAMES, values, strict=True)}

    return score


def _layer(options: Options, tuned: dict[str, int], config: Any) -> int:
    name, layer = options.bertscore_model, options.bertscore_layer
    if layer is None:  # the library's table lists older models without the `owner/` of their hub name
        layer = tuned.get(name, tuned.get(name.rpartition("/")[2]))
    if layer is None:
        raise FaithsumError(f"bert-score has no tuned layer for {name}: name one with --bertscore-layer")
    if layer > config.num_hidden_layers:
        raise FaithsumError(f"--bertscore-layer is {layer}, and {name} has {config.num_hidden_layers} layers")
    return layer
