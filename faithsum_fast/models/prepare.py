"""Turns a transformers model into one of ours, and tells when its weights have changed."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.models.loading import LORA_REFUSAL, QUANTISED_REFUSAL
from faithsum_fast.models.registry import RUNNABLE, architecture_of, from_module
from faithsum_fast.ops.backend import DTYPE_CODES, backend_for
from faithsum_fast.ops.linear import product_route


def convert(model: Any, consume: bool = False, quantize: str | None = None) -> Model:
    """The given model is only read, and stays usable unless it may be consumed to save memory."""
    _refuse_unsupported(model)
    try:
        if (own := from_module(model, consume, quantize)) is not None:
            return own
        from faithsum_fast.models.adapter import Adapter  # imports transformers, which a run by name may not need

        return Adapter(model, quantize)
    except FaithsumError as error:
        raise FaithsumError(f"the architecture {type(model).__name__} is not supported: {error}") from error


def _refuse_unsupported(model: Any) -> None:
    name = type(model).__name__
    if not all(hasattr(model, part) for part in ("config", "named_modules")):
        raise FaithsumError(f"expected a transformers model, not {name}")
    if getattr(model, "peft_config", None):
        raise FaithsumError(LORA_REFUSAL)
    if getattr(model.config, "quantization_config", None):
        raise FaithsumError(QUANTISED_REFUSAL)
    if (model.config.is_encoder_decoder and not architecture_of(model.config)) or not model.can_generate():
        raise FaithsumError(f"the architecture {name} is not supported: it is not {RUNNABLE}")
    for path, module in model.named_modules():
        _refuse_altered(path or name, module)
    for what, kinds in (
        ("devices", {parameter.device for parameter in model.parameters()}),
        # transformers keeps these layers of a float16 T5 in float32.
        ("dtypes", {each.dtype for path, each in model.named_parameters() if ".DenseReluDense.wo." not in path}),
    ):
        if len(kinds) > 1:
            raise FaithsumError(f"the model's weights have several {what}: {', '.join(sorted(map(str, kinds)))}")
    if model.dtype not in DTYPE_CODES:
        raise FaithsumError(f"{model.dtype} weights are not supported: use float32, bfloat16 or float16")
    if model.device.type not in ("cpu", "cuda"):
        raise FaithsumError(f"the device {model.device} is not supported: use cpu or cuda")


def _refuse_altered(path: str, module: nn.Module) -> None:
    """We read weights and do not call every module, so anything added to a module's work would be lost."""
    kind = type(module)
    origin = kind.__module__
    if not origin.startswith(("torch.nn.modules.", "transformers.", "transformers_modules.", "faithsum_fast.")):
        what = "LoRA" if "lora" in f"{origin}.{kind.__name__}".lower() else "quantised or custom"
        raise FaithsumError(f"{what} layers are not supported: {path} is a {origin}.{kind.__name__}")
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if not getattr(hook, "__module__", "").startswith("transformers."):  # those only record outputs
            raise FaithsumError(f"forward hooks are not supported: {path} has one")
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate's only moves tensors
        raise FaithsumError(f"a replaced or compiled forward method is not supported: {path} has one")
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
            raise FaithsumError(f"quantised weights are not supported: {path}.{name} is one")


def state_of(model: Any) -> Hashable:
    """Changes whenever `convert` would give another model, or other kernels would run it."""
    _refuse_unsupported(model)
    # Version counters miss writes through `.data`, which is how adapters are merged, so every byte is read.
    buffers = model.buffers(recurse=False)  # such as BART's bias on the logits
    parameters = [tensor.detach() for tensor in (*model.parameters(), *buffers)]
    sums = torch.stack([_checksum(parameter) for parameter in parameters]).tolist()
    layout = tuple((parameter.data_ptr(), parameter.shape) for parameter in parameters)
    route = backend_for(model.device), product_route(model.device, model.dtype)
    return tuple(sums), layout, model.dtype, route, model.config.to_json_string(use_diff=False)


def _checksum(tensor: Tensor) -> Tensor:
    """Sums the bits of each row and each column as integers, weighted by place so that moved values show too."""
    rows = tensor.contiguous().view(len(tensor) if tensor.ndim > 1 else 1, -1)
    aligned = rows.nbytes // len(rows) % 8 == 0 and rows.storage_offset() * rows.itemsize % 8 == 0
    words = rows.view(torch.int64 if aligned else torch.int16)
    sums = torch.cat([words.sum(1), words.sum(0)])
    sums ^= sums >> 29  # without this, flipped sign bits could cancel
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
