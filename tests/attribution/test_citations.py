"""Citations from chosen heads, and how the heads are chosen and stored."""

import json
import random

import pytest
import torch
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.attribution import heads
from faithsum_fast.cli import main
from faithsum_fast.methods import calibrating
from faithsum_fast.methods.table import GUIDED
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.models.info import fingerprint
from faithsum_fast.options import Options
from faithsum_fast.reference.methods import attention_implementation
from faithsum_fast.summarizer import calibrate, summarize_variants
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.overlap import Overlap, ranked, words_of
from faithsum_fast.text.sentences import Document, split_sentences
from tests.support import ARTICLES, DOCUMENTS, recorded_steps, tiny_bart, tiny_model

SUMMARY = "A crane fell in Mecca. Many people were hurt."


def weights_of(model, prompt, reply):
    """[reply tokens, layers, heads, prompt tokens], from transformers; row t predicted token t."""
    with attention_implementation(model, "eager"):
        layers = model(torch.tensor([prompt + reply[:-1]], device=model.device), output_attentions=True).attentions
    return torch.cat(layers)[:, :, len(prompt) - 1 :, : len(prompt)].permute(2, 0, 1, 3).cpu()


def mass_of(weights, tokenizer, prompt, sentences):
    """Sums the last dimension over every place where each sentence stands in the prompt."""
    offsets, columns = torch.tensor(tokenizer(prompt, return_offsets_mapping=True).offset_mapping), []
    for sentence in sentences:
        starts = [start for start in range(len(prompt)) if prompt.startswith(sentence, start)]
        inside = sum(((offsets[:, 1] > at) & (offsets[:, 0] < at + len(sentence))).float() for at in starts)
        columns.append((weights * inside).sum(-1))
    return torch.stack(columns, -1)


def expected_mass(model, tokenizer, result, reply):
    prompt, sentences = result.prompts["positive"], map(result.sentence, range(len(result.spans)))
    mass = mass_of(weights_of(model, tokenizer(prompt).input_ids, reply), tokenizer, prompt, sentences)
    return torch.stack([mass[:, layer, head] for layer, head in result.settings["heads"]]).mean(0)


def sources_of(mass):
    scores = mass.mean(0).tolist()
    return [index for index in ranked(scores)[:3] if scores[index] > 0.2 * max(scores)]


def cited_by(mass):
    sources = sources_of(mass)
    return {"sources": sources, "weights": pytest.approx((mass.sum(0) / mass.sum())[sources].tolist(), rel=1e-3)}


def test_cite_by_heads(device, tokenizer):
    model, reply = tiny_model("llama", device=device), tokenizer(SUMMARY).input_ids
    document = "A crane fell. Mecca was full of people. Many were hurt."
    result = Summarizer(model, tokenizer).cite(document, SUMMARY, show_prompts=True)
    mass, first = expected_mass(model, tokenizer, result, reply), len(tokenizer(SUMMARY[:22]).input_ids)
    assert result.scores == pytest.approx(mass.mean(0).tolist(), rel=1e-4)
    assert result.citations == [
        {"span": [0, 22], **cited_by(mass[:first])},
        {"span": [23, 45], **cited_by(mass[first:])},
    ]


@pytest.mark.parametrize("method", ["plain", "cad", "dola", *GUIDED])
def test_every_method_cites_each_sentence_as_it_decodes(llama, tokenizer, method):
    summarizer, options = Summarizer(llama, tokenizer), {"max_new_tokens": 150, "style": "cnndm", "speculate": False}
    with recorded_steps() as steps:
        result = summarizer.summarize(DOCUMENTS[1], method, show_prompts=True, **options)
    summarizer.clear_cache()
    with recorded_steps() as bare_steps:
        bare = summarizer.summarize(DOCUMENTS[1], method, citations=False, **options)
    assert (bare.token_ids, bare.citations) == (result.token_ids, None)
    assert [len(step.tokens) for step in steps] == [len(step.tokens) for step in bare_steps]

    mass, whole = expected_mass(llama, tokenizer, result, result.token_ids), tokenizer.decode
    assert [tuple(citation["span"]) for citation in result.citations] == split_sentences(result.summary)
    margin = whole(result.token_ids, skip_special_tokens=True).index(result.summary)
    for citation in result.citations:
        first, last = ChatEncoder(tokenizer).tokens_at(result.token_ids, *(margin + at for at in citation["span"]))
        assert citation == {"span": citation["span"], **cited_by(mass[first:last])}


def test_generated_tokens_are_found_by_their_characters(tokenizer):
    encoder, rng = ChatEncoder(tokenizer), random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices(["It fell. ", "é", "😀", "\n", "Many died!", " ", "地震。"], k=rng.randint(1, 9)))
        encoded, spans = encoder.encode_reply(text), split_sentences(text)
        assert [encoder.tokens_at(encoded.ids, *span) for span in spans] == encoded.token_ranges(spans), text


def test_citations_follow_the_papers_clean_up(smol):
    options = {"preset": "paper", "max_new_tokens": 50, "min_new_tokens": 50}
    result = Summarizer(*smol).summarize(DOCUMENTS[0], "plain", **options)
    assert " ".join(result.summary[slice(*citation["span"])] for citation in result.citations) == result.summary != ""


def test_bart_cites_from_cross_attention(bart_tokenizer):
    model, text = tiny_bart(), DOCUMENTS[1]
    result = Summarizer(model, bart_tokenizer).summarize(text, num_beams=3, min_new_tokens=12, max_new_tokens=14)
    source, read = [1, *bart_tokenizer(text).input_ids, 2], [2, *result.token_ids[:-1]]
    with attention_implementation(model, "eager"):
        out = model(torch.tensor([source]), decoder_input_ids=torch.tensor([read]), output_attentions=True)
    chosen = torch.stack([out.cross_attentions[layer][0, head] for layer, head in result.settings["heads"]])
    mass = mass_of(chosen.mean(0)[:, 1:-1], bart_tokenizer, text, Document.split(text).sentences)
    assert result.scores == pytest.approx(mass.mean(0).tolist(), rel=1e-4)
    assert [tuple(citation["span"]) for citation in result.citations] == split_sentences(result.summary)
    assert all(citation["sources"] for citation in result.citations)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_calibration_ranks_heads_by_their_share_on_the_matching_sentence(tokenizer, monkeypatch, family):
    model, passage = tiny_model(family), Document.joined(Document.split(DOCUMENTS[0]).sentences)
    monkeypatch.setattr(calibrating, "PASSAGE_TOKENS", 680)
    summarizer, shares = Summarizer(model, tokenizer), []
    options = {"style": "brief", "max_new_tokens": calibrating.SUMMARY_TOKENS, "show_prompts": True}
    plain = summarizer.summarize(passage.text, "plain", **options)
    shares_a_word = words_of(plain.summary) & words_of(passage.text)
    text = plain.summary if shares_a_word else passage.sentence(len(passage.spans) // 2)
    prompt, reply = plain.prompts["positive"], ChatEncoder(tokenizer).encode_reply(text)
    mass = mass_of(weights_of(model, tokenizer(prompt).input_ids, reply.ids), tokenizer, prompt, passage.sentences)
    for span in split_sentences(text):
        if any(scores := Overlap(passage.sentences).scores(words_of(text[slice(*span)]))):
            total = mass[slice(*reply.token_ranges([span])[0])].sum(0)
            shares.append(total[..., ranked(scores)[0]] / total.sum(-1))
    best = torch.stack(shares).mean(0).flatten().argsort(descending=True)[:4].tolist()
    found = calibrate(summarizer, [passage], None)
    assert (found.heads, found.statements) == ([list(divmod(index, 4)) for index in best], len(shares))


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_model_calibrates_itself_once_and_says_so(uncalibrated, caplog, tokenizer, bart_tokenizer, monkeypatch, kind):
    monkeypatch.setattr(calibrating, "PASSAGES", 2)
    loaded = (tiny_model("llama"), tokenizer) if kind == "llama" else (tiny_bart(), bart_tokenizer)
    Summarizer(*loaded).summarize("One. Two.", max_new_tokens=2, attribution="attention", citations=False)
    assert not caplog.messages
    first, second = (Summarizer(*loaded).summarize("One. Two.", max_new_tokens=2) for _ in range(2))
    assert len(caplog.messages) == 1 and "has no calibration" in caplog.text
    stored = json.loads(heads.own_path(fingerprint(loaded[0])).read_text())
    assert stored["format"] == 1 and first.settings["heads"] == second.settings["heads"] == stored["heads"]


def test_a_calibration_that_cannot_be_stored_still_serves(
    uncalibrated, caplog, llama, tokenizer, monkeypatch, tmp_path
):
    monkeypatch.setattr(calibrating, "PASSAGES", 1)
    (tmp_path / "assets").write_text("a file where the folder should be")
    summarizer = Summarizer(llama, tokenizer)
    assert summarizer.cite("One. Two.", "One.").citations == summarizer.cite("One. Two.", "One.").citations
    assert len(caplog.messages) == 2 and "cannot be stored" in caplog.messages[1]


def test_the_fingerprint_follows_training_and_not_the_dtype():
    model = tiny_model("llama")
    before = fingerprint(model)
    assert {fingerprint(tiny_model("llama").to(dtype)) for dtype in (torch.bfloat16, torch.float16)} == {before}
    model.model.layers[1].self_attn.q_proj.weight += 0.01
    assert fingerprint(model) != before


def test_shipped_calibrations(uncalibrated, smol):
    shipped = {each.model: each for each in map(heads.Calibration.read, heads.SHIPPED.glob("heads.*.json"))}
    assert {f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")} <= set(shipped)
    assert heads.stored(fingerprint(smol[0])) == shipped["HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_the_calibrate_command(uncalibrated, model_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibrating, "PASSAGES", 2)
    (tmp_path / "a.txt").write_text(ARTICLES[2], "utf-8")
    (tmp_path / "short.txt").write_text("One sentence.")

    def run(*arguments):
        return CliRunner().invoke(main, [*arguments, "--model", model_folder], catch_exceptions=False)

    assert "Chose 4 heads" in run("calibrate", "a.txt", "-o", "heads.json").stdout
    assert "add --overwrite" in run("calibrate", "-o", "heads.json").stderr
    assert "3 sentences in a row" in run("calibrate", "short.txt").stderr
    assert run("cite", "short.txt", "--summary", "One.", "--heads", "heads.json", "-o", "out.jsonl").exit_code == 0
    row, named = (json.loads((tmp_path / name).read_text()) for name in ("out.jsonl", "heads.json"))
    assert row["settings"]["heads"] == named["heads"] and not (tmp_path / "assets").exists()
    assert run("calibrate").exit_code == run("cite", "short.txt", "--summary", "One.").exit_code == 0
    assert not caplog.messages


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "its format is 2"),
        ({"heads": []}, "pairs of a layer and a head"),
        ({"heads": [[0, -1]]}, "pairs of a layer and a head"),
        ({"heads": [[9, 0]]}, "head 0 of layer 9"),
        ({"heads": 3}, "pairs of a layer and a head"),
        ({"layers": 3}, "not a file from"),
    ],
)
def test_a_bad_calibration_is_named(llama, tokenizer, tmp_path, change, message):
    good = {"format": 1, "model": "m", "fingerprint": "0", "heads": [[0, 0]], "statements": 1}
    (tmp_path / "heads.json").write_text(json.dumps(good | change), "utf-8-sig")
    with pytest.raises(FaithsumError, match=message):
        Summarizer(llama, tokenizer).cite("One.", "One.", heads=tmp_path / "heads.json")


def test_variants_share_work_and_equal_separate_runs(llama, tokenizer):
    methods, summarizer = ["plain", "cad", "attribution", "attribution-cd"], Summarizer(llama, tokenizer)
    variants = [{"method": m, "attribution": a, "max_new_tokens": 8} for m in methods for a in ("heads", "attention")]
    variants.append({"method": "attribution", "style": "brief", "max_new_tokens": 2040, "long": "error"})  # too long
    rows = [DOCUMENTS[1], "", DOCUMENTS[3]]
    with recorded_steps() as steps:
        shared = list(summarize_variants(summarizer, rows, [Options.parse(SUMMARIZE, each) for each in variants]))
    for variant, results in zip(variants, zip(*shared, strict=True), strict=True):
        for result, alone in zip(results, summarizer.summarize(rows, **variant), strict=True):
            assert (result.scores or []) == pytest.approx(alone.scores or [], rel=1e-4)
            for shared_citation, own in zip(result.citations or (), alone.citations or (), strict=True):
                assert shared_citation.pop("weights") == pytest.approx(own.pop("weights"), rel=1e-4)
            assert result.to_dict() | {"scores": 0} == alone.to_dict() | {"scores": 0}
    assert "too long" in shared[0][-1].error and shared[0][0].error is None

    def tokens(some):
        steps.clear()
        summarizer.clear_cache()
        list(summarize_variants(summarizer, rows[:1], [Options.parse(SUMMARIZE, each) for each in some]))
        return sum(len(step.tokens) for step in steps)

    with recorded_steps() as steps:
        assert tokens([variants[0], variants[4]]) == tokens([variants[4]])  # `plain` is the draft
        assert tokens(variants[:-1]) < sum(tokens([each]) for each in variants[:-1]) / 2
