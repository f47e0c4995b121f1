import shutil
from functools import partial

import pytest
import torch

from faithsum_fast import FaithsumError
from faithsum_fast.ops.backend import native
from faithsum_fast.ops.copy import Sources, copy_mixture, copy_mixture_twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
forms = pytest.mark.parametrize(
    ("pointer", "probabilities"), [(False, False), (False, True), (True, False), (True, True)]
)


def case(pointer, dtype=torch.float32, size=1301, positions=700):
    """Many repeated ids, the first and last of the vocabulary, and padding that holds any id."""
    torch.manual_seed(0)
    real = torch.float64 if dtype == torch.float64 else torch.float32
    ids, mask = torch.randint(size // 4, (3, positions)) * 4, torch.ones(3, positions)
    ids[0, :2], mask[1, 1:], mask[2, :3], ids[2, 0] = torch.tensor([0, size - 1]), 0, 0, -100
    tensors = [
        (2 * torch.randn(3, 2, size)).to(dtype),
        torch.randn(3, 2, positions, dtype=real).softmax(-1),
        torch.rand(3, 2, dtype=real),
    ]
    tensors += [] if pointer else [torch.rand(3, positions, dtype=real), torch.randn(3, dtype=real)]
    return Sources.of(ids.to(DEVICE), mask.to(DEVICE), size), [tensor.to(DEVICE).requires_grad_() for tensor in tensors]


def call(function, sources, probabilities, *tensors):
    return function(*tensors[:3], sources, *tensors[3:], probabilities=probabilities)


@forms
def test_values_and_gradients_match_the_one_hot_twin(dtype, pointer, probabilities):
    sources, tensors = case(pointer, dtype)
    found, again, expected = (
        call(f, sources, probabilities, *tensors) for f in (copy_mixture, copy_mixture, copy_mixture_twin)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(found, again)
    grad = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(out, tensors, grad) for out in (found, expected)), strict=True):
        tolerance = max(1e-4, torch.finfo(ours.dtype).eps)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


@pytest.mark.parametrize(("size", "positions"), [(9001, 2500), (9, 2500), (4096, 1024)])
def test_runs_of_ids_across_the_cuda_kernels_tiles_and_slices(size, positions):
    sources, tensors = case(False, size=size, positions=positions)
    found, expected = (call(f, sources, False, *tensors) for f in (copy_mixture, copy_mixture_twin))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@forms
def test_gradcheck(pointer, probabilities):
    sources, tensors = case(pointer, torch.float64, size=9, positions=6)
    assert torch.autograd.gradcheck(partial(call, copy_mixture, sources, probabilities), tensors)


@pytest.mark.parametrize("pointer", [False, True])
def test_opcheck(pointer):
    sources, tensors = case(pointer, size=9, positions=6)
    arguments = (*tensors, *[None, None] * pointer, sources.ids, sources.order, pointer)
    assert set(torch.library.opcheck(torch.ops.faithsum.copy_mixture, arguments).values()) == {"SUCCESS"}


def test_worked_example():
    tensor = partial(torch.tensor, device=DEVICE)
    step = (
        tensor([[[1.0, 2, 0, -1]]]),
        tensor([[[0.5, 0.2, 0.3]]]),
        tensor([[0.6]]),
        Sources.of(tensor([[2, 0, 2]]), tensor([[1, 1, 1]]), 4),
    )
    phrase = tensor([[0.9, 0.1, 0.6]]), tensor([2.0, 1, -1])
    close = partial(pytest.approx, abs=1e-5)
    assert copy_mixture(*step, *phrase)[0, 0].tolist() == close([0.751016, 1.2, 0.504313, -0.6])
    assert copy_mixture(*step, *phrase, probabilities=True)[0, 0].exp().tolist() == close(
        [0.234307, 0.386349, 0.360109, 0.019235]
    )
    assert copy_mixture(*step, probabilities=True)[0, 0].exp().tolist() == close(
        [0.222130, 0.386349, 0.372287, 0.019235]
    )


def test_a_fully_open_gate_stays_finite():
    sources, (logits, attention, gate) = case(pointer=True)
    gate = torch.ones_like(gate, requires_grad=True)
    out = copy_mixture(logits, attention, gate, sources, probabilities=True)
    torch.testing.assert_close(out, logits.log_softmax(-1))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out[..., 0].sum(), [logits, attention, gate]))


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_id_outside_the_vocabulary_is_an_error(bad):
    with pytest.raises(FaithsumError, match="outside the vocabulary of 4"):
        Sources.of(torch.tensor([[1, bad]]), torch.ones(1, 2), 4)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_cuda_kernel_was_compiled():
    assert "sm_80, sm_90" in native.cuda_build and callable(native.copy_on_cuda)


@pytest.mark.skipif(DEVICE != "cuda", reason="no GPU")
def test_a_captured_graph_replays():
    sources, tensors = case(pointer=False)
    with torch.no_grad():
        call(copy_mixture, sources, False, *tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = call(copy_mixture, sources, False, *tensors)
        tensors[0].normal_()
        graph.replay()
        assert torch.equal(out, call(copy_mixture, sources, False, *tensors))
