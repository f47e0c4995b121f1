import pytest
import torch

from faithsum_fast.ops import linear
from faithsum_fast.ops.backend import CPU_KERNELS, use_backend
from tests.support import assert_close

ROWS = [*range(1, 15), 16, 17, 32, 33, 49, 264, 265, 601]


@pytest.fixture(params=CPU_KERNELS)
def kernels(request, two_threads):
    torch.manual_seed(0)
    with use_backend(request.param):
        yield request.param


def layers_of(dtype, inputs):
    return [(torch.randn(301, inputs).to(dtype), torch.randn(301).to(dtype)), (torch.randn(5, inputs).to(dtype), None)]


def check(layers):
    product = linear.Linear(*layers)
    exact = [(weight.double(), None if bias is None else bias.double()) for weight, bias in layers]
    for rows in ROWS:
        x = torch.randn(rows, product.inputs).to(product.dtype)
        for found, expected in zip(product.each(x), linear.linear_twin(x.double(), exact), strict=True):
            assert_close(found, expected, product.dtype)


@pytest.mark.parametrize("inputs", [1, 160, 333])
def test_matches_the_twin(kernels, dtype, inputs):
    check(layers_of(dtype, inputs))


def test_long_rows_and_an_output_too_large_for_the_caches(kernels):
    for rows, inputs, outputs in [(400, 4500, 70), (1100, 40, 2048)]:
        weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(rows, inputs).bfloat16()
        assert_close(linear.Linear((weight, None))(x), x.float() @ weight.float().T, torch.bfloat16)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(kernels, dtype, threads):
    product, x = linear.Linear((torch.randn(70, 333).to(dtype), None)), torch.randn(300, 333).to(dtype)
    alone, before = torch.cat([product(row[None]) for row in x]), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(product(x), alone)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_torchs_for_every_value(kernels, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    if kernels in ("avx512_bf16", "amx") and dtype == torch.bfloat16:  # these take subnormal numbers for zero
        every = every[~(every.abs() < 4 * torch.finfo(dtype).tiny)][:, None]
    for factor in (1.0, 1.5, 0.3):
        x = torch.tensor([[factor]], dtype=dtype)
        expected = (every.float() * x.float()).to(dtype).T
        torch.testing.assert_close(linear.Linear((every, None))(x), expected, rtol=0, atol=0, equal_nan=True)
