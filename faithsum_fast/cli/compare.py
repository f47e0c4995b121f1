"""faithsum compare"""

import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import click

from faithsum_fast.attribution.sources import SOURCES
from faithsum_fast.cli.common import given_flags, input_from, input_options, list_option, quiet_loading, refusals
from faithsum_fast.cli.evaluate import metric_options
from faithsum_fast.cli.summarize import summarize
from faithsum_fast.corpus.resuming import stored_flags
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.comparison.presets import PRESETS
from faithsum_fast.evaluation.comparison.variants import variants_of
from faithsum_fast.evaluation.report import failures
from faithsum_fast.evaluation.scoring import OPTIONS
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.results.terminal import printable

LIMITS = ("batch_size", "memory")
BORROWED = (  # from `summarize`
    *("model", "revision", "quantize", "dtype", "device"),
    *("style", "instruction", "key_sentences", "attention_layers", "language", "splitter"),
    *("alpha_floor", "dola_layers", "repetition_penalty", "max_new_tokens", "min_new_tokens", "checker", "long"),
    *LIMITS,
)


def _use_preset(context: click.Context, _: click.Parameter, name: str | None) -> str | None:
    """Makes the preset's values the flags' defaults, so given flags win. Returns the value for `Settings.preset`."""
    if name is None:
        return None
    context.default_map = dict(PRESETS[name])
    return "paper"


@click.command()
@click.option(
    "-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder for it all."
)
@click.option(
    "--preset",
    type=click.Choice(tuple(PRESETS)),
    is_eager=True,
    callback=_use_preset,
    help="A table of the attribution paper, with its settings and metrics.",
)
@list_option("--methods", click.Choice(METHODS), list(METHODS), "Separated by commas.")
@list_option("--attributions", click.Choice(SOURCES), [Settings.attribution], f"Any of {', '.join(SOURCES)}.")
@list_option("--alphas", click.FLOAT, [Settings.alpha], "Weights of the contrast.")
@click.option("--articles", type=click.IntRange(1), help="How many rows, from the first.  [default: all]")
@click.option(
    "--timed-articles",
    type=click.IntRange(0),
    default=4,
    show_default=True,
    help="How many to time each variant on, alone; 0 skips that.",
)
@input_options
@metric_options
def compare(
    files: Sequence[str],
    output: Path,
    methods: Sequence[str],
    attributions: Sequence[str],
    alphas: Sequence[float],
    articles: int | None,
    **options: Any,
) -> None:
    """Compare methods, attribution sources and values of α on a data set.

    Rows have a document and a reference. Run the command again to resume it, or to add articles,
    variants or metrics.
    """
    with refusals():
        # Imported late, so that --help and usage errors do not wait for torch.
        from faithsum_fast.evaluation.comparison.folder import Earlier
        from faithsum_fast.evaluation.comparison.run import Comparison
        from faithsum_fast.evaluation.comparison.table import as_markdown

        earlier = Earlier.read(output, given := given_flags(options))
        options |= stored_flags(earlier.shared) | given
        data = ", ".join([*(Path(name).name for name in files), *filter(None, [options["dataset"]])])
        if not (rows := list(islice(input_from(files, options, "jsonl", keep_columns=True), articles))):
            raise FaithsumError("the input has no rows")
        quiet_loading()
        own = {
            name: options.pop(name)
            for name in ("model", "revision", "quantize", "dtype", "device", "metrics", "timed_articles")
        }
        limits = {name: options.pop(name) for name in LIMITS}
        for_metrics = {name: options.pop(name) for name in OPTIONS if name in options} | {"device": own["device"]}
        variants = variants_of(methods, attributions, alphas)
        report = Comparison(
            data or "standard input",
            rows,
            variants,
            options=options,
            limits=limits,
            metric_options=for_metrics,
            earlier=earlier,
            **own,
        ).run(output)
        for failure in failures({"rows": report["left_out"]}):
            click.echo(printable(f"Error: {failure}"), err=True)
        encoding = sys.stdout.encoding
        click.echo(as_markdown(report).encode(encoding, "backslashreplace").decode(encoding))
    sys.exit(1 if report["left_out"] else 0)


compare.params += [option for name in BORROWED for option in summarize.params if option.name == name]
