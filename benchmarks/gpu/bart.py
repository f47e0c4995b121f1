"""Beam search on random weights of BART-large's shape, against transformers in one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.report import in_rounds, ratios, report
from benchmarks.gpu.workload import windows
from faithsum_fast import Summarizer
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.profiling.random_models import BART_LARGE, TINY_BART, random_model
from faithsum_fast.profiling.stand_ins import END_TOKEN, small_tokenizer
from faithsum_fast.reference.methods import SAME_WORK


def time_bart(device: torch.device, tiny: bool) -> None:
    shape, count, length, new_tokens = (TINY_BART, 2, 40, 4) if tiny else (BART_LARGE, 64, 900, 64)
    model, tokenizer = random_model("bart", shape, device=str(device)), small_tokenizer(int(shape["vocab_size"]))
    tokenizer.bos_token, tokenizer.chat_template = "<|im_start|>", None
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=3)
    lengths: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    texts, summarizer = windows(tokenizer, count, length), Summarizer(model, tokenizer)

    def ours(some: list[str], summarizer: Summarizer = summarizer) -> list[Any]:
        return [result.token_ids for result in summarizer.summarize(some, **SAME_WORK, **lengths)]

    def theirs(some: list[str]) -> list[Any]:
        rows = [[tokenizer.bos_token_id, *ids, END_TOKEN] for ids in tokenizer(some).input_ids]
        inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(device)
        return model.generate(**inputs, **lengths)[:, 1:].tolist()

    equal = [a == b for a, b in zip(ours(texts[:2]), theirs(texts[:2]), strict=True)]
    print(f"fp32, beam 4, {new_tokens} tokens: {sum(equal)} of {len(equal)} summaries equal transformers'", flush=True)
    model.bfloat16()
    sides = {name: partial(ours, summarizer=Summarizer(model, tokenizer, name)) for name in (None, *QUANTIZATIONS)}
    works: list[Callable[[list[str]], Any]] = [theirs, *sides.values()]
    for side in works:
        side(texts[:2])
    for some in (texts[:1], texts):
        other, *own = in_rounds(*(partial(side, some) for side in works))
        for quantize, seconds in zip(sides, own, strict=True):
            name = f"{quantize or 'bf16'}, batch {len(some)}"
            report(f"{name}, seconds a document", [each / len(some) for each in seconds])
            report(f"{name}, times transformers in bf16", ratios(other, seconds))
    if not all(equal):
        raise SystemExit("the answers differ")
