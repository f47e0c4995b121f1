"""faithsum serve"""

from typing import Any

import click

from faithsum_fast.cli.common import importing_torch, model_options, quiet_loading, refusals, setting
from faithsum_fast.errors import optional_module
from faithsum_fast.server.config import Access, Limits, ModelChoice

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def _limit(flag: str, default: int, text: str) -> Any:
    return click.option(flag, type=click.IntRange(1), metavar="N", default=default, show_default=True, help=text)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="FAITHSUM_API_KEY", show_envvar=True, help="Callers must send this.")
@click.option("--allow-no-key", is_flag=True, help="Listen beyond this machine with no key.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Answer to this host name too; * is any.")
@model_options
@click.option("--draft-model", metavar="NAME", help="A small model with the same tokenizer, to guess tokens ahead.")
@setting("--heads", click.Path(exists=True, dir_okay=False), "A file from `calibrate`, in place of the stored one.")
@click.option("--check", is_flag=True, help="Load the checker, so that requests can ask for `check` and `verified`.")
@setting("--checker", str, "The entailment models: hub names or folders, with commas between them.")
@click.option("--batch-size", type=int, help="The most requests at work.  [default: 32; more on a GPU]")
@_limit("--max-requests", Limits.requests, "Running or waiting.")
@_limit("--max-body-mib", Limits.body_bytes >> 20, "Of a request, with its files.")
@_limit("--max-input-tokens", Limits.input_tokens, "Of a request's documents.")
@_limit("--max-new-tokens", Limits.new_tokens, "That a request may ask for.")
def serve(
    host: str,
    port: int,
    api_key: str | None,
    allow_no_key: bool,
    allow_host: tuple[str, ...],
    max_requests: int,
    max_body_mib: int,
    max_input_tokens: int,
    max_new_tokens: int,
    **model: Any,
) -> None:
    """Serve OpenAI's chat and completions, summaries with citations, and a web page."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise click.UsageError("the API key is empty, or has white space at an end")
    if model["checker"] and not model["check"]:
        raise click.UsageError("--checker goes with --check")
    limits = Limits(max_body_mib << 20, max_input_tokens, max_new_tokens, max_requests)
    with refusals():
        with importing_torch():
            for name in _PACKAGES:
                optional_module(name, "serve", "serving")
            from faithsum_fast.server.running import listen, run

        with listen(host, port, beyond_loopback=allow_no_key or api_key is not None) as listener:
            quiet_loading()
            run(listener, ModelChoice(**model), Access(api_key, (host, *allow_host)), limits)
