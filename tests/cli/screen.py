"""A pseudo-terminal, and what a screen would show of all that was written to it."""

import os
import re
import sys
import time
import unicodedata
from contextlib import contextmanager, suppress
from threading import Thread

import pytest

COLUMNS, LINES = 40, 8
_PIECE = re.compile(r"\x1b\[(\??\d*)([A-Za-z])|(.)", re.S)


def shown(output):
    """The lines, with those that scrolled off. The cursor cannot go back to those. An unknown command fails."""
    lines, row, column = [[]], 0, 0
    for argument, command, character in _PIECE.findall(output):
        width = 1 + (unicodedata.east_asian_width(character) in "WF") if character.isprintable() and character else 0
        if character == "\n" or column + width > COLUMNS:
            row, column = row + 1, column * (character == "\n")
            lines += [[]] * (row == len(lines))
        if width:
            lines[row] += " " * (column - len(lines[row]))
            lines[row][column : column + width] = [character, ""][:width]
            column += width
        elif character == "\r":
            column = 0
        elif command == "A":
            row = max(row - int(argument or 1), len(lines) - LINES, 0)
        elif (argument, command) == ("2", "K"):
            lines[row] = []
        else:
            assert character == "\n" or argument == "?25", repr((argument, command, character))
    return "\n".join("".join(line).rstrip() for line in lines).rstrip("\n")


def as_printed(text):
    return shown(text.replace("\n", "\r\n"))


class Terminal:
    received = b""

    @property
    def output(self):
        return self.received.decode(errors="ignore")

    def wait_for(self, check):
        """Returns the screen as soon as it passes the check."""
        deadline = time.monotonic() + 30
        while not check(screen := shown(self.output)):
            assert time.monotonic() < deadline, screen
            time.sleep(0.01)
        return screen

    def read(self, master):
        with suppress(OSError), open(master, "rb", buffering=0) as file:  # the error says that the other end closed
            while chunk := file.read(65536):
                self.received += chunk


@contextmanager
def on_a_terminal(streams=("stdout", "stderr"), kind="xterm"):
    termios = pytest.importorskip("termios")
    (master, slave), terminal = os.openpty(), Terminal()
    termios.tcsetwinsize(slave, (LINES, COLUMNS))
    (reader := Thread(target=terminal.read, args=[master], daemon=True)).start()
    with open(slave, "w", encoding="utf-8") as file, pytest.MonkeyPatch.context() as patch:
        for name, value in {"TERM": kind, "COLUMNS": COLUMNS, "LINES": LINES}.items():
            patch.setenv(name, str(value))
        for name in streams:
            patch.setattr(sys, name, file)
        yield terminal
    reader.join()
