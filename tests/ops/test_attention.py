import random
from itertools import pairwise

import pytest
import torch

from faithsum_fast.ops import flash
from faithsum_fast.ops.attention import Softmax, attention_twin, decode_attention, prefill_attention
from faithsum_fast.ops.attention_plan import AttentionPlan, Pooling, Reader, Span, clip, slots_of
from faithsum_fast.ops.backend import TRITON, backend_for
from tests.support import assert_close

CPU = torch.device("cpu")


def caches(plan, dim, dtype):
    """NaN in every slot that no reader may see, as in a store that was never written there."""
    keys, values = torch.full((2, plan.kv_heads, plan.slot_end + 70, dim), torch.nan)
    slots = torch.from_numpy(slots_of([span for r in plan.readers for span in clip(r.spans, 0, r.end)]))
    keys[:, slots], values[:, slots] = torch.randn(2, plan.kv_heads, len(slots), dim)
    query = 2 * torch.randn(plan.rows, plan.heads, dim)
    return [x.to(plan.device, dtype) for x in (query, keys, values)]


def families(heads):
    everywhere, chosen = torch.rand(2, heads), torch.zeros(2, heads)
    chosen[1, heads // 2] = 1
    # More sentences than a piece holds, an empty one, and two that share a token.
    many = Pooling([(3, 9), (8, 20), (20, 20), *((start, start + 3) for start in range(21, 200, 4))], everywhere)
    few = Pooling([(0, 1), (5, 140)], chosen)
    document = [Span(400, 37, 0), Span(3, 170, 37)]
    return [
        [Reader(0, 1, [Span(0, 1, 0)])],
        [Reader(215, 1, [*document, Span(200, 30, 207)], many), Reader(208, 1, [*document, Span(240, 9, 207)])],
        [Reader(150, 3, document, few), Reader(150, 2, document, many)],
        [Reader(160, 23, document, many)],
        [Reader(130, 5, [Span(500, 10, 0), Span(520, 3, 17), Span(530, 90, 60)], few)],  # with hidden positions
    ]


def check(plan, dim, dtype, softmax):
    query, keys, values = caches(plan, dim, dtype)
    mass, expected_mass = torch.ones(2, plan.rows, plan.mass_width, device=plan.device)
    weights, expected_weights = torch.zeros(2, plan.rows, plan.position_end + 3, device=plan.device)
    expected = attention_twin(query, keys, values, plan, softmax, 1, expected_mass, expected_weights)
    assert_close(decode_attention(query, keys, values, plan, softmax, 1, mass, weights), expected, dtype)
    assert_close(weights, expected_weights, dtype if query.is_cuda else torch.float32)
    if plan.mass_width:
        assert_close(mass - 1, expected_mass - 1, dtype if query.is_cuda else torch.float32)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 64), (2, 2, 22), (2, 2, 20), (14, 2, 128)])
def test_output_and_mass_match_the_twin(device, dtype, heads, kv_heads, dim):
    check(AttentionPlan(families(heads), heads, kv_heads, device), dim, dtype, Softmax(dim**-0.5))


@pytest.mark.parametrize(
    "softmax", [Softmax(0.1, window=1), Softmax(0.1, window=77), Softmax(0.3, softcap=2.0), Softmax(3.0)]
)
def test_windows_caps_and_peaked_scores(device, softmax):
    check(AttentionPlan(families(3), 3, 1, device), 64, torch.float32, softmax)
    if backend_for(device) != TRITON:  # on the CPU, bf16 can have a kernel of its own
        check(AttentionPlan(families(3), 3, 1, device), 64, torch.bfloat16, softmax)


def test_long_keys_are_split_and_merged(device, monkeypatch):
    monkeypatch.setattr("faithsum_fast.ops.attention_plan._processors", lambda _: 64)
    pooling = Pooling([(10, 700), (700, 1490)], torch.ones(2, 3))
    plan = AttentionPlan([[Reader(1500, 1, [Span(5, 1600, 0)], pooling)]], 3, 1, device)
    assert len(plan.tables(64).pieces) == 6
    check(plan, 64, torch.float32, Softmax(0.125))


PREFILL = [
    [Reader(0, 131, [Span(9, 200, 0)])],
    [Reader(100, 40, [Span(9, 60, 0), Span(300, 90, 60)])],
    [Reader(7, 1, [Span(400, 8, 0)])],
]


@pytest.mark.parametrize("softmax", [Softmax(0.125), Softmax(0.125, window=50)])
def test_prefill_on_a_cached_prefix(device, dtype, softmax):
    plan = AttentionPlan(PREFILL, 3, 1, device)
    tensors = caches(plan, 64, dtype)
    assert_close(prefill_attention(*tensors, plan, softmax), attention_twin(*tensors, plan, softmax), dtype)


def test_readers_that_see_everything(device, dtype):
    spans = [Span(300, 20, 0), Span(9, 51, 20)]
    plan = AttentionPlan([[Reader.seeing_all(71, spans)], [Reader.seeing_all(4, spans[:1])]], 2, 2, device)
    query, keys, values = caches(plan, 64, dtype)
    slots = torch.from_numpy(slots_of(spans))
    first = (query[:71].transpose(0, 1), keys[:, slots], values[:, slots])
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.float() for x in first)).transpose(0, 1)
    assert_close(prefill_attention(query, keys, values, plan, Softmax(0.125))[:71], expected, dtype)
    check(plan, 64, dtype, Softmax(0.125))


@pytest.mark.parametrize("causal", [True, False])
def test_position_bias(device, dtype, causal):
    """The last 3 queries are checked again on their own, since a decoder's bias must follow its position."""
    spans, bias = [Span(300, 20, 0), Span(9, 51, 20)], 3 * torch.randn(2, 2 * 20 + 1, device=device)
    readers = [Reader(71 - n, n, spans) if causal else Reader.seeing_all(n, spans) for n in (71, 3)]
    plan, softmax = AttentionPlan([[reader] for reader in readers], 2, 2, device), Softmax(0.5, bias=bias)
    query, keys, values = caches(plan, 32, dtype)
    query[71:] = query[68:71]
    offsets = torch.arange(71) - torch.arange(71)[:, None]
    mask = bias.cpu()[:, offsets.clamp(-20, 20) + 20].masked_fill((offsets > 0) & causal, -torch.inf)
    parts = (
        x.float().cpu() for x in (query[:71].transpose(0, 1), keys[:, slots_of(spans)], values[:, slots_of(spans)])
    )
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=0.5).transpose(0, 1)
    for attend in (prefill_attention, attention_twin):
        assert_close(attend(query, keys, values, plan, softmax).cpu(), torch.cat([expected, expected[68:]]), dtype)


def test_a_shared_prefix_is_planned_once(device):
    """The CPU shares whole segments of 256 positions."""
    pair = [Reader(1000, 1, [Span(0, 900, 0), Span(start, 101, 900)]) for start in (1000, 2000)]
    shared = 900 if backend_for(device) == TRITON else 768
    assert AttentionPlan([pair], 4, 2, device).tables(64).spans[:, 1].sum() == shared + 2 * (1001 - shared)


@pytest.mark.parametrize("seed", range(25))
def test_random_plans(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads = rng.randint(1, 3)
    heads, next_slot = kv_heads * rng.randint(1, 5), 0

    def spans(start, end):
        nonlocal next_slot
        cuts = sorted({start, end, *(rng.randint(start, end) for _ in range(rng.randint(0, 2)))})
        for low, high in pairwise(cuts):
            next_slot += high - low + rng.randint(0, 2)
            yield Span(next_slot - (high - low), high - low, low)

    def family():
        shared = rng.choice([0, 5, 64, 300])
        cuts = sorted(rng.sample(range(320), rng.randint(2, 90)))
        prefix, pooling = list(spans(0, shared)), Pooling(list(pairwise(cuts)), torch.rand(2, heads))
        for _ in range(rng.randint(1, 4)):
            position, queries = shared + rng.randint(0, 80), rng.choice([1, 1, 2, 5, 70])
            yield Reader(
                position, queries, [*prefix, *spans(shared, position + queries + 3)], rng.choice([pooling, None])
            )

    plan = AttentionPlan([list(family()) for _ in range(rng.randint(1, 3))], heads, kv_heads, CPU)
    dim, softmax = rng.choice([8, 16, 48, 80, 96]), Softmax(0.2, rng.choice([2**30, 33, 200]))
    check(plan, dim, torch.float32, softmax)
    check(plan, dim, torch.bfloat16, softmax)


@pytest.mark.parametrize("window", [None, 50])
def test_flash_attention_is_called_as_it_is_documented(monkeypatch, window):
    """With no GPU, a plain version of the operator stands in; the real one checks the call's form on meta tensors."""
    real = torch.ops.aten._flash_attention_forward

    def plain(q, k, v, q_offsets, k_offsets, most_q, most_k, *rest, scale, window_size_left, window_size_right):
        tensors = [x.to("meta") for x in (q.half(), k.half(), v.half(), q_offsets, k_offsets)]
        options = {"scale": scale, "window_size_left": window_size_left, "window_size_right": window_size_right}
        assert real(*tensors, most_q, most_k, *rest, **options)[0].shape == q.shape
        assert (most_q, most_k, q_offsets.dtype) == (q_offsets.diff().max(), k_offsets.diff().max(), torch.int32)
        outputs = []
        for (a, b), (c, d) in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
            distance = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
            visible = (distance >= 0) & ((distance <= window_size_left) | (window_size_left < 0))
            parts = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(*parts, visible, scale=scale, enable_gqa=True)
            )
        return (torch.cat(outputs, 1).transpose(0, 1),)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", plain)
    monkeypatch.setattr(flash, "provider", lambda: "torch")
    plan = AttentionPlan(PREFILL, 4, 2, CPU)
    tensors = caches(plan, 16, torch.float32)
    expected = attention_twin(*tensors, plan, Softmax(0.25, window or 2**30))
    assert_close(flash.attend(*tensors, plan.gathered, 0.25, window), expected, torch.float32)


def test_bad_tensors_never_reach_a_kernel():
    plan = AttentionPlan(PREFILL, 2, 1, CPU)
    query, keys, values = caches(plan, 16, torch.float32)
    for args, message in [
        ((query, keys[:, :100].clone(), values[:, :100].clone()), "reads 408 slots"),
        ((query[1:], keys, values), "query must be"),
        ((query, keys.half(), values), "keys must be"),
        ((query[..., ::2], keys[..., ::2], values[..., ::2]), "contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            decode_attention(*args, plan, Softmax(1.0))
