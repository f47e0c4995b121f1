"""The labelled summaries that the checker is fitted and tested on, and its verdicts on them."""

import argparse
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any

from faithsum_fast import Summarizer
from faithsum_fast.checking.claims import Claim
from faithsum_fast.checking.support import Checker
from faithsum_fast.methods.settings import CHECKING, DEFAULT_CHECKER
from faithsum_fast.text.sentences import Document

Row = dict[str, Any]
PAIRS = "pairs"  # the `source` of the rows that a file of pairs gives


def is_for_tuning(row: Row) -> bool:
    """A quarter of the CLIFF and QAGS documents, each with all its summaries."""
    return row["source"] != "faithbench" and zlib.crc32(row["document"].encode()) % 4 == 0


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="JSON Lines: `document`, `summary`, `source` and `label`, 1 if true")
    parser.add_argument("--pairs", type=Path, help="JSON Lines: `document`, and a `true` and a `false` summary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it finds the citations")
    parser.add_argument("--checker", default=DEFAULT_CHECKER)
    parser.add_argument("--checking", default=CHECKING[0], choices=CHECKING)
    parser.add_argument("--quantize")
    parser.add_argument("--keep", type=Path, help="write the verdicts here, after those of a stopped run")
    return parser


def rows_of(args: argparse.Namespace, tuning: bool) -> list[Row]:
    rows = [row for row in _read(args.data) if is_for_tuning(row) == tuning]
    for pair in _read(args.pairs) if args.pairs else ():
        rows += [
            pair | {"summary": pair[key], "label": int(key == "true"), "source": PAIRS} for key in ("true", "false")
        ]
    return rows


def verdicts_on(rows: list[Row], args: argparse.Namespace) -> list[Row]:
    """For each row, its sentences' `support` and `signals`, and the checker's CPU `seconds`."""
    with (args.keep or Path(os.devnull)).open("a+") as kept:
        kept.seek(0)
        results = [json.loads(line) for line in kept]
        if not (rest := [{name: row[name] for name in ("document", "summary")} for row in rows[len(results) :]]):
            return results
        checker = Checker.load(args.checker, quantize=args.quantize and "int8")
        judge = checker.entailment_verdicts if args.checking == "entailment" else checker.verdicts
        for cited in Summarizer.from_pretrained(args.model, quantize=args.quantize).cite(rest, batch_size=2):
            if cited.error:
                raise SystemExit(f"row {len(results)}: {cited.error}")
            document, start = Document.split(cited.input["document"]), time.process_time()
            verdicts = judge(
                [Claim(str(cited)[slice(*c["span"])], document, c["sources"]) for c in cited.citations or ()]
            )
            found = {name: [getattr(verdict, name) for verdict in verdicts] for name in ("support", "signals")}
            results.append(found | {"seconds": time.process_time() - start})
            print(json.dumps(results[-1]), file=kept, flush=True)
    return results


def _read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
