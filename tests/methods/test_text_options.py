"""What the model reads: the splitter's options, chat templates, and texts or counts that are very large."""

import copy
import json
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.corpus.resuming import changes, completed
from faithsum_fast.methods import long
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.rows import FileText
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.options import Options
from faithsum_fast.reference.methods import Reference
from faithsum_fast.summarizer import prepare_method
from faithsum_fast.text import chat
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.tokenizer import StoredTokenizer
from tests.support import ARTICLES, opening, tiny_bart, tiny_model
from tests.text.test_sentences import CASES, ROWS

SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}
TURN = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
DATED = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + TURN


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", max_position_embeddings=512)


@pytest.fixture(scope="module")
def summarizer(model, tokenizer):
    return Summarizer(model, tokenizer)


def templated(tokenizer, template):
    own = copy.deepcopy(tokenizer)
    own.chat_template = template
    return own


def resumed(summarizer, stored, text, **given):
    method = prepare_method(summarizer, Options.parse(SUMMARIZE, given, completed(stored)))
    result = next(method.results([text]))
    assert changes(stored, result.settings) == []
    return result


def as_released(settings):
    return json.loads(json.dumps({k: v for k, v in settings.items() if k not in ("splitter", "language", "date")}))


def test_the_language_splits_the_document_and_the_summary(summarizer):
    row = ROWS["split-german"]
    result = summarizer.cite(row, language="de")
    assert [result.sentence(index) for index in range(len(result.spans))] == row["right_sentences"]
    assert len(result.citations) == 1 and result.settings["language"] == "de"
    assert len(summarizer.cite(row).spans) > 3


def test_punkt_serves_its_name_the_paper_and_a_releases_work(summarizer):
    text = ROWS["split-abbreviation"]["document"]
    new = summarizer.summarize(text, **SHORT)
    assert len(new.spans) == 3 and new.settings["splitter"] == "sentencex" and "date" not in new.settings
    named, paper = (summarizer.summarize(text, **SHORT, **own) for own in ({"splitter": "punkt"}, {"preset": "paper"}))
    for result in (named, paper, resumed(summarizer, as_released(new.settings), text)):
        assert len(result.spans) >= 7 and result.settings["splitter"] == "punkt"


def test_offsets_index_the_saved_text(summarizer):
    saved = FileText((CASES / "hyphen-wrap.txt").read_text())
    result = summarizer.summarize(saved, "plain", show_prompts=True, **SHORT)
    assert "recommended a new clinic in Edinburgh" in result.prompts["positive"] and result.sentence(0) == saved.strip()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "German"}, "a code such as"),
        ({"splitter": "spacy"}, "unknown splitter"),
        ({"splitter": "punkt", "language": "de"}, "has no language 'de'"),
        ({"preset": "paper", "splitter": "sentencex"}, "with the paper's preset"),
        ({"date": "May"}, "date must be a day"),
        ({"instruction": "Article: {document} TL;DR:"}, "use --prompt with"),
    ],
)
def test_refusals(summarizer, options, message):
    with pytest.raises(FaithsumError, match=message):
        summarizer.summarize("It fell.", **options)


def test_work_begun_with_a_placeholder_goes_on():
    stored = {"instruction": "Article: {document}"}
    assert Options.parse(SUMMARIZE, stored, stored).settings.instruction == stored["instruction"]


@pytest.mark.parametrize("count", [1000, 10**30])
def test_key_sentences_are_capped_at_the_documents(summarizer, count):
    text = "It fell. It broke. All fled. Rain came. It sank."
    huge, every = (summarizer.summarize(text, key_sentences=each, **SHORT) for each in (count, 5))
    assert sorted(huge.key_sentences) == [0, 1, 2, 3, 4] and huge.settings["key_sentences"] == count
    assert (huge.token_ids, huge.citations, huge.parts) == (every.token_ids, every.citations, None)


@pytest.mark.parametrize("kind", ["llama", "punkt", "bart"])
@pytest.mark.parametrize("unit", ["word ", "港口关闭。", "word\n"], ids=["no stop", "chinese", "lines"])
def test_truncating_never_tokenises_a_huge_text_at_once(summarizer, bart_tokenizer, monkeypatch, kind, unit):
    own = Summarizer(tiny_bart(max_position_embeddings=128), bart_tokenizer) if kind == "bart" else summarizer
    options = {"long": "truncate", "attribution": "attention", "citations": False, **SHORT}
    options |= {} if kind == "bart" else {"style": "brief"}  # whose length does not depend on the document
    options |= {"splitter": "punkt"} if kind == "punkt" else {}
    text, sizes, encoder = unit * 8000, [], own._preparer.encoder

    class Counting:
        def encode(self, text, usual=encoder._plain, **options):
            sizes.append(len(text))
            return usual.encode(text, **options)

    monkeypatch.setattr(encoder, "_plain", Counting())
    for module in (chat, long):
        monkeypatch.setattr(module, "BLOCK", 2048)
    result = own.summarize(text, **options)
    assert max(sizes) < len(text) // 2 and sum(sizes) < 3 * len(text)
    assert "was cut" in result.warnings[0] and len(result.scores) == len(result.spans)
    assert (
        result.token_ids == own.summarize(text[:7000], **options).token_ids or kind == "punkt"
    )  # its pieces are halves


def test_a_template_that_always_thinks_is_closed(model, tokenizer):
    thinking = templated(tokenizer, TURN + "<think>\n\n")
    result = Summarizer(model, thinking).summarize("It fell.", "plain", style="brief", show_prompts=True, **SHORT)
    reference = Reference(model, thinking)
    assert result.prompts["positive"].endswith("assistant\n<think>\n\n</think>\n\n")
    assert result.prompts["positive"] == reference.render(reference.base("It fell."))
    bare = ChatEncoder(templated(tokenizer, "{{ messages[0].content }}"), enable_thinking=False)
    assert bare.encode("A user's <think>").text == "A user's <think>"


def test_a_templates_date_is_fixed_and_recorded(model, tokenizer):
    dated = Summarizer(model, templated(tokenizer, DATED))
    options = {"citations": False, "attribution": "attention", "show_prompts": True, **SHORT}
    today = dated.summarize("It fell.", **options)
    assert today.prompts["draft"].startswith(f"{date.fromisoformat(today.settings['date']):%d %b %Y}<")
    later = resumed(dated, today.settings | {"date": "2020-02-29"}, "It fell.", show_prompts=True)
    assert all(prompt.startswith("29 Feb 2020<") for prompt in later.prompts.values())
    assert "date" not in resumed(dated, as_released(today.settings), "It fell.").settings
    stored = StoredTokenizer(tokenizer.backend_tokenizer.to_str(), DATED, {})
    assert ChatEncoder(stored).on_date("2020-02-29").encode("It fell.").text.startswith("29 Feb 2020<")


def test_contextcite_scores_the_draft_with_its_leading_space(model, monkeypatch):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([*ARTICLES[:2], "[/]"], trainer)
    template = "[INST] {{ messages[0].content }} [/INST]"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    word, scored = tokenizer.convert_tokens_to_ids("▁the"), []
    forced = copy.deepcopy(model)
    forced.lm_head.weight.data[:] = 0
    forced.lm_head.weight.data[word] = model.lm_head.weight.data[word]
    for sign in (1, -1):  # one of the two makes the word the likeliest
        forced.lm_head.weight.data *= sign
        reference = Reference(forced, tokenizer, max_new_tokens=1)
        if reference.decode(reference.base(opening(0, 2))).tokens == [word]:
            break

    def spy(usual, position):
        return lambda *given: scored.append(list(given[position])) or usual(*given)

    monkeypatch.setattr(PromptedRecipes, "_ablate", spy(PromptedRecipes._ablate, 3))
    monkeypatch.setattr(Reference, "ablate", spy(Reference.ablate, 2))
    reference.draft(opening(0, 2), "contextcite")
    Summarizer(forced, tokenizer).summarize(opening(0, 2), attribution="contextcite", citations=False, max_new_tokens=1)
    assert scored == [[word], [word]]
