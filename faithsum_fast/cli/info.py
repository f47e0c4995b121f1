"""faithsum info"""

from importlib.metadata import PackageNotFoundError, version

import click

from faithsum_fast import __version__
from faithsum_fast.cli.common import refusals


@click.command()
def info() -> None:
    """Show what was built and which kernels will run."""
    import torch

    from faithsum_fast.ops import flash
    from faithsum_fast.ops.backend import CPU_KERNELS, backend_for, native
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


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
