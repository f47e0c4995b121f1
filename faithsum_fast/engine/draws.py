"""Seeded sampling. A token depends only on its scores and its draw's number, so guesses are checked as usual."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.ops.backend import upload

BLOCK = 256  # tokens
# SplitMix64's constants, as signed numbers.
_STEP, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_FLOAT = np.finfo(np.float32)


def first_draw(seed: int) -> int:
    """The number of a seed's first draw; the later ones count on from it. Near seeds lie far apart."""
    return int.from_bytes(hashlib.blake2b(b"%d" % seed, digest_size=8).digest(), "little") >> 2


def sample(scores: Tensor, draws: np.ndarray, temperatures: np.ndarray, top_ps: np.ndarray) -> Tensor:
    """A token for each row of scores [rows, vocabulary], which it overwrites. It never waits for the device.

    The largest of weight / noise wins, which is a fair draw if the noise is exponential. Unlike a running sum, that
    seldom turns on a rounding. A block of tokens is drawn first and then a token in it, so little noise is needed.
    """
    device, (rows, vocabulary) = scores.device, scores.shape
    divisors = upload(temperatures.clip(_FLOAT.tiny, _FLOAT.max).astype(np.float32), device)
    weights = scores.sub_(scores.amax(1, keepdim=True)).div_(divisors[:, None]).softmax(1)
    if len(narrowed := np.flatnonzero(top_ps < 1)):
        index = upload(narrowed, device)
        weights.index_copy_(0, index, nucleus(weights.index_select(0, index), upload(top_ps[narrowed], device)))
    blocks = torch.nn.functional.pad(weights, (0, -vocabulary % BLOCK)).view(rows, -1, BLOCK)
    noise = _exponentials(upload(draws, device), BLOCK + blocks.shape[1])
    block = (blocks.sum(2) / noise[:, BLOCK:]).argmax(1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
    return block * BLOCK + (within / noise[:, :BLOCK]).argmax(1)


def nucleus(weights: Tensor, top_ps: Tensor) -> Tensor:
    """Zeroes all but the fewest probabilities of each row that add up to its top-p. Of equal ones the first stay."""
    # NumPy sorts many times faster than torch does on the CPU.
    ranked = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort(1).values
    dropped = torch.searchsorted(ranked.cumsum(1, dtype=torch.float64), 1 - top_ps[:, None], right=True)
    dropped.clamp_(max=weights.shape[1] - 1)
    least = ranked.gather(1, dropped)
    equal, room = weights == least, torch.searchsorted(ranked, least, right=True) - dropped
    return weights.masked_fill_((weights < least) | (equal & (equal.cumsum(1, dtype=torch.int32) > room)), 0)


def _exponentials(draws: Tensor, count: int) -> Tensor:
    """[draws, count] fp64, positive and finite: a stream of SplitMix64 for each draw, the same on any device."""
    bits = _mixed(_mixed(draws)[:, None] + torch.arange(1, count + 1, device=draws.device) * _STEP)
    return -((_shifted(bits, 12).double() + 0.5) * math.ldexp(1, -52)).log()


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _FIRST
    bits = (bits ^ _shifted(bits, 27)) * _SECOND
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """As if they were unsigned."""
    return (bits >> places) & (2 ** (64 - places) - 1)
