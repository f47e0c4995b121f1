"""faithsum compare"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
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
from faithsum_fast.evaluation.comparison.variants import Grid
from faithsum_fast.evaluation.report import failures
from faithsum_fast.evaluation.scoring import OPTIONS
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.results.terminal import printable
from faithsum_fast.text.prompts import STYLES

LIMITS = ("batch_size", "memory")
BORROWED = (  # from `summarize`
    *("model", "revision", "quantize", "dtype", "device"),
    *("style", "instruction", "key_sentences", "attention_layers", "language", "splitter"),
    *(
        "alpha_floor",
        "dola_layers",
        "repetition_penalty",
        "max_new_tokens",
        "min_new_tokens",
        "checker",
        "checking",
        "long",
    ),
    *("max_sentences", "max_words", "bullets", "question", "prompt", "negative_prompt", "system"),
    *("temperature", "top_p", "seed", "question_column", "key_sentences_column", "scores_column"),
    *LIMITS,
)
TEXTS = {"prompts": "prompt", "negative_prompts": "negative_prompt", "systems": "system"}  # the setting of each flag
# Each list, with the single flags that cannot be given beside it.
REPLACES = {
    "styles": ("style", "prompt", "negative_prompt"),
    "models": ("model", "revision"),
    "quantizations": ("quantize",),
}
LONGEST_NAME = 40


def _use_preset(context: click.Context, _: click.Parameter, name: str | None) -> str | None:
    """Makes the preset's values the flags' defaults, so given flags win. Returns the value for `Settings.preset`."""
    if name is None:
        return None
    context.default_map = dict(PRESETS[name])
    return "paper"


def _optional_list(flag: str, kind: click.ParamType, text: str) -> Callable[..., Any]:
    """Only commas separate its items, since a path may hold spaces."""

    def parse(context: click.Context, option: click.Parameter, given: str | None) -> list[Any]:
        items = [item.strip() for item in (given or "").split(",") if item.strip()]
        if given is not None and not items:
            raise click.BadParameter("the list is empty")
        return [kind.convert(item, option, context) for item in items]

    return click.option(flag, metavar="LIST", callback=parse, help=text)


def _by_name(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, value in pairs:
        if name in named:
            raise click.BadParameter(f"the name {name!r} is given twice: put another before it, as in NAME=...")
        named[name] = value
    return named


def _named_texts(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    split = [each.partition("=") for each in given]
    for name, sign, _ in split:
        if not (sign and name.strip() and name.isprintable()) or len(name) > LONGEST_NAME or "{" in name:
            raise click.BadParameter(f"write NAME=TEXT, with a name of at most {LONGEST_NAME} characters for the table")
    return _by_name([(name.strip(), text) for name, _, text in split])


def _named_files(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    """A file without a name goes by its own."""
    pairs, file = [], click.Path(exists=True, dir_okay=False)
    for each in given:
        name, _, path = ("", "", each) if "=" not in each or os.path.exists(each) else each.partition("=")
        pairs.append((name.strip() or Path(path).stem, str(file.convert(path, option, context))))
    return _by_name(pairs)


def _texts_option(flag: str, text: str) -> Callable[..., Any]:
    return click.option(flag, metavar="NAME=TEXT", multiple=True, callback=_named_texts, help=text)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _take_grid(options: dict[str, Any], given: Mapping[str, Any], has_outside: bool) -> Grid:
    """Takes the lists out of the options. All methods are the default only if nothing else is compared."""
    for name, singles in REPLACES.items():
        if name in given and (both := [single for single in singles if single in given]):
            raise click.UsageError(f"{_flag(name)} and {_flag(both[0])} cannot be given together")
    if has_outside and "methods" not in given:
        options["methods"] = []
        writing = {"attributions", "alphas", *REPLACES, *TEXTS, *BORROWED} - {"device", "language", "splitter"}
        if idle := [name for name in given if name in writing]:
            raise click.UsageError(
                f"{_flag(idle[0])} would do nothing: beside summaries made elsewhere, name the --methods to run"
            )
    elif "methods" not in given and given.keys() & {*REPLACES, *TEXTS}:
        options["methods"] = None
    prompts: dict[str, dict[str, str]] = {}
    for flag, setting in TEXTS.items():
        for name, text in options.pop(flag).items():
            prompts.setdefault(name, {})[setting] = text
    lists = {name: options.pop(name) for name in ("methods", "attributions", "alphas", "styles", "models")}
    quantizations = [None if each == "none" else each for each in options.pop("quantizations")]
    return Grid(**lists, prompts=prompts, quantizations=quantizations)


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
@list_option(
    "--methods",
    click.Choice(METHODS),
    list(METHODS),
    "Separated by commas. Beside a list of styles, prompts, models or quantisations, the default is "
    "only the method that `summarize` takes.",
)
@list_option("--attributions", click.Choice(SOURCES), [Settings.attribution], f"Any of {', '.join(SOURCES)}.")
@list_option("--alphas", click.FLOAT, [Settings.alpha], "Weights of the contrast.")
@_optional_list("--styles", click.Choice(tuple(STYLES)), f"Any of {', '.join(STYLES)}.  [default: --style]")
@_texts_option("--prompts", "A template of your own, to compare with the styles. Repeat it for more.")
@_texts_option("--negative-prompts", "The negative template for the prompt of that name.")
@_texts_option("--systems", "The system prompt for the prompt of that name.")
@_optional_list("--models", click.STRING, "They are loaded one at a time.  [default: --model]")
@_optional_list(
    "--quantizations", click.Choice(["none", "int8", "int4"]), "Any of none, int8, int4.  [default: --quantize]"
)
@click.option(
    "--outside",
    metavar="[NAME=]FILE",
    multiple=True,
    callback=_named_files,
    help="Summaries made elsewhere: results, or rows with a `summary`. Repeat it for more. "
    "No model runs unless you name --methods.",
)
@click.option("--outside-column", metavar="NAME", multiple=True, help="The same, from a column of the data.")
@click.option("--baseline", metavar="LABEL", help="The row that differences are from.  [default: plain, or the first]")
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
    outside: Mapping[str, str],
    outside_column: Sequence[str],
    baseline: str | None,
    articles: int | None,
    **options: Any,
) -> None:
    """Compare methods, prompts, models and summaries made elsewhere on a data set.

    Rows have a document and a reference. Run the command again to resume it, or to add articles,
    variants or metrics.
    """
    if isinstance(options["question"], tuple):
        raise click.UsageError("a comparison takes one --question; for more, give each row its own `question`")
    given = given_flags(options)
    grid = _take_grid(options, given, bool(outside or outside_column))
    with refusals():
        # Imported late, so that --help and usage errors do not wait for torch.
        from faithsum_fast.evaluation.comparison.folder import Earlier
        from faithsum_fast.evaluation.comparison.outside import Data, from_column
        from faithsum_fast.evaluation.comparison.run import Comparison
        from faithsum_fast.evaluation.comparison.table import as_markdown

        given = {name: value for name, value in given.items() if name in options}
        earlier = Earlier.read(output, given)
        options["bullets"] = None  # unless the flag is given, the folder's setting holds
        options |= (stored_flags(earlier.shared) or grid.firsts()) | given
        data = ", ".join([*(Path(name).name for name in files), *filter(None, [options["dataset"]])])
        source = input_from(files, options, "jsonl", keep_columns=True)
        if not (rows := list(islice(source, articles))):
            raise FaithsumError("the input has no rows")
        matching = Data(rows, source.columns, whole=len(rows) != articles)
        elsewhere = [matching.matched(name, path) for name, path in outside.items()]
        elsewhere += [from_column(name, rows) for name in dict.fromkeys(outside_column)]
        quiet_loading()
        own = {
            name: options.pop(name)
            for name in ("model", "revision", "quantize", "dtype", "device", "metrics", "timed_articles")
        }
        limits = {name: options.pop(name) for name in LIMITS}
        for_metrics = {name: options.pop(name) for name in OPTIONS if name in options} | {"device": own["device"]}
        report = Comparison(
            data or "standard input",
            rows,
            grid,
            elsewhere,
            baseline,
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
