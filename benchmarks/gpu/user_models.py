"""Models that a user has loaded: through `generate`, and through the adapter."""

from functools import partial
from typing import Any

import torch

from benchmarks.gpu.answers import FEW_LAYERS, require_agreement
from benchmarks.gpu.report import in_rounds, ratios, report
from benchmarks.gpu.workload import lengths, llama, sizes, summarize, windows
from faithsum_fast import Summarizer, generate
from faithsum_fast.profiling.random_models import TINY, random_model
from faithsum_fast.profiling.stand_ins import small_tokenizer
from faithsum_fast.reference.methods import Reference

GEMMA_2B = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


def measure_generate(device: torch.device, tiny: bool) -> None:
    """transformers' tokens in fp32 on a few layers; then the time of 8 prompts in bf16, by beam search.

    Greedy decoding would guess, which random weights make too easy.
    """
    (model, tokenizer), (length, new_tokens) = llama(device, tiny, **FEW_LAYERS), sizes(tiny)
    texts = windows(tokenizer, 2 if tiny else 8, length)
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    model.float()
    for name, beams in (("greedy", 1), ("beam 2", 2)):
        options: dict[str, Any] = inputs | lengths(min(8, new_tokens)) | {"num_beams": beams, "do_sample": False}
        equal = (generate(model, **options) == model.generate(**options)).all(1)
        print(f"generate in fp32, {name}: {int(equal.sum())} of {len(equal)} outputs equal transformers'", flush=True)
        if not equal.all():
            raise SystemExit("the answers differ")
    model, options = llama(device, tiny)[0], options | lengths(new_tokens)
    sides = partial(generate, model, **options), partial(model.generate, **options)
    for side in sides:
        side(**lengths(3))
    ours, theirs = in_rounds(*sides)
    report(f"generate in bf16, beam 2, {len(texts)} prompts, seconds", ours)
    report("generate, times transformers", ratios(theirs, ours))


def measure_adapter(device: torch.device, tiny: bool) -> None:
    """At Gemma-2-2B's shape, which has soft caps and heads of 256: the reference's answers, then the time in bf16."""
    # With tied embeddings, random weights would write one token again and again.
    shape = (TINY if tiny else GEMMA_2B) | {"tie_word_embeddings": False}
    model, (length, new_tokens) = random_model("gemma2", shape, device=str(device)), sizes(tiny)
    tokenizer = small_tokenizer(model.config.vocab_size)
    model.set_attn_implementation("eager")  # transformers' SDPA leaves out the soft cap
    texts, summarizer = windows(tokenizer, 2 if tiny else 64, length), Summarizer(model, tokenizer)
    short = Reference(model, tokenizer, **lengths(few := min(8, new_tokens)))
    expected = [short.summarize(text, "attribution-cd") for text in texts[:2]]
    require_agreement("the adapter", summarize(summarizer, texts[:2], few), expected)
    model.bfloat16()
    summarize(summarizer, texts, few), short.summarize(texts[0], "attribution-cd")
    theirs = partial(Reference(model, tokenizer, **lengths(new_tokens)).summarize, texts[0], "attribution-cd")
    together, one = in_rounds(partial(summarize, summarizer, texts, new_tokens), theirs)
    own = [seconds / len(texts) for seconds in together]
    report(f"the adapter in bf16, batch {len(texts)}, seconds a document", own)
    report("the adapter, times the reference on one document", ratios(one, own))
