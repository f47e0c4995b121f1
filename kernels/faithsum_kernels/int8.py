"""The products of faithsum_fast/ops/int8.py and int4.py: one kernel turns and rounds the rows, and one multiplies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from faithsum_kernels import launch

TURN = tl.constexpr(64)


@triton.jit
def _turn(values, TURNS: tl.constexpr):
    """TURNS·64 values times the Hadamard matrix: six rounds of sums and differences."""
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (TURNS, TURN // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (TURNS * TURN,))
    return values


@triton.jit
def _input(x, gate, residual, row, columns, inputs, stride):
    """x, or silu(gate)·x, or residual + x."""
    inside, values = columns < inputs, tl.zeros(columns.shape, tl.float32)
    if x is not None:
        values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + row * stride + columns, inside, 0.0).to(tl.float32)
        values *= gates * tl.sigmoid(gates)
    if residual is not None:
        values += tl.load(residual + row * inputs + columns, inside, 0.0)
    return values


@triton.jit
def _round_rows(rounded, row_scales, x, gate, residual, norm, eps, inputs, stride, padded, TURNS: tl.constexpr):
    # A row's scale needs all of it, and turning twice is cheaper than storing the turned row.
    row = tl.program_id(0).to(tl.int64)
    largest, poison = tl.full((TURNS * TURN,), 1e-30, tl.float32), tl.zeros((TURNS * TURN,), tl.float32)
    squares = tl.zeros((TURNS * TURN,), tl.float32)
    for first in range(0, padded, TURNS * TURN):
        columns = first + tl.arange(0, TURNS * TURN)
        values = _input(x, gate, residual, row, columns, inputs, stride)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + columns, columns < inputs, 0.0).to(tl.float32)
        values = _turn(values, TURNS)
        largest = tl.maximum(largest, tl.abs(values))
        poison += values * 0.0  # a maximum can lose a NaN
    most = tl.max(largest) + tl.sum(poison)
    scale = most / 127
    if norm is not None:  # the norm's own factor changes the scale, and not the integers
        scale *= tl.rsqrt(tl.sum(squares) / inputs + eps)
    tl.store(row_scales + row, scale)
    for first in range(0, padded, TURNS * TURN):
        columns = first + tl.arange(0, TURNS * TURN)
        values = _input(x, gate, residual, row, columns, inputs, stride)
        if norm is not None:
            tl.debug_barrier()  # every thread has read the old residual
            tl.store(residual + row * inputs + columns, values, columns < inputs)
            values *= tl.load(norm + columns, columns < inputs, 0.0).to(tl.float32)
        # Adding 1.5·2²³ leaves the nearest integer in the low bits.
        nearest = (_turn(values, TURNS) * (127 / most) + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        tl.store(rounded + row * padded + columns, nearest.to(tl.int8), columns < padded)


@triton.jit
def _unpacked(levels, multipliers, column, first, outputs, padded, COLUMNS: tl.constexpr):
    """The int8 weights [COLUMNS, 64] of two groups of int4. Each byte holds levels j and 16 + j of its group."""
    inside = (column < outputs)[:, None]
    pairs = tl.load(levels + column[:, None] * (padded // 2) + first // 2 + tl.arange(0, 32), inside, 0)
    factors = tl.load(multipliers + column[:, None] * (padded // 32) + first // 32 + tl.arange(0, 2), inside, 0)
    pairs, factors = tl.reshape(pairs, (COLUMNS, 2, 16)), factors[:, :, None]
    low, high = ((pairs & 15) - 8) * factors, (((pairs >> 4) & 15) - 8) * factors
    return tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (COLUMNS, TURN))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    rounded, row_scales, weight, multipliers, scales, bias, out, rows, outputs, padded,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, TURN)
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, padded, TURN):
        a = tl.load(rounded + row[:, None] * padded + first + depth, row[:, None] < rows, 0)
        if multipliers is None:
            b = tl.load(weight + column * padded + first + depth[:, None], column[None] < outputs, 0)
        else:
            b = tl.trans(_unpacked(weight, multipliers, column, first, outputs, padded, COLUMNS))
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    factors = tl.load(scales + column, column < outputs, 0.0) * tl.load(row_scales + row, row < rows, 0.0)[:, None]
    y = sums.to(tl.float32) * factors
    if bias is not None:
        y += tl.load(bias + column, column < outputs, 0.0)
    tl.store(out + row[:, None] * outputs + column, y, (row[:, None] < rows) & (column < outputs))


def round_rows(
    x: Tensor | None, gate: Tensor | None, residual: Tensor | None, norm: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The product's input, turned: [rows, padded inputs] in int8, and each row's scale."""
    given = residual if x is None else x
    assert given is not None
    rows, inputs = given.shape
    padded = inputs + -inputs % TURN.value
    rounded, scales = given.new_empty(rows, padded, dtype=torch.int8), given.new_empty(rows, dtype=torch.float32)
    sizes = inputs, given.stride(0), padded
    launch.run(_round_rows, (rows,), rounded, scales, x, gate, residual, norm, eps, *sizes, TURNS=16, num_warps=4)
    return rounded, scales


def multiply(
    rounded: Tensor,
    row_scales: Tensor,
    weight: Tensor,
    multipliers: Tensor | None,
    scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    (rows, padded), outputs = rounded.shape, len(weight)
    # Few rows are bound by reading the weights, which narrow tiles spread over more processors.
    tile_rows, columns, warps = (16, 32, 2) if rows <= 16 else (64, 64, 4) if rows <= 256 else (128, 128, 8)
    grid = triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns)
    sizes = {"ROWS": tile_rows, "COLUMNS": columns, "num_warps": warps, "num_stages": 4}
    tensors = rounded, row_scales, weight, multipliers, scales, bias, out
    launch.run(_multiply, grid, *tensors, rows, outputs, padded, **sizes)
