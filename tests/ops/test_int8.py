import pytest
import torch
from scipy.linalg import hadamard

from faithsum_fast.ops import int8
from faithsum_fast.ops.backend import INT8_KERNELS, TRITON
from tests.support import assert_close


@pytest.fixture(params=[*INT8_KERNELS, TRITON])
def device(request, monkeypatch, two_threads):
    if request.param == TRITON:
        pytest.importorskip("triton")
    torch.manual_seed(0)
    monkeypatch.setattr(int8, "int8_route", lambda _: request.param)
    return torch.device("cuda:0" if request.param == TRITON and torch.cuda.is_available() else "cpu")


def test_the_turn_is_the_hadamard_matrix():
    assert int8.turn_twin(torch.eye(64)).tolist() == hadamard(64).tolist()


@pytest.mark.parametrize("inputs", [1, 64, 333, 1100])
def test_matches_the_twin(device, dtype, inputs):
    weights, bias = (
        [torch.randn(size, inputs, device=device).to(dtype) for size in (141, 5)],
        torch.randn(141).to(device, dtype),
    )
    product = int8.Int8Linear.of((weights[0], bias), (weights[1], None))
    packed, few = int8.quantised(weights), product.route == TRITON and device.type == "cpu"  # the interpreter is slow
    for rows in ([0, 3, 17] if inputs == 333 else [1]) if few else [*range(15), 25, 264, 265, 601]:
        x = (torch.randn(rows, inputs, device=device) * torch.rand(rows, 1, device=device)).to(dtype)
        found = torch.cat(product.each(x), 1)
        assert found.shape == (rows, 146) and found.dtype == dtype
        if rows:
            # A GPU's fused multiply-add may round a tie the other way, which moves a sum by one step of one input.
            expected = int8.int8_linear_twin(x, *packed, product.packed.bias)
            assert_close(found, expected, torch.bfloat16 if device.type == "cuda" else dtype)


def test_zeros_extremes_and_values_that_are_not_finite(device):
    weight = torch.zeros(3, 8192, device=device)
    weight[0, ::64], weight[1, ::64] = 1, -1  # turned, every value is the largest, and so is every sum
    x = torch.stack([weight[0], weight[2], weight[0], weight[0]])
    x[2, 77], x[3, 5000] = torch.nan, torch.inf
    found = int8.Int8Linear.of((weight, None))(x).cpu()
    torch.testing.assert_close(found[:2], torch.tensor([[128.0, -128, 0], [0, 0, 0]]))
    assert found[2:].isnan().all()


def test_the_turn_keeps_an_outlier_from_drowning_the_other_inputs():
    torch.manual_seed(0)
    weight, x = torch.randn(200, 512), torch.randn(50, 512)
    x[:, 7], weight[:, 7] = 100, 0
    exact, (rounded, scales) = x @ weight.T, int8.round_rows(x)
    turned, plain = int8.Int8Linear.of((weight, None))(x), rounded * scales[:, None] @ weight.T
    assert (turned - exact).norm() < 0.06 * exact.norm() < 0.3 * (plain - exact).norm()


@pytest.mark.parametrize("route", INT8_KERNELS)
def test_a_row_does_not_depend_on_its_batch(route, monkeypatch):
    monkeypatch.setattr(int8, "int8_route", lambda _: route)
    product, x = int8.Int8Linear.of((torch.randn(70, 333), None)), torch.randn(300, 333)
    assert torch.equal(product(x), torch.cat([product(row[None]) for row in x]))
