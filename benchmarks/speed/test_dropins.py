"""Times the drop-ins against what they replace. A `tuned` side runs in --tuned-dtype."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from benchmarks.speed.conftest import Timer
from faithsum_fast import ContextCiter, Summarizer, generate
from faithsum_fast.reference.library_citer import library_citer
from faithsum_fast.reference.methods import Reference

CITED_TOKENS = 1000


@pytest.mark.sides(
    *(f"{who}, batch {n}" for n in (1, 8) for who in ("generate", "model.generate", "model.generate tuned"))
)
def test_generate(
    timed: Timer,
    turn: int,
    side: str,
    articles: list[str],
    lengths: dict[str, Any],
    loaded: tuple[Any, Any],
    tuned: tuple[Any, Any],
) -> None:
    if "tuned" in side and tuned is loaded:
        pytest.skip("no --tuned-dtype")
    (model, tokenizer), size = tuned if "tuned" in side else loaded, int(side.split()[-1])
    # Neighbours in length from the middle of the set: the least padding that the peer could have.
    by_length, prompts = sorted(articles, key=len), Reference(model, tokenizer)
    first = max(0, (len(articles) - size) // 2) + turn
    texts = [prompts.render(prompts.base(by_length[(first + i) % len(articles)])) for i in range(size)]
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False)
    inputs = inputs.to(model.device)
    run = model.generate if side.startswith("model.") else lambda **arguments: generate(model, **arguments)
    run(input_ids=inputs.input_ids[:1, -8:], max_new_tokens=2)
    out = timed(lambda: run(**inputs, **lengths, do_sample=False), size, tokens=lengths["max_new_tokens"])
    assert out.shape == (size, inputs.input_ids.shape[1] + lengths["max_new_tokens"])


@pytest.fixture(scope="session")
def cited(articles: list[str], loaded: tuple[Any, Any]) -> list[str]:
    """The articles nearest to CITED_TOKENS in length come first."""
    return sorted(articles, key=lambda text: abs(len(loaded[1](text).input_ids) - CITED_TOKENS))


@pytest.fixture(scope="session")
def exact_scores() -> dict[int, np.ndarray]:
    return {}


@pytest.mark.sides("contextcite", "contextcite-cached", "context-cite", "context-cite tuned")
def test_contextcite(
    timed: Timer,
    turn: int,
    side: str,
    pytestconfig: pytest.Config,
    cited: list[str],
    lengths: dict[str, Any],
    summarizer: Summarizer,
    loaded: tuple[Any, Any],
    tuned: tuple[Any, Any],
    exact_scores: dict[int, np.ndarray],
    notes: list[str],
    need: Callable[[str], None],
) -> None:
    """Each round attributes one article's summary. Writing the summary is not timed on either side."""
    if "tuned" in side and tuned is loaded:
        pytest.skip("no --tuned-dtype")
    need(side.removesuffix(" tuned"))
    document, template = cited[turn % len(cited)], Reference(*loaded).instruction + "\n{context}"
    options: dict[str, Any] = {"prompt_template": template, "generate_kwargs": lengths | {"do_sample": False}}
    if side.startswith("context-cite"):
        batch_size = pytestconfig.getoption("library_batch_size")
        citer = library_citer(*(tuned if "tuned" in side else loaded), document, "", batch_size=batch_size, **options)
    else:
        citer = ContextCiter(*loaded, document, "", **options)
    summary = citer.response
    if side == "contextcite-cached":
        scores = timed(lambda: summarizer.cite(document, summary, attribution=side).scores, 1)
        if turn in exact_scores:
            correlation = statistics.correlation(scores, exact_scores[turn].tolist())
            notes.append(f"round {turn}: cached and exact ContextCite correlate at {correlation:.3f}")
    else:
        scores = timed(lambda: citer.get_attributions(verbose=False), 1)
        if side == "contextcite":
            exact_scores[turn] = scores
    assert len(scores) == citer.num_sources
