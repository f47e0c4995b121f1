"""faithsum profile"""

import json
import re
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import click

from faithsum_fast.attribution.sources import SOURCES
from faithsum_fast.cli.common import list_option, quantize_option, refusals, revision_option
from faithsum_fast.cli.progress import progress, say
from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.methods.settings import DEFAULT_CHECKER, DEFAULT_MODEL, Settings
from faithsum_fast.methods.table import METHODS

FILES = ("profile.json", "profile.md", "profile.svg")


def _tokens(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9]\d*)(k?)", text.lower())):
        raise ValueError(f"{text!r} is not a length such as 500 or 8k")
    return int(found[1]) * (1000 if found[2] else 1)


@click.command()
@click.option("--model", help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]")
@revision_option
@quantize_option
@click.option("--config", help="For random weights: llama-3.1-8b, a config.json, a hub name or a folder.")
@list_option("--methods", click.Choice(METHODS), [Settings.method], "Separated by commas.", "--method")
@list_option("--lengths", click.types.FuncParamType(_tokens), ["1k", "2k", "4k"], "Tokens in the document.")
@click.option("--attribution", type=click.Choice(SOURCES), default=Settings.attribution, show_default=True)
@click.option("--new-tokens", type=click.IntRange(1), default=64, show_default=True, help="Written in each pass.")
@click.option("--checker", default=DEFAULT_CHECKER, show_default=True, help="For verified.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="[default: bfloat16]")
@click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
@click.option("--memory", help="The cap on each point, such as 80GB.  [default: most of the device's]")
@click.option("--estimate", is_flag=True, help="Count from the config. It needs no weights and no GPU.")
@click.option("--reference/--no-reference", default=True, show_default=True, help="Measure transformers too.")
@click.option("--snapshots", is_flag=True, help="On a GPU, save each point for PyTorch's memory viewer.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="A folder for JSON and a chart.")
@click.option("--overwrite", is_flag=True, help="Replace a profile in that folder.")
def profile(
    model: str | None,
    revision: str | None,
    quantize: str | None,
    config: str | None,
    methods: list[str],
    lengths: list[int],
    dtype: str | None,
    device: str | None,
    memory: str | None,
    estimate: bool,
    reference: bool,
    snapshots: bool,
    output: Path | None,
    overwrite: bool,
    attribution: str,
    new_tokens: int,
    checker: str,
) -> None:
    """Show peak memory and time against document length, beside transformers."""
    if model and config:
        raise click.UsageError("give --model or --config, not both")
    with refusals(), ExitStack() as stack:
        from faithsum_fast.corpus.writing import check_output, claimed
        from faithsum_fast.kvcache.budget import Budget
        from faithsum_fast.models.loading import choose_device, choose_dtype, hardware_of
        from faithsum_fast.profiling import points, report
        from faithsum_fast.profiling.estimate import Estimator
        from faithsum_fast.profiling.plan import Plan

        imagined = estimate and device == "cuda"
        place, cap = choose_device("cpu" if imagined else device), Budget.of(memory).given
        if cap is None and not imagined:
            cap = Budget().resolve(place, 0)[0]
        kind, name = str(choose_dtype(dtype, place)).removeprefix("torch."), config or model or DEFAULT_MODEL
        plan = Plan(
            name,
            bool(config),
            kind,
            "cuda" if imagined else str(place),
            attribution,
            new_tokens,
            cap,
            checker,
            revision,
            quantize,
        )
        if snapshots and (estimate or output is None or not plan.on_gpu):
            raise FaithsumError("--snapshots needs -o, and a measurement on a GPU")
        if not (estimate or plan.on_gpu or sys.platform == "linux"):
            raise FaithsumError("measuring memory on the CPU needs Linux: use --estimate")
        if estimate and not SOURCES[attribution].pools:
            raise FaithsumError(
                f"there is no estimate for {attribution}, which takes what the budget gives: measure it"
            )
        estimator, lengths, methods = Estimator(plan), sorted(set(lengths)), list(dict.fromkeys(methods))
        if output is not None:
            optional_module("matplotlib", "profile", "the chart")
            output.mkdir(parents=True, exist_ok=True)
            for file in FILES:
                check_output(output / file, (), overwrite)
            stack.enter_context(claimed(output / FILES[0], overwrite))
        if estimate:
            found = points.estimated(plan, estimator, methods, lengths)
        else:
            found = points.measured(
                plan, estimator.most_tokens, methods, lengths, reference, output if snapshots else None
            )
        done: list[points.Point] = []
        whole = {
            "format": report.FORMAT,
            "kind": "estimate" if estimate else "measurement",
            "hardware": None if estimate else hardware_of(place),
            "settings": {
                name: value for name, value in asdict(plan).items() if value or name not in ("revision", "quantize")
            },
            "longest": {method: estimator.longest(method, cap) for method in methods} if estimate and cap else {},
            "points": done,
        }
        with progress("points", lambda: len(methods) * len(lengths) * (1 + (reference and not estimate))) as bar:
            for point in found:
                done.append(point)
                bar.update()
                if output is not None:  # a stopped profile keeps its points
                    (output / FILES[0]).write_text(json.dumps(whole, indent=1) + "\n", "utf-8")
        say(text := report.as_markdown(whole), sys.stdout)
        if output is not None:
            (output / FILES[1]).write_text(text + "\n", "utf-8")
            report.draw(whole, output / FILES[2])
    sys.exit(1 if any(point["outcome"] == "failed" for point in done) else 0)
