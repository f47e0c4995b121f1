"""ContextCiter against the real library, and the pipeline."""

import numpy as np
import pytest

from faithsum_fast import ContextCiter, FaithsumError, Summarizer, pipeline
from faithsum_fast.context_partitioner import BaseContextPartitioner, SimpleContextPartitioner
from faithsum_fast.reference.library_citer import library_citer
from faithsum_fast.solver import BaseSolver, LassoRegression
from tests.support import ARTICLES, DOCUMENTS, opening

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.cuda.amp|CUDA is not available)")
SHORT = {"generate_kwargs": {"max_new_tokens": 12, "do_sample": False}}


def assert_same(ours, theirs, span):
    assert (ours.sources, ours.response) == (theirs.sources, theirs.response)
    for limits in ((None, None), span):
        expected = theirs.get_attributions(*limits)
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(ours.get_attributions(*limits), expected, rtol=0, atol=1e-3)


def test_scores_match_the_library_on_a_real_model(smol, capsys):
    arguments, options = (*smol, opening(2, 4), "What fell, and where?"), SHORT | {"num_ablations": 16}
    ours, theirs = ContextCiter(*arguments, **options), library_citer(*arguments, **options)
    assert_same(ours, theirs, (4, 17))
    printed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Attributed: ")]
    assert len(printed) == 4 and printed[::2] == printed[1::2]
    assert ours.response_with_indices == theirs.response_with_indices


class Lines(BaseContextPartitioner):
    num_sources = property(lambda self: len(self.context.splitlines()))

    def split_context(self):
        pass

    def get_source(self, index):
        return self.context.splitlines()[index]

    def get_context(self, mask=None):
        return "\n".join(line for i, line in enumerate(self.sources) if mask is None or mask[i])


class MeanDifference(BaseSolver):
    def fit(self, masks, outputs, num_output_tokens):
        return np.array([outputs[kept].mean() - outputs[~kept].mean() for kept in masks.T]) / num_output_tokens, 0.0


@pytest.mark.parametrize(
    "options",
    [
        {"source_type": "word", "ablation_keep_prob": 0.8, "solver": LassoRegression(0.02)},
        {"partitioner": Lines(DOCUMENTS[0]), "solver": MeanDifference(), "num_ablations": 20},
        {"prompt_template": "{query}\n{context}", "batch_size": 1},
    ],
    ids=["words", "own partitioner and solver", "template"],
)
def test_options_match_the_library(llama, tokenizer, options):
    arguments = llama, tokenizer, DOCUMENTS[0], "When?"
    # A random model's stray bytes would not survive being decoded and tokenised again.
    options = options | {"generate_kwargs": {"max_new_tokens": 8, "suppress_tokens": list(range(260))}}
    assert_same(ContextCiter(*arguments, **options), library_citer(*arguments, **options), (1, 9))


def test_work_is_lazy_and_done_once(model_folder, monkeypatch):
    citer = ContextCiter.from_pretrained(model_folder, DOCUMENTS[1], "Why?", device="cpu")
    citer.generate_kwargs, citer.prompt_template = {"max_new_tokens": 3, "forced_eos_token_id": 2}, "{context}"
    scores = citer.get_attributions()
    assert citer.response.endswith("<|im_end|>")
    monkeypatch.setattr("faithsum_fast.dropin.citer.engine_for", None)
    table = citer.get_attributions(as_dataframe=True, top_k=2)
    order = np.argsort(-scores)[:2]
    assert table.data.to_dict("list") == {"Score": list(scores[order]), "Source": [citer.sources[i] for i in order]}
    with pytest.raises(ValueError, match="not within"):
        citer.get_attributions(3, 3)


def test_odd_contexts(llama, tokenizer):
    assert ContextCiter(llama, tokenizer, " ", "Why?").get_attributions().shape == (0,)
    page = (
        ContextCiter(llama, tokenizer, "<script>a</script> {x}.", "Why?", **SHORT)
        .get_attributions(as_dataframe=True)
        .to_html()
    )
    assert "&lt;script&gt;a" in page and "<script>" not in page
    with pytest.raises(ValueError, match="another context"):
        ContextCiter(llama, tokenizer, "One.", "Why?", partitioner=SimpleContextPartitioner("Two."))


def test_the_pipeline(model_folder, llama, tokenizer):
    summarizer = Summarizer(llama, tokenizer)
    expected = [
        {"summary_text": r.summary}
        for r in summarizer.summarize(DOCUMENTS, style="brief", max_new_tokens=6, min_new_tokens=2)
    ]
    by_name = pipeline("summarization", model=model_folder, device=-1, dtype="float32")
    assert by_name(DOCUMENTS, max_length=6, min_length=2, do_sample=False) == expected
    loaded = pipeline("summarization", model=llama, tokenizer=tokenizer, max_new_tokens=6)
    assert loaded(DOCUMENTS[0], min_length=2) == expected[:1]
    plain = summarizer.summarize(DOCUMENTS[0], "plain", style="brief", max_new_tokens=6)
    cleaned = loaded(DOCUMENTS[0], method="plain", clean_up_tokenization_spaces=True)
    assert cleaned == [{"summary_text": tokenizer.clean_up_tokenization(plain.summary)}]
    assert loaded(DOCUMENTS[0], method="plain", return_tensors=True) == [{"summary_token_ids": plain.token_ids}]
    for own_style in ({"style": "prose"}, {"preset": "paper"}, {"question": "Who?"}):
        written = summarizer.summarize(DOCUMENTS[0], "plain", max_new_tokens=6, **own_style)
        assert loaded(DOCUMENTS[0], method="plain", **own_style) == [{"summary_text": written.summary}]
    with pytest.raises(FaithsumError, match="num_beams=4"):
        loaded("Text.", num_beams=4)
    assert loaded(DOCUMENTS[0], max_new_tokens=6, max_length=None, min_length=2, return_text=True) == expected[:1]
    with pytest.raises(FaithsumError, match="too long"):
        loaded(ARTICLES[8])
    with pytest.warns(match=r"document 0: the document was cut after \d+ of"):
        assert loaded([ARTICLES[8], DOCUMENTS[0]], truncation=True, min_length=2)[1:] == expected[:1]
    with pytest.raises(FaithsumError, match="translation"):
        pipeline("translation", model=model_folder)
