"""PROM as a transformers model: BART with a phrase-level copy mechanism. docs/prom.md gives the formulas."""

import math
from threading import get_ident
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, BartForConditionalGeneration
from transformers.modeling_outputs import Seq2SeqLMOutput

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.prom_config import PromConfig
from faithsum_fast.ops.copy import Sources, copy_mixture

OPEN_GATE_BIAS = 10.0  # 1 − σ(10) is 5e-5: too little to change a token, and enough for Adam to learn from
IGNORED = -100  # a label at padding


class PromForConditionalGeneration(BartForConditionalGeneration):
    config_class = PromConfig
    supports_gradient_checkpointing = False  # the copy mechanism reads states from inside the last layer

    def __init__(self, config: PromConfig) -> None:
        config.refuse_unknown()
        if config.decoder_layerdrop:
            raise FaithsumError("PROM needs its last decoder layer at every step: set decoder_layerdrop to 0")
        super().__init__(config)
        self.copy_gate = nn.Linear(3 * config.d_model, 1)
        if config.mechanism == "prom":
            self.copy_indicator, self.copy_weight = nn.Linear(config.d_model, 2), nn.Linear(2, 1)
            nn.init.normal_(self.copy_indicator.weight, std=0.02)
            nn.init.zeros_(self.copy_indicator.bias)

    @classmethod
    def from_bart(cls, bart: Any, open_gate: bool = False, **settings: Any) -> "PromForConditionalGeneration":
        """Adds a fresh copy mechanism to a loaded BART. With `open_gate` it starts out writing what BART does."""
        described = {
            name: value for name, value in bart.config.to_dict().items() if name not in ("model_type", "architectures")
        }
        model = cls(PromConfig(**described | settings))
        model.load_state_dict(model.state_dict() | bart.state_dict())
        model.generation_config = bart.generation_config
        if open_gate:
            nn.init.zeros_(model.copy_gate.weight)
            nn.init.constant_(model.copy_gate.bias, OPEN_GATE_BIAS)
        return model.to(bart.device, bart.dtype).train(bart.training)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        labels: Tensor | None = None,
        copy_labels: Tensor | None = None,
        copy_only: bool = False,
        decoder_source_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        """BART's forward pass, where `logits` is the mixture.

        copy_labels [batch, source] adds the indicator's loss; `copy_only` computes that alone, with no decoder.
        decoder_source_ids stands in for input_ids once the encoder has run.
        """
        ids = decoder_source_ids if input_ids is None else input_ids
        if ids is None:
            raise FaithsumError("PROM copies source tokens, so it needs `input_ids`")
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        if encoder_outputs is None:
            encoder_outputs = self.model.encoder(input_ids=ids, attention_mask=mask)
        source = encoder_outputs[0]
        indicators = self.indicators(source) if self.config.mechanism == "prom" else None
        copy_loss = None
        if copy_labels is not None and indicators is not None:
            # As in the authors' code, a softmax on top of two sigmoids; so this loss never falls below 0.313.
            copy_loss = F.cross_entropy(indicators[mask.bool()], copy_labels[mask.bool()])
        if copy_only:
            return Seq2SeqLMOutput(loss=copy_loss, encoder_last_hidden_state=source)

        if labels is not None:
            kwargs["use_cache"] = False
            if decoder_input_ids is None:
                decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        out, embedded, query, state = self._run_bart(
            attention_mask=mask, decoder_input_ids=decoder_input_ids, encoder_outputs=encoder_outputs, **kwargs
        )
        attention = self._cross_attention(query, source, mask)
        context = attention.to(source.dtype) @ source
        gate = self.copy_gate(torch.cat([context, state, embedded], -1)).to(attention.dtype).sigmoid()[..., 0]
        copy: dict[str, Any] = {"probabilities": self.config.mixture == "probabilities"}
        if indicators is not None:
            weights = torch.cat([self.copy_weight.weight[0], self.copy_weight.bias]).to(attention.dtype)
            copy |= {"indicator": indicators[..., 1], "weights": weights}
        logits = copy_mixture(out.logits, attention, gate, Sources.of(ids, mask, out.logits.shape[-1]), **copy)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED)
        if loss is not None and copy_loss is not None:
            loss = loss + self.config.copy_loss_weight * copy_loss
        return Seq2SeqLMOutput(**{**out, "loss": loss, "logits": logits})

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' own decoding. It drops the source ids after the encoder, so they go along by another name."""
        kwargs.setdefault("decoder_source_ids", kwargs.get("input_ids") if inputs is None else inputs)
        return super().generate(inputs, *args, **kwargs)

    def indicators(self, source: Tensor) -> Tensor:
        """Encoder states [batch, source, width] to two sigmoids [batch, source, 2]; the second says "copy"."""
        scores = self.copy_indicator(source)
        return scores.to(torch.promote_types(scores.dtype, torch.float32)).sigmoid()

    def _run_bart(self, **inputs: Any) -> tuple[Any, Tensor, Tensor, Tensor]:
        """BART's output, the embeddings before their norm, the last cross-attention's queries and the final states."""
        decoder = self.model.decoder
        seen: dict[str, Tensor] = {}
        thread = get_ident()

        def keep(name: str, tensor: Tensor) -> None:
            if get_ident() == thread:  # the hooks also fire for other threads, and for DataParallel's replicas
                seen[name] = tensor

        with (
            decoder.layernorm_embedding.register_forward_pre_hook(lambda _, args: keep("embedded", args[0])),
            decoder.layers[-1].encoder_attn.q_proj.register_forward_hook(lambda _, __, out: keep("query", out)),
            self.lm_head.register_forward_pre_hook(lambda _, args: keep("state", args[0])),
        ):
            out = super().forward(**inputs | {"return_dict": True})
        return out, seen["embedded"], seen["query"], seen["state"]

    def _cross_attention(self, query: Tensor, source: Tensor, mask: Tensor) -> Tensor:
        """The last layer's weights before dropout, averaged over heads: [batch, steps, source], in fp32 at least."""
        layer = self.model.decoder.layers[-1].encoder_attn
        # Queries go back through the key projection, so a decoding step does not project the whole source again.
        # The keys' bias adds the same to every score of a head.
        heads = query.unflatten(-1, (layer.num_heads, -1)) * layer.scaling
        reaching = torch.einsum("bthd,hdw->bthw", heads, layer.k_proj.weight.unflatten(0, (layer.num_heads, -1)))
        scores = torch.einsum("bthw,bsw->bths", reaching, source)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return scores.masked_fill(~mask.bool()[:, None, None], -math.inf).softmax(-1).mean(2)


AutoModelForSeq2SeqLM.register(PromConfig, PromForConditionalGeneration)
