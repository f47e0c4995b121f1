import gc
import weakref
from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from transformers import AutoConfig

from faithsum_fast import FaithsumError, Summarizer, generate
from tests.support import DOCUMENTS, OWN_FAMILIES, prepare, tiny_model

IDS = torch.arange(10, 130)[None]


def last_logits(model, ids=IDS):
    return generate(model, ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]


@pytest.mark.parametrize("family", [*OWN_FAMILIES, "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_at_most_twice_as_much_as_transformers(family, dtype):
    exact, ids = tiny_model(family), torch.randint(3, 600, (8, 120), generator=torch.Generator().manual_seed(0))
    half = tiny_model(family, dtype)
    half.load_state_dict(exact.state_dict())
    expected = exact(ids).logits[:, -1]
    assert (last_logits(half, ids) - expected).norm() <= 2 * (half(ids).logits[:, -1] - expected).norm()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_callers_model_is_unchanged(tokenizer, family):
    model = tiny_model(family)
    before, config, weights = model(IDS).logits, model.config.to_dict(), deepcopy(model.state_dict())
    implementation = model.config._attn_implementation
    Summarizer(model, tokenizer).summarize(DOCUMENTS[0], max_new_tokens=3)
    last_logits(model)
    assert torch.equal(model(IDS).logits, before)
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, implementation)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(1.5),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data[3, 5].add_(2.0),
        lambda weight: weight.data.copy_(weight.roll(1, 0)),
        lambda weight: weight.data.copy_(weight.roll(2, 1)),
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    ],
    ids=["scaled", "negated", "one value", "rows moved", "columns moved", "replaced"],
)
def test_set_up_is_kept_until_the_weights_change(family, change):
    model = tiny_model(family)
    first = prepare(model)
    assert prepare(model) is first
    change([weight for weight in model.parameters() if weight.ndim == 2][3])
    assert prepare(model) is not first
    torch.testing.assert_close(last_logits(model), model(IDS).logits[:, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_set_up_is_freed_with_the_model(family):
    model = tiny_model(family)
    prepared = weakref.ref(prepare(model))
    del model
    gc.collect()
    gc.collect()
    assert prepared() is None


def test_lora_is_refused_by_name_until_it_is_merged():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model("llama"), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for wrapped in (model, model.get_base_model()):
        with pytest.raises(FaithsumError, match="LoRA"):
            last_logits(wrapped)
    expected = model(IDS).logits[:, -1]
    torch.testing.assert_close(last_logits(model.merge_and_unload()), expected, rtol=0, atol=1e-4)


def test_altered_layers_are_refused_by_name():
    class Linear8bit(torch.nn.Linear):
        pass

    model = tiny_model("llama")
    hook = model.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(FaithsumError, match=r"forward hooks .* model\.layers\.0"):
        prepare(model)
    hook.remove()
    model.model.layers[1].mlp.up_proj = Linear8bit(64, 88)
    with pytest.raises(FaithsumError, match=r"quantised .* model\.layers\.1\.mlp\.up_proj is a .*Linear8bit"):
        prepare(model)


@pytest.mark.parametrize(
    ("family", "more", "cause"),
    [
        ("mamba", {}, "recurrent|linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
        ("bloom", {}, "AttentionInterface"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(family, more, cause):
    with pytest.raises(FaithsumError, match=f"is not supported: .*({cause})"):
        prepare(tiny_model(family, **more))


def test_a_model_that_mixes_tokens_outside_attention_fails_the_probe(monkeypatch):
    model = tiny_model("gemma")
    mlp = type(model.model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(FaithsumError, match="mixes tokens outside attention"):
        prepare(model)


@pytest.mark.parametrize("seed", range(8))
def test_rounding_that_changes_an_expert_is_no_fault(seed):
    model = tiny_model("mixtral", torch.bfloat16, num_local_experts=8)
    torch.manual_seed(seed)
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        matrix.normal_(std=0.2)
    assert prepare(model).config.layers == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_reads_only_the_token_before_fails_the_probe(monkeypatch, dtype):
    model = tiny_model("gemma", dtype)
    mlp = type(model.model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x + torch.cat([0 * x[:, :1], x[:, :-1]], 1)))
    with pytest.raises(FaithsumError, match="mixes tokens outside attention"):
        prepare(model)


def test_folders_that_hold_no_usable_model(tmp_path, tokenizer):
    with pytest.raises(FaithsumError, match="cannot load the model"):
        Summarizer.from_pretrained(tmp_path)
    AutoConfig.for_model("marian").save_pretrained(tmp_path)
    with pytest.raises(FaithsumError, match="architecture marian is not supported"):
        Summarizer.from_pretrained(tmp_path)
    tiny_model("llama").model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(FaithsumError, match=r"no weights for lm_head\.weight"):
        Summarizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("error", "message"), [(GatedRepoError, "it is gated"), (RepositoryNotFoundError, "no such folder or hub model")]
)
def test_hub_refusals(monkeypatch, error, message):
    def refuse(*_, **__):
        raise error("401", response=Mock(status_code=401, headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(FaithsumError, match=message):
        Summarizer.from_pretrained("some-lab/some-model")
