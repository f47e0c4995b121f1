"""faithsum prom"""

import sys
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from faithsum_fast.cli.common import input_from, input_options, refusals, revision_option, worker_options
from faithsum_fast.cli.progress import progress, say
from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.terminal import printable

PASSAGES_AT_ONCE = 256
_FILE = click.Path(exists=True, dir_okay=False)
_COUNT = click.IntRange(1)
option = partial(click.option, show_default=True)


@click.group()
def prom() -> None:
    """Make data for PROM, train it, or import its authors' checkpoints."""


@prom.command()
@option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="Write JSON Lines here.")
@option("--overwrite", is_flag=True, help="Replace an existing output file.")
@option(
    "--set", "sets", multiple=True, default=["natural", "chunked"], type=click.Choice(["natural", "chunked", "lead"])
)
@option("--min-density", default=3.0, type=click.FloatRange(0), help="The least fragment density of a kept pair.")
@option(
    "--openings",
    default=3,
    type=click.IntRange(0),
    help="For each kept pair, add this many whose summary stays in the document. The paper has 0.",
)
@option("--by-line", is_flag=True, help="Take each line of a text file as a passage.")
@input_options
@worker_options
def prepare(
    files: tuple[str, ...],
    output: Path,
    overwrite: bool,
    sets: tuple[str, ...],
    min_density: float,
    openings: int,
    by_line: bool,
    workers: int | None,
    ray_address: str | None,
    **options: Any,
) -> None:
    """Turn raw text into pre-training pairs.

    A passage is a row's document, or the text between blank lines of a text file.
    """
    from faithsum_fast.corpus.distributed import Cluster, batches
    from faithsum_fast.corpus.writing import check_output, open_output, write_row
    from faithsum_fast.prom.pairs import pairs_of_each
    from faithsum_fast.prom.passages import read_passages

    passages = pairs = failed = owed = 0
    with refusals(), ExitStack() as stack:
        source = input_from(files, options)
        check_output(output, source.all_files, overwrite, source.paths)
        work, groups = (
            partial(pairs_of_each, sets, min_density),
            batches(read_passages(source, by_line), PASSAGES_AT_ONCE),
        )
        if workers or ray_address:
            done = stack.enter_context(Cluster.joined(ray_address, workers, gpus=False)).map(lambda: work, groups)
        else:
            done = map(work, groups)
        file = stack.enter_context(open_output(output, overwrite))
        bar = stack.enter_context(progress("passages", lambda: None))
        for found in chain.from_iterable(done):
            bar.update()
            if isinstance(found, FaithsumError):
                failed += 1
                say(printable(f"Error: {found}"), sys.stderr)
                continue
            kept, opening = found
            owed += openings * len(kept)
            if owed and opening:  # a passage has one opening, so the next passages give the rest
                kept, owed = [*kept, opening], owed - 1
            passages, pairs = passages + 1, pairs + len(kept)
            for pair in kept:
                write_row(file, pair)
        if not pairs:
            read = "1 passage" if passages == 1 else f"{passages} passages"
            raise FaithsumError(f"{read} gave no pair: a pair needs 4 sentences and a density of {min_density}")
    click.echo(f"Passages read: {passages}. Pairs written: {pairs}.", err=True)
    sys.exit(1 if failed else 0)


@prom.command()
@click.argument("data", type=_FILE)
@option(
    "-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="A folder for the model."
)
@option("--validation", type=_FILE, help="Pairs whose loss picks the best checkpoint.")
@option("--model", default="facebook/bart-large", help="A BART or PROM model to start from.")
@revision_option
@option(
    "--mechanism",
    type=click.Choice(["prom", "pointer-generator", "none"]),
    help="`none` is plain BART.  [default: prom]",
)
@option("--mixture", type=click.Choice(["logits", "probabilities"]), help="What the gate mixes.  [default: logits]")
@option(
    "--open-gate/--random-gate",
    default=None,
    help="Start out writing what the BART model does, or half shut as PROM's authors do.  "
    "[default: open; with --mixture probabilities, 97% open]",
)
@option("--ngram", default=2, type=_COUNT, help="The length of the phrases that copy labels mark.")
@option("--copy-loss-weight", default=1.0, type=click.FloatRange(0), help="The weight of the indicator's loss.")
@option("--schedule", default="multi-task", type=click.Choice(["multi-task", "two-stage"]))
@option(
    "--first-stage",
    default=0.1,
    type=click.FloatRange(0, 1),
    help="With two-stage, the share of steps on the indicator.",
)
@option("--steps", type=_COUNT, help="[default: 7 passes, or 2 over prepared pairs; at most 30000]")
@option("--batch-size", default=8, type=_COUNT, help="For each process.")
@option("--accumulate", default=1, type=_COUNT, help="Batches in a step.")
@option(
    "--learning-rate", type=click.FloatRange(0), help="[default: 5e-5, or 1e-6 for prepared pairs with few openings]"
)
@option("--warmup-steps", type=click.IntRange(0), help="[default: a tenth of the steps; at most 500]")
@option("--max-source-tokens", default=1024, type=click.IntRange(3))
@option("--max-target-tokens", default=128, type=click.IntRange(3))
@option(
    "--precision",
    default="float32",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="16 bits are mixed with float32 weights.",
)
@option("--save-steps", default=1000, type=_COUNT, help="Steps between checkpoints and validations.")
@option("--seed", default=0, type=click.IntRange(0))
@option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
def train(output: Path, resume: bool, **options: Any) -> None:
    """Train on JSON Lines whose rows have `document` and `reference`.

    For several processes, run `torchrun --nproc-per-node N -m faithsum_fast prom train ...`.
    """
    from faithsum_fast.prom import training

    with refusals():
        training.train(training.Training(**options), output, resume)


@prom.command("import")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="A new folder.")
@option("--tokenizer", help="A hub name or a folder, if the checkpoint has no tokenizer.")
def import_checkpoint(folder: Path, output: Path, tokenizer: str | None) -> None:
    """Convert a folder with the authors' config.json and pytorch_model.bin. Only tensors are loaded."""
    from faithsum_fast.prom import importing

    with refusals():
        if output.exists() and any(output.iterdir()):
            raise FaithsumError(f"{output} is not empty: name another folder")
        importing.import_checkpoint(folder, output, tokenizer)
