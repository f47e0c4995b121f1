import json
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from unittest.mock import patch

import torch

from faithsum_fast.calls.ordered import in_order
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.engine.config import EngineConfig, Quota
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.replay import Recordings
from faithsum_fast.profiling.random_models import TINY, TINY_BART, random_model
from faithsum_fast.profiling.stand_ins import END_TOKEN, LLAMA3_ROPE
from faithsum_fast.reference.agreement import SCORE_TOLERANCE, score_error, verdict
from faithsum_fast.text.sentences import split_sentences

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = files("faithsum_fast") / "data" / "samples.jsonl"
ARTICLES = [json.loads(line)["document"] for line in SAMPLES.read_text("utf-8").splitlines()]
OWN_FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"sliding_window": 90},
    "qwen2": {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 70, "mlp_bias": True},
}
ADAPTED_FAMILIES = {
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
    "phi3": {"sliding_window": 80},
    "gemma": {},
    "gemma2": {
        "sliding_window": 60,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 16,
    },
    "gemma3_text": {
        "sliding_window": 60,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 16,
    },
    "granite": {
        "logits_scaling": 0.5,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.3,
    },
    "gpt_neox": {"num_key_value_heads": 4},
    "opt": {"num_key_value_heads": 4, "ffn_dim": 88, "word_embed_proj_dim": 64, "init_std": 0.2},
    "mixtral": {"num_local_experts": 4, "sliding_window": 70},
}


def tiny_model(family, dtype=torch.float32, device="cpu", **more):
    model = random_model(family, TINY | (OWN_FAMILIES | ADAPTED_FAMILIES).get(family, {}) | more, dtype, str(device))
    if family == "gemma2":
        model.set_attn_implementation("eager")  # transformers' SDPA leaves out the soft cap
    return model


def tiny_bart(device="cpu", **more):
    model = random_model("bart", TINY_BART | more, device=str(device))
    model.final_logits_bias.normal_()
    model.final_logits_bias[0, END_TOKEN] = 4  # so that texts end at various lengths
    return model


def opening(article, sentences):
    text = ARTICLES[article]
    return text[: split_sentences(text)[sentences - 1][1]]


DOCUMENTS = [opening(0, 4), opening(2, 7), opening(3, 1), opening(4, 5)]


def assert_close(found, expected, dtype):
    """Allows a few roundings in the dtype, at the scale of the largest value."""
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    scale = max(1e-3, float(expected.float().nan_to_num(neginf=0).abs().max()))
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=tolerance * scale)


def assert_agrees(result, expected, source="attention"):
    assert result.error is None
    assert verdict(result.token_ids, expected) != "different", (result.token_ids, expected.tokens)
    assert score_error(result, expected, source) <= SCORE_TOLERANCE[source]
    if source != "generative":
        assert (result.key_sentences or []) == expected.key_sentences


@contextmanager
def recorded_steps():
    """The steps as the engine plans them, before any padding."""
    steps, forward = [], Recordings.forward

    def record(self, step):
        steps.append(step)
        return forward(self, step)

    with patch.object(Recordings, "forward", record):
        yield steps


def prepare(model):
    return engine_for(model).model


def new_engine(model, **config):
    return Engine(model, replace(EngineConfig.of(model), **config))


def run_on(engine, recipes, cache_tokens=10**6):
    quota = Quota(engine.config.batch_size, cache_tokens)
    return list(in_order(engine, quota, recipes, lambda recipe, _: recipe))
