"""The way from input to results, for `summarize` and `cite`."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from faithsum_fast.cli.common import Refusal, given_flags, importing_torch, input_from, quiet_loading, refusals
from faithsum_fast.cli.display import Display
from faithsum_fast.cli.progress import say
from faithsum_fast.corpus.resuming import stored_flags
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.tasks import Task
from faithsum_fast.results.page import is_page, page_writer
from faithsum_fast.results.summary import Summary, reads_questions
from faithsum_fast.results.terminal import printable

if TYPE_CHECKING:
    from faithsum_fast.options import Options


class Interruption(Refusal):
    exit_code = 130


def process(
    task: Task,
    files: Sequence[str],
    output: Path | None,
    html: Path | None,
    overwrite: bool,
    resume: bool,
    workers: int | None,
    ray_address: str | None,
    device: str | None,
    together: bool,
    summary: str | None = None,
    **options: Any,
) -> None:
    if resume and (overwrite or output is None):
        raise click.UsageError("--resume needs -o, and cannot go with --overwrite")
    if options["question"] is not None and options.get("question_column") is not None:
        raise click.UsageError("give --question or --question-column, not both")
    questions = options["question"] if isinstance(options["question"], tuple) else ()
    given = given_flags(options | ({"question": None} if questions else {}))  # several go into the rows
    with refusals(), ExitStack() as stack:
        with importing_torch():
            stored = _stored_settings(output, given) if output and resume else {}
            options |= stored_flags(stored) | given
            source = input_from(files, options, keep_columns=True)
            # Imported late, so that --help and usage errors do not wait for torch.
            from faithsum_fast.cli.asking import rows_asked
            from faithsum_fast.corpus.results import ResultFile
            from faithsum_fast.corpus.workers import RunSpec
            from faithsum_fast.corpus.writing import claimed

        # Files are read between steps, so that the same file always makes the same batches.
        options["input_thread"] = source.piped or source.dataset is not None
        model, dtype, revision, quantize = (options.pop(name) for name in ("model", "dtype", "revision", "quantize"))
        draft_model = options.pop("draft_model", None) or stored.get("draft_model")
        # A flag's own default must not override a stored setting.
        keywords = {name: value for name, value in options.items() if name in given or name not in task.settings}
        parsed = _parsed(task, keywords, stored, questions)
        _check_outputs(source, options["heads"], output, html, overwrite, resume)
        rows, count, several = rows_asked(source, together, summary, questions)
        display = Display(with_text=output is None, with_headings=several, only_one=not (several or questions))
        if workers is None and ray_address is None:
            parsed = replace(parsed, listener=display)
        spec = RunSpec(model, dtype, device, parsed, revision, quantize, draft_model)
        quiet_loading()
        run = stack.enter_context(spec.started(workers, ray_address))
        if questions and not reads_questions(run.settings()):
            raise FaithsumError(f"--question does not apply to {model}, which takes no prompt")
        if html:  # first, so that a refusal leaves the results as they were
            stack.enter_context(claimed(html, _may_replace(html, overwrite, resume)))
        file = stack.enter_context(ResultFile.opened(output, resume, overwrite)) if output else None
        counts = Counter[bool]()  # by whether the row failed
        if file and output and resume and output.is_file() and output.stat().st_size:
            counts.update(result.error is not None for result in file.earlier(rows, run.settings()))
            say(f"Going on after {counts.total():,} rows, of which {counts[True]:,} failed.", sys.stderr)
        outlets: list[Callable[[Summary], None]] = [file.add] if file else []
        if html:
            outlets.append(stack.enter_context(page_writer(html)))
            for result in file.stored() if file and counts else ():
                outlets[-1](result)
        stack.enter_context(display.running(count, counts.total()))
        try:
            for result in run.results(rows, counts.total()):
                for outlet in outlets:
                    outlet(result)
                display.result(result)
                counts[result.error is not None] += 1
        except (KeyboardInterrupt, OSError) as error:
            if file is None or isinstance(error, BrokenPipeError):
                raise
            cause = getattr(error, "strerror", None) or "Interrupted"
            message = printable(f"{cause}, after {counts.total():,} rows. To go on with {output}, add --resume")
            raise (Interruption if isinstance(error, KeyboardInterrupt) else Refusal)(message) from None
    sys.exit(0 if not counts[True] else 1 if counts[False] else 2)


def _parsed(task: Task, keywords: dict[str, Any], stored: dict[str, Any], questions: Sequence[str]) -> "Options":
    """Each of several questions is checked as a single one is, and has the settings that it would have alone."""
    from faithsum_fast.options import Options

    if not questions:
        return Options.parse(task, keywords, stored)
    parsed, *_ = [Options.parse(task, keywords | {"question": question}, stored) for question in questions]
    return replace(parsed, settings=replace(parsed.settings, question=None))


def _stored_settings(output: Path, given: dict[str, Any]) -> dict[str, Any]:
    from faithsum_fast.corpus.results import settings_to_resume

    return settings_to_resume(output, given)


def _check_outputs(
    source: Any, heads: str | None, output: Path | None, html: Path | None, overwrite: bool, resume: bool
) -> None:
    from faithsum_fast.corpus.writing import check_output

    inputs = [*source.all_files, *filter(None, [heads])]
    if output:
        check_output(output, inputs, overwrite or resume, source.paths, "--resume or --overwrite")
    if html:
        check_output(html, inputs, _may_replace(html, overwrite, resume))
    if output and html and output.resolve() == html.resolve():
        raise FaithsumError("-o and --html name the same file")


def _may_replace(html: Path, overwrite: bool, resume: bool) -> bool:
    return overwrite or (resume and is_page(html))
