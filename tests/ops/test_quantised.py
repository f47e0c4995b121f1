import pytest
import torch
from scipy.linalg import hadamard

from faithsum_fast.ops import int4, int8
from faithsum_fast.ops.backend import INT8_KERNELS, TRITON, TWIN
from faithsum_fast.ops.layer_steps import add_norm_twin, gated_silu_twin
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.ops.quantised import QuantisedLinear
from tests.support import assert_close

each_kind = pytest.mark.parametrize("quantize", QUANTIZATIONS)


@pytest.fixture(params=[*INT8_KERNELS, TRITON])
def device(request, monkeypatch, two_threads):
    if request.param == TRITON:
        pytest.importorskip("triton")
    torch.manual_seed(0)
    monkeypatch.setattr(int8, "int8_route", lambda _: request.param)
    return torch.device("cuda:0" if request.param == TRITON and torch.cuda.is_available() else "cpu")


def twin_of(product):
    weight = product.int8_rows(torch.arange(sum(product.widths), device=product.device))
    return lambda x: int8.int8_linear_twin(x, weight, product.packed.scales, product.packed.bias)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def test_the_turn_is_the_hadamard_matrix():
    assert int8.turn_twin(torch.eye(64)).tolist() == hadamard(64).tolist()


@each_kind
@pytest.mark.parametrize("inputs", [1, 333, 1100])
def test_matches_the_twin(device, dtype, inputs, quantize):
    first, second = (torch.randn(size, inputs, device=device) for size in (141, 5))
    first *= torch.rand(141, inputs // 64 + 1, device=device).repeat_interleave(64, 1)[:, :inputs] ** 3
    layers = (first.to(dtype), torch.randn(141).to(device, dtype)), (second.to(dtype), None)
    product = QuantisedLinear.of(*layers, quantize=quantize)
    twin, few = twin_of(product), product.route == TRITON and device.type == "cpu"  # the interpreter is slow
    for rows in ([0, 3, 17] if inputs == 333 else [1]) if few else [*range(14), 17, 33, 49, 265]:
        x = (torch.randn(rows, inputs, device=device) * torch.rand(rows, 1, device=device)).to(dtype)
        found = torch.cat(product.each(x), 1)
        assert found.shape == (rows, 146) and found.dtype == dtype
        if rows:
            # A GPU's fused multiply-add may round a tie the other way, which moves a sum by one step of one input.
            assert_close(found, twin(x), torch.bfloat16 if device.type == "cuda" else dtype)


@each_kind
@pytest.mark.parametrize("route", INT8_KERNELS)
def test_long_rows_and_an_output_too_large_for_the_caches(route, quantize, monkeypatch, two_threads):
    monkeypatch.setattr(int8, "int8_route", lambda _: route)
    for rows, inputs, outputs in [(360, 8300, 40), (1100, 40, 2048)]:
        product = QuantisedLinear.of((torch.randn(outputs, inputs).bfloat16(), None), quantize=quantize)
        x = torch.randn(rows, inputs).bfloat16()
        assert_close(product(x), twin_of(product)(x), torch.bfloat16)


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.01), ("int4", 0.085)])
def test_the_stored_weights_are_near_the_given_ones(device, quantize, most):
    weight, indices = torch.randn(70, 1000, device=device), torch.tensor([69, 0, 33, 33], device=device)
    assert error(QuantisedLinear.of((weight, None), quantize=quantize).weight_rows(indices), weight[indices]) < most


@pytest.mark.parametrize("route", INT8_KERNELS)
def test_the_search_finds_the_best_multiplier(route, two_threads):
    def errors(multipliers):
        multipliers = multipliers[:, None].float()
        return ((groups / multipliers).clamp(-8, 7).round() * multipliers - groups).square().sum(1)

    torch.manual_seed(0)
    groups = torch.randn(3001, 32) * torch.rand(3001, 1) * 60
    groups[0] = 0
    found = int4.choose_multipliers(groups, route)
    assert set(found.tolist()) == set(int4.MULTIPLIERS)
    torch.testing.assert_close(errors(found), errors(int4.choose_multipliers(groups, TWIN)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("inputs", [64, 1100])
def test_the_norm_and_the_activation_before_it(device, dtype, inputs):
    product = QuantisedLinear.of((torch.randn(37, inputs).to(device, dtype), None), quantize="int8", float_out=True)
    twin, norm = twin_of(product), torch.randn(inputs).to(device, dtype)
    gate, up = torch.randn(3, 2 * inputs).to(device, dtype).chunk(2, 1)
    # An input may round the other way at a tie. Rounding them all in another way would be an error of 0.01.
    assert error(*product.after_gate(gate, up), twin(gated_silu_twin(gate.float(), up))) < 1e-3
    for update in (up.contiguous(), None):
        residual = torch.randn(3, inputs, device=device)
        expected = twin(add_norm_twin(total := residual.clone(), update, norm.float(), 0.1))
        assert error(*product.after_norm(residual, update, norm, 0.1), expected) < 1e-3
        assert torch.equal(residual, total)


@each_kind
def test_zeros_extremes_and_values_that_are_not_finite(device, quantize):
    weight = torch.zeros(3, 8192, device=device)
    weight[0, ::64], weight[1, ::64] = 1, -1  # turned, every value is the largest, and so is every sum
    x = torch.stack([weight[0], weight[2], weight[0], weight[0]])
    x[2, 77], x[3, 5000] = torch.nan, torch.inf
    found = QuantisedLinear.of((weight, None), quantize=quantize)(x).cpu()
    torch.testing.assert_close(found[:2], torch.tensor([[128.0, -128, 0], [0, 0, 0]]))
    assert found[2:].isnan().all()


def test_the_turn_keeps_an_outlier_from_drowning_the_other_inputs():
    torch.manual_seed(0)
    weight, x = torch.randn(200, 512), torch.randn(50, 512)
    x[:, 7], weight[:, 7] = 100, 0
    exact, (rounded, scales) = x @ weight.T, int8.round_rows(x)
    turned, plain = QuantisedLinear.of((weight, None), quantize="int8")(x), rounded * scales[:, None] @ weight.T
    assert error(turned, exact) < 0.06 < 0.3 * error(plain, exact)


@each_kind
@pytest.mark.parametrize("route", INT8_KERNELS)
def test_a_row_does_not_depend_on_its_batch(route, dtype, quantize, monkeypatch):
    monkeypatch.setattr(int8, "int8_route", lambda _: route)
    product = QuantisedLinear.of((torch.randn(70, 333).to(dtype), torch.randn(70).to(dtype)), quantize=quantize)
    x = torch.randn(300, 333).to(dtype)
    assert torch.equal(product(x), torch.cat([product(row[None]) for row in x]))
