"""faithsum evaluate"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from faithsum_fast.cli.common import input_from, input_options, quiet_loading, refusals
from faithsum_fast.cli.progress import say
from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import PAPER_JUDGE, Example, Options
from faithsum_fast.evaluation.groups import Origin, groups_of
from faithsum_fast.evaluation.report import as_table, failures, report_of
from faithsum_fast.evaluation.scoring import DEFAULT_METRICS, METRICS, Evaluator
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.results.terminal import printable


def _model(flag: str, text: str) -> Callable[..., Any]:
    default = getattr(Options, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, metavar="NAME", help=f"{text}  [default: {default}]" if default else text)


def metric_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds Evaluator's arguments: `metrics`, and every one of scoring.OPTIONS but `dtype` and `device`."""
    options = [
        click.option(
            "--metrics",
            metavar="LIST",
            default=",".join(DEFAULT_METRICS),
            show_default=True,
            callback=lambda _context, _option, text: tuple(text.lower().replace(",", " ").split()),
            help=f"Separated by commas: {', '.join(METRICS)}; or all.",
        ),
        click.option("--stem/--no-stem", default=False, help="Stem words for ROUGE, as the PROM paper does."),
        _model("--bertscore-model", "An encoder."),
        click.option("--bertscore-layer", type=int, help="[default: bert-score's choice for the model]"),
        _model("--summac-model", "An entailment model."),
        _model("--factscore-model", f"The judge.  [default: {DEFAULT_MODEL}; at an endpoint, {PAPER_JUDGE}]"),
        click.option(
            "--factscore-url",
            metavar="URL",
            help="Send the documents to a judge at this OpenAI-compatible endpoint, with the key in OPENAI_API_KEY.",
        ),
        _model("--factcc-model", "A FactCC checkpoint."),
        _model("--entities-model", "A spaCy pipeline."),
        _model("--copy-tokenizer", "The tokenizer for copied and positions."),
        _model("--support-model", "An entailment model."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write all values here, as JSON.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output file.")
@input_options
@metric_options
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="[default: by the metric]")
@click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
def evaluate(
    files: Sequence[str], output: Path | None, overwrite: bool, metrics: Sequence[str], **options: Any
) -> None:
    """Score summaries against their documents and references.

    Reads the results of `summarize`, or rows with `document`, `summary` and `reference`.
    """
    with refusals():
        source = input_from(files, options, usual_format="jsonl")
        evaluator = Evaluator(metrics, **options)
        # Imported late, so that --help and usage errors do not wait for torch.
        from faithsum_fast.corpus.checks import json_safe
        from faithsum_fast.corpus.writing import check_output, open_output

        if output is not None:
            check_output(output, source.all_files, overwrite)
        quiet_loading()
        ids, examples, origins = _read(source)
        by_default = click.get_current_context().get_parameter_source("metrics") is ParameterSource.DEFAULT
        if by_default and not any(isinstance(each, Example) and each.reference for each in examples):
            left_out = evaluator.needing_reference
            evaluator = Evaluator([name for name in metrics if name not in left_out], **options)
            evaluator.notes.append(f"{', '.join(left_out)} is left out, since no row has a `reference`")
        outcomes = evaluator.attempt(examples)
        scored = {number: each for number, each in origins.items() if not isinstance(outcomes[number], FaithsumError)}
        notes = evaluator.notes_on(
            [each for i, each in enumerate(examples) if isinstance(each, Example) and i in scored]
        )
        report = report_of(evaluator, ids, outcomes, notes, groups_of(scored))
        for failure in failures(report):
            click.echo(printable(f"Error: {failure}"), err=True)
        if report["scored"]:
            try:
                if output is not None:
                    with open_output(output, overwrite) as file:
                        file.write(json.dumps(json_safe(report), indent=1) + "\n")
            finally:  # the scores are shown even if they cannot be stored
                say(printable(as_table(report)), sys.stdout)
    sys.exit(0 if not report["failed"] else 1 if report["scored"] else 2)


def _read(source: Any) -> tuple[list[Any], list[Example | FaithsumError], dict[int, Origin]]:
    """Each row's id and its example, or why it has none; and the origins of the examples."""
    from faithsum_fast.evaluation.rows import example_of, settings_of
    from faithsum_fast.methods.rows import id_of

    ids, examples, origins = list[Any](), list[Example | FaithsumError](), dict[int, Origin]()
    for number, (file, row) in enumerate(source.with_files()):
        ids.append(number)
        try:
            ids[-1] = id_of(row, number, None if "input" in row else source.columns)
            example = example_of(row, source.columns)
        except FaithsumError as error:
            examples.append(error)
        else:
            examples.append(example)
            origins[number] = Origin(file, example.document, settings_of(row))
    if not ids:
        raise FaithsumError("the input has no rows")
    return ids, examples, origins
