"""faithsum info"""

from importlib.metadata import PackageNotFoundError, version

import click

from faithsum_fast import __version__
from faithsum_fast.cli.common import refusals
from faithsum_fast.results.terminal import printable


@click.command()
def info() -> None:
    """Show what was built, which kernels will run, and which models are cached."""
    import torch

    from faithsum_fast.ops import flash
    from faithsum_fast.ops.backend import CPU_KERNELS, backend_for, native
    from faithsum_fast.ops.int8 import int8_route
    from faithsum_fast.ops.linear import product_route

    lines = {"faithsum_fast": __version__}
    lines |= {name: _version(name) for name in ("torch", "transformers", "triton", "flash-attn")}
    lines["C++ extension"] = f"built; this processor can run {', '.join(CPU_KERNELS)}"
    lines["CUDA build"] = native.cuda_build or "no (nvcc was not used)"
    with refusals():
        cpu = torch.device("cpu")
        lines["CPU kernels"] = f"{backend_for(cpu)}, {torch.get_num_threads()} threads"
        in_bfloat16, otherwise = product_route(cpu, torch.bfloat16), product_route(cpu, torch.float32)
        lines["CPU products"] = (
            otherwise if in_bfloat16 == otherwise else f"{in_bfloat16} in bfloat16, else {otherwise}"
        )
        lines["CPU int8"] = int8_route(cpu).removeprefix("int8_")
        for index in range(torch.cuda.device_count()):
            gpu = torch.device("cuda", index)
            prefill = f"FlashAttention from {flash.provider()}" if flash.serves(gpu, torch.float16, 128) else "triton"
            lines[str(gpu)] = (
                f"{torch.cuda.get_device_name(gpu)}; kernels: {backend_for(gpu)}; 16-bit prefill: {prefill}"
            )
    if not torch.cuda.device_count():
        lines["GPU"] = "none that torch can use"
    for name, text in lines.items():
        click.echo(f"{name:<15}{text}")
    for number, text in enumerate(_cache_lines()):
        click.echo(printable(f"{'' if number else 'Model cache':<15}{text}"))


def _cache_lines() -> list[str]:
    from faithsum_fast.kvcache.budget import format_size
    from faithsum_fast.models.disk_cache import VARIABLE, cache_root, cached_models

    if (root := cache_root()) is None:
        return [f"off (by {VARIABLE})"]
    lines, total = [], 0
    for model in cached_models(root):
        sizes, name = model.packed(), model.source + (f" at {model.revision}" if model.revision else "")
        total += sum(sizes.values())
        lines += [f"{name}: {kind}, {format_size(size)}" for kind, size in sizes.items()]
    return [f"{root}, {format_size(total) if total else 'no packed weights'}", *lines]


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
