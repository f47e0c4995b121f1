"""Times whole batches of summaries against transformers, llama.cpp, vLLM and the machine's floor."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from benchmarks.harness.articles import share_of
from benchmarks.harness.floor import Pass, Sizes, common_length, least_work
from benchmarks.harness.results import Results
from benchmarks.peers.llama_cpp import LlamaCpp, Timing
from benchmarks.speed.conftest import Figures, Timer
from faithsum_fast import Summary
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.reference.methods import SAME_WORK, Reference, focus
from faithsum_fast.reference.tuned import TunedReference

Tokens = Sequence[int]


@pytest.fixture(scope="module")
def our_tokens() -> dict[tuple[str, str], Tokens]:
    """By method and article, for the peers to be compared with."""
    return {}


@pytest.fixture(scope="module")
def llama_cpp_best(
    pytestconfig: pytest.Config,
    results: Results,
    llama_cpp: LlamaCpp,
    articles: list[str],
    prompt_of: Callable[[str], list[int]],
) -> tuple[int, Timing]:
    """The articles' mean prompt length, and the settings that a short probe finds fastest for it."""
    tokens = round(statistics.mean(len(prompt_of(text)) for text in articles))
    sizes = sorted({min(size, len(articles)) for size in pytestconfig.getoption("llama_batch_sizes")})
    probe = llama_cpp.probe(tokens, sizes)
    results.llama_cpp_probe = [timing._asdict() for timing in probe]
    return tokens, min(probe, key=lambda timing: timing.seconds(pytestconfig.getoption("new_tokens")))


@pytest.fixture(scope="module")
def vllm(pytestconfig: pytest.Config) -> Any:
    from vllm import LLM

    # Its prefix cache would carry whole prompts from one round to the next. The rest of the GPU is for our side.
    settings = {"enable_prefix_caching": False, "gpu_memory_utilization": 0.4}
    return LLM(model=pytestconfig.getoption("model"), dtype=pytestconfig.getoption("dtype"), **settings)


@pytest.mark.sides("attribution-cd", "llama.cpp", "plain", "vLLM", "reference", "tuned reference")
def test_summaries(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    figures: Figures,
    need: Callable[[str], None],
    articles: list[str],
    lengths: dict[str, Any],
    loaded: tuple[Any, Any],
    our_tokens: dict[tuple[str, str], Tokens],
) -> None:
    """Each side runs once a round and serves all its ratios. The references run `attribution-cd`, the others plain."""
    need(side)
    new_tokens = figures["tokens"] = lengths["max_new_tokens"]
    if side == "llama.cpp":
        return _llama_cpp(request, timed, figures, new_tokens)
    if side in ("attribution-cd", "plain"):
        written = _ours(request, timed, side, articles, lengths, loaded)
        our_tokens.update({(side, text): tokens for text, tokens in written.items()})
    else:
        if side == "vLLM":
            written = _vllm(request, timed, figures, articles, new_tokens)
        else:
            written = _reference(request, timed, turn, side, articles, lengths)
        method = "plain" if side == "vLLM" else "attribution-cd"
        if pairs := [(our_tokens[method, text], ids) for text, ids in written.items() if (method, text) in our_tokens]:
            same = [common_length(pair) for pair in pairs]
            figures["equal_summaries"] = same.count(new_tokens), len(same)
            figures["equal_tokens"] = sum(same), len(same) * new_tokens
    assert {len(tokens) for tokens in written.values()} == {new_tokens}


def _ours(
    request: pytest.FixtureRequest,
    timed: Timer,
    method: str,
    articles: list[str],
    lengths: dict[str, Any],
    loaded: tuple[Any, Any],
) -> dict[str, Tokens]:
    summarizer, prompt_of = request.getfixturevalue("summarizer"), request.getfixturevalue("prompt_of")
    results = timed(lambda: list(summarizer.summarize(articles, method, **SAME_WORK, **lengths)), len(articles))
    assert not [result.error for result in results if result.error]
    prompts = Reference(*loaded)

    def passes(text: str, result: Summary) -> list[Pass]:
        if method == "plain":
            return [[prompt_of(text)]]
        points = [result.sentence(index) for index in result.key_sentences or ()]
        guided = prompts.encode(prompts.base(text) + "\n" + focus(points))[0].tolist()
        return [[prompt_of(text)], [guided, prompt_of(text)]]

    documents, batch_size = list(map(passes, articles, results)), engine_for(loaded[0]).config.batch_size
    work = least_work(Sizes.of(loaded[0]), documents, lengths["max_new_tokens"], batch_size)
    request.getfixturevalue("book_floor")(work.per(len(articles)))
    return {text: result.token_ids for text, result in zip(articles, results, strict=True)}


def _reference(
    request: pytest.FixtureRequest, timed: Timer, turn: int, side: str, articles: list[str], lengths: dict[str, Any]
) -> dict[str, Tokens]:
    """The references are slow, so they take a share of the articles with the same spread of lengths."""
    count, dtype = (request.config.getoption(f"{side.split()[0]}_{name}") for name in ("articles", "dtype"))
    if not (share := share_of(articles, count, turn, request.config.getoption("rounds"))):
        pytest.skip("the reference has fewer articles than there are rounds")
    model, tokenizer = request.getfixturevalue("load_in")(dtype)
    settings = str(model.dtype).removeprefix("torch.")
    Reference(model, tokenizer, max_new_tokens=2).summarize("A first call. It warms the kernels.", "plain")
    if side == "reference":
        usual = Reference(model, tokenizer, **lengths)
        results = timed(
            lambda: [usual.summarize(text, "attribution-cd") for text in share], len(share), settings=settings
        )
    else:
        size = min(len(share), 4 if model.device.type == "cpu" else 32)
        batched = TunedReference(model, tokenizer, **lengths, batch_size=size)
        results = timed(lambda: batched.summarize_all(share), len(share), settings=f"{settings}, batch {size}")
    return {text: result.tokens for text, result in zip(share, results, strict=True)}


def _llama_cpp(request: pytest.FixtureRequest, timed: Timer, figures: Figures, new_tokens: int) -> None:
    """One batch at its best settings, with prompts of the articles' mean length."""
    peer, (tokens, best) = request.getfixturevalue("llama_cpp"), request.getfixturevalue("llama_cpp_best")
    timing = timed(lambda: peer.batch(tokens, new_tokens, best.batch_size, best.flash), best.batch_size)
    timing.book(figures, timing.seconds(new_tokens), f"batch {best.batch_size}, prompts of {tokens} tokens")


def _vllm(
    request: pytest.FixtureRequest, timed: Timer, figures: Figures, articles: list[str], new_tokens: int
) -> dict[str, Tokens]:
    from vllm import SamplingParams

    engine, prompt_of = request.getfixturevalue("vllm"), request.getfixturevalue("prompt_of")
    prompts = [{"prompt_token_ids": prompt_of(text)} for text in articles]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, min_tokens=new_tokens)
    engine.generate(prompts[:1], greedy, use_tqdm=False)
    results = timed(lambda: engine.generate(prompts, greedy, use_tqdm=False), len(articles))
    for name in ("peak_bytes", "added_bytes"):  # it works in a process of its own, on memory reserved beforehand
        figures.pop(name, None)
    return {text: result.outputs[0].token_ids for text, result in zip(articles, results, strict=True)}
