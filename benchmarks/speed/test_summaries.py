"""Times whole batches of summaries against transformers, the fastest peers, vLLM and the machine's floor."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from benchmarks.harness.articles import share_of
from benchmarks.harness.floor import Pass, Sizes, common_length, least_work
from benchmarks.peers.base import BATCH, Peer
from benchmarks.peers.catalogue import PEER_SIDES
from benchmarks.speed.conftest import Figures, Timer, in_every_mode
from faithsum_fast import Summary
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.reference.methods import SAME_PROMPTS, Reference, focus
from faithsum_fast.reference.tuned import TunedReference
from faithsum_fast.summarizer import owning

Tokens = Sequence[int]
OURS = ("attribution-cd", "default", "default, int8", *in_every_mode("plain"))


@pytest.fixture(scope="module")
def our_tokens() -> dict[tuple[str, str], Tokens]:
    """By method and article, for the peers to be compared with."""
    return {}


@pytest.fixture(scope="module")
def vllm(pytestconfig: pytest.Config) -> Any:
    from vllm import LLM

    # Its prefix cache would carry whole prompts from one round to the next. The rest of the GPU is for our side.
    settings = {"enable_prefix_caching": False, "gpu_memory_utilization": 0.4}
    return LLM(model=pytestconfig.getoption("model"), dtype=pytestconfig.getoption("dtype"), **settings)


@pytest.mark.sides(*OURS, *PEER_SIDES.values(), "vLLM", "reference", "tuned reference", alternate=True)
def test_summaries(
    timed: Timer,
    turn: int,
    side: str,
    request: pytest.FixtureRequest,
    figures: Figures,
    need: Callable[[str], None],
    articles: list[str],
    lengths: dict[str, Any],
    fastest_peer: Callable[[str], Peer],
    our_tokens: dict[tuple[str, str], Tokens],
) -> None:
    """Each side runs once a round and serves all its ratios. The references run `attribution-cd`, the others plain.

    `default` sets no option but the length, whereas `attribution-cd` and `plain` do just what their peers do.
    """
    need(side)
    new_tokens = figures["tokens"] = lengths["max_new_tokens"]
    if side in PEER_SIDES.values():
        peer, prompts = fastest_peer(BATCH), list(map(request.getfixturevalue("prompt_of"), articles))
        return timed(lambda: peer.many(prompts, new_tokens), len(articles)).book(figures)
    if side in OURS:
        written = _ours(request, timed, side, articles, lengths)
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
    request: pytest.FixtureRequest, timed: Timer, side: str, articles: list[str], lengths: dict[str, Any]
) -> dict[str, Tokens]:
    fixture, method = request.getfixturevalue, side.partition(",")[0]
    summarizer = owning(ours := fixture("ours")(side))
    options = {"style": "brief"} if method == "default" else {"method": method, **SAME_PROMPTS}
    summarizer.summarize("A first call. It warms the kernels.", max_new_tokens=2, **options)
    results = timed(
        lambda: list(summarizer.summarize(articles, **options, **lengths)),
        len(articles),
        weight_bytes=ours.model.weight_bytes,
    )
    summarizer.close()
    assert not [result.error for result in results if result.error]
    if side in ("attribution-cd", "plain"):  # the floor knows their prompts and their arithmetic
        prompts, prompt_of = Reference(*fixture("loaded")), fixture("prompt_of")

        def passes(text: str, result: Summary) -> list[Pass]:
            base = prompt_of(text).tokens
            if method == "plain":
                return [[base]]
            points = [result.sentence(index) for index in result.key_sentences or ()]
            return [[base], [prompts.encode(prompts.base(text) + "\n" + focus(points))[0].tolist(), base]]

        documents, batch_size = list(map(passes, articles, results)), EngineConfig.of(ours.model).batch_size
        work = least_work(Sizes.of(prompts.model), documents, lengths["max_new_tokens"], batch_size)
        fixture("book_floor")(work.per(len(articles)))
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


def _vllm(
    request: pytest.FixtureRequest, timed: Timer, figures: Figures, articles: list[str], new_tokens: int
) -> dict[str, Tokens]:
    from vllm import SamplingParams

    engine, prompt_of = request.getfixturevalue("vllm"), request.getfixturevalue("prompt_of")
    prompts = [{"prompt_token_ids": prompt_of(text).tokens} for text in articles]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, min_tokens=new_tokens)
    engine.generate(prompts[:1], greedy, use_tqdm=False)
    results = timed(lambda: engine.generate(prompts, greedy, use_tqdm=False), len(articles))
    for name in ("peak_bytes", "added_bytes"):  # it works in a process of its own, on memory reserved beforehand
        figures.pop(name, None)
    return {text: result.outputs[0].token_ids for text, result in zip(articles, results, strict=True)}
