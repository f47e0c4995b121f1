import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from tokenizers import Tokenizer

from faithsum_fast import Summarizer
from faithsum_fast.cli import main
from faithsum_fast.errors import FaithsumError
from faithsum_fast.models import pretrained
from faithsum_fast.models.gguf_tokenizer import end_tokens_of, tokenizer_fields
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.tokenizer import StoredTokenizer
from tests.support import DOCUMENTS, tiny_model

gguf = pytest.importorskip("gguf")

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
MODELS = {
    "llama": {},
    "mistral": {"rope_parameters": LINEAR},
    "qwen2": NO_WINDOW | {"rope_parameters": YARN},
    "qwen3": {},
    "smollm3": NO_WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}


def write_gguf(path, model, tokenizer, kind="F32", metadata=(), tensors=()):
    """As llama.cpp's converter would. Returns the weights as they were rounded. A value of None leaves a key out."""
    config, rope = model.config, model.config.rope_parameters
    family = config.model_type.replace("mistral", "llama")
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": (dim := model.model.layers[0].self_attn.head_dim),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    stored, rounded = {}, {}
    if rope["rope_type"] == "llama3":
        stored["rope_freqs.weight"] = rope["rope_theta"] ** -(np.arange(0, dim, 2, dtype=np.float32) / dim)
        stored["rope_freqs.weight"] /= model.model.rotary_emb.inv_freq.numpy()
    elif rope["rope_type"] != "default":
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]],
        "eos_token_id": tokenizer.eos_token_id,
    }
    fields = {f"{family}.{key}": value for key, value in own.items()}
    fields |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    fields |= {"tokenizer.chat_template": tokenizer.chat_template, "general.architecture": family} | dict(metadata)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    kinds = {}
    for name, parameter in model.named_parameters():
        its_name, values = names.get_name(name, try_suffixes=(".weight", ".bias")), parameter.detach().numpy()
        kinds[its_name] = its_kind = gguf.GGMLQuantizationType[kind if values.shape[1:] == (64,) else "F32"]
        data = gguf.quantize(values, its_kind)
        rounded[name] = torch.tensor(gguf.dequantize(data, its_kind))
        if family in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            within = [row for pair in range(dim // 2) for row in (pair, pair + dim // 2)]
            data = data[[head + row for head in range(0, len(data), dim) for row in within]]
        stored[its_name] = data
    for name, data in (stored | dict(tensors)).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kinds.get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_same_summary(summarizer, expected):
    found, wanted = (
        each.summarize(DOCUMENTS[0], attribution="attention", max_new_tokens=6) for each in (summarizer, expected)
    )
    assert found.token_ids == wanted.token_ids
    assert found.scores == pytest.approx(wanted.scores, rel=1e-3)


@pytest.mark.parametrize("family", MODELS)
def test_a_file_gives_its_models_summary(family, path, tokenizer):
    write_gguf(path, model := tiny_model(family, **MODELS[family]), tokenizer)
    assert_same_summary(Summarizer.from_pretrained(path, "float32", "cpu"), Summarizer(model, tokenizer))


@pytest.mark.parametrize(("kind", "quantize"), [("F16", None), ("BF16", None), ("Q8_0", "int8"), ("Q4_0", None)])
def test_stored_weights_keep_their_rounded_values(kind, quantize, path, tokenizer):
    model = tiny_model("llama")
    model.load_state_dict(write_gguf(path, model, tokenizer, kind))
    loaded = Summarizer.from_pretrained(path, "float32", "cpu", quantize=quantize)
    assert_same_summary(loaded, Summarizer(model, tokenizer, quantize))


def test_an_exact_file_finds_its_models_calibration(path, llama, tokenizer, model_folder):
    write_gguf(path, llama, tokenizer)
    assert load_model(path).info.fingerprint == load_model(model_folder).info.fingerprint


def test_a_later_run_reads_only_the_cache_until_the_file_changes(path, llama, tokenizer):
    write_gguf(path, llama, tokenizer)
    write_gguf(neighbour := path.with_name("no-ending"), tiny_model("qwen3"), tokenizer)
    first, other = (load_model(each, "float32", "cpu").info for each in (path, neighbour))
    with patch.object(pretrained, "describe_gguf", None), patch.object(pretrained, "GgufTensors", None):
        assert load_model(path, "float32", "cpu").info == first
    path.write_bytes(neighbour.read_bytes())
    assert load_model(path, "float32", "cpu").info.fingerprint == other.fingerprint != first.fingerprint


def test_the_command_takes_a_file(path, llama, tokenizer, model_folder):
    write_gguf(path, llama, tokenizer)
    (article := path.with_name("article.txt")).write_text(DOCUMENTS[0], "utf-8")
    command = ["summarize", str(article), "--max-new-tokens", "4", "--dtype", "float32", "--model"]
    found, wanted = (CliRunner().invoke(main, [*command, str(model)]) for model in (path, model_folder))
    assert (found.exit_code, found.stdout) == (0, wanted.stdout)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "the architecture gemma3 is not supported"),
        ({"general.type": "adapter"}, {}, "no whole model"),
        ({"split.count": 3}, {}, "one of 3 parts"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.block_count": None}, {}, "it has no llama.block_count"),
        ({"llama.block_count": "two"}, {}, "num_hidden_layers' expected int"),
        ({"llama.rope.dimension_count": 4}, {}, "part of each head"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "unknown type 'longrope'"),
        ({"llama.feed_forward_length": 32}, {}, "has the shape"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "unsupported type 'rwkv'"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "by the rule 'falcon'"),
        ({"tokenizer.ggml.merges": ["no-such pieces"]}, {}, "tokenizer is damaged"),
        ({}, {"blk.1.ffn_up.weight": None}, "no weights for model.layers.1.mlp.up_proj"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "attn_sinks.weight has no place"),
    ],
)
def test_what_cannot_be_run_is_refused(metadata, tensors, message, path, llama, tokenizer):
    write_gguf(path, llama, tokenizer, metadata=metadata, tensors=tensors)
    with pytest.raises(FaithsumError, match=f"cannot load the model .*model.gguf: .*{message}"):
        load_model(path)


def test_a_missing_foreign_or_cut_file_is_refused(path, llama, tokenizer):
    with pytest.raises(FaithsumError, match="no such file"):
        load_model(path)
    write_gguf(path, llama, tokenizer)
    with pytest.raises(FaithsumError, match="is a file"):
        load_model(path, revision="main")
    whole = path.read_bytes()
    for size in (4, 30, 2000, whole.index(b"token_type") + 100, len(whole) // 2, len(whole) - 100):
        path.write_bytes(whole[:size])
        with pytest.raises(FaithsumError, match="cut short"):
            load_model(path)
    for content in (b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(FaithsumError, match="not a GGUF file"):
            load_model(path)


def vocabulary(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", ["IT", "'", "S", " 12345", ".", "\n"]),
        ("smollm", ["IT", "'", "S", " ", *"12345", ".", "\n"]),
        ("llama-bpe", ["IT", "'S", " ", "123", "45", ".\n"]),
        ("qwen2", ["IT", "'S", " ", *"12345", ".\n"]),
    ],
)
def test_words_are_cut_by_the_named_rule(rule, words):
    fields = tokenizer_fields(vocabulary(model="gpt2", pre=rule, tokens=["a"], token_type=[1], merges=[]))
    text = "".join(words)
    cut = Tokenizer.from_str(fields["backend"]).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cut] == words


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    types, scores = [2, 3, 3, 6, 6, *[1] * 7], [*[0.0] * 9, -2.0, -1.0, -3.0]
    metadata = vocabulary(model="llama", tokens=tokens, token_type=types, scores=scores, bos_token_id=1)
    encoder = ChatEncoder(StoredTokenizer(**tokenizer_fields(metadata)))
    ids = encoder.encode("abc abé").ids
    assert [tokens[index] for index in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert encoder.decode(ids) == "abc abé"
    assert 2 not in encoder.encode("a</s>").ids


def test_the_templates_end_of_turn_ends_a_summary():
    metadata = vocabulary(tokens=["<|end_of_text|>", "<|eot_id|>", "<|im_end|>"], eos_token_id=0)
    assert end_tokens_of(metadata) == [0]
    assert end_tokens_of(metadata | {"tokenizer.chat_template": "{{ content }}<|eot_id|>"}) == [0, 1]
