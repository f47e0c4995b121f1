"""Runs Python on one built checkout of the project or another, and compares their times."""

import argparse
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

THIS_CHECKOUT = Path(__file__).resolve().parents[2]


def built_checkout(text: str) -> Path:
    """An argument type. Without this check, Python would import the installed package and time that twice."""
    path = Path(text).resolve()
    if not any(path.glob("faithsum_fast/_C.*.so")):
        raise argparse.ArgumentTypeError(f"{text} is not a checkout with a built extension, faithsum_fast/_C.*.so")
    return path


def environment_for(checkout: Path) -> dict[str, str]:
    """Python imports the checkout's packages, and none from the current folder."""
    return os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'kernels'}", "PYTHONSAFEPATH": "1"}


def in_turn(names: Sequence[str], turn: int) -> Sequence[str]:
    """The order of one round. Every second round is reversed, so that no side always goes first."""
    return names[::-1] if turn % 2 else names


def spread(values: Sequence[float], digits: int = 3) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(over: Sequence[float], under: Sequence[float]) -> list[float]:
    """One for each round."""
    return [a / b for a, b in zip(over, under, strict=True)]
