"""Attention over a plan of pieces, with the attention mass on each sentence.

A piece is a few queries against a few spans of keys. `_attend` runs one piece for one key head by an online softmax.
Its rows are (query, head) pairs, so a group's heads, and sequences with a common prefix, share each load of keys. The
mass on each sentence is one more product: of the softmax weights and a 0/1 matrix of which key is in which sentence.
`_merge` then joins each query's pieces by log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from faithsum_kernels import launch

SENTENCES = tl.constexpr(32)  # the most that one piece pools attention on
KEY_RUN = tl.constexpr(128)  # key weights that one program of `_merge` writes
NO_SCORE = tl.constexpr(-1e30)  # a running maximum before any key; finite, so differences stay defined

# The columns of the plan's int32 tables, and last each table's width. They follow the structs in csrc/cpu/kernels.h.
PIECE_FIRST_ENTRY, PIECE_ENTRIES, PIECE_FIRST_SPAN, PIECE_SPANS = map(tl.constexpr, range(4))
PIECE_FIRST_SENTENCE, PIECE_SENTENCES, PIECE_MASS_COLUMN, PIECE_WIDTH = map(tl.constexpr, range(4, 8))
SPAN_SLOT, SPAN_LENGTH, SPAN_POSITION, SPAN_WIDTH = map(tl.constexpr, range(4))
ENTRY_ROW, ENTRY_POSITION, ENTRY_PIECE, ENTRY_PLACE, ENTRY_WIDTH = map(tl.constexpr, range(5))
ROW_FIRST_LINK, ROW_LINKS, ROW_HEAD_SET, ROW_WIDTH = map(tl.constexpr, range(4))
SENTENCE_START, SENTENCE_END, SENTENCE_WIDTH = map(tl.constexpr, range(3))


@triton.jit
def _dot(a, b, total, IN_FP32: tl.constexpr):
    if IN_FP32:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total)


@triton.jit(do_not_specialize=["key_width", "capacity", "window", "bias_reach"])
def _attend(
    query, keys, values, pieces, spans, entries, sentences, partial_out, partial_lse, partial_mass, scores,
    key_width, capacity, window, scale, softcap, position_bias, bias_reach,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAPPED: tl.constexpr, IN_FP32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    piece = pieces + tl.program_id(0) // (HEADS // GROUP) * PIECE_WIDTH
    kv_head = tl.program_id(0) % (HEADS // GROUP)
    if tl.load(piece + PIECE_ENTRIES) == 0:  # padding
        return
    rows = tl.arange(0, BLOCK_ROWS)
    real = rows < tl.load(piece + PIECE_ENTRIES) * GROUP
    entry = tl.load(piece + PIECE_FIRST_ENTRY) + tl.where(real, rows // GROUP, 0)  # padding repeats the first query
    head = kv_head * GROUP + rows % GROUP
    position = tl.load(entries + entry * ENTRY_WIDTH + ENTRY_POSITION)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    query_head = tl.load(entries + entry * ENTRY_WIDTH + ENTRY_ROW).to(tl.int64) * HEADS + head
    q = tl.load(query + query_head[:, None] * DIM + dims, dims < DIM, 0.0)

    most = tl.full([BLOCK_ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    out = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    if partial_mass is not None:
        columns = tl.arange(0, SENTENCES)[None, :]
        sentence = sentences + (tl.load(piece + PIECE_FIRST_SENTENCE) + columns) * SENTENCE_WIDTH
        sentence_start = tl.load(sentence + SENTENCE_START, columns < tl.load(piece + PIECE_SENTENCES), 0)
        sentence_end = tl.load(sentence + SENTENCE_END, columns < tl.load(piece + PIECE_SENTENCES), 0)
        mass = tl.zeros([BLOCK_ROWS, SENTENCES], tl.float32)
    if position_bias is not None:
        place = tl.load(entries + entry * ENTRY_WIDTH + ENTRY_PLACE)
        bias_centre = head * (2 * bias_reach + 1) + bias_reach

    first_visible = tl.min(position) - window + 1
    first_span = tl.load(piece + PIECE_FIRST_SPAN)
    for span in range(first_span, first_span + tl.load(piece + PIECE_SPANS)):
        span_at = (kv_head.to(tl.int64) * capacity + tl.load(spans + span * SPAN_WIDTH + SPAN_SLOT)) * DIM
        length = tl.load(spans + span * SPAN_WIDTH + SPAN_LENGTH)
        span_position = tl.load(spans + span * SPAN_WIDTH + SPAN_POSITION)
        for start in range(tl.maximum(0, first_visible - span_position), length, BLOCK_KEYS):
            index = start + tl.arange(0, BLOCK_KEYS)
            block_at = span_at + tl.cast(start, tl.int64) * DIM
            tile = tl.arange(0, BLOCK_KEYS)[:, None] * DIM + dims
            loaded = (index[:, None] < length) & (dims < DIM)
            k = tl.load(keys + block_at + tile, loaded, 0.0)
            v = tl.load(values + block_at + tile, loaded, 0.0)
            score = _dot(q, tl.trans(k), tl.zeros([BLOCK_ROWS, BLOCK_KEYS], tl.float32), IN_FP32) * scale
            key_position = span_position + index
            if position_bias is not None:
                offset = tl.minimum(tl.maximum(key_position[None, :] - place[:, None], -bias_reach), bias_reach)
                score += tl.load(position_bias + (bias_centre[:, None] + offset))
            if CAPPED:
                score = softcap * (2 * tl.sigmoid(2 * score / softcap) - 1)
            distance = position[:, None] - key_position[None, :]
            score = tl.where((index[None, :] < length) & (distance >= 0) & (distance < window), score, float("-inf"))
            if scores is not None:
                kept = scores + query_head[:, None] * key_width + key_position[None, :]
                tl.store(kept, score, real[:, None] & (index[None, :] < length))

            new_most = tl.maximum(most, tl.max(score, 1))
            fade = tl.exp(most - new_most)
            weight = tl.exp(score - new_most[:, None])
            most = new_most
            total = total * fade + tl.sum(weight, 1)
            out = _dot(weight, v, out * fade[:, None], IN_FP32)
            if partial_mass is not None:
                member = (key_position[:, None] >= sentence_start) & (key_position[:, None] < sentence_end)
                if IN_FP32:
                    mass = _dot(weight, member, mass * fade[:, None], IN_FP32)
                else:
                    mass = _dot(weight, member.to(tl.float32).to(v.dtype), mass * fade[:, None], IN_FP32)

    result = entry.to(tl.int64) * HEADS + head
    divisor = tl.where(total == 0, 1.0, total)  # a window can leave a piece with no key
    tl.store(partial_lse + result, most + tl.log(divisor), real)
    tl.store(partial_out + result[:, None] * DIM + dims, out / divisor[:, None], real[:, None] & (dims < DIM))
    if partial_mass is not None:
        tl.store(partial_mass + result[:, None] * SENTENCES + columns, mass / divisor[:, None], real[:, None])


@triton.jit(do_not_specialize=["mass_width", "key_width"], do_not_specialize_on_alignment=["head_weights"])
def _merge(
    out, mass, key_weights, head_weights, pieces, entries, row_table, links,
    partial_out, partial_lse, partial_mass, scores, mass_width, key_width,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Program (row, 0) writes the row's output, and the next adds to its mass if there is any.

    Any programs after those each add to a run of the row's key weights.
    """
    row = tl.program_id(0).to(tl.int64)
    first_link = tl.load(row_table + row * ROW_WIDTH + ROW_FIRST_LINK)
    end_link = first_link + tl.load(row_table + row * ROW_WIDTH + ROW_LINKS)
    heads = tl.arange(0, BLOCK_HEADS)
    real = heads < HEADS
    most = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    for link in range(first_link, end_link):
        lse = tl.load(partial_lse + tl.load(links + link).to(tl.int64) * HEADS + heads, real, 0.0)
        new_most = tl.maximum(most, lse)
        total = total * tl.exp(most - new_most) + tl.exp(lse - new_most)
        most = new_most

    key_run = tl.program_id(1) - (1 if partial_mass is None else 2)
    if key_run >= 0:
        if scores is not None:
            keys = key_run * KEY_RUN + tl.arange(0, KEY_RUN)
            kept = scores + (row * HEADS + heads[:, None]) * key_width + keys[None, :]
            score = tl.load(kept, real[:, None] & (keys[None, :] < key_width), float("-inf"))
            mean = tl.sum(tl.exp(score - most[:, None]) / total[:, None], 0) / HEADS
            added = key_weights + row * key_width + keys
            tl.store(added, tl.load(added, keys < key_width) + mean, keys < key_width)
    elif tl.program_id(1) == 0:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        inside = real[:, None] & (dims < DIM)
        merged = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
        for link in range(first_link, end_link):
            result = tl.load(links + link).to(tl.int64) * HEADS + heads
            share = tl.exp(tl.load(partial_lse + result, real, 0.0) - most) / total
            merged += share[:, None] * tl.load(partial_out + result[:, None] * DIM + dims, inside, 0.0)
        tl.store(out + (row * HEADS + heads[:, None]) * DIM + dims, merged, inside)
    elif partial_mass is not None:
        head_set = tl.load(row_table + row * ROW_WIDTH + ROW_HEAD_SET)
        weight_at = head_set * HEADS + heads  # negative for a row that pools nothing
        weight = tl.load(head_weights + weight_at, real & (weight_at >= 0), 0.0)
        columns = tl.arange(0, SENTENCES)
        for link in range(first_link, end_link):
            entry = tl.load(links + link).to(tl.int64)
            piece = pieces + tl.load(entries + entry * ENTRY_WIDTH + ENTRY_PIECE) * PIECE_WIDTH
            held = columns < tl.load(piece + PIECE_SENTENCES)
            result = entry * HEADS + heads
            share = weight * tl.exp(tl.load(partial_lse + result, real, NO_SCORE) - most) / total
            own = tl.load(partial_mass + result[:, None] * SENTENCES + columns[None, :], real[:, None], 0.0)
            target = mass + row * mass_width + tl.load(piece + PIECE_MASS_COLUMN) + columns
            tl.store(target, tl.load(target, held) + tl.sum(share[:, None] * own, 0), held)
            tl.debug_barrier()  # a sentence can go on in the next piece, where another thread adds to it


def piece_rows(dtype: torch.dtype, dim: int) -> int:
    """The most rows that a piece should have, so that its tiles stay in registers."""
    return 32 if dtype == torch.float32 or dim > 128 else 64


def attention(
    query: Tensor, keys: Tensor, values: Tensor, out: Tensor,
    pieces: Tensor, spans: Tensor, entries: Tensor, row_table: Tensor, links: Tensor, sentences: Tensor,
    most_entries: int, head_weights: Tensor | None, mass: Tensor | None, key_weights: Tensor | None,
    scale: float, window: int, softcap: float, position_bias: Tensor | None = None,
) -> None:  # fmt: skip
    (rows, heads, dim), (kv_heads, capacity, _) = query.shape, keys.shape
    partial_out = query.new_empty((len(entries), heads, dim), dtype=torch.float32)
    partial_lse = partial_out.new_empty((len(entries), heads))
    partial_mass = None if head_weights is None else partial_out.new_empty((len(entries), heads, SENTENCES.value))
    key_width = 0 if key_weights is None else key_weights.shape[1]
    scores = partial_out.new_full((rows, heads, key_width), float("-inf")) if key_width else None
    partials = partial_out, partial_lse, partial_mass, scores
    group, block_dim, exact = heads // kv_heads, max(16, triton.next_power_of_2(dim)), query.dtype == torch.float32
    block_rows = max(16, triton.next_power_of_2(most_entries * group))
    # The blocks are sized so that no register spills.
    # Without `maxnreg`, ptxas would spill to reach an occupancy of its own choosing.
    crowded = block_rows > 16 and (exact or partial_mass is not None or position_bias is not None)
    block_keys = (32 if exact or dim > 128 else 64) // (2 if crowded else 1)
    launch.run(
        _attend, (len(pieces) * kv_heads,),
        query, keys, values, pieces, spans, entries, sentences, *partials, key_width, capacity, window, scale, softcap,
        position_bias, 0 if position_bias is None else position_bias.shape[1] // 2,
        HEADS=heads, GROUP=group, DIM=dim, CAPPED=softcap != 0, IN_FP32=exact or launch.INTERPRETED,
        BLOCK_ROWS=block_rows, BLOCK_KEYS=block_keys, BLOCK_DIM=block_dim,
        num_warps=8 if exact or crowded else 4, num_stages=2 if exact else 3, maxnreg=255,
    )  # fmt: skip
    mass_width = 0 if mass is None or head_weights is None else mass.shape[1]
    launch.run(
        _merge, (rows, 1 + (partial_mass is not None) + triton.cdiv(key_width, KEY_RUN.value)),
        out, mass, key_weights, head_weights, pieces, entries, row_table, links, *partials, mass_width, key_width,
        HEADS=heads, DIM=dim, BLOCK_HEADS=triton.next_power_of_2(heads), BLOCK_DIM=block_dim, num_warps=4,
    )  # fmt: skip
