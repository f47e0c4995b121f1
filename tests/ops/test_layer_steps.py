import numpy as np
import pytest
import torch

from faithsum_fast.ops import layer_steps as ops
from tests.support import assert_close


@pytest.mark.parametrize(("rows", "width", "updated"), [(1, 7, False), (9, 963, True)])
def test_add_norm(device, dtype, rows, width, updated):
    residual, weight = torch.randn(rows, width, device=device), torch.randn(width, device=device).to(dtype)
    update, twins = torch.randn_like(residual).to(dtype) if updated else None, residual.clone()
    assert_close(ops.add_norm(residual, update, weight, 1e-2), ops.add_norm_twin(twins, update, weight, 1e-2), dtype)
    assert torch.equal(residual, twins)


@pytest.mark.parametrize(("rows", "width", "updated"), [(1, 7, False), (9, 963, True)])
def test_add_layer_norm(device, dtype, rows, width, updated):
    residual, vectors = 5 + torch.randn(rows, width, device=device), torch.randn(2, width, device=device).to(dtype)
    update, twins = torch.randn_like(residual).to(dtype) if updated else None, residual.clone()
    expected = ops.add_layer_norm_twin(twins, update, *vectors, 1e-2)
    assert_close(ops.add_layer_norm(residual, update, *vectors, 1e-2), expected, dtype)
    assert_close(residual, twins, torch.float32)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(3, 1, 64, False), (6, 3, 22, True)])
def test_rotate_and_store(device, dtype, heads, kv_heads, dim, normed):
    projected = torch.randn(9, (heads + 2 * kv_heads) * dim, device=device).to(dtype)
    parts = projected.split([heads * dim, kv_heads * dim, kv_heads * dim], 1)
    angles = 6 * torch.rand(9, dim // 2, device=device)
    norms = ops.HeadNorms(*(torch.randn(dim, device=device).to(dtype) for _ in range(2)), 1e-2) if normed else None
    args = (*parts, angles.cos(), angles.sin(), ops.Slots(np.array([19, 0, 1, 2, 7, 5, 11, 12, 3]), device))
    caches, twins = ([torch.ones(kv_heads, 20, dim, dtype=dtype, device=device) for _ in "kv"] for _ in range(2))
    assert_close(ops.rotate_and_store(*args, *caches, norms), ops.rotate_and_store_twin(*args, *twins, norms), dtype)
    assert_close(caches[0], twins[0], dtype)
    assert torch.equal(caches[1], twins[1])


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (9, 2051)])
def test_gated_activations(device, dtype, rows, width):
    gate, up = (3 * torch.randn(rows, 2 * width, device=device)).to(dtype).chunk(2, 1)
    gate[0, :2] = torch.tensor([-200.0, 0.0])
    assert_close(ops.gated_silu(gate, up), ops.gated_silu_twin(gate, up), dtype)
    assert_close(ops.gated_gelu(gate, up), ops.gated_gelu_twin(gate, up), dtype)


def test_a_slot_outside_the_cache_is_refused():
    x, cache, slots = torch.zeros(1, 4), torch.zeros(1, 5, 4), ops.Slots(np.array([5]), torch.device("cpu"))
    with pytest.raises(ValueError, match="within the cache"):
        ops.rotate_and_store(x, x, x, torch.ones(1, 2), torch.ones(1, 2), slots, cache, cache)
