"""On the CPU a row's attention has the same bits however it is computed."""

import random
from itertools import pairwise

import pytest
import torch

from faithsum_fast.ops.attention import NO_WINDOW, Softmax, decode_attention
from faithsum_fast.ops.attention_plan import AttentionPlan, Pooling, Reader, Span, clip, slots_of
from faithsum_fast.ops.backend import CPU_KERNELS, use_backend

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_a_row_does_not_depend_on_its_company_its_slots_or_the_cuts(kernels, dtype, seed, monkeypatch, two_threads):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads, kv_heads, dim = [(3, 1, 64), (2, 2, 64), (2, 1, 24), (7, 1, 128), (1, 1, 96), (2, 2, 32)][seed]
    length, last = rng.randint(560, 800), 70
    bias = torch.randn(heads, 41) if seed % 3 == 1 else None
    softmax = Softmax(0.2, rng.choice([NO_WINDOW, NO_WINDOW, 300]), 5.0 * (seed == 5), bias)
    pooling = Pooling(list(pairwise(sorted(rng.sample(range(length), 50)))), torch.rand(1, heads))
    query, (keys, values) = torch.randn(length, heads, dim).to(dtype), torch.randn(2, kv_heads, length, dim).to(dtype)
    hidden = sorted(rng.sample(range(1, length - last), 2)) if seed % 2 else [length, length]

    def scattered():
        """The same keys in other slots, with NaN between them."""
        cuts = sorted({0, length, *rng.sample(range(length), rng.choice([0, 3, 40]))})
        spans, slot = [], 0
        for start, end in rng.sample(list(pairwise(cuts)), len(cuts) - 1):
            spans.append(Span(slot := slot + rng.randint(0, 3), end - start, start))
            slot += end - start
        spans.sort(key=lambda span: span.position)
        caches = torch.full((2, kv_heads, slot, dim), torch.nan, dtype=dtype)
        caches[:, :, slots_of(spans)] = torch.stack([keys, values])
        return clip(spans, 0, hidden[0]) + clip(spans, hidden[1], length), caches

    def attend(runs, shared):
        spans, caches = scattered()
        readers = [Reader(start, count, spans, pooling) for start, count in runs]
        plan = AttentionPlan([readers] if shared else [[reader] for reader in readers], heads, kv_heads, CPU)
        positions = [position for reader in readers for position in reader.positions]
        mass, weights = torch.zeros(plan.rows, plan.mass_width), torch.zeros(plan.rows, length)
        with use_backend(kernels):
            out = decode_attention(query[positions], *caches, plan, softmax, 0, mass, weights)
        return positions, torch.cat([out.flatten(1).float(), mass, weights], 1)

    _, prefilled = attend([(length - last, last)], shared=False)
    for processors in (1, 2, 64, 1, 2, 64):
        monkeypatch.setattr("faithsum_fast.ops.attention_plan._processors", lambda _, count=processors: count)
        counts = rng.choices([1, 1, 1, 2, 5, 17], k=rng.randint(1, 3))
        runs = [(rng.randint(length - last, length - count), count) for count in counts]
        positions, found = attend(runs, shared=rng.random() < 0.5)
        assert torch.equal(found, prefilled[torch.tensor(positions) - (length - last)])
