"""FlashAttention behind one call: the flash-attn package if it is installed, else the copy inside torch."""

from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from faithsum_fast.ops.attention_plan import Gathered

MOST_KEYS = 2**18  # the most keys that one call may copy out of the cache; the memory budget allows for them


@cache
def provider() -> str:
    try:
        import_module("flash_attn.flash_attn_interface")
    except ImportError:  # missing, or built for another torch; `faithsum info` shows which one runs
        return "torch"
    return "flash-attn"


@cache
def serves(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip  # ROCm's torch has another library behind the same operator, for only some cards
        and dtype != torch.float32
        and dim % 8 == 0
        and dim <= 256
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and (provider() != "torch" or torch.backends.cuda.is_flash_attention_available())
    )


def attend(query: Tensor, keys: Tensor, values: Tensor, plan: Gathered, scale: float, window: int | None) -> Tensor:
    """query is [rows, heads, dim] and the caches [kv_heads, capacity, dim]; returns [rows, heads, dim].

    FlashAttention needs each reader's keys in one run, so they are copied. Its causal mask aligns a reader's
    last query with its last key, which is what a chunk on top of a cached prefix needs.
    """
    k, v = (cache.transpose(0, 1).index_select(0, plan.slots).contiguous() for cache in (keys, values))
    packed = (query, k, v, plan.query_offsets, plan.key_offsets, plan.most_queries, plan.most_keys)
    left, right = -1 if window is None else window - 1, 0 if plan.causal else -1
    if provider() == "flash-attn":
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(*packed, softmax_scale=scale, causal=plan.causal, window_size=(left, right))
    return torch.ops.aten._flash_attention_forward(
        *packed, 0.0, plan.causal, False, scale=scale, window_size_left=left, window_size_right=right
    )[0]
