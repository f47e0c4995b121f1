"""`attribution-cd` on random weights of Llama-3.1-8B's shape. They repeat themselves, so speculation is off."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu.report import ROUNDS, ratios, report
from benchmarks.harness.articles import SAMPLES, read_articles
from benchmarks.harness.floor import Pass, Sizes, least_work
from benchmarks.harness.machine import measure_rates, seconds_of
from faithsum_fast import Summarizer, Summary, generate
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.engine.replay import Recordings
from faithsum_fast.profiling.random_models import TINY, random_model
from faithsum_fast.profiling.stand_ins import LLAMA_8B, small_tokenizer
from faithsum_fast.reference.agreement import SCORE_TOLERANCE, score_error, verdict
from faithsum_fast.reference.methods import SAME_WORK, Reference, focus
from faithsum_fast.reference.tuned import TunedReference


def windows(tokenizer: Any, count: int, length: int) -> list[str]:
    """Runs of the samples' tokens. Each starts with its own number, so they share nothing but the instruction."""
    ids = tokenizer(" ".join(read_articles(SAMPLES)), add_special_tokens=False).input_ids
    looped = ids * (2 + length // len(ids))
    starts = (89 * index % len(ids) for index in range(count))
    return [f"{index} {tokenizer.decode(looped[start : start + length])}" for index, start in enumerate(starts)]


def _load(device: torch.device, tiny: bool) -> tuple[Any, Any]:
    model = random_model("llama", TINY if tiny else LLAMA_8B, torch.bfloat16, str(device))
    return model, small_tokenizer(model.config.vocab_size)


def _lengths(count: int) -> dict[str, Any]:
    return {"max_new_tokens": count, "min_new_tokens": count}


def _summarize(summarizer: Summarizer, texts: Sequence[str], new_tokens: int, **options: Any) -> list[Summary]:
    results = list(
        summarizer.summarize(
            texts, "attribution-cd", **SAME_WORK | {"speculate": False} | _lengths(new_tokens) | options
        )
    )
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return results


@contextmanager
def no_replay() -> Iterator[None]:
    with patch.object(Recordings, "forward", Recordings._eagerly):
        yield


def check_answers(device: torch.device, tiny: bool) -> None:
    """In fp32: the reference's tokens and scores, replayed, eager and guessing. In bf16: the logits' error."""
    half, tokenizer = _load(device, tiny)
    exact, new_tokens = copy.deepcopy(half).float(), 4 if tiny else 16
    texts, summarizer = windows(tokenizer, 3, 100 if tiny else 900), Summarizer(exact, tokenizer)
    reference = Reference(exact, tokenizer, **_lengths(new_tokens))
    expected = [reference.summarize(text, "attribution-cd") for text in texts]
    runs = {"replayed": _summarize(summarizer, texts, new_tokens)}
    runs["guessing"] = _summarize(summarizer, texts, new_tokens, speculate=True)
    with no_replay():
        runs["eager"] = _summarize(summarizer, texts, new_tokens)
    distinct = len({token for each in expected for token in each.tokens})
    print(f"fp32, {len(texts)} documents, {new_tokens} tokens a pass, {distinct} distinct tokens written")
    for name, results in runs.items():
        pairs = list(zip(results, expected, strict=True))
        verdicts = [verdict(ours.token_ids, theirs) for ours, theirs in pairs]
        error = max(score_error(ours, theirs, "attention") for ours, theirs in pairs)
        print(f"{name} against the reference: tokens {', '.join(verdicts)}; score error {error:.1e}", flush=True)
        if "different" in verdicts or not error <= SCORE_TOLERANCE["attention"]:
            raise SystemExit("the answers differ")

    ids = reference.encode(reference.base(texts[0]))
    out = generate(half, ids, **_lengths(new_tokens), do_sample=False, return_dict_in_generate=True, output_logits=True)
    true, theirs = (m(out.sequences[:, :-1], logits_to_keep=new_tokens).logits[0].float() for m in (exact, half))
    ours_error, their_error = (float((logits - true).abs().mean()) for logits in (torch.cat(out.logits), theirs))
    print(f"bf16 logit error against fp32: ours {ours_error:.3f}, transformers {their_error:.3f}")
    if not ours_error <= 2 * their_error:
        raise SystemExit("our error is more than twice transformers'")


def time_one_document(device: torch.device, tiny: bool) -> None:
    model, tokenizer = _load(device, tiny)
    texts, new_tokens = windows(tokenizer, 1, 100 if tiny else 900), 3 if tiny else 64
    ours = partial(_summarize, Summarizer(model, tokenizer), texts, new_tokens)
    ours()
    replayed, eager = [], []
    for _ in range(ROUNDS):
        replayed.append(seconds_of(ours))
        with no_replay():
            eager.append(seconds_of(ours))
    report("one document, seconds", replayed)
    report("one document, eager over replayed", ratios(eager, replayed))


def time_many_documents(device: torch.device, tiny: bool) -> None:
    count, length, new_tokens, batch = (4, 100, 3, 2) if tiny else (1000, 900, 64, 64)
    model, tokenizer = _load(device, tiny)
    texts, summarizer = windows(tokenizer, count, length), Summarizer(model, tokenizer)
    usual = Reference(model, tokenizer, **_lengths(new_tokens))
    tuned = TunedReference(model, tokenizer, **_lengths(new_tokens), batch_size=batch)
    print(f"{length} tokens a document and {new_tokens} a pass. Each round: ours on {count} documents,")
    print(f"the reference on 1 and the tuned reference on a batch of {batch}.", flush=True)
    _summarize(summarizer, texts[:batch], min(8, new_tokens))
    replace(usual, **_lengths(2)).summarize(texts[0], "attribution-cd")
    replace(tuned, **_lengths(2)).summarize_all(texts[:2])
    rates = measure_rates(model.dtype, device, 64 if tiny else None)
    results: list[Summary] = []
    own, one, many = [], [], []
    for turn in range(ROUNDS):
        results.clear()
        own.append(seconds_of(lambda: results.extend(_summarize(summarizer, texts, new_tokens))) / count)
        one.append(seconds_of(partial(usual.summarize, texts[turn], "attribution-cd")))
        many.append(seconds_of(partial(tuned.summarize_all, texts[turn : turn + batch])) / batch)
        print(f"a document: ours {own[-1]:.4f} s, reference {one[-1]:.2f} s, tuned {many[-1]:.3f} s", flush=True)
        torch.cuda.empty_cache()  # every side starts with the same free memory

    def passes(text: str, result: Summary) -> list[Pass]:
        points = [result.sentence(index) for index in result.key_sentences or ()]
        base, guided = (usual.encode(usual.base(text) + more)[0].tolist() for more in ("", "\n" + focus(points)))
        return [[base], [guided, base]]

    matrix, bandwidth = (max(rates[kind].values()) for kind in ("matrix", "bandwidth"))
    work = least_work(
        Sizes.of(model), list(map(passes, texts, results)), new_tokens, engine_for(model).config.batch_size
    )
    floor = work.seconds(matrix, bandwidth)
    print(f"floor: {floor:.1f} s, at {matrix / 1e12:.0f} TFLOP/s and {bandwidth / 1e9:.0f} GB/s")
    report(f"{count} documents, seconds", [count * each for each in own], most=60)
    report("times the reference", ratios(one, own), least=50)
    report("times the tuned reference", ratios(many, own))
