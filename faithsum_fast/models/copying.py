"""PROM on the engine: BART's forward pass with the gate and the copy mixture. models/prom.py is its plain form."""

from itertools import groupby
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from faithsum_fast.models.bart import Bart
from faithsum_fast.models.base import ForwardBatch, Source
from faithsum_fast.models.encoder_decoder import cross_of
from faithsum_fast.models.layout import Layout
from faithsum_fast.models.weights import Weights
from faithsum_fast.ops.backend import upload
from faithsum_fast.ops.copy import Sources, copy_mixture


class _Kept(NamedTuple):
    """Of one source, each padded to the model's context."""

    ids: Tensor  # sorted, as in Sources
    order: Tensor
    gate_terms: Tensor  # the gate is linear in the attended states, so each state is reduced to its term once
    indicator: Tensor


class Prom(Bart):
    """BART, and the few weights of the copy mechanism in fp32."""

    capturable = False  # each step gathers its sources' terms from a list

    @staticmethod
    def layout(config: Any) -> Layout:
        layout, shapes = Bart.layout(config), {"copy_gate": (1, 3 * config.d_model)}
        if config.mechanism == "prom":
            shapes |= {"copy_indicator": (2, config.d_model), "copy_weight": (1, 2)}
        for name, (outputs, inputs) in shapes.items():
            layout.add_tensor(f"{name}.weight", outputs, inputs)
            layout.add_tensor(f"{name}.bias", outputs)
        return layout

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        # Copied to align them. transformers can leave weights at any address, and torch's rounding depends on it.
        parameters = {name: x.float().clone() for name, x in weights.tensors.items() if name.startswith("copy_")}
        self._gate_context, self._gate_state, self._gate_input = parameters["copy_gate.weight"][0].chunk(3)
        self._gate_bias = parameters["copy_gate.bias"]
        self._probabilities = config.mixture == "probabilities"
        self._indicator = self._weights = None
        if config.mechanism == "prom":
            self._indicator = parameters["copy_indicator.weight"][1], parameters["copy_indicator.bias"][1]
            self._weights = torch.cat([parameters["copy_weight.weight"][0], parameters["copy_weight.bias"]])

    def _remember(self, source: Source, states: Tensor) -> None:
        states, padding = states.float(), (0, self.config.context - len(states))
        ids = torch.tensor([source.tokens])  # sorted on the host, so that nothing waits for the device
        ordered = Sources.of(F.pad(ids, padding), F.pad(torch.ones_like(ids), padding), self.config.vocabulary)
        gate_terms = F.pad(states @ self._gate_context, padding)
        indicator = gate_terms  # never read by a pointer-generator
        if self._indicator is not None:
            indicator = F.pad(torch.sigmoid(states @ self._indicator[0] + self._indicator[1]), padding)
        sorted_ids, order = (upload(table[0].numpy(), self.device) for table in (ordered.ids, ordered.order))
        source.for_copying = _Kept(sorted_ids, order, gate_terms, indicator)

    def forward(self, batch: ForwardBatch) -> Tensor:
        cross, embedded = cross_of(batch), self._decoder.embedding(batch.tokens, batch.positions)
        cross.key_weights = embedded.new_zeros(len(embedded), self.config.context)
        gate = embedded @ self._gate_input + self._gate_bias
        hidden = self._run_decoder(batch, embedded)
        gate_terms = torch.stack([source.for_copying.gate_terms for source in cross.sources])
        cross.gates = torch.sigmoid(gate + hidden.float() @ self._gate_state + (cross.key_weights * gate_terms).sum(1))
        return hidden

    def step_logits(self, batch: ForwardBatch, hidden: Tensor, rows: np.ndarray) -> Tensor:
        cross, index = cross_of(batch), upload(rows, self.device)
        assert cross.key_weights is not None and cross.gates is not None
        sources = [cross.sources[row] for row in rows]
        sharing = gcd(*(len(list(run)) for _, run in groupby(sources)))  # a document's beams, as a rule
        ids, order, _, indicators = map(
            torch.stack, zip(*(each.for_copying for each in sources[::sharing]), strict=True)
        )
        logits, attention, gates = (
            x.unflatten(0, (-1, sharing))
            for x in (self.logits(hidden[index]), cross.key_weights[index], cross.gates[index])
        )
        ordered, indicator = Sources(ids, order, self.config.vocabulary), None if self._weights is None else indicators
        return copy_mixture(logits, attention, gates, ordered, indicator, self._weights, self._probabilities).flatten(
            0, 1
        )
