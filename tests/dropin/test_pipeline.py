"""Scripts that were written for the summarization pipeline of transformers 4."""

import copy
from itertools import count, islice

import pytest
import torch
from transformers.pipelines.pt_utils import KeyDataset

from faithsum_fast import FaithsumError, pipeline
from tests.support import DOCUMENTS, SMOL, tiny_model

TEXTS = DOCUMENTS[2:]


@pytest.fixture(scope="module")
def summarize(llama, tokenizer):
    return pipeline("summarization", model=llama, tokenizer=tokenizer, max_new_tokens=4)


def test_the_old_objects_members(summarize, llama, tmp_path):
    """LangChain's HuggingFacePipeline reads `task` and the model's name, and calls it with a list."""
    assert (summarize.task, summarize.framework, summarize.device) == ("summarization", "pt", torch.device("cpu"))
    assert summarize.torch_dtype == summarize.dtype == torch.float32
    assert summarize.model is llama and summarize.generation_config is llama.generation_config
    summarize.save_pretrained(tmp_path)
    again = pipeline("summarization", model=tmp_path, dtype="auto", max_new_tokens=4)
    assert again.model.name_or_path == str(tmp_path)
    assert again.predict(TEXTS) == summarize.transform(TEXTS) == summarize(TEXTS)


def test_streamed_input_gives_a_list_for_each_document(summarize):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (TEXTS[number % 2] for number in count())

    expected = [[output] for output in summarize(TEXTS)]
    streamed = summarize(KeyDataset([{"body": text} for text in TEXTS], "body"), batch_size=8, num_workers=2)
    assert len(streamed) == 2 and list(streamed) == list(streamed) == expected
    assert list(summarize(text for text in TEXTS)) == expected
    assert list(islice(summarize(Endless(), batch_size=1), 2)) == expected
    assert summarize(tuple(TEXTS)) == summarize(iter(TEXTS)) == summarize(TEXTS)


def test_a_generators_results_can_still_be_read_as_a_list_of_dicts(summarize):
    results, expected = summarize(text for text in TEXTS), [output["summary_text"] for output in summarize(TEXTS)]
    assert results[1]["summary_text"] == expected[1] and [output["summary_text"] for output in results] == expected


def test_a_stream_gives_its_results_before_a_bad_document(summarize):
    outputs = summarize(text for text in (TEXTS[0], ""))
    assert next(outputs) == summarize(TEXTS[0])
    with pytest.raises(FaithsumError, match="document 1"):
        next(outputs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"device_map": "auto", "trust_remote_code": False, "dtype": "auto"},
        {"device_map": {"": "cpu"}, "torch_dtype": torch.float32, "framework": "pt", "use_fast": False},
        {"token": False, "model_kwargs": {"torch_dtype": "auto", "low_cpu_mem_usage": True, "device_map": "cpu"}},
    ],
)
def test_loading_arguments(summarize, model_folder, arguments):
    loaded = pipeline("summarization", model=model_folder, **arguments)
    assert loaded.dtype == torch.float32 and loaded(TEXTS, max_new_tokens=4) == summarize(TEXTS)


def test_auto_is_the_checkpoints_dtype(tokenizer, tmp_path):
    pipeline(model=tiny_model("llama", torch.float16), tokenizer=tokenizer).save_pretrained(tmp_path)
    assert pipeline(model=tmp_path, dtype="auto").dtype == torch.float16


def test_hub_arguments_reach_every_file(model_folder, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    asked = {}
    for kind in (AutoConfig, AutoTokenizer, AutoModelForCausalLM):

        def record(name, kind=kind, real=kind.from_pretrained, **options):
            if name == SMOL:
                asked[kind] = options["revision"], options["cache_dir"], options["trust_remote_code"]
            return real(model_folder, **options)

        monkeypatch.setattr(kind, "from_pretrained", record)
    pipeline(model=SMOL, revision="v2", trust_remote_code=True, model_kwargs={"cache_dir": model_folder})
    assert list(asked.values()) == [("v2", model_folder, False)] * 3


def test_a_loaded_model_takes_the_arguments_that_langchain_passes(summarize, llama, tokenizer):
    arguments = {"device": -1, "device_map": None, "batch_size": 4, "model_kwargs": {"torch_dtype": "float32"}}
    with pytest.warns(match="`temperature` has no effect"):
        loaded = pipeline(model=copy.deepcopy(llama), tokenizer=tokenizer, temperature=0, **arguments)
    assert loaded(TEXTS, max_new_tokens=4) == summarize(TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_kwargs": {"load_in_8bit": True}}, "cannot honour `load_in_8bit`"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "one device"),
        ({"dtype": "float32", "model_kwargs": {"torch_dtype": "float16"}}, "`dtype` is given twice"),
        ({"do_sample": True, "temperature": 0.7}, "do_sample=True"),
    ],
)
def test_what_cannot_be_honoured_is_named(model_folder, arguments, message):
    with pytest.raises(FaithsumError, match=message):
        pipeline(model=model_folder, **arguments)
