"""Times every kernel at Llama-3.1-8B's shape and at BART-large's, in bf16."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.report import ROUNDS, in_rounds, ratios, record, report
from benchmarks.harness.kernel_cases import copy_cases, kernel_cases
from benchmarks.harness.machine import seconds_of
from faithsum_fast.ops.cases import Case
from faithsum_fast.profiling.random_models import BART_LARGE, TINY, TINY_BART, decoder_shape
from faithsum_fast.profiling.stand_ins import LLAMA_8B

CALLS = 20
Work = Callable[[], Any]


def _repeat(work: Work) -> None:
    for _ in range(CALLS):
        work()


def device_seconds(*works: Work) -> list[list[float]]:
    """A call of each, in interleaved rounds. They are replayed from graphs, so no side pays for Python."""
    timers = []
    for work in works:
        work()
        if not torch.cuda.is_available():
            timers.append(partial(seconds_of, partial(_repeat, work)))
            continue
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            _repeat(work)
        graph.replay()
        timers.append(partial(_replay_seconds, graph))
    rounds = [[timer() / CALLS for timer in timers] for _ in range(ROUNDS)]
    return [list(times) for times in zip(*rounds, strict=True)]


def _replay_seconds(graph: Any) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the device busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _against_twin(name: str, case: Case, least: float | None) -> None:
    ours, theirs = device_seconds(case.kernel, case.twin)
    report(f"{name}, microseconds", [1e6 * each for each in ours])
    report(f"{name}, times as fast on the device", ratios(theirs, ours), least)
    eager = in_rounds(partial(_repeat, case.twin), partial(_repeat, case.kernel))
    report(f"{name}, times as fast when called from Python", ratios(*eager))


@torch.inference_mode()
def time_kernels(device: torch.device, tiny: bool) -> None:
    block = torch.randint(256, (2**20 if tiny else 2**30,), dtype=torch.uint8, device=device)
    copy = partial(torch.empty_like(block).copy_, block)
    copy()
    bandwidth = 2 * block.nbytes * CALLS / min(seconds_of(partial(_repeat, copy)) for _ in range(ROUNDS))
    print(f"a copy reads and writes {bandwidth / 1e9:.0f} GB/s")
    for title, shape, documents, keys in (
        ("BART-large", decoder_shape(TINY_BART if tiny else BART_LARGE), *((2, 64) if tiny else (128, 1024))),
        ("Llama-3.1-8B", TINY if tiny else LLAMA_8B, *((2, 128) if tiny else (64, 4096))),
    ):
        print(f"{title}'s shape, {documents} documents of {keys} keys. Small inputs stay in the chip's cache.")
        cases = {case.name: case for case in kernel_cases(shape, torch.bfloat16, device, documents, keys)}
        for name, case in cases.items():
            seconds = statistics.median(device_seconds(case.kernel)[0])
            rate = f", {case.flops / seconds / 1e12:.0f} TFLOP/s" if case.flops else ""
            print(f"  {name}: {seconds * 1e6:.1f} us, reads {case.bytes_read / seconds / 1e9:.0f} GB/s{rate}")
            record(f"{name} at {title}'s shape, microseconds", [1e6 * seconds])
    single, pooled = cases["decode attention, single"], cases["decode attention, pooled"]
    without, with_pooling = device_seconds(single.kernel, pooled.kernel)
    shares = [100 * pooled.bytes_read / seconds / bandwidth for seconds in with_pooling]
    report("decode attention with pooling, % of copy bandwidth", shares, least=70)
    report("decode attention with pooling, over that without", ratios(with_pooling, without), most=1.05)
    unfused = "contrast and pick against the unfused form"
    _against_twin(unfused, cases[unfused], 3)
    for documents in (1, 2 if tiny else 16):
        for case in copy_cases(device, *((16, 600) if tiny else (1024, 50265)), documents):
            _against_twin(f"{case.name}, {documents} × 4 beams", case, 20 if "one-hot" in case.name else None)
