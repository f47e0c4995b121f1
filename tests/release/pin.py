"""Pins a release: writes its files, answers and interface into a folder beside this one, named after its version.

    PYTHONPATH=RELEASE:RELEASE/kernels python tests/release/pin.py

RELEASE is a built checkout. A pinned folder is never edited or made again, since later commits are held to it.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import probes
import torch
import transformers
from huggingface_hub import constants
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import faithsum_fast
from faithsum_fast import Summarizer
from faithsum_fast.prom import PromForConditionalGeneration

STORIES = [
    [
        "A storm closed the harbour on Friday.",
        "Two ferries were cancelled.",
        "The mayor said that 40 boats were damaged.",
        "Nobody was hurt.",
        "The harbour opened again on Sunday.",
    ],
    [
        "The town opened a new library in May.",
        "It holds 9,000 books.",
        "Children were the first to come in.",
        "The mayor said that it cost less than planned.",
        "The old library will be a café.",
        "Work on it starts on Friday.",
    ],
    ["A farmer found 12 old coins in a field.", "The museum said that they were Roman.", "They go on show in May."],
]
ROWS = [
    {"id": f"story-{n}", "document": " ".join(story), "reference": story[0], "summary": f"{story[2]} It cost 7 coins."}
    for n, story in enumerate(STORIES)
]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
IDS = {"vocab_size": 400, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 4, "initializer_range": 0.1}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
BART = {"d_model": 32, "max_position_embeddings": 300, "init_std": 0.2, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "ffn_dim": 40, "attention_heads": 2}.items()
}
MODELS = ("llama", "bart", "prom")
FP32 = "--model llama --dtype float32 --device cpu"
COMMANDS = {
    "summarize": f"summarize input.jsonl {FP32} --max-new-tokens 32 -o summarize.jsonl",
    "cite": f"cite input.jsonl {FP32} --check --checker checker -o cite.jsonl",
    "evaluate": "evaluate summarize.jsonl -o evaluate.json",
    "compare": f"compare input.jsonl {FP32} --max-new-tokens 32 --methods plain,cad,attribution-cd --articles 3 "
    "--metrics rouge,length --timed-articles 1 -o compare",
    "estimate": f"profile {FP32} --lengths 100 --new-tokens 2 --memory 4GiB --estimate -o estimate",
    "profile": f"profile {FP32} --lengths 100 --new-tokens 2 --memory 4GiB -o profile",
}


def cases():
    """Every method with the default source, and every source with the default method and for citing."""
    choices = {flag: each["choices"] for flag, each in probes.flags()["faithsum summarize"].items()}
    written = [{"method": method} for method in choices["--method"]]
    written += [{"attribution": source} for source in choices["--attribution"][1:]]
    written += [{"preset": "paper"}, {"attribution": "attention", "attention_layers": "last"}, {"check": True}]
    for options in written:
        yield "llama", "summarize", options | {"max_new_tokens": 48, "checker": "checker"}
    for source in choices["--attribution"]:
        if source != "generative":
            yield "llama", "cite", {"attribution": source}
    for model in ("bart", "prom"):
        yield from ((model, "summarize", each) for each in ({}, {"num_beams": 1}, {"attribution": "attention"}))
        yield from ((model, "cite", {"attribution": source}) for source in ("heads", "attention", "contextcite"))


def make_tokenizer(chat):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, controls = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=IDS["vocab_size"], special_tokens=controls, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([row["document"] for row in ROWS], trainer)
    if not chat:
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    named = dict(zip(("pad_token", "bos_token", "eos_token"), controls, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE if chat else None, **named
    )


def train(model, example, steps):
    """A little training makes a model write sentences and lists, and leaves it unsure enough for methods to differ."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 4e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / steps)
        for index, story in enumerate(STORIES):
            ids, labels = example(index, random.sample(story, 3))
            model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def make_models():
    random.seed(0)
    torch.manual_seed(0)
    chat, plain = make_tokenizer(chat=True), make_tokenizer(chat=False)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, **IDS)).eval()
    asking = {"max_new_tokens": 1, "citations": False, "show_prompts": True}
    prompts = [
        [text for result in results for text in result.prompts.values()]
        for results in zip(
            *(Summarizer(llama, chat).summarize(ROWS, attribution=s, **asking) for s in ("attention", "generative")),
            strict=True,
        )
    ]

    def reply(index, sentences):
        prompt, text = random.choice(prompts[index]), " ".join(sentences[:2])
        if "Key Sentences:" in prompt:
            text = "1. {}\n2. {}\nSummary:\n{}".format(*sentences)
        ids, answer = chat(prompt).input_ids, [*chat(text).input_ids, 2]
        return ids + answer, [-100] * len(ids) + answer

    def pair(index, sentences):
        return plain(ROWS[index]["document"]).input_ids, plain(" ".join(sentences[:2])).input_ids

    bart = train(transformers.BartForConditionalGeneration(transformers.BartConfig(**BART, **IDS)), pair, 250)
    bart.generation_config.update(num_beams=4, max_length=40, min_length=9, no_repeat_ngram_size=3, length_penalty=2.0)
    labels = dict(enumerate(("contradiction", "neutral", "entailment")))
    checker = transformers.BartConfig(**BART | {"init_std": 0.4}, **IDS, id2label=labels)
    for name, model, tokenizer in [
        ("llama", train(llama, reply, 400), chat),
        ("prom", train(PromForConditionalGeneration.from_bart(bart), pair, 20), plain),
        ("bart", bart, plain),
        ("checker", transformers.BartForSequenceClassification(checker), plain),
    ]:
        model.to(torch.bfloat16).save_pretrained(name)  # half the size, and exact when read as fp32
        tokenizer.save_pretrained(name)


def steady_answers(name, case):
    """The answers for the rows on which weights moved by many roundings change nothing, so that no other CPU will."""
    found = probes.answers(Summarizer(*probes.transformers_model(name)), case, ROWS)
    steady = set(range(len(ROWS)))
    for _ in range(6):
        model, tokenizer = probes.transformers_model(name)
        for weight in model.parameters():
            weight.data *= 1 + 1e-5 * torch.randn_like(weight)
        moved = probes.answers(Summarizer(model, tokenizer), case, ROWS)
        steady -= {index for index in steady if any(probes.differences(found[index], moved[index]))}
    assert len(steady) > 1 and not any(row["error"] for row in found), (name, case, found)
    return [found[index] for index in sorted(steady)]


def run_benchmarks():
    root = Path(faithsum_fast.__file__).parents[1]
    suite = "benchmarks/speed" if (root / "benchmarks/speed").exists() else "benchmarks"
    options = "-p no:cacheprovider --rounds 2 --new-tokens 4 --rate-size 64 --articles 3 --dtype float32"
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"--model={Path('llama').resolve()}", f"--data={Path('stories.jsonl').resolve()}"]
        arguments += [f"--output={folder}", "-k", "test_summaries or test_one_article or test_float32"]
        subprocess.run([sys.executable, "-m", "pytest", suite, *options.split(), *arguments], cwd=root, check=True)
        shutil.copy(next(Path(folder).glob("*.json")), "benchmark.json")


def write(name, text):
    Path(name).write_text(text + "\n", "utf-8")


def main():
    folder = Path(__file__).resolve().parent / faithsum_fast.__version__
    folder.mkdir()
    os.chdir(folder)
    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(folder / "assets")
    make_models()
    write("input.jsonl", "\n".join(map(json.dumps, [ROWS[0], {"id": "empty", "document": ""}, *ROWS[1:]])))
    write("stories.jsonl", "\n".join(map(json.dumps, ROWS)))
    for name in MODELS:
        assert probes.faithsum(f"calibrate stories.jsonl --model {name} --dtype float32 --device cpu").exit_code == 0

    statuses = {name: probes.faithsum(line).exit_code for name, line in COMMANDS.items()}
    write("commands.json", json.dumps({name: [COMMANDS[name], statuses[name]] for name in COMMANDS}, indent=1))
    mark = Path("compare/comparison.json")  # it names the model by its whole path
    mark.write_text(mark.read_text("utf-8").replace(str(folder), "FOLDER"), "utf-8")
    lines = Path("summarize.jsonl").read_bytes().splitlines(keepends=True)
    Path("unfinished.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:200])

    pinned = [{"model": name, "call": call, "options": options} for name, call, options in cases()]
    write("answers.jsonl", "\n".join(json.dumps(c | {"results": steady_answers(c["model"], c)}) for c in pinned))

    summarizer, flags = Summarizer(*probes.transformers_model("llama")), probes.flags()
    names = sorted({option.name for _, command in probes.commands() for option in command.params})
    keywords = {call: [n for n in names if probes.accepts(summarizer, call, n)] for call in ("summarize", "cite")}
    write("interface.json", json.dumps({"signatures": probes.signatures(), "keywords": keywords, "flags": flags}))

    run_benchmarks()
    for path in [*folder.rglob("*.svg"), *folder.rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    main()
