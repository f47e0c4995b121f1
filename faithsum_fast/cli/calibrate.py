"""faithsum calibrate"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import click

from faithsum_fast.cli.common import input_from, input_options, model_options, quiet_loading, refusals
from faithsum_fast.results.terminal import printable


@click.command()
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write a file for --heads.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output file.")
@input_options
@model_options
def calibrate(
    files: Sequence[str],
    output: Path | None,
    overwrite: bool,
    model: str,
    revision: str | None,
    quantize: str | None,
    dtype: str | None,
    device: str | None,
    memory: str | None,
    **options: Any,
) -> None:
    """Pick the attention heads that a model cites with.

    It reads passages of the first documents in FILES, or of the bundled ones, and needs no labels. Without -o the
    result becomes this model's stored calibration, which later runs find by themselves.
    """
    with refusals():
        from faithsum_fast import summarizer
        from faithsum_fast.attribution.heads import own_path
        from faithsum_fast.corpus.workers import loaded_within
        from faithsum_fast.corpus.writing import check_output, claimed
        from faithsum_fast.kvcache.budget import Budget
        from faithsum_fast.methods.calibrating import PASSAGES
        from faithsum_fast.methods.rows import document_of

        documents, source = None, input_from(files, options) if files or options["dataset"] else None
        if output is not None:
            check_output(output, source.all_files if source else (), overwrite)
        if source is not None:
            documents = [document_of(row, source.columns) for row in islice(source, PASSAGES)]
        quiet_loading()
        budget = replace(Budget.of(memory), whole_process=True)
        found = summarizer.calibrate(loaded_within(budget, model, dtype, device, revision, quantize), documents, budget)
        path = output or own_path(found.fingerprint)
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(path, overwrite) if output else nullcontext():
            found.write(path)
    click.echo(printable(f"Chose {len(found.heads)} heads on {found.statements} sentences, and wrote {path}"))
