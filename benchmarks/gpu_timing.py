"""The timing stages of gpu_check.py, on random weights of Llama-3.1-8B's shape in bf16."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch

from benchmarks.articles import SAMPLES, read_articles
from benchmarks.kernel_cases import copy_cases, kernel_cases
from benchmarks.reference import Reference
from benchmarks.synthetic import LLAMA_8B, TINY, random_model, small_tokenizer
from benchmarks.tuned_reference import TunedReference
from faithsum_fast import Summarizer

ROUNDS = 3


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """Wall time a call, so Python's share counts."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def time_kernels(device: torch.device, tiny: bool) -> None:
    shape, documents, keys = (TINY, 2, 128) if tiny else (LLAMA_8B, 64, 4096)
    block = torch.empty(2**20 if tiny else 2**30, dtype=torch.uint8, device=device)
    copy = partial(torch.empty_like(block).copy_, block)
    copy()
    bandwidth = 2 * block.nbytes / seconds(copy, 5)
    print(f"{documents} documents of {keys} keys; a copy reads and writes {bandwidth / 1e9:.0f} GB/s")
    copies = copy_cases(device, *((16, 600) if tiny else (1024, 50265)))
    for case in chain(kernel_cases(shape, torch.bfloat16, device, documents, keys), copies):
        case.kernel()
        case.twin()
        rounds = [(seconds(case.kernel, 20), seconds(case.twin)) for _ in range(ROUNDS)]
        ours = statistics.median(kernel for kernel, _ in rounds)
        ratio = spread([twin / kernel for kernel, twin in rounds])
        print(
            f"{case.name}: {ours * 1e6:.0f} us, {case.bytes_read / ours / 1e9:.0f} GB/s, {ratio} times its twin",
            flush=True,
        )


def time_pipeline(device: torch.device, tiny: bool) -> None:
    shape, count, length, new_tokens, batch = (TINY, 4, 100, 3, 2) if tiny else (LLAMA_8B, 128, 900, 64, 16)
    model = random_model("llama", shape, torch.bfloat16, str(device))
    tokenizer = small_tokenizer(model.config.vocab_size)
    # Overlapping windows of the samples; no two begin alike, so documents share nothing but the instruction.
    ids = tokenizer(" ".join(read_articles(SAMPLES)), add_special_tokens=False).input_ids
    documents = [tokenizer.decode(ids[start : start + length]) for start in range(0, 89 * count, 89)]
    lengths: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    summarizer, usual = Summarizer(model, tokenizer), Reference(model, tokenizer, **lengths)
    tuned = TunedReference(model, tokenizer, **lengths, batch_size=batch)

    def ours(texts: list[str]) -> None:
        # Random weights repeat themselves, which would flatter speculation.
        results = summarizer.summarize(texts, speculate=False, **lengths)
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])

    print(f"attribution-cd, {length} tokens a document, {new_tokens} a pass. Each round: ours on {count} documents,")
    print(f"the reference on 1 and the tuned reference on {batch}; figures are per document.", flush=True)
    ours(documents[:batch])
    Reference(model, tokenizer, max_new_tokens=2).summarize(documents[0], "attribution-cd")
    rounds = []
    for turn in range(ROUNDS):
        own = seconds(partial(ours, documents)) / count
        one = seconds(partial(usual.summarize, documents[turn], "attribution-cd"))
        many = seconds(partial(tuned.summarize_all, documents[turn : turn + batch])) / batch
        print(f"ours {own:.4f} s, reference {one:.3f} s, tuned reference {many:.3f} s", flush=True)
        rounds.append((one / own, many / own))
    usual_ratios, tuned_ratios = map(list, zip(*rounds, strict=True))
    print(f"{spread(usual_ratios)} times the reference, {spread(tuned_ratios)} times the tuned reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["kernels", "pipeline"])
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() and not args.tiny:
        raise SystemExit("torch sees no GPU")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU rehearsal: these are not GPU figures")
    (time_kernels if args.stage == "kernels" else time_pipeline)(device, args.tiny)


if __name__ == "__main__":
    main()
