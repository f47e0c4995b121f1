"""T5, Pegasus and mBART on the engine, against transformers. test_bart.py covers the search that they share."""

import json
import pickle

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing
from torch.nn.utils.rnn import pad_sequence
from transformers import T5Tokenizer
from transformers.models.t5.modeling_t5 import T5Attention

from faithsum_fast import FaithsumError, Summarizer, generate, pipeline
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.cli import main
from faithsum_fast.engine.requests import Generate, Search
from faithsum_fast.models.loading import load
from faithsum_fast.models.t5 import position_bias
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.profiling.random_models import TINY_BART, random_model
from faithsum_fast.profiling.stand_ins import END_TOKEN, small_tokenizer
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import Document
from tests.engine.test_replay import assert_replays_equal_eager
from tests.models.test_loading import assert_loads_as_in_transformers, save
from tests.support import DOCUMENTS, prepare, tiny_bart

LANGUAGE = 1  # stands for one of mBART's language codes
T5 = {"vocab_size": 600, "d_model": 32, "d_kv": 12, "d_ff": 40, "num_heads": 3, "num_layers": 3}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0, "relative_attention_max_distance": 40}
T5 |= {"task_specific_params": {"summarization": {"prefix": "summarize: "}}}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SCALED = TINY_BART | {"scale_embedding": True}
KINDS = {  # the family, its shape, and how its tokenizer frames a text
    "t5": ("t5", T5, "$A end"),
    "flan-t5": ("t5", FLAN, "$A end"),
    "mt5": ("mt5", FLAN | {"feed_forward_proj": "gated-relu"}, "$A end"),
    "pegasus": ("pegasus", SCALED | {"activation_function": "relu", "forced_eos_token_id": END_TOKEN}, "$A end"),
    "mbart": ("mbart", SCALED | {"decoder_start_token_id": LANGUAGE}, "$A end language"),
    "mbart-50": ("mbart", SCALED | {"decoder_start_token_id": END_TOKEN}, "language $A end"),
}
SEARCH = {"num_beams": 3, "max_new_tokens": 12, "min_new_tokens": 3, "no_repeat_ngram_size": 2, "length_penalty": 2.0}


def parts(kind, device="cpu"):
    family, shape, frame = KINDS[kind]
    model, tokenizer = random_model(family, shape, device=str(device)), small_tokenizer()
    if kind in ("flan-t5", "mt5"):  # as in their checkpoints, the output layer is not the embedding
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.shared.weight), requires_grad=False)
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name or name.endswith("Attention.q.weight"):
            parameter *= 6  # so that attention is uneven
    model.generation_config.update(**SEARCH, forced_bos_token_id=LANGUAGE if kind == "mbart-50" else None)
    specials = [("end", END_TOKEN), ("language", LANGUAGE)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=frame, special_tokens=specials)
    tokenizer.chat_template = None
    return model, tokenizer


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    return parts(request.param)


def prefix_of(model):
    return "summarize: " if model.config.model_type in ("t5", "mt5") else ""


def ids_of(model, tokenizer, text, **options):
    return tokenizer(prefix_of(model) + text, return_tensors="pt", **options).input_ids


def test_beam_search_gives_transformers_tokens(pair):
    model, tokenizer = pair
    inputs = [ids_of(*pair, text) for text in DOCUMENTS]
    expected = [model.generate(ids)[0].tolist() for ids in inputs]
    assert len(set(map(tuple, expected))) > 1
    assert [each.token_ids for each in Summarizer(*pair).summarize(DOCUMENTS)] == [ids[1:] for ids in expected]
    piped = pipeline(model=model, tokenizer=tokenizer)(DOCUMENTS[0], return_tensors=True)
    assert piped == [{"summary_token_ids": expected[0]}]
    padded = pad_sequence([ids[0] for ids in inputs], batch_first=True)
    batch = {"input_ids": padded, "attention_mask": (padded != 0).long()}
    assert torch.equal(generate(model, **batch), model.generate(**batch))


def test_citing_reads_cross_attention(pair):
    (model, tokenizer), text, summary = pair, DOCUMENTS[0], "It was late. They left."
    result = Summarizer(*pair).cite(text, summary, attribution="attention")
    opening = [model.config.decoder_start_token_id] + [LANGUAGE] * bool(model.generation_config.forced_bos_token_id)
    answer = torch.tensor([opening + tokenizer(summary, add_special_tokens=False).input_ids])
    model.set_attn_implementation("eager")
    for stack in (model.get_encoder(), model.get_decoder()):
        stack.config._attn_implementation = "eager"  # T5's stacks have their own configs
    out = model(ids_of(*pair, text), decoder_input_ids=answer, output_attentions=True)
    weights = torch.cat(out.cross_attentions).mean((0, 1))[len(opening) :]
    offsets = torch.tensor(tokenizer(prefix_of(model) + text, return_offsets_mapping=True).offset_mapping)
    starts, ends = (offsets - len(prefix_of(model))).T
    inside = [(ends > start) & (starts < end) for start, end in Document.split(text).spans]
    assert result.scores == pytest.approx([weights[:, each].mean(1).max().item() for each in inside], rel=1e-3)
    assert len(result.citations) == 2


def test_loading_by_name(pair, tmp_path):
    assert_loads_as_in_transformers(save(tmp_path, *pair))
    summarizer = pickle.loads(pickle.dumps(Summarizer.from_pretrained(tmp_path, "float32", "cpu")))
    assert summarizer.summarize(DOCUMENTS[2]).token_ids == pair[0].generate(ids_of(*pair, DOCUMENTS[2]))[0, 1:].tolist()


def test_pegasus_needs_no_stored_positions(tmp_path):
    model, tokenizer = parts("pegasus")
    path = save(tmp_path, model, tokenizer) / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if "embed_positions" not in name}, path)
    expected = model.generate(ids_of(model, tokenizer, DOCUMENTS[0]))[0, 1:].tolist()
    for summarizer in (
        Summarizer.from_pretrained(tmp_path, "float32", "cpu"),
        Summarizer(*load(tmp_path, "float32", "cpu")),
    ):
        assert summarizer.summarize(DOCUMENTS[0]).token_ids == expected


def logits_of(model, **options):
    ids, steps = torch.arange(3, 63, device=model.device)[None], {"num_beams": 1, "max_new_tokens": 3}
    run = model.generate if options.pop("plain", False) else lambda *args, **more: generate(model, *args, **more)
    return torch.cat(run(ids, **steps, output_logits=True, return_dict_in_generate=True, **options).logits).float()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flan-t5", "pegasus"])
def test_each_set_of_kernels(kind, device):
    model, _ = parts(kind, device)
    torch.testing.assert_close(logits_of(model), logits_of(model, plain=True), rtol=0, atol=2e-3)


def test_int8_stays_near(pair):
    exact, rounded = (logits_of(pair[0], quantize=quantize)[0] for quantize in (None, "int8"))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.25


@pytest.mark.parametrize("kind", ["t5", "flan-t5"])
def test_float16_survives_t5s_large_feed_forward_outputs(kind, tmp_path):
    model, tokenizer = parts(kind)
    dense, peaks = model.encoder.block[1].layer[1].DenseReluDense, []
    dense.wo.weight *= 50_000
    with dense.register_forward_hook(lambda _, __, out: peaks.append(out.abs().max())):
        expected = logits_of(model, plain=True)[0]
    assert peaks[0] > torch.finfo(torch.float16).max
    half, _ = load(save(tmp_path, model, tokenizer), "float16", "cpu")
    assert (logits_of(half)[0] - expected).norm() < 0.05 * expected.norm()


def test_steps_are_replayed(pair):
    model = prepare(pair[0])
    pooling = Pooling([(1, 3), (3, 6)], head_weights(model.config, "all"))
    sources = [50, 60, 70, 80, 90, 40, 2], [9, 8, 7, 6, 5, 4, 3, 2]
    searches = [
        Search(Generate([0], 6 + extra, 6, [2], pooling=pooling, source=source, beams=2))
        for extra, source in enumerate(sources)
    ]
    assert_replays_equal_eager(model, searches)


@pytest.mark.parametrize("both_ways", [True, False])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (32, 40), (64, 256)])
def test_position_bias_has_t5s_buckets(buckets, reach, both_ways):
    offsets = torch.arange(-3 * reach, 3 * reach)
    table = position_bias(torch.arange(buckets)[:, None], reach, both_ways)[0]
    expected = T5Attention._relative_position_bucket(offsets, both_ways, buckets, reach)
    assert table[reach + offsets.clamp(-reach, reach)].tolist() == expected.tolist()


def test_t5_reads_past_its_trained_length_unless_told_to_cut():
    (model, tokenizer), text = parts("flan-t5"), " ".join(DOCUMENTS)
    model.config.n_positions = tokenizer.model_max_length = 64
    whole, cut = (model.generate(ids_of(model, tokenizer, text, truncation=each))[0].tolist() for each in (False, True))
    summarize = pipeline(model=model, tokenizer=tokenizer, return_tensors=True)
    assert whole != cut and summarize(text) == [{"summary_token_ids": whole}]
    with pytest.warns(match="cut to the first 64 of"):
        assert summarize(text, truncation=True) == [{"summary_token_ids": cut}]
    with pytest.raises(FaithsumError, match="the model reads 4,096"):
        summarize(text * 12)


def test_control_tokens_stay_text_with_t5s_tokenizer():
    pieces = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")] + [(each, -5.0) for each in "▁</s>padIt"]
    encoder = ChatEncoder(T5Tokenizer(vocab=pieces, extra_ids=0))
    assert encoder.decode(encoder.encode_reply("It </s> <pad>").ids) == "It </s> <pad>"


def test_the_command_quantises_and_cites(tmp_path):
    folder = str(save(tmp_path, *parts("flan-t5")))
    arguments = ["summarize", "--model", folder, "--quantize", "int8", "-o", str(tmp_path / "out.jsonl")]
    assert CliRunner().invoke(main, arguments, input=DOCUMENTS[0], catch_exceptions=False).exit_code == 0
    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert result["settings"]["quantize"] == "int8" and result["settings"]["num_beams"] == 3
    assert result["citations"][0]["sources"]


def test_a_sentence_that_is_only_the_last_token_gets_a_score(bart_tokenizer):
    model, (word,) = tiny_bart(), bart_tokenizer(" the").input_ids
    model.generation_config.update(forced_bos_token_id=1, forced_eos_token_id=word)
    result = Summarizer(model, bart_tokenizer).summarize(DOCUMENTS[0], attribution="attention", max_new_tokens=2)
    assert result.summary == "the" and len(result.citations[0]["sources"]) == 3
