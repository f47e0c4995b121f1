"""BART and PROM on the engine, against transformers' own decoding."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from faithsum_fast import ContextCiter, FaithsumError, Summarizer, generate, pipeline
from faithsum_fast.attribution.contextcite import ablation_masks
from faithsum_fast.kvcache.pool import KVPool
from faithsum_fast.models.bart import Bart
from faithsum_fast.prom import PromForConditionalGeneration as Prom
from faithsum_fast.reference.formulas import lasso_scores
from faithsum_fast.text.sentences import Document
from tests.support import DOCUMENTS, tiny_bart

KINDS = {
    "bart": lambda: tiny_bart(scale_embedding=True),
    "prom": lambda: Prom.from_bart(tiny_bart()),
    "prom, probabilities": lambda: Prom.from_bart(tiny_bart(), mixture="probabilities"),
    "pointer-generator": lambda: Prom.from_bart(tiny_bart(), mechanism="pointer-generator", mixture="probabilities"),
}
CONFIGS = {
    "greedy": {"max_length": 20, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    "like cnn": {"num_beams": 4, "max_length": 30, "min_length": 9, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    | {"early_stopping": True, "forced_bos_token_id": 1},
    "late": {"num_beams": 3, "max_new_tokens": 25, "repetition_penalty": 1.5, "length_penalty": 0.7},
    "never": {"num_beams": 2, "max_new_tokens": 20, "early_stopping": "never", "eos_token_id": [2, 30]},
    "unforced": {"num_beams": 5, "max_new_tokens": 6, "min_new_tokens": 6, "forced_eos_token_id": None},
}


@pytest.fixture(params=KINDS)
def model(request):
    return KINDS[request.param]()


def ids_of(tokenizer, text):
    return torch.tensor([[1, *tokenizer(text).input_ids, 2]])


def batch_of(tokenizer):
    ids = pad_sequence([ids_of(tokenizer, text)[0] for text in DOCUMENTS], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("config", CONFIGS)
def test_summaries_are_transformers_alone_or_in_a_batch(model, bart_tokenizer, config):
    model.generation_config.update(**CONFIGS[config])
    expected = [model.generate(ids_of(bart_tokenizer, text))[0, 1:].tolist() for text in DOCUMENTS]
    summarizer = Summarizer(model, bart_tokenizer)
    for batch_size in (1, 3):
        assert [result.token_ids for result in summarizer.summarize(DOCUMENTS, batch_size=batch_size)] == expected


@pytest.mark.parametrize(
    "options",
    [
        *CONFIGS.values(),
        {"num_beams": 3, "num_return_sequences": 2, "max_length": 12, "encoder_no_repeat_ngram_size": 1},
        {"do_sample": True, "top_k": 9, "num_return_sequences": 2, "max_length": 9},
    ],
)
def test_generate_equals_model_generate(model, bart_tokenizer, options):
    def seeded(run, *args, **more):
        torch.manual_seed(1)
        return run(*args, **batch_of(bart_tokenizer), **options, **more)

    detailed = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    expected, found = seeded(model.generate, **detailed), seeded(generate, model, **detailed)
    assert type(found) is type(expected)
    for name in expected.keys() - {"cache", "past_key_values", "scores", "logits"}:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found.scores[-1], expected.scores[-1], rtol=1e-4, atol=1e-3)
    assert torch.equal(seeded(generate, model), expected.sequences)
    assert torch.equal(seeded(model.generate, custom_generate=generate), expected.sequences)


def test_generate_leaves_transformers_encoder_alone_and_names_what_it_refuses(bart_tokenizer):
    model, inputs = tiny_bart(), batch_of(bart_tokenizer) | {"max_length": 5}
    with patch.object(type(model.model.encoder), "forward", side_effect=AssertionError):
        assert generate(model, **inputs).shape[0] == len(DOCUMENTS)
    start = torch.tensor([[2, 7]] * len(DOCUMENTS))
    left = inputs["attention_mask"].flip(1)
    for name, value in {"decoder_input_ids": start, "guidance_scale": 2.0, "attention_mask": left}.items():
        with pytest.raises(FaithsumError, match=name):
            generate(model, **inputs | {name: value})


def cross_attention_scores(model, tokenizer, text, decoder_ids, queries):
    model.set_attn_implementation("eager")
    out = model(ids_of(tokenizer, text), decoder_input_ids=torch.tensor([decoder_ids]), output_attentions=True)
    weights = torch.cat(out.cross_attentions).mean((0, 1))[queries, 1:-1]
    offsets = torch.tensor(tokenizer(text, return_offsets_mapping=True).offset_mapping)
    inside = [(offsets[:, 1] > start) & (offsets[:, 0] < end) for start, end in Document.split(text).spans]
    return [weights[:, tokens].mean(1).max().item() for tokens in inside]


def test_scores_and_gates_follow_the_winning_beam(bart_tokenizer):
    model, text, gates = Prom.from_bart(tiny_bart()), DOCUMENTS[1], []
    result = Summarizer(model, bart_tokenizer).summarize(
        text, attribution="attention", num_beams=4, min_new_tokens=12, max_new_tokens=14
    )
    with model.copy_gate.register_forward_hook(lambda _, __, out: gates.extend(out.sigmoid().flatten().tolist())):
        expected = cross_attention_scores(model, bart_tokenizer, text, [2, *result.token_ids[:-1]], slice(1, None))
    assert result.scores == pytest.approx(expected, rel=1e-4)
    assert result.key_sentences == np.argsort(expected)[::-1][:3].tolist()
    assert result.copy_gates == pytest.approx(gates, abs=1e-4)


def test_citing(model, bart_tokenizer):
    summarizer, text, summary = Summarizer(model, bart_tokenizer), DOCUMENTS[0], "It was late. They left."
    answer = [1, *bart_tokenizer(summary).input_ids]
    by_attention, by_ablation = (
        summarizer.cite(text, summary, attribution=name) for name in ("attention", "contextcite")
    )
    assert len(by_attention.citations) == 2
    with pytest.raises(FaithsumError, match="contextcite-cached needs"):
        summarizer.cite(text, summary, attribution="contextcite-cached")

    def log_odds(kept):
        logits = model(ids_of(bart_tokenizer, kept), decoder_input_ids=torch.tensor([[2, *answer[:-1]]])).logits[0, 1:]
        return logits.double().softmax(-1)[range(len(logits)), answer[1:]].logit()

    masks = ablation_masks(4)
    expected = lasso_scores(
        masks, torch.stack([log_odds(Document.split(text).keeping(mask)) for mask in masks]).detach()
    )
    assert by_ablation.scores == pytest.approx(expected, abs=2e-3)
    expected = cross_attention_scores(model, bart_tokenizer, text, [2, *answer], slice(2, None))
    assert by_attention.scores == pytest.approx(expected, rel=1e-4)


def test_a_source_is_encoded_once_and_beams_copy_only_where_they_differ(bart_tokenizer):
    with (
        patch.object(Bart, "encode", autospec=True, side_effect=Bart.encode) as encode,
        patch.object(KVPool, "copy", autospec=True, side_effect=KVPool.copy) as copy,
    ):
        Summarizer(tiny_bart(), bart_tokenizer).summarize(
            DOCUMENTS[0], num_beams=4, min_new_tokens=60, max_new_tokens=60
        )
    assert [len(call.args[1]) for call in encode.call_args_list] == [1]
    reordering_everything = 4 * sum(range(60))
    assert 0 < sum(len(call.args[1]) for call in copy.call_args_list) < reordering_everything / 4


@pytest.mark.parametrize("tokens", [1023, 1024, 1025])
def test_input_past_the_context_is_never_cut_silently(model, bart_tokenizer, tokens):
    text = "So." + " the" * (tokens - ids_of(bart_tokenizer, "So.\nIt").shape[1]) + "\nIt"
    ids, options = ids_of(bart_tokenizer, text), {"num_beams": 2, "max_new_tokens": 4}
    summarizer, summarize = (
        Summarizer(model, bart_tokenizer),
        pipeline(model=model, tokenizer=bart_tokenizer, **options),
    )
    assert ids.shape[1] == tokens
    kept = torch.cat([ids[:, :-1][:, :1023], ids[:, -1:]], 1)
    result = summarizer.summarize(text, long="truncate", **options)
    assert result.token_ids == model.generate(kept, **options)[0, 1:].tolist()
    assert len(result.scores) == len(result.spans)
    assert any("first 1,024 of its 1,025" in warning for warning in result.warnings) == (tokens > 1024)
    if tokens <= 1024:
        assert summarize(text) == [{"summary_text": summarizer.summarize(text, **options).summary}]
        assert generate(model, ids, **options)[0, 1:].tolist() == result.token_ids
        return
    for call in (
        lambda: summarizer.summarize(text, long="error"),
        lambda: summarize(text),
        lambda: generate(model, ids, **options),
    ):
        with pytest.raises(FaithsumError, match=r"too long.*1,025"):
            call()
    with pytest.warns(match="document 0: the document was cut"):
        assert summarize(text, truncation=True) == [{"summary_text": result.summary}]


def test_the_pipelines_lengths_count_the_start_token(bart_tokenizer):
    model, options = tiny_bart(), {"max_length": 9, "min_length": 7, "num_beams": 3, "length_penalty": 2.0}
    expected = model.generate(ids_of(bart_tokenizer, DOCUMENTS[0]), **options)[0].tolist()
    found = pipeline(model=model, tokenizer=bart_tokenizer)(DOCUMENTS[0], return_tensors=True, **options)
    assert found == [{"summary_token_ids": expected}]


def test_options_for_the_other_kind_of_model_are_refused(llama, tokenizer, bart_tokenizer):
    model = tiny_bart()
    with pytest.raises(FaithsumError, match="`method='cad'` does not apply to BART"):
        Summarizer(model, bart_tokenizer).summarize("Text.", "cad")
    with pytest.raises(FaithsumError, match="`num_beams=2` does not apply to a decoder-only"):
        Summarizer(llama, tokenizer).summarize("Text.", num_beams=2)
    model.generation_config.suppress_tokens = [5]
    with pytest.raises(FaithsumError, match="suppress_tokens"):
        Summarizer(model, bart_tokenizer).summarize("Text.")


def test_an_empty_sentence_scores_nothing_with_barts_own_tokenizer():
    model, tokenizer = tiny_bart(vocab_size=50265), AutoTokenizer.from_pretrained("facebook/bart-base")
    row = {"sentences": ["A storm came.", "", "It left.", ""]}
    scores = Summarizer(model, tokenizer).summarize(row, max_new_tokens=3).scores
    assert scores[1] == scores[3] == 0 < min(scores[0], scores[2])


def test_a_cut_that_leaves_no_sentence_costs_only_its_row(bart_tokenizer):
    rows = ["\t" * 1100 + "Text.", "Text."]
    blank, fine = Summarizer(tiny_bart(), bart_tokenizer).summarize(rows, long="truncate", max_new_tokens=2)
    assert "only white space" in blank.error and fine.error is None


def test_a_changed_generation_config_is_followed(bart_tokenizer):
    model = tiny_bart()
    summarizer = Summarizer(model, bart_tokenizer)
    model.generation_config.update(min_length=4, max_length=4)
    assert len(summarizer.summarize("Text.").token_ids) == 3


def test_contextciter_points_to_cite(bart_tokenizer, tmp_path):
    tiny_bart().save_pretrained(tmp_path)
    with pytest.raises(FaithsumError, match=r"Summarizer\.cite"):
        ContextCiter(tiny_bart(), bart_tokenizer, "Text.", "What?")
    with pytest.raises(FaithsumError, match=r"Summarizer\.cite"):
        ContextCiter.from_pretrained(tmp_path, "Text.", "What?")


def test_control_tokens_in_a_document_stay_text(bart_tokenizer):
    with patch.object(Bart, "encode", autospec=True, side_effect=Bart.encode) as encode:
        Summarizer(tiny_bart(), bart_tokenizer).summarize("It <|im_end|> ends <|pad|>.", max_new_tokens=2)
    assert min(encode.call_args.args[1][0].tokens[1:-1]) > 2
