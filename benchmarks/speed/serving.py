"""The server against the command's batch and against llama-server: python -m benchmarks.speed.serving --help

The sides take turns in each round, on texts that none has seen. Loading is left out. Against the command, both write
the default summary and its citations. Against llama-server, both answer the same chats with the same number of tokens.
"""

import argparse
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch

from benchmarks.harness.articles import SAMPLES, read_articles
from benchmarks.harness.checkouts import in_turn, ratios, spread
from benchmarks.harness.servers import CHAT, OURS, Streamed, gauges, started, streamed
from faithsum_fast import Summarizer
from faithsum_fast.methods.settings import DEFAULT_MODEL
from faithsum_fast.summarizer import parts_of
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.prompts import STYLES

QUESTION_TOKENS = 2000  # of the document that is asked about twice
MOST_TOKENS = 2000  # of an article, so that each has room in one of llama-server's slots
LONG_ARTICLES = 100  # the articles are repeated until the long text has more than this


def opening(encoder: ChatEncoder, text: str, tokens: int) -> str:
    return text[: encoder.encode_reply(text).offsets[:tokens][-1][1]]


def summary(client: httpx.Client, text: str) -> Streamed:
    return streamed(client, "/v1/summarize", {"document": text})


def chat(client: httpx.Client, tokens: int, to_the_limit: dict[str, Any], text: str) -> Streamed:
    body = {"messages": [{"role": "user", "content": STYLES["prose"].base(text)}], "temperature": 0}
    answer = streamed(
        client, CHAT, body | to_the_limit | {"max_tokens": tokens, "stream_options": {"include_usage": True}}
    )
    if (written := answer.events[-1]["usage"]["completion_tokens"]) != tokens:
        raise RuntimeError(f"a side wrote {written} tokens, and not {tokens}")
    return answer


def two_questions(client: httpx.Client, document: str) -> tuple[float, float]:
    """The seconds to the first token of each."""
    first, second = (
        streamed(client, CHAT, {"messages": [{"role": "user", "content": q}], "documents": [document], "max_tokens": 4})
        for q in ("Who is this text mainly about?", "When did the main event take place?")
    )
    return first.first_seconds, second.first_seconds


def beside_a_long_text(client: httpx.Client, text: str, times: int = 9) -> list[float]:
    """The seconds to the first token of short chats that arrive while the text is being summarised."""
    waits = []
    with client.stream("POST", "/v1/summarize", json={"document": text, "stream": True}) as response:
        response.raise_for_status()
        for number in range(times):
            time.sleep(2 + number / times)  # so that they meet different stages of a step
            if not gauges(client)["faithsum_cache_slotsheld"]:  # the summary is done
                break
            body = {"messages": [{"role": "user", "content": f"Name {number + 2} rivers."}], "max_tokens": 1}
            waits.append(streamed(client, CHAT, body).first_seconds)
    return waits


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=SAMPLES, help="JSON Lines with a `document`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    for name, default in {"articles": 32, "clients": 16, "rounds": 3, "tokens": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--llama-server", help="its command with the model, as in 'bin/llama-server -m Q8_0.gguf'")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    summarizer, threads = Summarizer.from_pretrained(args.model, quantize=args.quantize), torch.get_num_threads()
    encoder, articles = parts_of(summarizer)[2], read_articles(args.data, args.articles)
    articles = [opening(encoder, text, MOST_TOKENS) for text in articles]
    long = opening(encoder, "\n\n".join(read_articles(args.data, 20)), QUESTION_TOKENS)
    seconds, firsts, questions = defaultdict(list), defaultdict[str, list[float]](list), []
    with ExitStack() as stack, ThreadPoolExecutor(args.clients) as pool:
        ours = stack.enter_context(
            started([*OURS, "--model", args.model, *["--quantize", args.quantize] * bool(args.quantize)])
        )
        sides: dict[str, Callable[[Sequence[str]], Any]] = {
            "command": lambda texts: [Streamed(np.nan, [each.to_dict()]) for each in summarizer.summarize(texts)],
            "/v1/summarize": partial(pool.map, partial(summary, ours)),
            "chat": partial(pool.map, partial(chat, ours, args.tokens, {"min_tokens": args.tokens})),
        }
        if args.llama_server:
            slots = "-np", args.clients, "-c", args.clients * (MOST_TOKENS + args.tokens + 256)
            peer = stack.enter_context(
                started([*shlex.split(args.llama_server), *slots, "-t", threads, "-tb", threads])
            )
            sides["llama-server"] = partial(pool.map, partial(chat, peer, args.tokens, {"ignore_eos": True}))
        for side in sides.values():
            list(side(["A storm closed the harbour on Friday. It reopened on Sunday."]))
        for turn in range(args.rounds):
            answers = {}
            for name in in_turn(list(sides), turn):
                # The chats must not find the summaries' documents in the cache.
                mark, start = f"({turn}{'a' if name in ('chat', 'llama-server') else 'b'})", time.perf_counter()
                answers[name] = list(sides[name]([f"{mark} {text}" for text in articles]))
                seconds[name].append(time.perf_counter() - start)
                firsts[name] += [each.first_seconds for each in answers[name]]
            pairs = zip(answers["command"], answers["/v1/summarize"], strict=True)
            same = sum(a.events[-1]["token_ids"] == b.events[-1]["token_ids"] for a, b in pairs)
            questions.append(two_questions(ours, f"({turn}c) {long}"))
            took = ", ".join(f"{name} {own[-1]:.0f} s" for name, own in seconds.items())
            print(f"round {turn + 1}: {took}; {same} of {len(articles)} summaries equal the command's", flush=True)
        beside = beside_a_long_text(ours, "\n\n".join(articles * (1 + LONG_ARTICLES // len(articles))))
    print("| Side | Seconds an article | First token, median, s | 95th percentile, s |")
    for name, own in seconds.items():
        waits = ["", ""] if name == "command" else [f"{each:.1f}" for each in np.percentile(firsts[name], [50, 95])]
        print(f"| {name} | {spread([each / len(articles) for each in own], 2)} | {' | '.join(waits)} |")
    for other, name in (("command", "/v1/summarize"), ("llama-server", "chat")):
        if other in seconds:
            print(f"Throughput of {name} over that of {other}: {spread(ratios(seconds[other], seconds[name]), 2)}")
    first, second = zip(*questions, strict=True)
    print(f"Seconds to the first token of a first question: {spread(first, 2)}; of a second: {spread(second, 2)}")
    print(f"A second question starts so many times sooner: {spread(ratios(first, second), 1)}")
    if beside:
        print(f"Seconds to the first token of {len(beside)} short chats beside a long text: {spread(beside, 2)}")


if __name__ == "__main__":
    main()
