"""Times `attribution-cd` at Llama-3.1-8B's shape."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu.answers import check_quantised
from benchmarks.gpu.report import ROUNDS, in_rounds, ratios, report
from benchmarks.gpu.workload import lengths, llama, own_llama, sizes, summarize, windows, without_replay
from benchmarks.harness.floor import Pass, Sizes, least_work
from benchmarks.harness.machine import measure_rates, seconds_of
from faithsum_fast import Summary
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.reference.methods import Reference, focus
from faithsum_fast.reference.tuned import TunedReference
from faithsum_fast.summarizer import owning

MOST_SECONDS = {None: 60, "int8": 35}  # for 1,000 documents
LEAST_BANDWIDTH_PERCENT = 70


def time_many_documents(device: torch.device, tiny: bool, quantize: str | None = None) -> None:
    """Once, since it takes about a minute. A short run before it compiles the kernels."""
    loaded, (length, new_tokens) = own_llama(device, tiny, quantize), sizes(tiny)
    texts, summarizer = windows(loaded.tokenizer, 4 if tiny else 1000, length), owning(loaded)
    summarize(summarizer, texts[:64], min(8, new_tokens))
    seconds = seconds_of(partial(summarize, summarizer, texts, new_tokens))
    report(f"{len(texts)} documents in {quantize or 'bf16'}, seconds", [seconds], most=MOST_SECONDS[quantize])


def time_one_document(device: torch.device, tiny: bool, quantize: str | None = None) -> None:
    """The share of the bandwidth sets what decoding must read against the whole call's time, prefill included."""
    loaded, (length, new_tokens) = own_llama(device, tiny, quantize), sizes(tiny)
    model, texts, name = loaded.model, windows(loaded.tokenizer, 1, length), f"one document in {quantize or 'bf16'}"
    sides = [partial(summarize, each, texts, new_tokens) for each in (owning(loaded), without_replay(loaded))]
    sides[0]()
    replayed, eager = in_rounds(*sides)
    report(f"{name}, seconds", replayed)
    report(f"{name}, eager over replayed", ratios(eager, replayed))
    # A step reads only one row of the embedding, which both quantisations keep in eight bits.
    embedding = model.config.vocabulary * model.config.hidden * (1 if quantize else model.dtype.itemsize)
    read = 2 * new_tokens * (model.weight_bytes - embedding + length * Footprint.of(model).slot_bytes)
    kind, bandwidth = _bandwidth(device)
    shares = [100 * read / seconds / bandwidth for seconds in replayed]
    print(f"{name} reads {read / 1e9:.3g} GB, and the {kind} bandwidth is {bandwidth / 1e9:.0f} GB/s")
    report(f"{name}, % of the {kind} bandwidth", shares, least=None if quantize else LEAST_BANDWIDTH_PERCENT)


def _bandwidth(device: torch.device) -> tuple[str, float]:
    """In bytes a second: the card's own, from its memory's clock and bus, or else the best that can be measured."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if kilohertz := getattr(card, "memory_clock_rate", 0):
        return "rated", 2 * 1000 * kilohertz * getattr(card, "memory_bus_width") / 8  # noqa: B009
    return "measured", max(measure_rates(torch.bfloat16, device, None if card else 64)["bandwidth"].values())


def measure_quantised(device: torch.device, tiny: bool) -> None:
    for quantize in QUANTIZATIONS:
        check_quantised(device, tiny, quantize)
        time_one_document(device, tiny, quantize)


def time_peers(device: torch.device, tiny: bool) -> None:
    (length, new_tokens), (count, batch) = sizes(tiny), (4, 2) if tiny else (256, 64)
    (model, tokenizer), loaded = llama(device, tiny), own_llama(device, tiny)
    texts, summarizer = windows(tokenizer, count, length), owning(loaded)
    usual = Reference(model, tokenizer, **lengths(new_tokens))
    tuned = TunedReference(model, tokenizer, **lengths(new_tokens), batch_size=batch)
    print(f"{length} tokens a document and {new_tokens} a pass. Each round: ours on {count} documents,")
    print(f"the reference on 1 and the tuned reference on a batch of {batch}.", flush=True)
    summarize(summarizer, texts[:batch], min(8, new_tokens))
    replace(usual, **lengths(2)).summarize(texts[0], "attribution-cd")
    replace(tuned, **lengths(2)).summarize_all(texts[:2])
    rates = measure_rates(model.dtype, device, 64 if tiny else None)
    results: list[Summary] = []
    own, one, many = [], [], []
    for turn in range(ROUNDS):
        results.clear()
        own.append(seconds_of(lambda: results.extend(summarize(summarizer, texts, new_tokens))) / count)
        one.append(seconds_of(partial(usual.summarize, texts[turn], "attribution-cd")))
        many.append(seconds_of(partial(tuned.summarize_all, texts[turn : turn + batch])) / batch)
        print(f"a document: ours {own[-1]:.4f} s, reference {one[-1]:.2f} s, tuned {many[-1]:.3f} s", flush=True)
        torch.cuda.empty_cache()  # every side starts with the same free memory

    def passes(text: str, result: Summary) -> list[Pass]:
        points = [result.sentence(index) for index in result.key_sentences or ()]
        base, guided = (usual.encode(usual.base(text) + more)[0].tolist() for more in ("", "\n" + focus(points)))
        return [[base], [guided, base]]

    matrix, bandwidth = (max(rates[kind].values()) for kind in ("matrix", "bandwidth"))
    documents, batch_size = list(map(passes, texts, results)), EngineConfig.of(loaded.model).batch_size
    floor = least_work(Sizes.of(model), documents, new_tokens, batch_size).seconds(matrix, bandwidth)
    print(f"floor: {floor:.1f} s, at {matrix / 1e12:.0f} TFLOP/s and {bandwidth / 1e9:.0f} GB/s")
    report(f"{count} documents, times the floor", [count * each / floor for each in own])
    report("times the reference", ratios(one, own), least=50)
    report("times the tuned reference", ratios(many, own))
