"""faithsum cite"""

from typing import Any

import click

from faithsum_fast.attribution.sources import CITE_SOURCES
from faithsum_fast.cli.common import prompt_options, setting, shared_options
from faithsum_fast.cli.processing import process
from faithsum_fast.methods.tasks import CITE


@click.command()
@click.option("--summary", help="The summary of a single document.")
@setting("--attribution", CITE_SOURCES, "How to score the source sentences.")
@prompt_options
@shared_options
def cite(**options: Any) -> None:
    """Find the source sentences behind a summary that came from anywhere.

    Give one text file and --summary, or rows that have `document` and `summary`.
    """
    process(CITE, **options)
