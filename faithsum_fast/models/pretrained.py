"""From a hub name, a folder or a GGUF file to a model that the engine can run.

transformers takes seconds to import. It resolves a model's config and builds its tokenizer once, the result is kept
in the disk cache, and later runs do not import it.
"""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import Model
from faithsum_fast.models.checkpoint import CheckpointWeights, fetch_weights, open_file
from faithsum_fast.models.disk_cache import DiskCache
from faithsum_fast.models.gguf_file import GgufTensors
from faithsum_fast.models.gguf_model import describe_gguf
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.loading import (
    LORA_REFUSAL,
    choose_device,
    choose_dtype,
    load,
    load_config,
    load_generation_config,
    load_tokenizer,
    loading,
    without_weights,
)
from faithsum_fast.models.packed_file import PackedWriter
from faithsum_fast.models.prepare import convert
from faithsum_fast.models.registry import ARCHITECTURES, architecture_of
from faithsum_fast.models.sizes import weight_bytes
from faithsum_fast.models.snapshot import Snapshot
from faithsum_fast.models.weights import Weights, prepared_parts
from faithsum_fast.ops.buffers import BufferPool
from faithsum_fast.ops.products import NATIVE_ROUTES, check_quantize, packing_sample, route_of
from faithsum_fast.text.tokenizer import StoredTokenizer

CheckSize = Callable[[int, int], None]

_log = logging.getLogger("faithsum_fast")


class LoadedModel(NamedTuple):
    model: Model
    tokenizer: Any  # a StoredTokenizer, or transformers' own
    info: ModelInfo

    @classmethod
    def consuming(cls, module: Any, tokenizer: Any, quantize: str | None = None) -> "LoadedModel":
        """From a transformers model that nobody else uses, and which is useless afterwards."""
        info = ModelInfo.of(module, tokenizer)
        return cls(convert(module, consume=True, quantize=quantize), tokenizer, info)


def load_model(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    quantize: str | None = None,
    check_size: CheckSize | None = None,
) -> LoadedModel:
    """`check_size` may refuse the model before any weight is fetched.

    It is given the bytes that the loaded model holds, and those that loading it holds on top.
    """
    check_quantize(quantize)
    name, device = os.fspath(name), choose_device(device)
    dtype, snapshot = choose_dtype(dtype, device), Snapshot(name, revision)
    cache, key = DiskCache(snapshot), _description_key(snapshot)
    description = cached = cache.read_description(key)
    if description is None and snapshot.is_gguf:
        with loading(name):
            description = _as_json(describe_gguf(snapshot.folder))
    elif description is None:
        _refuse_lora(snapshot)
        resolved = load_config(name, snapshot.commit)
        if architecture_of(resolved) is None:
            return _load_adapted(snapshot, resolved, dtype, device, quantize, check_size)
        description = _describe(snapshot, resolved)
        key = _description_key(snapshot) if snapshot.commit else key  # describing it has downloaded more files

    config = SimpleNamespace(**description["config"])
    architecture = ARCHITECTURES[config.model_type]
    if check_size is not None:
        check_size(*weight_bytes(config, dtype, device.type == "cuda", quantize))
    weights, fingerprint = checkpoint_weights(
        snapshot, cache, config, architecture.layout(config), dtype, device, quantize
    )
    if cached is None:
        cache.write_description(key, description)
    stored = description["tokenizer"]
    tokenizer = StoredTokenizer(**stored) if stored else load_tokenizer(name, snapshot.commit)
    info = ModelInfo.from_configs(name, fingerprint, config, description["generation"], tokenizer)
    return LoadedModel(architecture(config, weights), tokenizer, replace(info, revision=revision))


def checkpoint_weights(
    snapshot: Snapshot,
    cache: DiskCache,
    config: Any,
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    quantize: str | None,
) -> tuple[Weights, str]:
    """The prepared weights and their fingerprint, by way of the disk cache where our kernels pack them."""
    named = getattr(config, "transformers_weights", None)
    paths = [snapshot.folder] if snapshot.is_gguf else fetch_weights(snapshot, named)

    def opened() -> CheckpointWeights:
        with loading(snapshot.name):
            files = [GgufTensors(path, config.gguf_tensors) if snapshot.is_gguf else open_file(path) for path in paths]
        return CheckpointWeights(snapshot.name, files, layout, dtype, device)

    def write(file: PackedWriter) -> None:
        source = opened()
        file.add(prepared_parts(layout, source, quantize, BufferPool()))
        file.finish(source.fingerprint)

    # A GPU uses weights as they are stored.
    if (route := route_of(device, dtype, quantize)) in NATIVE_ROUTES:
        route = route.replace("int8", quantize or "")
        kind, key = f"{str(dtype).removeprefix('torch.')}.{route}", [snapshot.stamp(paths), asdict(layout)]
        size = layout.nbytes(dtype.itemsize, True, quantize)
        if found := cache.weights(kind, packing_sample(dtype, quantize), key, size, write):
            return found
    source = opened()
    return Weights(prepared_parts(layout, source, quantize)), source.fingerprint


def _description_key(snapshot: Snapshot) -> list[object]:
    # An index of shards is downloaded later, with the weights, and says nothing of the config or the tokenizer.
    with loading(snapshot.name):
        stamp = snapshot.stamp(path for path in snapshot.small_files() if not path.name.endswith(".index.json"))
    return [stamp, version("transformers"), version("tokenizers")]


def _describe(snapshot: Snapshot, config: Any) -> dict[str, Any]:
    """All that a run needs from transformers."""
    with loading(snapshot.name):
        plain = ARCHITECTURES[config.model_type].plain_config(config)
    generation = vars(load_generation_config(snapshot.name, snapshot.commit))
    tokenizer = StoredTokenizer.fields_of(load_tokenizer(snapshot.name, snapshot.commit))
    return _as_json({"config": plain, "generation": generation, "tokenizer": tokenizer})


def _as_json(description: dict[str, Any]) -> dict[str, Any]:
    """As the disk cache gives it back, so that the first run is like every later one."""
    return json.loads(json.dumps(description, default=repr))


def _refuse_lora(snapshot: Snapshot) -> None:
    if snapshot.fetch("adapter_config.json") is None:
        return
    if find_spec("peft") or snapshot.fetch("config.json") is None:
        raise FaithsumError(LORA_REFUSAL)
    # transformers, too, then loads the weights that lie beside the adapter.
    _log.warning("%s holds a PEFT adapter, which is not applied.", snapshot.name)


def _load_adapted(
    snapshot: Snapshot,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    quantize: str | None,
    check_size: CheckSize | None,
) -> LoadedModel:
    from faithsum_fast.models.adapter import refuse_weightless

    refuse_weightless(without_weights(config, dtype))
    if check_size is not None:
        check_size(*weight_bytes(config, dtype, device.type == "cuda", quantize))
    loaded = LoadedModel.consuming(*load(snapshot.name, dtype, device, snapshot.commit), quantize)
    return loaded._replace(info=replace(loaded.info, revision=snapshot.revision))
