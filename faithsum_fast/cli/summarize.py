"""faithsum summarize"""

from typing import Any

import click

from faithsum_fast.attribution.sources import SOURCES
from faithsum_fast.cli.common import setting, shared_options, writing_options
from faithsum_fast.cli.processing import process
from faithsum_fast.methods.settings import PRESETS
from faithsum_fast.methods.table import METHODS
from faithsum_fast.methods.tasks import SUMMARIZE


def _layers(text: str) -> str | list[int]:
    if text in ("low", "high"):
        return text
    try:
        return [int(layer) for layer in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not low, high or a list such as 2,4,6") from None


@click.command()
@writing_options
@setting("--method", tuple(METHODS), "How to decode.")
@setting("--attribution", tuple(SOURCES), "How the attribution methods find key sentences.")
@setting("--alpha", float, "The weight of the contrast.")
@setting("--alpha-floor", float, "The least weight that adacad uses.")
@setting("--dola-layers", click.types.FuncParamType(_layers), "low, high, or a list such as 2,4,6.")
@setting("--repetition-penalty", float, "For the final pass; 1 is none.")
@setting("--max-new-tokens", int, "For the summary and its draft.")
@setting("--min-new-tokens", int, "For the summary and its draft.")
@setting("--preset", PRESETS, "The attribution paper's penalties, style and clean-up.")
@click.option("--citations/--no-citations", default=True, show_default=True, help="Cite sources for each sentence.")
@click.option("--logprobs", is_flag=True, help="Add each token's log-probability to the result.")
@click.option("--speculate/--no-speculate", default=True, show_default=True, help="Guess tokens ahead and check them.")
@click.option("--draft-model", metavar="NAME", help="A small model with the same tokenizer, to guess tokens ahead.")
@click.option("--num-beams", type=int, help="With BART or PROM; 1 is greedy.  [default: the model's]")
@click.option("--length-penalty", type=float, help="With BART or PROM.  [default: the model's]")
@click.option("--no-repeat-ngram-size", type=int, help="With BART or PROM.  [default: the model's]")
@click.option("--early-stopping/--no-early-stopping", default=None, help="With BART or PROM.  [default: the model's]")
@click.option("--question-column", metavar="NAME", help="Each row's own question.  [default: question]")
@click.option("--key-sentences-column", metavar="NAME", help="Each row's own key sentences, in place of attribution.")
@click.option("--scores-column", metavar="NAME", help="Each row's own score for each of its sentences.")
@shared_options
def summarize(**options: Any) -> None:
    """Summarise text files, folders, JSON Lines, JSON, CSV, Parquet, a data set or standard input.

    A row has `document`, or `sentences` if it is already split, or `documents`. Repeat --question for a
    result for each. BART and PROM take their lengths and penalties from their generation config.
    """
    process(SUMMARIZE, **options)
