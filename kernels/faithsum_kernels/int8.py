"""The int8 product of faithsum_fast/ops/int8.py: one kernel turns and rounds the rows, and one multiplies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from faithsum_kernels import launch

TURN = tl.constexpr(64)


@triton.jit
def _turned(x, first, inputs, TURNS: tl.constexpr):
    """[TURNS, 64] values from `first` on, times the Hadamard matrix: six rounds of sums and differences."""
    columns = first + tl.arange(0, TURNS * TURN)
    values = tl.load(x + columns, columns < inputs, 0.0).to(tl.float32)
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (TURNS, TURN // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (TURNS * TURN,))
    return values


@triton.jit
def _round_rows(x, rounded, row_scales, inputs, padded, TURNS: tl.constexpr):
    # A row's scale needs all of it, and turning twice is cheaper than storing the turned row.
    row = tl.program_id(0).to(tl.int64)
    largest, poison = tl.full((TURNS * TURN,), 1e-30, tl.float32), tl.zeros((TURNS * TURN,), tl.float32)
    for first in range(0, padded, TURNS * TURN):
        values = _turned(x + row * inputs, first, inputs, TURNS)
        largest = tl.maximum(largest, tl.abs(values))
        poison += values * 0.0  # a maximum can lose a NaN
    most = tl.max(largest) + tl.sum(poison)
    tl.store(row_scales + row, most / 127)
    for first in range(0, padded, TURNS * TURN):
        scaled = _turned(x + row * inputs, first, inputs, TURNS) * (127 / most)
        # Adding 1.5·2²³ leaves the nearest integer in the low bits.
        nearest = (scaled + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        columns = first + tl.arange(0, TURNS * TURN)
        tl.store(rounded + row * padded + columns, nearest.to(tl.int8), columns < padded)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    rounded, weight, row_scales, scales, bias, out, rows, outputs, padded, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, TURN)
    left, right = rounded + row[:, None] * padded + depth, weight + column * padded + depth[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, padded, TURN):
        a, b = tl.load(left + first, row[:, None] < rows, 0), tl.load(right + first, column[None] < outputs, 0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    factors = tl.load(scales + column, column < outputs, 0.0) * tl.load(row_scales + row, row < rows, 0.0)[:, None]
    y = sums.to(tl.float32) * factors
    if bias is not None:
        y += tl.load(bias + column, column < outputs, 0.0)
    tl.store(out + row[:, None] * outputs + column, y, (row[:, None] < rows) & (column < outputs))


def linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (rows, inputs), (outputs, padded) = x.shape, weight.shape
    rounded, row_scales = weight.new_empty(rows, padded), x.new_empty(rows, dtype=torch.float32)
    launch.run(_round_rows, (rows,), x, rounded, row_scales, inputs, padded, TURNS=16, num_warps=4)
    # Few rows are bound by reading the weights, which narrow tiles spread over more processors.
    tile_rows, columns, warps = (16, 32, 2) if rows <= 16 else (64, 64, 4) if rows <= 256 else (128, 128, 8)
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns)
    sizes = {"ROWS": tile_rows, "COLUMNS": columns, "num_warps": warps, "num_stages": 4}
    launch.run(_multiply, grid, rounded, weight, row_scales, scales, bias, out, rows, outputs, padded, **sizes)
