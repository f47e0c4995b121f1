"""ContextCite: drop sources at random, score the response each time, and fit a sparse linear model."""

from collections.abc import Callable, Sequence

import numpy as np

from faithsum_fast.engine.requests import Recipe, Score
from faithsum_fast.text.sentences import Range

ABLATIONS = 64
KEEP_PROBABILITY = 0.5
LASSO_ALPHA = 0.01


def ablation_masks(sources: int, count: int = ABLATIONS, keep_probability: float = KEEP_PROBABILITY) -> np.ndarray:
    """[count, sources], True where a source is kept. Each mask has its own seed, as in the context-cite library."""
    uniforms = [np.random.RandomState(seed).random_sample(sources) for seed in range(count)]
    return np.array(uniforms).reshape(count, sources) >= 1 - keep_probability


def exact_log_odds(prompts: Sequence[Sequence[int]], scoring: Callable[[Sequence[int]], Score]) -> Recipe[np.ndarray]:
    """[prompts, response tokens]: the response's log-odds after each ablated prompt. `scoring` makes the request."""
    # In sorted order, a prompt's longest common prefix is with the one before, which is still cached.
    distinct = sorted(set(map(tuple, prompts)))
    results = yield [scoring(prompt) for prompt in distinct]
    by_prompt = dict(zip(distinct, results, strict=True))
    return np.stack([by_prompt[tuple(prompt)].numpy() for prompt in prompts])


def cached_log_odds(
    prompt: Sequence[int], sentences: Sequence[Range], masks: np.ndarray, response: Sequence[int]
) -> Recipe[np.ndarray]:
    """[masks, response tokens] from one prefill: the tokens after the document cannot see the dropped sentences.

    The kept sentences' keys were computed with the dropped ones in view, so the result differs from the exact one.
    """
    distinct, index = np.unique(masks, axis=0, return_inverse=True)
    # As in an exact ablation, dropping a sentence also drops the separator before it.
    starts = [sentences[0][0], *(end for _, end in sentences[:-1])]
    extents = [(start, end) for start, (_, end) in zip(starts, sentences, strict=True)]
    hidden = [[extent for extent, kept in zip(extents, mask, strict=True) if not kept] for mask in distinct]
    results = yield [
        Score(prompt, response, masked_ranges=each, masked_from=sentences[-1][1], pin_prompt=True) for each in hidden
    ]
    return np.stack([result.numpy() for result in results])[index.ravel()]


def span_log_odds(log_odds: np.ndarray) -> np.ndarray:
    """[ablations, tokens] to [ablations]: the log-odds of all those tokens together."""
    log_probability = -np.logaddexp(0, -log_odds.astype(np.float64)).sum(1)
    return log_probability - np.log(-np.expm1(log_probability))


def fit(masks: np.ndarray, outputs: np.ndarray, tokens: int, alpha: float = LASSO_ALPHA) -> tuple[np.ndarray, float]:
    """A Lasso on standardised masks and per-token outputs. Returns weights [sources] and bias in the outputs' units."""
    from sklearn.linear_model import Lasso  # takes a second to import, and only ContextCite needs it
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    lasso = Lasso(alpha=alpha).fit(scaler.fit_transform(masks.astype(np.float64)), outputs / tokens)
    weights = lasso.coef_ / scaler.scale_
    return tokens * weights, tokens * float(lasso.intercept_ - weights @ scaler.mean_)


def sentence_scores(masks: np.ndarray, log_odds: np.ndarray, tokens: Range) -> list[float]:
    span = log_odds[:, tokens[0] : tokens[1]]
    return fit(masks, span_log_odds(span), span.shape[1])[0].tolist()
