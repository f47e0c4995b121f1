"""Runs any other decoder on the engine through its own modules, with our attention in place of its own."""

import copy
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.pytorch_utils import Conv1D

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.base import ForwardBatch, Model, ModelConfig, context_of, has_long_rope
from faithsum_fast.ops.attention import NO_WINDOW, Softmax
from faithsum_fast.ops.attention_plan import AttentionPlan, Reader, Span
from faithsum_fast.ops.layer_steps import Slots
from faithsum_fast.ops.linear import Linear
from faithsum_fast.ops.products import at_least_eight_bits, product_of

IMPLEMENTATION = "faithsum_fast"
PROBE_TOKENS = 8
MORE_PROBES = 11  # of other tokens, if the first disagrees
_IRRELEVANT_ARGUMENTS = {"position_ids", "use_cache", "cache_position", "output_attentions", "output_router_logits"}
_FEATURE_NAMES = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


class _Mask(NamedTuple):
    """Stands in for the mask that transformers would build, and so tells each layer's window."""

    window: int


@dataclass
class _Pass:
    batch: ForwardBatch
    softmaxes: list[Softmax] = field(default_factory=list)  # one for each layer that has run


_current: ContextVar[_Pass] = ContextVar("pass")


def _describe_mask(*_: Any, local_size: int | None = None, use_vmap: bool = False, **__: Any) -> _Mask:
    if use_vmap:
        raise FaithsumError("it has an attention mask of its own design")
    return _Mask(local_size or NO_WINDOW)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,  # the mask decides, as it does in transformers' eager attention
    **others: Any,
) -> tuple[Tensor, None]:
    """query is [1, heads, rows, dim], key and value [1, kv_heads, rows, dim]; returns [1, rows, heads, dim]."""
    for name, given in others.items():
        if given is not None and given is not False and name not in _IRRELEVANT_ARGUMENTS:
            raise FaithsumError(f"its attention uses {_FEATURE_NAMES.get(name, f'`{name}`')}")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise FaithsumError("its attention is bidirectional")
    if not isinstance(attention_mask, _Mask):
        raise FaithsumError("it builds its own attention mask")
    if query.is_meta:  # a model with no weights, in `refuse_weightless`
        _refuse_uneven_heads(key, value, key[0])
        return query.transpose(1, 2), None
    current = _current.get()
    batch, layer = current.batch, len(current.softmaxes)
    if not batch.keys[layer:]:  # only in the first probe, which finds the model's shape this way
        batch.keys.append(torch.empty_like(key[0], memory_format=torch.contiguous_format))
        batch.values.append(torch.empty_like(batch.keys[-1]))
    _refuse_uneven_heads(key, value, batch.keys[0])
    batch.keys[layer][:, batch.slots.tensor] = key[0]
    batch.values[layer][:, batch.slots.tensor] = value[0]
    softmax = Softmax(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap or 0.0)
    current.softmaxes.append(softmax)
    return batch.attend(layer, query[0].transpose(0, 1).contiguous(), softmax)[None], None


def _refuse_uneven_heads(key: Tensor, value: Tensor, first_cache: Tensor) -> None:
    if key.shape != value.shape or first_cache.shape[::2] != key.shape[1::2]:
        raise FaithsumError("its heads differ in size between layers, or between keys and values")


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)


def _pack(model: Any, quantize: str | None) -> None:
    def multiply(linear: Linear, x: Tensor) -> Tensor:
        return linear(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], linear.widths[0])

    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D):
            weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
            layer, is_head = (
                (weight.T if isinstance(module, Conv1D) else weight, bias),
                module is model.get_output_embeddings(),
            )
            linear = product_of(
                layer, quantize=at_least_eight_bits(quantize) if is_head else quantize, float_out=is_head
            )
            module.forward = partial(multiply, linear)


def _sharing_copy(model: Any) -> Any:
    """New modules and config around the same weights, so that the caller's model is never changed."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()}).eval()


class Adapter(Model):
    """Owns a copy of a transformers model's modules, which shares their weights, and a packed copy of its matrices."""

    def __init__(self, model: Any, quantize: str | None = None) -> None:
        config = model.config.get_text_config()
        _refuse_by_config(model, config)
        self.dtype, self.device, self.quantize = model.dtype, model.device, quantize
        self._model = _sharing_copy(model)
        _pack(self._model, None)
        self._model.set_attn_implementation("eager")
        tokens = torch.arange(1, PROBE_TOKENS + 1, device=self.device) * 7 % config.vocab_size
        with torch.inference_mode():
            expected = self._model(input_ids=tokens[None], use_cache=False).logits[0]
        if self.dtype == torch.float16 and not expected.isfinite().all():  # as with Gemma 3
            raise FaithsumError("it overflows float16, so load it in bfloat16 or float32")

        self._model.set_attn_implementation(IMPLEMENTATION)
        self._body, self._head = self._model.get_decoder(), self._model.get_output_embeddings()
        self._heads, self._given = config.num_attention_heads, ContextVar[Any]("hidden")
        self._tap_blocks(config.num_hidden_layers)
        kv_heads, _, head_dim = self._check(model, tokens, expected, config).shape
        if quantize:  # only now, since rounding to 8 bits would magnify the small differences that the probe allows
            _pack(self._model, quantize)
        self.config = ModelConfig(
            layers=config.num_hidden_layers,
            heads=self._heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            hidden=config.hidden_size,
            intermediate=max(4 * config.hidden_size, getattr(config, "intermediate_size", None) or 0),
            vocabulary=expected.shape[1],
            context=context_of(config),
            long_rope=has_long_rope(config),
            tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        )
        own = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        self.weight_bytes = own + (own // self.dtype.itemsize if quantize else own * (self.device.type == "cpu"))

    def forward(self, batch: ForwardBatch) -> Tensor:
        token = _current.set(_Pass(batch))
        try:
            # With a mask given, transformers does not look for sequence breaks among the positions.
            inputs = {"input_ids": batch.tokens[None], "attention_mask": torch.ones_like(batch.tokens[None])}
            out = self._run_body(**inputs, position_ids=batch.positions[None], use_cache=False)
        finally:
            _current.reset(token)
        self._output_type = type(out)
        return out.last_hidden_state[0, : batch.reads]

    def project(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        # The model's own last lines run on the given states: some families scale or cap their logits.
        token = self._given.set(self._output_type(last_hidden_state=hidden[None]))
        try:
            unused = hidden.new_zeros((1, len(hidden)), dtype=torch.int64)
            return self._model(input_ids=unused, use_cache=False).logits[0].contiguous()
        finally:
            self._given.reset(token)

    def _tap_blocks(self, layers: int) -> None:
        """Records the residual stream where DoLa asks for it, and lets `logits` stand in for the body."""

        def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            current = _current.get()
            if (layer := len(current.softmaxes)) in current.batch.early_layers:
                hidden = args[0] if args else kwargs["hidden_states"]
                current.batch.early[layer] = hidden.flatten(0, -2)[: current.batch.reads].clone()

        lists = (module for module in self._body.modules() if isinstance(module, nn.ModuleList))
        blocks = next((blocks for blocks in lists if len(blocks) == layers), None)
        if blocks is None:
            raise FaithsumError(f"it has no list of {layers} decoder blocks")
        for block in blocks:
            block.register_forward_pre_hook(record, with_kwargs=True)
        given, self._run_body = self._given, self._body.forward
        self._body.forward = lambda *_, **__: given.get()

    @torch.inference_mode()
    def _check(self, model: Any, tokens: Tensor, expected: Tensor, config: Any) -> Tensor:
        """Refuses a model whose own forward pass the adapter does not reproduce. Returns one layer's key cache.

        Rounding can send a token to another expert. That spoils a row by chance, while a real fault spoils the same
        row whatever its token, so each row has to agree in only one of several probes.
        """
        agreed, cache = self._probe(tokens, expected, config)
        if agreed.all():
            return cache
        plain = _sharing_copy(model)
        plain.set_attn_implementation("eager")
        for shift in range(1, MORE_PROBES + 1):
            others = (tokens + shift * 7 * PROBE_TOKENS) % config.vocab_size
            agreed |= self._probe(others, plain(input_ids=others[None], use_cache=False).logits[0], config)[0]
            if agreed.all():
                return cache
        raise FaithsumError("it mixes tokens outside attention (as recurrent layers do) or ignores positions")

    def _probe(self, tokens: Tensor, expected: Tensor, config: Any) -> tuple[Tensor, Tensor]:
        """Whether each row of two passes gives the expected logits, and one layer's key cache.

        The second pass repeats the last tokens alone, on the first one's cache. A model that carries state between
        tokens outside attention, or ignores position ids, fails it.
        """
        keys: list[Tensor] = []
        values: list[Tensor] = []
        agreed = []
        kv_heads = getattr(config, "num_key_value_heads", None) or self._heads
        if getattr(config, "multi_query", False):
            kv_heads = 1
        tolerance = max(1e-3, 16 * torch.finfo(self.dtype).eps) * float(expected.abs().max())
        for start in (0, PROBE_TOKENS // 2):
            reader = Reader(start, PROBE_TOKENS - start, [Span(0, PROBE_TOKENS, 0)])
            plan = AttentionPlan([[reader]], self._heads, kv_heads, self.device)
            positions = np.arange(start, PROBE_TOKENS)
            slots = Slots(positions, self.device)
            batch = ForwardBatch(tokens[start:], slots.tensor.long(), slots, keys, values, plan, None)
            try:
                found = self.logits(self.forward(batch))
            except FaithsumError:
                raise
            except (AttributeError, IndexError, LookupError, TypeError, ValueError) as error:
                raise FaithsumError(f"its modules do not run on packed tokens ({error})") from error
            if len(keys) != config.num_hidden_layers:
                raise FaithsumError(f"{config.num_hidden_layers} layers make {len(keys)} calls to AttentionInterface")
            agreed.append((found.float() - expected[start:].float()).abs().amax(1) <= tolerance)
        return torch.cat(agreed), keys[0]


def refuse_weightless(model: Any) -> None:
    """Refuses what a model on the meta device can show, so that its weights need not be downloaded."""
    try:
        _refuse_by_config(model, model.config.get_text_config())
        model.eval().set_attn_implementation(IMPLEMENTATION)
        tokens = torch.zeros(1, PROBE_TOKENS, dtype=torch.int64, device="meta")
        try:
            model.get_decoder()(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), position_ids=tokens, use_cache=False
            )
        except FaithsumError:
            raise
        except Exception:
            return  # some modules need real values, as routing to experts does; the probe on real weights decides
    except FaithsumError as error:
        raise FaithsumError(f"the architecture {type(model).__name__} is not supported: {error}") from error


def _refuse_by_config(model: Any, config: Any) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(model, "_is_stateful", False):
        raise FaithsumError(f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise FaithsumError("it has attention temperature tuning")
    if getattr(config, "num_kv_shared_layers", 0):
        raise FaithsumError("its layers share keys and values")
    if not getattr(model, "_supports_attention_backend", False) and not model._can_set_attn_implementation():
        raise FaithsumError("its attention does not go through transformers' AttentionInterface")
