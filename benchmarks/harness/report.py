"""Draws the table and the chart of one or several runs: python -m benchmarks.harness.report RUN.json ... -o FOLDER"""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness.results import Results
from benchmarks.harness.table import markdown


def write_report(runs: Sequence[Results], folder: Path) -> str:
    """Returns the table, and a line on what was written."""
    table, table_path, chart_path = markdown(runs), folder / "table.md", folder / "chart.svg"
    folder.mkdir(parents=True, exist_ok=True)
    table_path.write_text(table, "utf-8")
    chart_path.unlink(missing_ok=True)  # an older run's chart must not stand beside this table
    if find_spec("matplotlib") is None:
        return f"{table}\nWrote {table_path}. There is no chart, since matplotlib is not installed."
    from benchmarks.harness.chart import draw

    if not draw(runs, chart_path):
        return f"{table}\nWrote {table_path}. There is no chart, since none of its ratios was measured."
    return f"{table}\nWrote {table_path} and {chart_path}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="JSON files that the suite wrote")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder for table.md and chart.svg")
    args = parser.parse_args(arguments)
    try:
        runs = [Results.read(path) for path in args.runs]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(write_report(runs, args.output))


if __name__ == "__main__":
    main()
