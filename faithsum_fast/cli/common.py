"""The options that commands share, and how a command refuses."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from faithsum_fast.corpus.formats import FORMATS
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.settings import ATTENTION_LAYERS, CHECKING, DEFAULT_MODEL, LONG, Settings
from faithsum_fast.results.columns import INPUT_ROLES, USUAL_NAMES, flag_of, take_columns
from faithsum_fast.results.terminal import printable
from faithsum_fast.text.prompts import STYLES
from faithsum_fast.text.sentences import SPLITTERS

if TYPE_CHECKING:
    from faithsum_fast.corpus.reading import Input


class Refusal(click.ClickException):
    """Ends the command with one line of error, and no traceback."""

    exit_code = 2


def setting(flag: str, kind: Any, text: str) -> Callable[..., Any]:
    """A flag for a field of Settings. It is None unless given, so a preset or a model may supply its default."""
    default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
    kind = click.Choice(kind) if isinstance(kind, tuple) else kind
    return click.option(flag, type=kind, help=text if default is None else f"{text}  [default: {default}]")


def list_option(
    flag: str, kind: click.ParamType, default: Sequence[Any], text: str, *aliases: str
) -> Callable[..., Any]:
    def parse(context: click.Context, option: click.Parameter, given: str) -> list[Any]:
        if not (items := given.replace(",", " ").split()):
            raise click.BadParameter("the list is empty")
        return [kind.convert(item, option, context) for item in items]

    joined = ", ".join(map(str, default))
    return click.option(flag, *aliases, metavar="LIST", default=joined, show_default=True, callback=parse, help=text)


def _decorated(command: Callable[..., Any], options: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    for option in reversed(options):
        command = option(command)
    return command


revision_option = click.option("--revision", help="The hub model's branch, tag or commit.  [default: main]")
quantize_option = click.option(
    "--quantize",
    type=click.Choice(["int8", "int4"]),
    help="Keep weights in 8 or 4 bits: smaller, faster, and not exact.",
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub name, folder or GGUF file."),
        revision_option,
        quantize_option,
        click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="[default: bfloat16]"),
        click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"),
        click.option("--memory", help="A budget such as 20GiB, weights included.  [default: most of the device's]"),
    ]
    return _decorated(command, options)


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags that name the input. Pass their values to `input_from`."""
    options: list[Callable[..., Any]] = [
        click.argument("files", nargs=-1, type=click.Path(exists=True, allow_dash=True)),
        click.option("--input-format", type=click.Choice(FORMATS), help="[default: by the file's ending]"),
        click.option("--plain-files", is_flag=True, help="Know only text, JSON, CSV and Parquet, by their endings."),
        click.option("--encoding", default="utf-8", show_default=True, help="Such as cp1252 or utf-16."),
        click.option("--dataset", metavar="NAME", help="A Hugging Face data set, on the hub or in a folder."),
        click.option("--subset", help="The data set's configuration."),
        click.option("--split", help="The data set's split, if it has several."),
        *(
            click.option(flag_of(role), metavar="NAME", help=f"[default: {', '.join(USUAL_NAMES[role])}]")
            for role in INPUT_ROLES
        ),
    ]
    return _decorated(command, options)


def input_from(
    files: Sequence[str], options: dict[str, Any], usual_format: str = "text", keep_columns: bool = False
) -> "Input":
    """Takes the values of `input_options` out of the options."""
    name, subset, split = (options.pop(key) for key in ("dataset", "subset", "split"))
    if name is None and (subset or split):
        raise click.UsageError("--subset and --split go with --dataset")
    if name is None and not files and sys.stdin.isatty():
        raise click.UsageError("name a file or a folder, or pipe the input in")
    from faithsum_fast.corpus.reading import Input
    from faithsum_fast.corpus.tables import DataSet

    columns, dataset = take_columns(dict(options) if keep_columns else options), name and DataSet(name, subset, split)
    input_format, encoding, plain_files = (options.pop(key) for key in ("input_format", "encoding", "plain_files"))
    return Input(files, input_format, encoding, columns, dataset, usual_format, plain_files)


def worker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--workers", type=click.IntRange(1), help="Run on Ray with so many, one for each GPU if any."),
        click.option("--ray-address", metavar="ADDRESS", help="Use this Ray cluster, and start no local one."),
    ]
    return _decorated(command, options)


def _one_or_several(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    return given if len(given) > 1 else next(iter(given), None)


def prompt_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The value of --question is None, a text, or a tuple of them if the flag was repeated."""
    options = [
        click.option("--question", multiple=True, callback=_one_or_several, help="Answer this, or focus on it."),
        setting("--prompt", str, "Your own template, with {document}, and {key_sentences} or {question} if you like."),
        setting("--system", str, "A system prompt."),
    ]
    return _decorated(command, options)


def writing_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options: list[Callable[..., Any]] = [
        setting("--max-sentences", int, "Ask for at most so many, and stop there."),
        setting("--max-words", int, "Ask for at most so many, and end at a sentence within them."),
        click.option("--bullets", is_flag=True, help="Write a list, in place of prose."),
        prompt_options,
        setting("--negative-prompt", str, "Your own template for the stream that is contrasted with."),
        setting("--temperature", float, "Sample at this temperature; 0 is greedy."),
        setting("--top-p", float, "Sample from the likeliest tokens that have so much probability."),
        setting("--seed", int, "For sampling."),
    ]
    return _decorated(command, options)


def shared_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options: list[Callable[..., Any]] = [
        click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write JSON Lines here."),
        click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a web page here."),
        click.option("--overwrite", is_flag=True, help="Replace existing output files."),
        click.option("--resume", is_flag=True, help="Go on after the rows that the output file has."),
        click.option("--together", is_flag=True, help="Take all the inputs as the documents of one summary."),
        input_options,
        model_options,
        worker_options,
        setting("--style", tuple(STYLES), "The instruction's wording."),
        setting("--instruction", str, "Your own instruction, in place of the style's."),
        setting("--key-sentences", int, "How many source sentences to pick."),
        setting(
            "--heads", click.Path(exists=True, dir_okay=False), "A file from `calibrate`, in place of the stored one."
        ),
        click.option("--check", is_flag=True, help="Score each sentence's support with an entailment model."),
        setting("--checking", CHECKING, "How support is scored."),
        setting("--checker", str, "The entailment models: hub names or folders, with commas between them."),
        setting("--attention-layers", ATTENTION_LAYERS, "Which layers' attention scores the sentences."),
        setting("--language", str, "The documents' language, for splitting sentences: a code such as de."),
        setting("--splitter", SPLITTERS, "What finds the sentences. The paper's preset takes punkt."),
        click.option("--date", metavar="YYYY-MM-DD", help="For a chat template that prints it.  [default: today]"),
        setting("--long", LONG, "For a document past the model's context."),
        click.option("--show-prompts", is_flag=True, help="Add the prompts as rendered to each result."),
        click.option("--deterministic", is_flag=True, help="Refuse to run if a result could depend on its batch."),
        click.option("--batch-size", type=int, help="The most documents in flight.  [default: 32; more on a GPU]"),
    ]
    return _decorated(command, options)


def given_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the running command's options that the user gave, even if at their default value."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source(name) is not ParameterSource.DEFAULT}


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keeps the garbage collector off what is imported here. Searching it costs about a second, partly at exit."""
    if "torch" in sys.modules or not gc.isenabled():  # another program has called the command
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def quiet_loading() -> None:
    """Turns off the bars for downloading and loading, unless standard error is a terminal."""
    if sys.stderr.isatty():
        return
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()  # transformers follows this, if it is imported later
    if transformers := sys.modules.get("transformers"):
        transformers.logging.disable_progress_bar()


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except (FaithsumError, OSError) as error:
        raise Refusal(printable(str(error))) from error
