"""Which of our forward passes runs a model, by its config."""

from types import SimpleNamespace
from typing import Any

from faithsum_fast.models.bart import Bart
from faithsum_fast.models.base import OwnModel
from faithsum_fast.models.copying import Prom
from faithsum_fast.models.llama import Llama
from faithsum_fast.models.t5 import T5
from faithsum_fast.models.weights import ModuleWeights, Weights, prepared_parts

ARCHITECTURES: dict[str, type[OwnModel]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), Llama),
    **dict.fromkeys(("bart", "mbart", "pegasus"), Bart),
    **dict.fromkeys(("t5", "mt5"), T5),
    "faithsum_prom": Prom,
}
RUNNABLE = "a decoder-only language model, BART, mBART, Pegasus or T5"  # for messages


def architecture_of(config: Any) -> type[OwnModel] | None:
    """None for a model that needs the adapter."""
    found = ARCHITECTURES.get(config.model_type)
    return found if found is not None and found.runs(config) else None


def from_module(module: Any, consume: bool = False, quantize: str | None = None) -> OwnModel | None:
    """Our forward pass on a loaded transformers model's weights, or None if it needs the adapter."""
    architecture = architecture_of(module.config)
    if architecture is Prom and not hasattr(module, "copy_gate"):
        architecture = Bart
    if architecture is None or (
        architecture is Llama and not type(module).__module__.startswith("transformers.models.")
    ):
        return None
    config = SimpleNamespace(**architecture.plain_config(module.config, module))
    source = ModuleWeights(module, consume)
    return architecture(config, Weights(prepared_parts(architecture.layout(config), source, quantize)))
