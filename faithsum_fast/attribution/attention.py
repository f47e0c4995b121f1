"""The paper's score: attention on a sentence, averaged over layers, heads and its tokens, at its highest step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from faithsum_fast.models.base import ModelConfig
from faithsum_fast.text.sentences import Range


def head_weights(config: ModelConfig, layers: str) -> Tensor:
    """[layers, heads]: equal weights that sum to 1, over `all` layers or the `last`."""
    weights = torch.ones(config.layers, config.heads, dtype=torch.float32)
    if layers == "last":
        weights[:-1] = 0
    return weights / weights.sum()


def sentence_scores(mass: Tensor, sentences: Sequence[Range], tokens: Range) -> list[float]:
    """mass is [steps, sentences], row t from the query that predicted token t. `tokens` are those to explain.

    A token counts where it is the query, which is the next row. The last one generated has no such row, so when
    it is the only one to explain, it is scored at the row that predicted it.
    """
    first = min(tokens[0] + 1, len(mass) - 1)
    rows = mass[first : max(first, tokens[1]) + 1]
    lengths = torch.tensor([max(1, end - start) for start, end in sentences])
    return (rows.amax(0) / lengths).tolist()
