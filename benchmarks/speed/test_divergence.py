"""How far each side's next-token distribution is from float32's, along the model's own summaries. Nothing is timed."""

from collections.abc import Callable, Sequence
from functools import partial

import pytest
import torch
from torch import Tensor

from benchmarks.peers.base import ALONE, Peer
from benchmarks.peers.catalogue import PEER_SIDES
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.peers.missing import BINDING
from benchmarks.quality.quantize_error import exact_summaries, log_probabilities
from benchmarks.speed.conftest import Figures, in_every_mode, mode_of, name_of
from faithsum_fast.engine.engine import Engine
from faithsum_fast.models.pretrained import load_model

Exact = Sequence[tuple[list[int], list[int], Tensor]]


@pytest.fixture(scope="module")
def exact(pytestconfig: pytest.Config, articles: list[str]) -> Exact:
    return exact_summaries(pytestconfig.getoption("model"), articles, pytestconfig.getoption("positions"))


@pytest.mark.parametrize("side", [*in_every_mode("ours"), *PEER_SIDES.values()], ids=name_of)
def test_divergence(side: str, request: pytest.FixtureRequest, figures: Figures, need: Callable[[str], None]) -> None:
    """A peer has the weights and settings with which it is fastest on one article."""
    need(side)
    logits: Callable[[Sequence[int], Sequence[int]], Tensor]
    if side in PEER_SIDES.values():
        peer: Peer = request.getfixturevalue("peers").fastest(side, ALONE)
        if isinstance(peer, LlamaCpp):
            need(BINDING)
        elif not peer.model.is_dir():
            pytest.skip("OpenVINO gives logits only for a model in its own format")
        logits, figures["settings"] = peer.logits, peer.label
    else:
        option = request.config.getoption
        ours = load_model(option("model"), option("dtype"), quantize=mode_of(side))
        logits, figures["weight_bytes"] = partial(log_probabilities, Engine(ours.model)), ours.model.weight_bytes
    divergences, same = [], []
    for prompt, summary, wanted in request.getfixturevalue("exact"):
        found = logits(prompt, summary).to(wanted).log_softmax(-1)
        assert found.shape == wanted.shape
        divergences.append((wanted.exp() * (wanted - found)).sum(1))
        same += (wanted.argmax(1) == found.argmax(1)).tolist()
    figures.update(divergence=float(torch.cat(divergences).mean()), same_best_token=(sum(same), len(same)))
