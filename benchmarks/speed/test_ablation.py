"""What each part of the engine is worth: `attribution-cd` with one part taken away at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import pytest

from benchmarks.harness.articles import spread_of
from benchmarks.speed.conftest import Timer
from faithsum_fast import Summarizer
from faithsum_fast.kvcache.radix import RadixCache
from faithsum_fast.ops.backend import TWIN, use_backend
from faithsum_fast.reference.methods import SAME_PROMPTS


@pytest.fixture(scope="module")
def packed(pytestconfig: pytest.Config) -> Summarizer:
    """It owns its model, so its matrix products keep their packed weights whatever backend is forced later."""
    summarizer = Summarizer.from_pretrained(pytestconfig.getoption("model"), pytestconfig.getoption("dtype"))
    summarizer.summarize("A first call. It warms the kernels.", "attribution-cd", max_new_tokens=2, **SAME_PROMPTS)
    return summarizer


@contextmanager
def no_cache_sharing() -> Iterator[None]:
    lease, reused = RadixCache.lease, []

    def private_lease(cache: RadixCache, shared: Sequence[int], private: int, *rest: Any) -> Any:
        if granted := lease(cache, (), len(shared) + private, *rest):
            reused.append(granted.computed)
        return granted

    with patch.object(RadixCache, "lease", private_lease):
        yield
    assert set(reused) == {0}, "the engine got round the patch"


@pytest.mark.sides("whole", "no batching", "no cache sharing", "no fusion", "no speculation")
def test_ablation(
    timed: Timer,
    turn: int,
    side: str,
    pytestconfig: pytest.Config,
    articles: list[str],
    lengths: dict[str, Any],
    packed: Summarizer,
) -> None:
    texts, new_tokens = spread_of(articles, pytestconfig.getoption("ablation_articles")), lengths["max_new_tokens"]
    options = lengths | {"batch_size": 1 if side == "no batching" else None, "speculate": side != "no speculation"}
    changes: dict[str, AbstractContextManager[None]] = {
        "no cache sharing": no_cache_sharing(),
        "no fusion": use_backend(TWIN),
    }
    with changes.get(side, nullcontext()):
        results = timed(
            lambda: list(packed.summarize(texts, "attribution-cd", **SAME_PROMPTS, **options)),
            len(texts),
            tokens=new_tokens,
        )
    assert {len(result.token_ids or ()) for result in results} == {new_tokens}
