"""The choices that a GPU gets, made on the CPU: its products, and what other cards are told."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from faithsum_fast import FaithsumError
from faithsum_fast.models.prepare import convert
from faithsum_fast.ops import copy, linear
from faithsum_fast.ops.backend import TRITON, use_backend
from faithsum_fast.ops.buffers import discard
from faithsum_fast.ops.products import QUANTIZATIONS, product_of
from tests.support import assert_close, tiny_model

triton = pytest.importorskip("triton")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    torch.manual_seed(0)
    with use_backend(TRITON):
        yield


@pytest.mark.parametrize("float_out", [False, True])
@pytest.mark.parametrize("join", [False, True])
def test_products_by_torch(dtype, join, float_out, monkeypatch):
    monkeypatch.setattr(linear, "WIDENED_VALUES", 2000)
    random = partial(torch.randn, dtype=dtype, device=DEVICE)
    layers, x = [(random(301, 33), random(301)), (random(5, 33), None)], random(5, 33)
    outs = linear.Linear(*layers, join=join, float_out=float_out).each(x)
    for found, (weight, bias) in zip(outs, layers, strict=True):
        assert found.dtype == (torch.float32 if float_out else dtype)
        assert_close(found, x.double() @ weight.double().T + (0 if bias is None else bias.double()), found.dtype)


def multiplied(model):
    """The matrices that torch is given for one layer."""
    block = model._blocks[0]
    with patch.object(linear.F, "linear", wraps=linear.F.linear) as product:
        for each in (block.query_key_value, block.attention_out, block.gate_up, block.down):
            each.each(torch.zeros(1, each.inputs, device=DEVICE))
    return [call.args[1] for call in product.call_args_list]


def test_our_own_model_has_four_products_a_layer_and_holds_each_matrix_once():
    module = tiny_model("llama", device=DEVICE)
    with patch("faithsum_fast.models.weights.discard") as discarded:
        assert len(multiplied(convert(module, consume=True))) == 4
    joined = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")
    expected = {weight.data_ptr() for name, weight in module.named_parameters() if name.endswith(joined)}
    assert {call.args[0].data_ptr() for call in discarded.call_args_list} == expected


def test_a_users_model_is_not_copied():
    module = tiny_model("llama", device=DEVICE)
    own = {weight.data_ptr() for weight in module.model.layers[0].parameters() if weight.ndim == 2}
    assert {weight.data_ptr() for weight in multiplied(convert(module))} == own


def test_a_matrix_off_the_cpu_is_freed_only_if_nothing_shares_its_memory():
    whole, shared = torch.empty(2, 8, 8, device="meta"), torch.empty(2, 8, 8, device="meta")
    discard(whole)
    discard(shared[0])
    assert (whole.untyped_storage().nbytes(), shared.untyped_storage().nbytes()) == (0, 512)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_logits_are_not_rounded_to_16_bits(family):
    module = tiny_model(family, torch.bfloat16, DEVICE)
    hidden = torch.randn(3, 64, dtype=torch.bfloat16, device=DEVICE)
    with torch.inference_mode():
        found = convert(module).logits(hidden)
    torch.testing.assert_close(found, (hidden.double() @ module.lm_head.weight.double().T).float())


def test_a_model_that_overflows_float16_is_told_what_to_use():
    module = tiny_model("gemma3_text", torch.float16, DEVICE)
    module.model.layers[0].post_feedforward_layernorm.weight.fill_(60000)
    with pytest.raises(FaithsumError, match="overflows float16, so load it in bfloat16"):
        convert(module)


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_a_t4_is_refused_quantised_weights(monkeypatch, quantize):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(FaithsumError, match="need sm_80 or later, and cuda:0 is sm_75"):
        product_of((SimpleNamespace(device=torch.device("cuda:0")), None), quantize=quantize)


def test_rocm_gets_no_option_of_nvidias(monkeypatch):
    from faithsum_kernels import launch

    monkeypatch.setattr(torch.version, "hip", "6.4")
    launch.run(kernel := MagicMock(), (1,), torch.zeros(1), BLOCK=4, maxnreg=128, num_stages=3)
    assert kernel[1].call_args.kwargs == {"BLOCK": 4, "num_stages": 2}


def test_a_card_with_too_little_shared_memory_is_told_so():
    from faithsum_kernels import launch

    kernel = MagicMock(__name__="_attend")
    kernel[1].side_effect = triton.OutOfResources(81920, 65536, "shared memory")
    with pytest.raises(FaithsumError, match=r"too little shared memory .* has 65,536 and needs 81,920"):
        launch.run(kernel, (1,), torch.zeros(1))


@pytest.mark.parametrize(
    ("hip", "build", "reason"),
    [("6.4", "13.0", "ROCm"), (None, None, "built without CUDA"), (None, "13.0", "no kernel image")],
)
def test_why_the_copy_kernel_cannot_run(monkeypatch, hip, build, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(copy, "native", SimpleNamespace(cuda_build=build))
    monkeypatch.setattr(copy, "_forward", MagicMock(side_effect=RuntimeError("no kernel image is available")))
    assert reason in copy.cuda_obstacle.__wrapped__(DEVICE)
