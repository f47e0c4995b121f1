"""Contrast and pick, and the divergence of two distributions: one program a row, in fp32."""

import triton
import triton.language as tl
from torch import Tensor

from faithsum_kernels import launch

# The columns of `rules`, as in PickRule, and the table's width.
POSITIVE_WEIGHT, NEGATIVE_WEIGHT, PENALTY, NORMALISE, LOG_CUTOFF, RULE_WIDTH = map(tl.constexpr, range(6))
NOT_FINITE = tl.constexpr(-1)


@triton.jit
def _normaliser(logits, size, BLOCK: tl.constexpr):
    """Returns (most, log_total), so that log softmax = logit - most - log_total."""
    most = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.where(tokens < size, tl.load(logits + tokens, tokens < size).to(tl.float32), float("-inf"))
        new_most = tl.maximum(most, x)
        total = total * tl.exp(most - new_most) + tl.exp(x - new_most)
        most = new_most
    top = tl.max(most)
    return top, tl.log(tl.sum(total * tl.exp(most - top)))


@triton.jit
def _contrast_and_pick(logits, pairs, rules, marks, picked, scores, size, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    second = tl.load(pairs + 2 * row + 1)
    positive = logits + tl.load(pairs + 2 * row).to(tl.int64) * size
    negative = logits + tl.maximum(second, 0).to(tl.int64) * size
    positive_weight = tl.load(rules + row * RULE_WIDTH + POSITIVE_WEIGHT)
    negative_weight = tl.load(rules + row * RULE_WIDTH + NEGATIVE_WEIGHT)
    penalty = tl.load(rules + row * RULE_WIDTH + PENALTY)
    normalise = tl.load(rules + row * RULE_WIDTH + NORMALISE) != 0
    log_cutoff = tl.load(rules + row * RULE_WIDTH + LOG_CUTOFF)

    # The log-softmax's normaliser costs a pass over the logits. A row that does not need it passes a size of 0.
    negative_size = tl.where(second >= 0, size, 0)
    has_cutoff = log_cutoff > float("-inf")
    most, log_total = _normaliser(positive, tl.where(normalise | has_cutoff, size, 0), BLOCK)
    negative_most, negative_log_total = _normaliser(negative, tl.where(normalise, negative_size, 0), BLOCK)
    cutoff = most + log_cutoff

    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_token = tl.zeros([BLOCK], tl.int32)
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside = tokens < size
        x = tl.load(positive + tokens, inside, 0.0).to(tl.float32)
        y = tl.load(negative + tokens, tokens < negative_size, 0.0).to(tl.float32)
        finite = (x < float("inf")) & (y < float("inf"))
        score = positive_weight * tl.where(normalise, x - most - log_total, x)
        y = tl.where(normalise, y - negative_most - negative_log_total, y)
        score = tl.where(second >= 0, score - negative_weight * y, score)
        if marks is not None:
            mark = tl.load(marks + row * size + tokens, inside, 0)
            score = tl.where((mark & 1) != 0, tl.where(score < 0, score * penalty, score / penalty), score)
            score = tl.where((mark & 2) != 0, float("-inf"), score)
        score = tl.where(inside & (x >= cutoff), score, float("-inf"))
        if scores is not None:
            tl.store(scores + row * size + tokens, score, inside)
        # A lane that meets a NaN or +infinity gets a score and a token that no other can beat.
        best_token = tl.where(finite, tl.where(score > best, tokens, best_token), NOT_FINITE)
        best = tl.where(finite, tl.where(score > best, score, best), float("inf"))
    tl.store(picked + row, tl.min(tl.where(best == tl.max(best), best_token, size)))


def contrast_and_pick(
    logits: Tensor, pairs: Tensor, rules: Tensor, marks: Tensor | None, picked: Tensor, scores: Tensor | None
) -> None:
    size = logits.shape[1]
    launch.run(_contrast_and_pick, (len(pairs),), logits, pairs, rules, marks, picked, scores, size, **_blocks(size))


@triton.jit
def _divergence(logits, pairs, out, size, FROM_MIXTURE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first = logits + tl.load(pairs + 2 * row).to(tl.int64) * size
    second = logits + tl.load(pairs + 2 * row + 1).to(tl.int64) * size
    first_most, first_log_total = _normaliser(first, size, BLOCK)
    second_most, second_log_total = _normaliser(second, size, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside = tokens < size
        log_p = tl.load(first + tokens, inside, 0.0).to(tl.float32) - first_most - first_log_total
        log_q = tl.load(second + tokens, inside, 0.0).to(tl.float32) - second_most - second_log_total
        # Both divergences are symmetric in p and q. With high = max(p, q) and ratio = min(p, q)/high, the mixture is
        # m = high·(1 + ratio)/2, and no exponential can overflow.
        gap = -tl.abs(log_p - log_q)
        ratio = tl.exp(gap)
        log_m_over_high = tl.log(0.5 + 0.5 * ratio)
        if FROM_MIXTURE:
            term = 0.5 * (1 + ratio) * (2 * log_m_over_high - gap)
        else:
            term = ratio * gap - (1 + ratio) * log_m_over_high
        total += tl.where(inside, tl.exp(tl.maximum(log_p, log_q)) * term, 0.0)
    tl.store(out + row, tl.sum(total) / 2)


def divergence(logits: Tensor, pairs: Tensor, out: Tensor, from_mixture: bool) -> None:
    size = logits.shape[1]
    launch.run(_divergence, (len(pairs),), logits, pairs, out, size, FROM_MIXTURE=from_mixture, **_blocks(size))


def _blocks(size: int) -> dict[str, int]:
    block = min(4096, triton.next_power_of_2(size))
    # 16 warps can have 128 registers each. Left alone, ptxas may spill to stay at 64.
    return {"BLOCK": block, "num_warps": max(1, block // 256), "maxnreg": 128}
