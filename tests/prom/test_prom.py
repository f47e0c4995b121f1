import json
import random
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM

from faithsum_fast import FaithsumError
from faithsum_fast.cli import main
from faithsum_fast.prom import PromForConditionalGeneration as Prom
from faithsum_fast.prom.examples import copy_labels
from faithsum_fast.prom.pairs import density, fragment_lengths, pairs_of, select
from tests.support import ARTICLES, DOCUMENTS, tiny_bart

SOURCE = torch.tensor([[1, 5, 6, 7, 5, 8, 2], [1, 9, 9, 2, 0, 0, 0]])
TARGET = torch.tensor([[1, 6, 7, 9, 8, 2], [1, 9, 2, -100, -100, -100]])
COPIED = torch.tensor([[0, 0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 0, 0, 0]])
INPUTS = {"input_ids": SOURCE, "attention_mask": (SOURCE != 0).long()}
BEAMS = {"num_beams": 3, "max_new_tokens": 8, "no_repeat_ngram_size": 2}


@pytest.fixture
def bart():
    return tiny_bart()


def by_the_formulas(bart, prom, x, y, copied):
    """The loss and log-probabilities of one unpadded pair, from stock BART's outputs."""
    w = torch.cat([torch.tensor([2]), y[:-1]])
    bart.set_attn_implementation("eager")
    out = bart(x[None], decoder_input_ids=w[None], output_attentions=True, output_hidden_states=True)
    h, s, a = out.encoder_last_hidden_state[0], out.decoder_hidden_states[-1][0], out.cross_attentions[-1][0].mean(0)
    e = bart.model.shared.weight[w] + bart.model.decoder.embed_positions.weight[2 : 2 + len(w)]
    g, k, copy_loss = prom.copy_gate(torch.cat([a @ h, s, e], 1)).sigmoid(), a, 0
    if prom.config.mechanism == "prom":
        u = prom.copy_indicator(h).sigmoid()
        k = prom.copy_weight(torch.stack([a, u[:, 1].expand_as(a)], -1)).sigmoid()[..., 0]
        copy_loss = torch.nn.functional.softplus(-(2 * copied - 1) * (u[:, 1] - u[:, 0])).mean()
    big_k, logits = k @ torch.nn.functional.one_hot(x, 600).float(), out.logits[0]
    if prom.config.mixture == "logits":
        log_p = (g * logits + (1 - g) * big_k).log_softmax(-1)
    else:
        log_p = (g * logits.softmax(-1) + (1 - g) * big_k / big_k.sum(-1, keepdim=True)).log()
    return -log_p[range(len(y)), y].mean() + 0.5 * copy_loss, log_p


@pytest.mark.parametrize("mechanism", ["prom", "pointer-generator"])
@pytest.mark.parametrize("mixture", ["logits", "probabilities"])
def test_the_model_follows_the_formulas_whatever_its_padding(bart, mechanism, mixture):
    prom = Prom.from_bart(bart, mechanism=mechanism, mixture=mixture, copy_loss_weight=0.5)
    loss, log_p = by_the_formulas(bart, prom, SOURCE[1, :4], TARGET[1, :3], COPIED[1, :4])
    torch.testing.assert_close(prom(**INPUTS, labels=TARGET).logits[1, :3].log_softmax(-1), log_p, rtol=0, atol=1e-4)
    padded = prom(**{name: value[1:] for name, value in INPUTS.items()}, labels=TARGET[1:], copy_labels=COPIED[1:])
    torch.testing.assert_close(padded.loss, loss, rtol=0, atol=1e-4)


def test_cached_decoding_equals_uncached_and_survives_saving(bart, tmp_path):
    prom = Prom.from_bart(bart, mixture="probabilities")
    tokens = prom.generate(**INPUTS, **BEAMS)
    assert torch.equal(tokens, prom.generate(**INPUTS, **BEAMS, use_cache=False))
    assert not torch.equal(tokens, bart.generate(**INPUTS, **BEAMS))
    prom.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(**INPUTS, **BEAMS), tokens)
    assert json.loads((tmp_path / "config.json").read_text())["prom_format"] == 1
    with pytest.raises(FaithsumError, match="format 2"):
        Prom.from_pretrained(tmp_path, prom_format=2)


def test_an_open_gate_loses_nothing_and_still_learns(bart):
    prom = Prom.from_bart(bart, open_gate=True)
    assert torch.equal(prom.generate(**INPUTS, **BEAMS), bart.generate(**INPUTS, **BEAMS))
    prom(**INPUTS, labels=TARGET).loss.backward()
    assert prom.copy_gate.bias.grad.abs() > 1e-6


def test_worked_examples():
    assert copy_labels([0, 5, 6, 7, 5, 8, 2], [0, 6, 7, 9, 8, 2], 2) == [0, 0, 1, 1, 0, 1, 1]
    assert (fragment_lengths("a a b", "a a a b"), density("a a b", "a a a b")) == ([2, 1], pytest.approx(5 / 3))
    assert (fragment_lengths("x c d a b", "A b e c d"), density("x c d a b", "a b e c d")) == (
        [2, 2],
        pytest.approx(1.6),
    )


@pytest.mark.parametrize("seed", range(10))
def test_selection_takes_the_densest_quarter(seed):
    rng = random.Random(seed)
    sentences = [" ".join(rng.choices("abc", k=rng.randint(0, 6))) for _ in range(rng.randint(4, 14))]
    scores = [density(each, " ".join(sentences[:i] + sentences[i + 1 :])) for i, each in enumerate(sentences)]
    assert select(sentences) == set(sorted(range(len(scores)), key=lambda i: -scores[i])[: len(scores) // 4])


def test_the_sets_and_the_filter():
    short = ["x", "a b c d", "y", "z a b c d"]
    assert list(pairs_of(short, ["natural", "chunked"], 3)) == [
        {"document": "x y z a b c d", "reference": "a b c d", "set": "natural"}
    ]
    assert list(pairs_of(short, ["natural"], 4.1)) == list(pairs_of(short[1:], ["natural"], 0)) == []
    assert [pair["reference"] for pair in pairs_of(short, ["lead"], 0)] == ["x a b c d y"]
    counts = [len(list(pairs_of([f"s{i}" for i in range(n)], ["chunked"], 0))) for n in (8, 11, 12, 20)]
    assert counts == [1, 1, 2, 3]


def faithsum(*arguments, status=0):
    done = CliRunner().invoke(main, ["prom", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def work(bart, bart_tokenizer, tmp_path, monkeypatch):
    """A folder with a BART model and pairs prepared from raw text."""
    monkeypatch.chdir(tmp_path)
    bart.save_pretrained("bart")
    bart_tokenizer.save_pretrained("bart")
    (tmp_path / "raw.txt").write_text(
        "\n\n".join(" ".join(text.split()) for text in ARTICLES[:7]), "utf-8-sig", newline="\r\n"
    )
    assert "Passages read: 7." in faithsum("prepare", "raw.txt", "-o", "pairs.jsonl", "--min-density", "1.5").stderr
    return tmp_path


TRAIN = shlex.split(
    "train pairs.jsonl --model bart --steps 6 --save-steps 2 --batch-size 2 --warmup-steps 0 --learning-rate 0.003 "
    "--max-source-tokens 48 --max-target-tokens 16"
)


def test_training_learns_and_resumes_after_a_kill(work):
    options = [*TRAIN, "--validation", "pairs.jsonl", "--schedule", "two-stage", "--first-stage", "0.34"]
    assert "training pairs are cut" in faithsum(*options, "-o", "whole").stderr
    state = json.loads((work / "whole/checkpoint-6/trainer_state.json").read_text())
    losses, validated = ([log[name] for log in state["log_history"] if name in log] for name in ("loss", "eval_loss"))
    assert losses[0] < 1.4 < losses[1] and validated[2] < validated[1] and state["best_metric"] == min(validated)

    shutil.copytree("whole", "killed")
    for unwritten in ("model.safetensors", "checkpoint-6/trainer_state.json", "checkpoint-6/optimizer.pt"):
        (work / "killed" / unwritten).unlink()
    shutil.move("whole", "unbroken")
    shutil.move("killed", "whole")
    assert "not empty" in faithsum(*options, "-o", "whole", status=2).stderr
    assert "ngram was 2" in faithsum(*options, "-o", "whole", "--resume", "--ngram", "3", status=2).stderr
    faithsum(*options, "-o", "whole", "--resume")
    torch.testing.assert_close(load_file("whole/model.safetensors"), load_file("unbroken/model.safetensors"))


SMALL = shlex.split("--model bart --max-source-tokens 48 --max-target-tokens 16")


def record_of(folder):
    record = json.loads((folder / "training.json").read_text())
    return record["steps"], record["warmup_steps"], record["learning_rate"]


def test_the_schedule_follows_the_number_and_kind_of_the_pairs(work, monkeypatch):
    monkeypatch.setattr("transformers.Trainer.train", lambda *_, **__: None)
    plain = json.dumps({"document": "One two.", "reference": "One.", "set": "train"}) + "\n"
    written = {json.loads(line)["set"]: line for line in (work / "pairs.jsonl").read_text().splitlines(keepends=True)}
    prepared, opening = written["chunked"], written["opening"]
    cases = [
        (prepared * 20 + plain, "", (6, 0, 1e-6)),
        (prepared * 6 + opening * 18, "", (6, 0, 5e-5)),
        (prepared + plain * 20, "--accumulate 2", (14, 1, 5e-5)),
        (plain * 4300, "--batch-size 1", (30000, 500, 5e-5)),
        (prepared, "--steps 30000 --learning-rate 5e-5 --warmup-steps 0", (30000, 0, 5e-5)),
    ]
    for number, (rows, options, expected) in enumerate(cases):
        (work / "rows.jsonl").write_text(rows)
        said = faithsum("train", "rows.jsonl", *SMALL, *options.split(), "-o", number).stderr
        assert record_of(work / str(number)) == expected and f"Learning rate: {expected[2]:g}." in said


def test_openings_follow_each_kept_pair(tmp_path):
    plain = [" ".join(f"Line p{number}s{line}." for line in range(10)) for number in range(5)]
    dense = "Cats purr. The big dog ran home. Owls hoot. The big dog ran home."
    (tmp_path / "raw.txt").write_text("\n\n".join([plain[0], dense, "Too short.", *plain[1:]]))

    def prepared(*options):
        faithsum("prepare", tmp_path / "raw.txt", "-o", tmp_path / "out.jsonl", "--overwrite", *options)
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    rows = prepared()
    assert [row["set"] for row in rows] == ["natural", *["opening"] * 3] and prepared("--openings", 0) == rows[:1]
    assert rows[3]["reference"] == "Line p2s0. Line p2s1. Line p2s2."
    assert rows[3]["document"] == plain[2].removesuffix(" Line p2s8. Line p2s9.")


def test_by_default_training_starts_from_what_bart_writes(work, bart):
    faithsum("train", "pairs.jsonl", *SMALL, "--learning-rate", 0, "--steps", 1, "-o", "gentle")
    faithsum("train", "pairs.jsonl", *SMALL, "--random-gate", "--steps", 1, "-o", "shut")
    wanted = bart(**INPUTS, labels=TARGET).logits
    gentle, shut = (Prom.from_pretrained(name)(**INPUTS, labels=TARGET).logits - wanted for name in ("gentle", "shut"))
    assert gentle.abs().max() < 0.01 < 1 < shut.abs().max()
    for start in (["--model", "gentle"], ["--model", "bart", "--mechanism", "none"]):
        assert "leave out" in faithsum("train", "pairs.jsonl", *start, "--random-gate", "-o", "no", status=2).stderr


@pytest.mark.parametrize("mechanism", ["prom", "pointer-generator"])
def test_mixed_probabilities_start_by_copying_a_little(work, bart, mechanism):
    options = "--mixture", "probabilities", "--mechanism", mechanism, "--steps", 1, "--learning-rate", 0
    faithsum("train", "pairs.jsonl", *SMALL, *options, "-o", "pointing")
    faithsum("train", "pairs.jsonl", *SMALL, *options, "--open-gate", "-o", "open")
    pointing, opened, own = (
        model(SOURCE[:1], labels=TARGET[:1]).logits[0].softmax(-1)
        for model in (Prom.from_pretrained("pointing"), Prom.from_pretrained("open"), bart)
    )
    assert (pointing > 0.97 * own).all() and (pointing - 0.97 * own)[:, SOURCE[0].unique()].sum(1).min() > 0.029
    torch.testing.assert_close(opened, own, rtol=0, atol=1e-4)


def test_a_resumed_run_keeps_its_gate_and_schedule(work):
    options = "train", "pairs.jsonl", *SMALL, "-o", "out"
    faithsum(*options, "--random-gate", "--steps", 2, "--learning-rate", 0.01, "--warmup-steps", 1)
    weights, record = load_file("out/model.safetensors"), (work / "out/training.json").read_text()
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    shutil.rmtree("out/checkpoint-2")
    faithsum(*options, "--resume")
    torch.testing.assert_close(load_file("out/model.safetensors"), weights)
    assert (work / "out/training.json").read_text() == record
    assert "open_gate was False" in faithsum(*options, "--resume", "--open-gate", status=2).stderr


@pytest.mark.parametrize(("text", "said"), [("One.", "1 passage gave"), ("One.\n\nTwo.", "2 passages gave")])
def test_the_refusal_counts_its_passages(tmp_path, text, said):
    (tmp_path / "short.txt").write_text(text)
    assert said in faithsum("prepare", tmp_path / "short.txt", "-o", tmp_path / "none.jsonl", status=2).stderr


def test_prepare_train_and_summarize_in_a_row(work, bart_tokenizer):
    faithsum(*TRAIN, "--random-gate", "-o", "trained")
    (work / "story.txt").write_text(DOCUMENTS[0])
    options = "--model trained --dtype float32 --num-beams 3 --max-new-tokens 8 --no-repeat-ngram-size 2"
    done = CliRunner().invoke(main, f"summarize story.txt -o out.jsonl {options}", catch_exceptions=False)
    assert done.exit_code == 0, done.output
    row = json.loads((work / "out.jsonl").read_text())
    ids = torch.tensor([[1, *bart_tokenizer(f" {DOCUMENTS[0]}").input_ids, 2]])
    assert row["token_ids"] == Prom.from_pretrained("trained").generate(ids, **BEAMS)[0, 1:].tolist()
    assert len(row["copy_gates"]) == len(row["token_ids"]) and len(row["scores"]) == 4


@pytest.mark.parametrize(
    ("options", "kind"),
    [("--mechanism none", "bart"), ("--precision bfloat16 --open-gate --accumulate 2", "faithsum_prom")],
)
def test_other_ways_to_train(work, bart, options, kind):
    faithsum(*TRAIN, *options.split(), "--steps", "2", "-o", "out")
    trained = AutoModelForSeq2SeqLM.from_pretrained("out")
    assert trained.config.model_type == kind and trained.lm_head.weight.isfinite().all()
    assert not torch.equal(trained.lm_head.weight, bart.lm_head.weight)


@pytest.mark.slow
def test_two_processes(work):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    options = ["--schedule", "two-stage", "--first-stage", "0.34", "--validation", "pairs.jsonl", "-o", "out"]
    done = subprocess.run(
        [*torchrun, "-m", "faithsum_fast", "prom", *TRAIN, *options], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    assert (work / "out/checkpoint-6/rng_state_1.pth").exists() and (work / "out/model.safetensors").exists()


def test_raw_text_gives_the_same_pairs_however_it_is_laid_out(work):
    passages = [" ".join(text.split()) for text in ARTICLES[:7]]
    (work / "lines.txt").write_text("\n".join(passages), "utf-8")
    wrapped = (textwrap.fill(text, break_long_words=False, break_on_hyphens=False) for text in passages)
    (work / "wrapped.txt").write_text("\n \n".join(wrapped), "utf-8")
    for arguments in (["lines.txt", "--by-line"], ["wrapped.txt"]):
        faithsum("prepare", *arguments, "-o", "again.jsonl", "--overwrite", "--min-density", "1.5")
        assert (work / "again.jsonl").read_bytes() == (work / "pairs.jsonl").read_bytes()
    (work / "huge.txt").write_text("A line.\n" * 30000)
    assert "line 25001: the passage has over" in faithsum("prepare", "huge.txt", "-o", "none.jsonl", status=2).stderr


def test_a_model_with_no_tokenizer_is_not_trained(work, bart):
    bart.save_pretrained("bare")
    assert "tokenizer" in faithsum("train", "pairs.jsonl", "--model", "bare", "-o", "out", status=2).stderr


def test_bad_rows_are_named(work):
    (work / "bad.jsonl").write_text(json.dumps({"document": ARTICLES[0]}) + "\n{\n")
    assert (
        "bad.jsonl, line 2" in faithsum("prepare", "bad.jsonl", "-o", "some.jsonl", "--min-density", 0, status=1).stderr
    )
    assert (work / "some.jsonl").read_text()
    assert "line 1: a row needs" in faithsum("train", "bad.jsonl", "--model", "bart", "-o", "out", status=2).stderr


def test_importing_the_authors_layout(work, bart):
    prom = Prom.from_bart(bart)
    names = {"copy_indicator": "model.copy_indicator.0", "copy_gate": "p_gen.0", "copy_weight": "copy_dist.0"}
    tensors = {key: value for key, value in bart.state_dict().items() if key != "lm_head.weight"}
    tensors |= {
        f"{old}.{part}": prom.state_dict()[f"{new}.{part}"] for new, old in names.items() for part in ("weight", "bias")
    }
    (work / "old").mkdir()
    decoding = {
        "min_length": 1,
        "force_bos_token_to_be_generated": True,
        "task_specific_params": {"summarization": {"min_length": 12}},
    }
    (work / "old/config.json").write_text(json.dumps(bart.config.to_dict() | decoding))
    arguments = "import", "old", "-o", "new", "--tokenizer", "bart"
    for content, message in (({"code": random.Random()}, "more than tensors"), (bart.state_dict(), "copy_gate")):
        torch.save(content, "old/pytorch_model.bin")
        assert message in faithsum(*arguments, status=2).stderr
    torch.save(tensors, "old/pytorch_model.bin")
    faithsum(*arguments)
    imported = Prom.from_pretrained("new")
    assert torch.equal(imported(**INPUTS, labels=TARGET).logits, prom(**INPUTS, labels=TARGET).logits)
    config = imported.generation_config
    assert (config.num_beams, config.max_length, config.min_length, config.forced_bos_token_id) == (4, 142, 12, 1)
