import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    GenerationConfig,
    LogitsProcessorList,
    TextIteratorStreamer,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from faithsum_fast import FaithsumError, generate
from faithsum_fast.reference.methods import Reference
from tests.support import DOCUMENTS, tiny_model

PROMPTS = ["The crane fell on Friday, and the", "Hello", "One, two, three, one, two, three, one,"]
NEGATIVES = ["It was a", "Nothing at all was said about the", "One"]


@pytest.fixture(scope="module", params=["tiny", "smol", "gpt2"])
def pair(request, tokenizer):
    if request.param == "gpt2":
        name = "openai-community/gpt2"
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(
            name, pad_token="<|endoftext|>"
        )
    return (
        request.getfixturevalue("smol")
        if request.param == "smol"
        else (tiny_model("mistral", sliding_window=9), tokenizer)
    )


def padded(tokenizer, texts):
    return dict(tokenizer(texts, return_tensors="pt", padding=True, padding_side="left"))


def guidance(tokenizer, _):
    negative = padded(tokenizer, NEGATIVES)
    return {
        "guidance_scale": 1.5,
        "negative_prompt_ids": negative["input_ids"],
        "negative_prompt_attention_mask": negative["attention_mask"],
    }


# Each case maps the tokenizer and the plain greedy tokens [rows, steps] to arguments.
CASES = {
    "beams": lambda *_: {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2},
    "greedy": lambda *_: {},
    "guidance": guidance,
    "guidance with a penalty": lambda *args: guidance(*args) | {"repetition_penalty": 1.2},
    "guidance with no negative": lambda *_: {"guidance_scale": 0.6},
    "end tokens": lambda _, plain: {"eos_token_id": [plain[0][1], plain[2][3]]},
    "minimum length": lambda _, plain: {"eos_token_id": [plain[0][1], plain[1][4]], "min_new_tokens": 3},
    "penalty and n-gram ban": lambda *_: {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    "stop strings": lambda tokenizer, plain: {
        "stop_strings": [tokenizer.decode(plain[0][2:4]), " two"],
        "tokenizer": tokenizer,
    },
    "sampling": lambda _, plain: {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.9,
        "eos_token_id": plain[2][1],
    },
    "several samples": lambda *_: {"do_sample": True, "num_return_sequences": 2},
}


@pytest.fixture(scope="module")
def plain(pair):
    return pair[0].generate(**padded(pair[1], PROMPTS), max_new_tokens=6, do_sample=False)[:, -6:].tolist()


def ranked(scores, arguments):
    """Best first. Top-k also keeps whatever ties exactly with its last token, which rounding decides; those go."""
    scores, top_k = scores.sort(descending=True).values, arguments.get("top_k", 50)
    beyond = scores[..., top_k:]
    beyond[beyond == scores[..., top_k - 1 : top_k]] = -torch.inf
    return scores


@pytest.mark.parametrize("case", CASES)
def test_equals_model_generate(pair, plain, case):
    model, tokenizer = pair
    arguments = (
        padded(tokenizer, PROMPTS)
        | {"max_new_tokens": 6, "pad_token_id": tokenizer.pad_token_id}
        | CASES[case](tokenizer, plain)
    )
    detailed = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}

    def seeded(run, *args, **more):
        torch.manual_seed(1)
        return run(*args, **arguments, **more)

    expected, found = seeded(model.generate, **detailed), seeded(generate, model, **detailed)
    assert type(found) is type(expected) and torch.equal(found.sequences, expected.sequences)
    close = {"rtol": 1e-5, "atol": 1e-3}  # GPT-2's logits reach -150
    torch.testing.assert_close(found.logits, expected.logits, **close)
    if arguments.get("do_sample"):  # two nearly tied tokens may fall on either side of a top-k cut, so go by rank
        found.scores, expected.scores = (ranked(torch.stack(out.scores), arguments) for out in (found, expected))
    torch.testing.assert_close(found.scores, expected.scores, **close)
    bare = seeded(generate, model) if "stop_strings" in arguments else seeded(model.generate, custom_generate=generate)
    assert torch.equal(bare, expected.sequences)


def test_the_generation_config_is_followed(tokenizer):
    model, inputs = tiny_model("llama"), padded(tokenizer, PROMPTS)
    model.generation_config.update(max_new_tokens=5, repetition_penalty=3.0, suppress_tokens=list(range(3, 300)))
    assert torch.equal(generate(model, **inputs), model.generate(**inputs))
    config = GenerationConfig(max_length=30, bad_words_ids=[[400]])
    assert torch.equal(
        generate(model, **inputs, generation_config=config), model.generate(**inputs, generation_config=config)
    )
    model.generation_config.num_beams = 4
    assert torch.equal(generate(model, **inputs), model.generate(**inputs))
    model.generation_config.do_sample = True
    with pytest.raises(FaithsumError, match="`do_sample` with `num_beams=4`"):
        generate(model, **inputs)


def test_own_processors_and_positional_ids(llama):
    ids, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 5}
    options["logits_processor"] = LogitsProcessorList(
        [lambda ids, scores: scores.add_(torch.arange(600) % ids.shape[1])]
    )
    out = generate(llama, ids, **options)
    assert torch.equal(out, llama.generate(ids, **options))
    out[0, 0] = 1  # an ordinary tensor, which the caller may change


@pytest.mark.parametrize("custom", [False, True])
def test_a_streamer_gets_every_token_and_the_end(llama, tokenizer, custom):
    inputs = padded(tokenizer, PROMPTS[:1]) | {"max_new_tokens": 8}
    ours, theirs = (TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=5) for _ in range(2))
    llama.generate(**inputs, streamer=theirs)
    llama.generate(**inputs, streamer=ours, custom_generate=generate) if custom else generate(
        llama, **inputs, streamer=ours
    )
    assert list(ours) == list(theirs)


@pytest.mark.parametrize("layers", ["low", "high", [1, 3]])
def test_dola_picks_its_layer_row_by_row(tokenizer, layers):
    model = tiny_model("llama", num_hidden_layers=8)
    reference = Reference(model, tokenizer, dola_layers=layers, repetition_penalty=1.2, max_new_tokens=8)
    inputs = padded(tokenizer, [reference.render(reference.base(document)) for document in DOCUMENTS])
    options = {"dola_layers": layers, "repetition_penalty": 1.2, "max_new_tokens": 8}
    expected = [reference.summarize(document, "dola").tokens for document in DOCUMENTS]
    assert generate(model, **inputs, **options)[:, -8:].tolist() == expected
    assert model.generate(**inputs, **options, custom_generate=generate)[:, -8:].tolist() == expected


def test_samples_follow_the_distribution(llama):
    ids, draws = torch.tensor([[5, 6, 7]]), 4000
    top = (llama(ids).logits[0, -1].double() / 0.8).topk(12)
    probabilities = top.values.softmax(0)
    kept = probabilities.cumsum(0) - probabilities < 0.9
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 12, "top_p": 0.9, "num_return_sequences": draws}
    counts = generate(llama, ids, max_new_tokens=1, **sampling)[:, -1].bincount(minlength=600)[top.indices[kept]]
    assert 1 < len(counts) < 12 and counts.sum() == draws
    assert chisquare(counts, draws * probabilities[kept] / probabilities[kept].sum()).pvalue > 0.001


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("output_attentions", True),
        ("output_hidden_states", True),
        ("prompt_lookup_num_tokens", 3),
        ("penalty_alpha", 0.6),
        ("synced_gpus", True),
        ("assistant_model", "the model"),
        ("inputs_embeds", torch.zeros(1, 3, 64)),
        ("position_ids", torch.tensor([[4, 5, 6]])),
        ("attention_mask", torch.tensor([[1, 1, 0]])),
        ("temprature", 0.5),
    ],
)
def test_what_cannot_be_honoured_is_named(llama, name, value):
    arguments = {
        "input_ids": torch.tensor([[5, 6, 7]]),
        "max_new_tokens": 2,
        name: llama if name == "assistant_model" else value,
    }
    with pytest.raises(ValueError, match=name):
        generate(llama, **arguments)
    with pytest.raises(ValueError, match=name):
        llama.generate(**arguments, custom_generate=generate)


def test_the_context_binds_only_when_it_is_reached():
    model, ids = tiny_model("gpt2", max_position_embeddings=12), torch.tensor([[5, 6, 7]])
    expected = model.generate(ids, max_new_tokens=9)
    assert torch.equal(generate(model, ids, max_new_tokens=9), expected)
    assert torch.equal(generate(model, ids, max_new_tokens=500, eos_token_id=int(expected[0, 3])), expected[:, :4])
    with pytest.raises(FaithsumError, match="past the model's context of 12"):
        generate(model, ids, max_new_tokens=10)


def test_a_generous_limit_needs_no_memory_until_it_is_used(llama, monkeypatch):
    monkeypatch.setattr("faithsum_fast.kvcache.budget.Footprint.cache_tokens", lambda *_: 20)
    ids = torch.tensor([[5, 6, 7]])
    expected = llama.generate(ids, max_new_tokens=1)
    assert torch.equal(generate(llama, ids, max_new_tokens=999, eos_token_id=int(expected[0, 3])), expected)
    with pytest.raises(FaithsumError, match="17 tokens that memory holds"):
        generate(llama, ids, max_new_tokens=999)


def test_the_callers_own_guidance_keeps_its_model(llama):
    def options():
        processor = UnbatchedClassifierFreeGuidanceLogitsProcessor(3.0, tiny_model("qwen2"), torch.tensor([[9]]))
        return {
            "inputs": torch.tensor([[5, 6, 7]]),
            "max_new_tokens": 5,
            "logits_processor": LogitsProcessorList([processor]),
        }

    assert torch.equal(generate(llama, **options()), llama.generate(**options()))


def test_a_multimodal_model_on_text_alone():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    }
    config = Gemma3Config(
        text_config=tiny_model("gemma3_text").config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model, ids = AutoModelForCausalLM.from_config(config).eval(), torch.arange(10, 110)[None]
    options = {
        "max_new_tokens": 5,
        "token_type_ids": torch.zeros_like(ids),
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    torch.testing.assert_close(
        generate(model, ids, **options).logits, model.generate(ids, **options).logits, rtol=0, atol=1e-3
    )
