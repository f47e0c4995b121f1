"""The reference's arithmetic, written as the methods define it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Lasso
from torch import Tensor


def contrast_logits(outputs: Sequence[Any], alpha: float) -> Tensor:
    z = [out.logits[0, -1].float() for out in outputs]
    return z[0] if len(z) == 1 else (1 + alpha) * z[0] - alpha * z[1]


def kl(p: Tensor, q: Tensor) -> float:
    return float((torch.xlogy(p, p) - torch.xlogy(p, q)).sum())


def adacad(outputs: Sequence[Any], floor: float) -> Tensor:
    p, q = (out.logits[0, -1].double().softmax(-1) for out in outputs)
    m = (p + q) / 2
    return contrast_logits(outputs, max(floor, (kl(p, m) + kl(q, m)) / 2))


def dola(model: Any, out: Any, layers: str | Sequence[int]) -> Tensor:
    blocks = model.config.num_hidden_layers
    first = 0 if not model.config.tie_word_embeddings else 2 if blocks > 2 else blocks - 1
    if layers == "low":
        layers = range(first, blocks // 2 if blocks <= 40 else 20, 2) or [first]
    elif layers == "high":
        layers = range(blocks // 2 if blocks <= 40 else blocks - 20, blocks, 2)
    head, log_p = model.get_output_embeddings(), out.logits[0, -1].double().log_softmax(-1)
    early = [head(out.hidden_states[int(j)][0, -1]).double().log_softmax(-1) for j in layers if int(j) < blocks]

    def distance(log_q: Tensor) -> float:
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return float((log_m.exp() * (2 * log_m - log_p - log_q)).sum())

    return (log_p - max(early, key=distance)).masked_fill(log_p < log_p.max() + math.log(0.1), -math.inf).float()


def lasso_scores(masks: np.ndarray, log_odds: Tensor) -> list[float]:
    """masks is [ablations, sentences] and log_odds [ablations, tokens]."""
    log_probability = torch.nn.functional.logsigmoid(log_odds.double()).sum(1).numpy()
    target, tokens = log_probability - np.log(-np.expm1(log_probability)), log_odds.shape[1]
    deviation = np.where(masks.std(0) == 0, 1, masks.std(0))
    weights = Lasso(alpha=0.01).fit((masks - masks.mean(0)) / deviation, target / tokens).coef_
    return (tokens * weights / deviation).tolist()
