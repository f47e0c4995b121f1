"""Many clients, some of them leaving or sending rubbish: python -m benchmarks.speed.soak --help

Each good request's answer must equal the one that it got alone. It exits with 1 if one does not, if a bad request gets
another status than its own, if a slot stays held, if the last third of the run takes more memory than the second, or if
the server logs anything.
"""

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import httpx

from benchmarks.harness.articles import SAMPLES, read_articles
from benchmarks.harness.servers import CHAT, OURS, content_of, gauges, started, streamed
from faithsum_fast.kvcache.budget import format_size, parse_size
from faithsum_fast.server.config import Limits

LEAVING, BAD = 0.2, 0.15  # shares of the requests
GROWTH = 1.03  # of the peak memory, that counts as flat
BAD_BODIES = [
    (b" " * (Limits.body_bytes + 1), 413),
    (b'{"messages": [', 400),
    (b"[" * 5000, 400),
    (b'{"messages": [{"role": "user", "content": "%s"}]}' % (b"word " * 200_000), 400),
    (b'{"messages": [{"role": "user", "content": "Hi"}], "tools": [{}]}', 400),
]

Asked = tuple[str, dict[str, Any]]  # a path and a body


def requests_about(text: str) -> list[Asked]:
    chat = {"messages": [{"role": "user", "content": "What happened?"}], "documents": [text], "max_tokens": 24}
    summary = "/v1/summarize", {"document": text, "max_sentences": 1}
    return [summary, (CHAT, chat | {"temperature": 0, "guidance_scale": 1.5}), (CHAT, chat | {"seed": 1})]


def answer(client: httpx.Client, path: str, body: dict[str, Any], stream: bool) -> str:
    if not stream:
        whole = client.post(path, json=body).raise_for_status().json()
        return str(whole["choices"][0]["message"]["content"] if path == CHAT else whole["summary"])
    events = streamed(client, path, body).events
    ends = [each for each in events if "format" in each or any(c["finish_reason"] for c in each.get("choices", ()))]
    if len(ends) != 1:
        raise RuntimeError(f"a stream ended {len(ends)} times")
    return "".join(map(content_of, events)) if path == CHAT else str(ends[0]["summary"])


def one_request(client: httpx.Client, rng: random.Random, known: list[tuple[Asked, str]]) -> str:
    """What became of it."""
    ((path, body), expected), kind = rng.choice(known), rng.random()
    body = body | {"cache_salt": rng.choice(["a", "b", str(rng.random())])}
    if kind < BAD:
        content, status = rng.choice(BAD_BODIES)
        return "refused" if client.post(CHAT, content=content).status_code == status else "wrong"
    if kind >= BAD + LEAVING:
        return "right" if answer(client, path, body, rng.random() < 0.5) == expected else "wrong"
    if rng.random() < 0.5:
        with suppress(httpx.TimeoutException):
            client.post(path, json=body, timeout=rng.uniform(0.05, 2))
    else:
        with client.stream("POST", path, json=body | {"stream": True}) as response:
            next(response.iter_lines())
    return "left"


@contextmanager
def shown_log() -> Iterator[IO[str]]:
    """A file for the server's messages. They are printed at the end, since they name the cause if it has failed."""
    with TemporaryFile("a+") as log:
        try:
            yield log
        finally:
            log.seek(0)
            sys.stderr.write(log.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--memory", default="2GiB")
    for name, default in {"seconds": 600, "clients": 32, "articles": 6, "characters": 1200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    asked = [
        each for text in read_articles(args.data, args.articles) for each in requests_about(text[: args.characters])
    ]
    flags = ["--model", args.model, "--memory", args.memory, *["--quantize", args.quantize] * bool(args.quantize)]
    with shown_log() as log, started([*OURS, *flags], log) as client, ThreadPoolExecutor(args.clients) as pool:
        known = [(each, answer(client, *each, stream=False)) for each in asked]
        end, resident = time.monotonic() + args.seconds, []

        def keep_asking(seed: int) -> Counter[str]:
            rng, own = random.Random(seed), Counter[str]()
            while time.monotonic() < end:
                own[one_request(client, rng, known)] += 1
            return own

        running = pool.map(keep_asking, range(args.clients))
        while time.monotonic() < end:
            resident.append(gauges(client)["process_resident_memory_bytes"])
            time.sleep(1)
        outcomes = sum(running, Counter[str]())
        answer(client, *asked[0], stream=False)  # by its end, the last client that left has been cancelled
        held = gauges(client)["faithsum_cache_slotsheld"]
        log.seek(0)
        logged = log.read().partition("Ready at")[2].partition("\n")[2]
    peaks = [max(resident[third * len(resident) // 3 : (third + 1) * len(resident) // 3]) for third in range(3)]
    print(
        f"{dict(outcomes)}; slots held at the end: {held:.0f}; peak memory by thirds: {list(map(format_size, peaks))}"
    )
    is_flat = peaks[2] <= GROWTH * peaks[1] and max(peaks) <= parse_size(args.memory)
    sys.exit(bool(outcomes["wrong"] or not outcomes["right"] or held or not is_flat or logged))


if __name__ == "__main__":
    main()
