"""Weights of four bits, for the product of int8.py.

    turned weight ≈ (level − 8) · m · t

A level is 0 to 15, m is a whole number from −15 to 16 that 32 neighbours share, and t is the output row's scale.
So (level − 8) · m is an int8 weight, and the sums are as exact as those of int8. It takes 4.25 bits a weight.
"""

import torch
from torch import Tensor

from faithsum_fast.ops.backend import INT8_KERNELS, run_native
from faithsum_fast.ops.int8 import LEAST_MAGNITUDE

GROUP = 32  # inputs
MULTIPLIERS = [m for m in range(-15, 17) if m]
# A row is scaled until its largest weight is this. Clipping that one to 128 buys finer steps for all the others.
LARGEST = 133


def _steps(groups: Tensor, multipliers: Tensor | int) -> Tensor:
    return (groups / multipliers).clamp_(-8, 7).round_()


def choose_multipliers_twin(groups: Tensor) -> Tensor:
    """For each of groups [count, 32], the multiplier of the least squared error, in int8."""
    errors = torch.stack([(_steps(groups, m) * m - groups).square_().sum(1) for m in MULTIPLIERS])
    best = errors.argmin(0) - 15
    return (best + (best >= 0)).to(torch.int8)


def choose_multipliers(groups: Tensor, route: str) -> Tensor:
    if route not in INT8_KERNELS:
        return choose_multipliers_twin(groups)
    groups, found = groups.float().contiguous().view(-1, GROUP), groups.new_empty(len(groups), dtype=torch.int8)
    run_native(route, "choose_multipliers", torch.float32, weights=groups, multipliers=found, groups=len(groups))
    return found


def round_groups(turned: Tensor, route: str) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, inputs] in fp32 to levels [rows, inputs / 2], multipliers [rows, inputs / 32] and scales [rows].

    Byte j of a group holds its level j in the low half and its level 16 + j in the high half.
    """
    first_scales = turned.abs().amax(1).clamp(min=LEAST_MAGNITUDE) / LARGEST
    groups = (turned / first_scales[:, None]).view(-1, GROUP)
    multipliers = choose_multipliers(groups, route)[:, None]
    steps = _steps(groups, multipliers)
    # Least squares would shrink every row a little, and the shrinking adds up over the layers. This scale does not.
    exact, rounded = groups.view_as(turned), (steps * multipliers).view_as(turned)
    correction = torch.linalg.vecdot(exact, exact) / torch.linalg.vecdot(exact, rounded).clamp(min=LEAST_MAGNITUDE)
    low, high = steps.add_(8).to(torch.uint8).chunk(2, 1)
    levels = (low | high << 4).view(torch.int8)
    return levels.view(len(turned), -1), multipliers.view(len(turned), -1), first_scales * correction


def unpacked(levels: Tensor, multipliers: Tensor) -> Tensor:
    """The int8 weights [rows, inputs] that `round_groups` stands for."""
    pairs = levels.unflatten(1, (-1, GROUP // 2))
    return ((torch.cat([pairs & 15, pairs >> 4 & 15], 2) - 8) * multipliers[..., None]).flatten(1)
