"""Models by name: built from a config and files of weights, they must equal what transformers loads."""

import copy
import json
import multiprocessing
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedModel

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.models import checkpoint
from faithsum_fast.models.info import ModelInfo
from faithsum_fast.models.llama import Llama
from faithsum_fast.models.loading import load
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.models.sizes import weight_bytes
from faithsum_fast.ops.backend import TWIN, use_backend
from faithsum_fast.profiling.random_models import TINY
from faithsum_fast.prom import PromForConditionalGeneration as Prom
from tests.support import DOCUMENTS, OWN_FAMILIES, SMOL, tiny_bart, tiny_model

WEIGHTS = "model.safetensors"


def save(folder, model, tokenizer, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


def edit_weights(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()})
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def answer(summarizer):
    return summarizer.summarize(DOCUMENTS[0], max_new_tokens=6).to_dict()


def assert_loads_as_in_transformers(folder, dtype="float32"):
    """On the run that fills the disk cache, and on one that reads it."""
    module, tokenizer = load(folder, dtype, "cpu")
    expected, info = answer(Summarizer(module, tokenizer)), ModelInfo.of(module, tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreTrainedModel, "__init__", lambda *_, **__: pytest.fail("a transformers model was built"))
        assert answer(Summarizer.from_pretrained(folder, dtype, "cpu")) == expected
        patch.setattr(checkpoint.CheckpointWeights, "__init__", lambda *_: pytest.fail("the cache was not used"))
        assert answer(Summarizer.from_pretrained(folder, dtype, "cpu")) == expected
        loaded = load_model(folder, dtype, "cpu")
    assert loaded.info == info
    assert weight_bytes(module.config, module.dtype, False) == (pytest.approx(loaded.model.weight_bytes, rel=0.02), 0)


@pytest.mark.parametrize("family", OWN_FAMILIES)
def test_each_family_from_shards(tmp_path, tokenizer, family):
    save(tmp_path, tiny_model(family), tokenizer, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as_in_transformers(tmp_path)
    assert isinstance(load_model(tmp_path, "float32", "cpu").model, Llama)


@pytest.mark.parametrize(
    ("stored", "dtype"), [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")]
)
def test_other_dtypes(tmp_path, tokenizer, stored, dtype):
    assert_loads_as_in_transformers(save(tmp_path, tiny_model("qwen2", getattr(torch, stored)), tokenizer), dtype)


@pytest.mark.parametrize("kind", ["bart", "untied", "relu", "body only", "old settings", "prom", "pointer-generator"])
def test_bart_and_prom(tmp_path, bart_tokenizer, kind):
    more = {"untied": {"tie_word_embeddings": False}, "relu": {"activation_function": "relu", "scale_embedding": True}}
    model = tiny_bart(**more.get(kind, {}))
    if kind in ("prom", "pointer-generator"):
        model = Prom.from_bart(model, mechanism=kind, prefix=" ")
    save(tmp_path, model.model if kind == "body only" else model, bart_tokenizer)
    if kind == "old settings":
        (tmp_path / "generation_config.json").unlink()
        edit_config(tmp_path, num_beams=3, task_specific_params={"summarization": {"no_repeat_ngram_size": 2}})
    assert_loads_as_in_transformers(tmp_path)


def test_a_newer_prom_format_is_refused(tmp_path, bart_tokenizer):
    edit_config(save(tmp_path, Prom.from_bart(tiny_bart()), bart_tokenizer), prom_format=2)
    with pytest.raises(FaithsumError, match="PROM format 2"):
        load_model(tmp_path)


def test_a_bart_classifier(tmp_path, bart_tokenizer):
    from transformers import BartForSequenceClassification

    model = BartForSequenceClassification(tiny_bart(num_labels=3).config).eval()
    save(tmp_path, model, bart_tokenizer)
    pairs = [(DOCUMENTS[0], DOCUMENTS[2])]
    expected = PairClassifier("tiny", model, bart_tokenizer).probabilities(pairs)
    for _ in range(2):
        assert (PairClassifier.load(tmp_path, "float32", "cpu").probabilities(pairs) == expected).all()


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {"type": "dynamic", "factor": 4.0},
        {"type": "yarn", **ORIGINAL},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8, **ORIGINAL},
    ],
    ids=["none", "linear", "dynamic", "yarn", "llama3", "longrope"],
)
def test_older_configs_of_the_rotary_embedding(tmp_path, tokenizer, llama, scaling):
    edit_config(save(tmp_path, llama, tokenizer), ["rope_parameters"], rope_theta=777.0, rope_scaling=scaling)
    assert_loads_as_in_transformers(tmp_path)


def test_a_config_that_relies_on_defaults(tmp_path, tokenizer):
    save(tmp_path, tiny_model("llama", num_key_value_heads=4), tokenizer)
    left_out = "rope_parameters head_dim num_key_value_heads rms_norm_eps hidden_act tie_word_embeddings mlp_bias"
    edit_config(tmp_path, left_out.split())  # the file's biases of the feed-forward layers are now ignored
    (tmp_path / "generation_config.json").unlink()
    assert_loads_as_in_transformers(tmp_path)


@pytest.mark.parametrize("form", ["zip", "older", "shards"])
def test_pickled_weights(tmp_path, tokenizer, form):
    model = tiny_model("qwen2", hidden_size=128)
    (save(tmp_path, model, tokenizer) / WEIGHTS).unlink()
    tensors = model.state_dict()
    if form == "shards":
        files = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
        for file in set(files.values()):
            torch.save({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "zip")
    assert_loads_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
        lambda tensors: {f"model.{name}": tensor for name, tensor in tensors.items()},
        lambda tensors: {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()},
        lambda tensors: tensors | {"lm_head.weight": torch.randn(600, 64)},
        lambda tensors: tensors | {"value_head.weight": torch.randn(3, 64)},
    ],
    ids=["no prefix", "two prefixes", "only the head of the tied pair", "tied but different", "unused weights"],
)
def test_other_names_in_a_checkpoint(tmp_path, tokenizer, change):
    edit_weights(save(tmp_path, tiny_model("qwen2"), tokenizer), change)
    assert_loads_as_in_transformers(tmp_path)


@pytest.mark.parametrize(("family", "more"), [("gpt2", {}), ("mixtral", {}), ("llama", {"hidden_act": "gelu"})])
def test_other_architectures_go_through_the_adapter(tmp_path, tokenizer, family, more):
    save(tmp_path, tiny_model(family, **more), tokenizer)
    expected = answer(Summarizer(*load(tmp_path, "float32", "cpu")))
    assert answer(Summarizer.from_pretrained(tmp_path, "float32", "cpu")) == expected


def test_weights_that_are_not_packed(tmp_path, tokenizer, monkeypatch):
    """A GPU takes this route too."""
    monkeypatch.setenv("FAITHSUM_CACHE", str(tmp_path / "cache"))
    folder = save(tmp_path / "model", tiny_model("qwen2"), tokenizer)
    with use_backend(TWIN):
        expected = answer(Summarizer(*load(folder, "float32", "cpu")))
        assert [answer(Summarizer.from_pretrained(folder, "float32", "cpu")) for _ in range(2)] == [expected] * 2
    assert list(tmp_path.glob("cache/*/*.description")) and not list(tmp_path.glob("cache/*/*.weights"))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit_weights(f, lambda t: {k: v for k, v in t.items() if k != NORM}), f"no weights for {NORM}"),
        (
            lambda f: edit_weights(f, lambda t: t | {NORM: torch.ones(3)}),
            r"shape \[3\], and its config asks for \[64\]",
        ),
        (lambda f: edit_weights(f, lambda t: t | {NORM: t[NORM].to(torch.int8)}), "quantised weights"),
        (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]), "cannot load the model"),
        (lambda f: (f / WEIGHTS).unlink(), "it has no model.safetensors or pytorch_model.bin"),
        (lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"), None),
        (lambda f: (f / WEIGHTS).rename(f / "model.safetensors.index.json"), "is no index of shards"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "LoRA"),
        (lambda f: edit_config(f, rope_parameters={"rope_type": "odd", "rope_theta": 9.0}), "odd"),
    ],
    ids=["missing", "misshapen", "integers", "cut", "no file", "empty bin", "bad index", "lora", "rope"],
)
def test_a_bad_checkpoint_is_named(tmp_path, llama, tokenizer, spoil, message):
    spoil(save(tmp_path, llama, tokenizer))
    if message is None:
        (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(FaithsumError, match=message or "pytorch_model.bin is damaged"):
        load_model(tmp_path)


def test_a_missing_shard_is_named(tmp_path, llama, tokenizer):
    shard = min(save(tmp_path, llama, tokenizer, max_shard_size="100KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(FaithsumError, match=f"its shard {shard.name} is missing"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "more", "cause"),
    [
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised models"),
        ("marian", {}, "not a decoder-only language model, BART"),
        ("mamba", {}, "recurrent|linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
        ("bloom", {}, "AttentionInterface"),
        ("bert", {}, "bidirectional|attention mask"),
        ("deepseek_v3", {"num_key_value_heads": 4, "head_dim": 64}, "heads differ in size"),
    ],
)
def test_a_config_is_enough_to_refuse(tmp_path, tokenizer, family, more, cause):
    """The folder has no weights, so any attempt to read them would give another error."""
    save(tmp_path, AutoConfig.for_model(family, **TINY | {"pad_token_id": 0} | more), tokenizer)
    with pytest.raises(FaithsumError, match=cause):
        Summarizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_mapped_model_is_copied_pickled_and_forked(tmp_path, tokenizer, bart_tokenizer, llama, kind):
    save(tmp_path, *((llama, tokenizer) if kind == "llama" else (tiny_bart(), bart_tokenizer)))
    summarizer = Summarizer.from_pretrained(tmp_path, "float32", "cpu")
    pickled, expected = pickle.dumps(summarizer), answer(summarizer)
    assert len(pickled) < 2 * (tmp_path / WEIGHTS).stat().st_size + 100_000
    assert answer(pickle.loads(pickled)) == answer(copy.deepcopy(summarizer)) == expected

    def in_child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        sys.exit(answer(summarizer)["token_ids"] != expected["token_ids"])

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_warm_run_imports_no_large_package_but_torch():
    load_model(SMOL, "bfloat16", "cpu")
    command = ["-X", "importtime", "-m", "faithsum_fast", "summarize", "--model", SMOL, "--max-new-tokens", "2"]
    done = subprocess.run([sys.executable, *command, "--device", "cpu"], input=b"One. Two.", capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0 and "torch" in imported
    assert not imported & {"transformers", "nltk", "scipy", "sklearn", "pandas", "torch._dynamo", "sympy", "triton"}


def test_a_real_model_keeps_its_fingerprint(smol):
    loaded = load_model(SMOL, "bfloat16", "cpu")
    assert loaded.info == ModelInfo.of(*smol)
