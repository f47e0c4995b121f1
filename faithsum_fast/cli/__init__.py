"""The `faithsum` command. Exit status: 0 done, 1 some rows failed, 2 nothing could be done, 130 Ctrl-C."""

from typing import Any

import click

from faithsum_fast import __version__
from faithsum_fast.cli.calibrate import calibrate
from faithsum_fast.cli.cite import cite
from faithsum_fast.cli.compare import compare
from faithsum_fast.cli.evaluate import evaluate
from faithsum_fast.cli.info import info
from faithsum_fast.cli.processing import Interruption
from faithsum_fast.cli.profile import profile
from faithsum_fast.cli.prom import prom
from faithsum_fast.cli.serve import serve
from faithsum_fast.cli.summarize import summarize


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:  # click would exit with 1, which here says that the run ended
            raise Interruption("Interrupted") from None


@click.group(
    cls=_Commands,
    commands=[summarize, cite, serve, calibrate, evaluate, compare, profile, prom, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Fast summaries with the source sentences that they rest on."""
