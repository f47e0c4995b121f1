"""Whether the answers are right at Llama-3.1-8B's shape."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import TopPLogitsWarper

from benchmarks.gpu.report import record, require_error
from benchmarks.gpu.workload import lengths, llama, sizes, summarize, windows, without_replay
from faithsum_fast import Summary, generate
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Fork, Generate, Generation, Rule, single
from faithsum_fast.models.pretrained import LoadedModel
from faithsum_fast.ops.backend import TWIN, use_backend
from faithsum_fast.profiling.random_models import TINY
from faithsum_fast.profiling.self_check import PASSED, Outcome, print_table, self_check
from faithsum_fast.profiling.stand_ins import LLAMA_8B
from faithsum_fast.reference.agreement import SCORE_TOLERANCE, score_error, verdict
from faithsum_fast.reference.methods import Decoded, Reference
from faithsum_fast.summarizer import owning

FEW_LAYERS = {"num_hidden_layers": 4}


def check_kernels(device: torch.device, tiny: bool) -> None:
    """`faithsum info --check`, at this shape."""

    def recorded(outcome: Outcome) -> Outcome:
        if outcome.error is not None:
            record(outcome.name, [outcome.error], most=outcome.tolerance, met=outcome.status == PASSED)
        return outcome

    if not print_table(map(recorded, self_check(device, torch.bfloat16, TINY if tiny else LLAMA_8B)), print):
        raise SystemExit("some checks failed")


def require_agreement(name: str, results: Sequence[Summary], expected: Sequence[Decoded]) -> None:
    pairs = list(zip(results, expected, strict=True))
    verdicts = [verdict(ours.token_ids, theirs) for ours, theirs in pairs]
    distinct = len({token for each in expected for token in each.tokens})
    print(f"{name} against the reference in fp32: tokens {', '.join(verdicts)}; {distinct} distinct tokens written")
    if "different" in verdicts:
        raise SystemExit("the answers differ")
    error = max(score_error(ours, theirs, "attention") for ours, theirs in pairs)
    require_error(f"{name}, the scores' error", error, SCORE_TOLERANCE["attention"])


def check_answers(device: torch.device, tiny: bool) -> None:
    """In fp32: the reference's tokens and scores, replayed, eager and guessing. In bf16: the logits' error."""
    (half, tokenizer), new_tokens = llama(device, tiny), 4 if tiny else 16
    exact, texts = copy.deepcopy(half).float(), windows(tokenizer, 3, sizes(tiny)[0])
    reference = Reference(exact, tokenizer, **lengths(new_tokens))
    expected = [reference.summarize(text, "attribution-cd") for text in texts]
    tokens, ours = _generated(half, reference.encode(reference.base(texts[0])), new_tokens)
    true, theirs = (_logits(model, tokens, new_tokens) for model in (exact, half))
    del half
    loaded = LoadedModel.consuming(exact, tokenizer)
    for name, summarizer, speculate in (
        ("replayed", owning(loaded), False),
        ("guessing", owning(loaded), True),
        ("eager", without_replay(loaded), False),
    ):
        require_agreement(name, summarize(summarizer, texts, new_tokens, speculate=speculate), expected)
    require_error("bf16 logits' error over transformers'", _distance(ours, true) / _distance(theirs, true), 2)


def check_choosing(device: torch.device, tiny: bool) -> None:
    """On a few layers in fp32: stopping and sampling in a mixed batch, and log-probabilities against transformers'."""
    half, tokenizer = llama(device, tiny, **FEW_LAYERS)
    exact, new_tokens, drawn = half.float(), 4 if tiny else 16, Rule(temperature=0.8, top_p=0.9, alternatives=3)
    engine = Engine(LoadedModel.consuming(copy.deepcopy(exact), tokenizer).model)
    best = Generate(tokenizer(windows(tokenizer, 1, 40)[0]).input_ids, new_tokens, logprobs=True)
    requests = [best, replace(best, rule=drawn, seed=1), replace(best, rule=drawn, seed=2)]

    def run(*some: Generate, speculate: bool = False) -> list[Generation]:
        return engine.run(single(Fork(list(map(single, some)))), engine.quota(speculate=speculate))

    alone, errors = [run(request)[0] for request in requests], []
    for request, found in zip(requests, alone, strict=True):
        logits = _logits(exact, torch.tensor([[*best.prompt, *found.tokens]], device=device), new_tokens).cpu()
        chosen = torch.arange(new_tokens), torch.tensor(found.tokens)
        errors.append(float((logits.log_softmax(1)[chosen] - torch.tensor(found.logprobs)).abs().max()))
        if found.alternatives is not None:
            likeliest = logits.log_softmax(1).topk(drawn.alternatives).values.numpy()
            errors.append(float(abs(likeliest - found.alternatives[..., 1]).max()))
        allowed = TopPLogitsWarper(drawn.top_p + 1e-3)(None, logits / drawn.temperature)
        if request.rule.temperature and not allowed[chosen].isfinite().all():
            raise SystemExit("a sampled token lies outside top-p")
    require_error("the log-probabilities' error", max(errors), 1e-3)
    if alone[1].tokens == alone[2].tokens:
        raise SystemExit("two seeds gave the same tokens")
    hinted = [replace(request, draft_hint=found.tokens) for request, found in zip(requests, alone, strict=True)]
    stopping = [replace(request, stop=lambda tokens: len(tokens) == new_tokens - 1) for request in hinted]
    expected = [found.tokens for found in alone] + [found.tokens[:-1] for found in alone]
    for speculate in (False, True):
        if [found.tokens for found in run(*hinted, *stopping, speculate=speculate)] != expected:
            raise SystemExit(f"stopped or sampled tokens differ in a batch, with speculate={speculate}")
    print("stopped and sampled tokens in a batch, with and without guesses: as alone")


def check_quantised(device: torch.device, tiny: bool, quantize: str) -> None:
    """On a few layers, replayed steps must stray from fp32 about as far as the twin's do."""
    (half, tokenizer), (length, _), new_tokens = llama(device, tiny, **FEW_LAYERS), sizes(tiny), 16
    exact, ids = copy.deepcopy(half).float(), tokenizer(windows(tokenizer, 1, length), return_tensors="pt").input_ids

    def error() -> float:
        tokens, logits = _generated(half, ids.to(device), new_tokens, quantize=quantize)
        return _distance(logits, _logits(exact, tokens, new_tokens))

    ours = error()
    with use_backend(TWIN):
        require_error(f"{quantize} logits' error over the twin's", ours / error(), 1.5)


def _generated(model: Any, ids: torch.Tensor, new_tokens: int, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """All tokens [1, length], and the logits [new_tokens, vocabulary] that the new ones came from."""
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    out = generate(model, ids, **lengths(new_tokens), do_sample=False, **outputs, **options)
    return out.sequences, torch.cat(out.logits)


def _logits(model: Any, tokens: torch.Tensor, new_tokens: int) -> torch.Tensor:
    return model(tokens[:, :-1], logits_to_keep=new_tokens).logits[0].float()


def _distance(logits: torch.Tensor, true: torch.Tensor) -> float:
    return float((logits - true).abs().mean())
