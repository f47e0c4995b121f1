"""The processor time that splitting takes, up to the size limit: python -m benchmarks.speed.splitting"""

import json
import textwrap
import time
from importlib.resources import files

from faithsum_fast.text.sentences import SENTENCEX

SIZES = (1_000_000, 10_000_000)  # characters; the last is a document's limit


def kinds() -> dict[str, str]:
    """Texts to repeat."""
    rows = (files("faithsum_fast") / "data" / "samples.jsonl").read_bytes().splitlines()
    prose = "\n\n".join(json.loads(row)["document"] for row in rows) + "\n"
    return {
        "prose": prose,
        "prose on one line": " ".join(prose.split()) + " ",
        "wrapped prose": textwrap.fill(prose, 72) + "\n",
        "transcript": "Ann: We start now. Is it done?\nBob: Not yet, but soon.\n",
        "no stop": "and then we went on ",
        "one word": "x",
        "Chinese": "港口周五因暴风雨关闭。两班渡轮被取消。",
        "one-word lines": "harbour\n",
        "only marks": '". ( [1] ',
    }


def main() -> None:
    SENTENCEX.spans("It fell. It broke.")
    print(f"Seconds for each million characters\n| Text | {' | '.join(f'{size:,}' for size in SIZES)} |")
    for name, unit in kinds().items():
        rates = []
        for size in SIZES:
            text, start = (unit * (size // len(unit) + 1))[:size], time.process_time()
            SENTENCEX.spans(text)
            rates.append((time.process_time() - start) * 1e6 / size)
        print(f"| {name} | {' | '.join(f'{rate:.2f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
