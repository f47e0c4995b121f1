"""A summary is shown as it is written, and the screen ends up as if it had only been printed."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from click.testing import CliRunner

from faithsum_fast import Summary
from faithsum_fast.cli import main, streaming
from faithsum_fast.cli.display import Display
from faithsum_fast.results.terminal import as_text
from tests.cli.screen import LINES, as_printed, on_a_terminal, shown
from tests.support import ARTICLES, DOCUMENTS

PROSE = {"style": "prose"}
TEXTS = {
    "short": "It fell",
    "wrapped": "The storm shut the port for a week. " * 3,
    "unbroken": "x" * 120,
    "wide": "a" + "港は閉鎖された😀" * 9,
    "tall": "\n".join(f"- Point {number} is made at such a length that it wraps." for number in range(12)),
    "controls": "It\x1b[2J fell\r\x07 [bold]far[/bold] \x9b1A \ud83d",
}


def result_of(summary, name="a", **row):
    citations = [{"span": [0, len(summary)], "sources": [0], "weights": [1.0]}]
    return Summary(name, {"document": "Source.", **row}, PROSE, summary, spans=[[0, 7]], citations=citations)


def printed(result):
    return as_printed(as_text(result, with_heading=False).encode(errors="backslashreplace").decode())


@contextmanager
def running(only_one=True):
    display = Display(with_text=True, with_headings=False, only_one=only_one)
    with display.running(lambda: 1, 0):
        yield display


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_the_final_form_takes_the_place_of_the_stream(text):
    result = result_of(f"{text} END.")
    with on_a_terminal() as terminal:
        print("$ faithsum")
        with running() as display:
            display.text(result, text[:3])
            terminal.wait_for(lambda screen: f"\n{text[0]}" in screen)
            display.text(result, f"{text} END. Dropped")
            growing = terminal.wait_for(lambda screen: screen.endswith("Dropped"))
            assert len(growing.splitlines()) <= LINES
            display.text(result, f"{text} END.")
            terminal.wait_for(lambda screen: screen.endswith("END."))
            display.result(result)
    assert shown(terminal.output) == f"$ faithsum\n{printed(result)}"


def test_ctrl_c_leaves_all_that_was_written_once():
    with on_a_terminal() as terminal, pytest.raises(KeyboardInterrupt), running() as display:
        display.text(result_of("", question="Why?"), TEXTS["tall"])
        terminal.wait_for(lambda screen: "Point 11" in screen)
        print("^C", end="", flush=True)  # as the terminal echoes it
        raise KeyboardInterrupt
    assert shown(terminal.output) == as_printed(f"Question: Why?\n{TEXTS['tall']}")
    assert terminal.output.rfind("\x1b[?25h") > terminal.output.rfind("\x1b[?25l")


def test_a_warning_stays_and_a_failed_summary_goes():
    result = result_of("It fell.")
    with on_a_terminal() as terminal, running() as display:
        display.text(result, TEXTS["wrapped"])
        print("A warning.", file=sys.stderr)
        display.result(replace(result, error="no memory"))
    assert shown(terminal.output) == "A warning.\nError: a: no memory"


@pytest.mark.parametrize(("kind", "only_one"), [("dumb", True), ("xterm", False)])
def test_nothing_is_streamed_to_a_dumb_terminal_or_for_several_results(kind, only_one):
    result = result_of("It fell.")
    with on_a_terminal(["stdout"], kind) as terminal, running(only_one) as display:
        display.text(result, "Dropped")
        display.result(result)
    assert "Dropped" not in terminal.output and shown(terminal.output) == printed(result)


def test_progress_by_part_is_that_of_the_first_unfinished_document():
    first, second = result_of("One.", "first"), result_of("Two.", "second")
    with on_a_terminal() as terminal, running(only_one=False) as display:
        display.part(first, 1, 4)
        display.part(second, 2, 3)
        assert "second" not in terminal.wait_for(lambda screen: "first:  25%" in screen)
        display.result(first)
        terminal.wait_for(lambda screen: "second:  67%" in screen)
        display.result(second)
    assert shown(terminal.output) == f"{printed(first)}\n\n{printed(second)}"


def test_progress_by_part_goes_on_below_a_growing_summary():
    result = result_of("It fell.")
    with on_a_terminal() as terminal, running() as display:
        display.part(result, 0, 3)
        display.text(result, "It")
        display.part(result, 2, 3)
        terminal.wait_for(lambda screen: screen == "It\n2 of 3 parts read")
        display.part(result, 3, 3)
        terminal.wait_for(lambda screen: screen == "It")
        display.result(result)
    assert shown(terminal.output) == printed(result)


@pytest.mark.parametrize("document", [DOCUMENTS[1], ARTICLES[8]], ids=["short", "long"])
def test_the_command_on_a_terminal_ends_with_what_a_pipe_gets(document, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(document, "utf-8")
    arguments = ["summarize", "a.txt", "--model", model_folder, "--dtype", "float32", "--max-new-tokens", "4"]
    streamed, show = [], streaming.GrowingText.show
    monkeypatch.setattr(streaming.GrowingText, "show", lambda self: (streamed.append(self), show(self)))
    piped = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (streamed, piped.stderr) == ([], "")
    with on_a_terminal() as terminal, pytest.raises(SystemExit, match="0"):
        main(arguments)
    before_the_stream = terminal.output.split("\x1b[?25l")[0]
    assert (len(streamed), "a.txt:   0%" in before_the_stream) == (1, document == ARTICLES[8])
    assert shown(terminal.output) == as_printed(piped.stdout)
