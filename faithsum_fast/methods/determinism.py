"""Where a document's result is sure not to depend on its batch, speculation, threads or the cache."""

from faithsum_fast.checking.support import Checker
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.bart import Bart
from faithsum_fast.models.base import Model
from faithsum_fast.models.llama import Llama
from faithsum_fast.ops.products import NATIVE_ROUTES, route_of


def require_determinism(model: Model, checker: Checker | None) -> None:
    """Our CPU kernels always sum in a fixed order. This refuses a run that would use others."""
    if model.device.type != "cpu":
        raise FaithsumError("`deterministic` holds only on the CPU: use `--device cpu`")
    if (route := route_of(model.device, model.dtype, model.quantize)) not in NATIVE_ROUTES:
        raise FaithsumError(f"`deterministic` needs our C++ kernels, and here {route} multiplies: see FAITHSUM_KERNELS")
    if type(model) not in (Llama, Bart):  # the others leave arithmetic to torch, which rounds by the batch's shape
        raise FaithsumError("`deterministic` holds only for Llama, Mistral, Qwen2, Qwen3, SmolLM3 and BART models")
    if checker is not None and not checker.deterministic:
        raise FaithsumError("`deterministic` holds only with a BART checker, such as facebook/bart-large-mnli")
