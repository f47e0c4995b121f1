"""Fits the weights that turn the checker's signals into `support`, on the rows for tuning, and writes them.

python -m benchmarks.quality.support_fit --help
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from benchmarks.quality.support_data import Row, parser_for, rows_of, verdicts_on
from faithsum_fast.checking.claims import Signals
from faithsum_fast.checking.support import WEIGHTS

PENALTY = 0.005  # on the squared weights of the standardised signals
FOR = ("best", "mean")  # the other signals can only count against a sentence


def fit(rows: list[Row], signals: list[list[list[float]]]) -> dict[str, float]:
    """A summary is as faithful as its worst sentence. Each source's two labels weigh alike, as in balanced accuracy."""
    sentences = np.concatenate(signals)
    starts, spread = np.cumsum([0, *map(len, signals[:-1])]), sentences.std(0)
    counts = Counter((row["source"], row["label"]) for row in rows)
    shares = np.array([1 / counts[row["source"], row["label"]] for row in rows]) / len(counts)
    signs = np.array([2 * row["label"] - 1 for row in rows])

    def loss(weights: np.ndarray) -> float:
        worst = np.minimum.reduceat(weights[0] + sentences @ weights[1:], starts)
        return shares @ np.logaddexp(0, -signs * worst) + PENALTY * ((weights[1:] * spread) ** 2).sum() / 2

    bounds = [(None, None), *((0, None) if name in FOR else (None, 0) for name in Signals._fields)]
    found = minimize(loss, [0, *(0.1 if name in FOR else -0.1 for name in Signals._fields)], bounds=bounds).x
    return {name: round(float(weight), 3) for name, weight in zip(("bias", *Signals._fields), found, strict=True)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("-o", "--output", type=Path, default=str(WEIGHTS), help="by default, the package's own file")
    args = parser.parse_args()
    if args.checking != "combined":
        parser.error("only the combined rule has weights")
    rows = rows_of(args, tuning=True)
    weights = json.dumps(fit(rows, [result["signals"] for result in verdicts_on(rows, args)]))
    args.output.write_text(f"{weights}\n", "utf-8")
    print(weights)


if __name__ == "__main__":
    main()
