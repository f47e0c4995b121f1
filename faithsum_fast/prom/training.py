"""Trains PROM, its pointer-generator baseline or plain BART on transformers' Trainer."""

import json
import math
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainingArguments, set_seed

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.models.loading import load
from faithsum_fast.models.prom import PromForConditionalGeneration
from faithsum_fast.prom.examples import PREFIX, Examples

RECORD = "training.json"
MOST_STEPS, MOST_WARMUP_STEPS = 30_000, 500  # the authors' fine-tuning
# The paper's rates and passes. Its 30,000 steps go nearly 7 times over CNN/DailyMail.
RATE, PRE_TRAINING_RATE = 5e-5, 1e-6
PASSES, PRE_TRAINING_PASSES = 7, 2
# Chosen with bart-base on validation articles. σ(3.5) is 0.97, so no token's loss starts more than 0.03 above BART's.
POINTING_GATE_BIAS, POINTING_WEIGHTS, POINTING_BIAS = 3.5, (200.0, 2.0), -7.0
_SCHEDULE = ("steps", "learning_rate", "warmup_steps")


@dataclass(frozen=True)
class Training:
    """The options of `faithsum prom train`, which documents them. None stands for an option left out."""

    data: str
    validation: str | None
    model: str
    mechanism: str | None
    mixture: str | None
    open_gate: bool | None
    ngram: int
    copy_loss_weight: float
    schedule: str
    first_stage: float
    steps: int | None
    batch_size: int
    accumulate: int
    learning_rate: float | None
    warmup_steps: int | None
    max_source_tokens: int
    max_target_tokens: int
    precision: str
    save_steps: int
    seed: int
    revision: str | None = None


class _Schedule(NamedTuple):
    steps: int
    learning_rate: float
    warmup_steps: int


class _Trainer(Trainer):
    copy_only_steps = 0

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        first_stage = model.training and self.state.global_step < self.copy_only_steps
        out = model(**inputs, **{"copy_only": True} if first_stage else {})
        return (out.loss, out) if return_outputs else out.loss


def train(options: Training, output: Path, resume: bool) -> None:
    optional_module("accelerate", "train", "training")
    if options.precision == "float16" and not torch.cuda.is_available():
        raise FaithsumError("float16 training needs a GPU: use bfloat16 or float32")
    before = _recorded(options, output, resume)
    set_seed(options.seed)
    model, tokenizer = _starting_model(options, open_by_default=before.get("open_gate") is not False)
    has_indicator = getattr(model.config, "mechanism", None) == "prom"
    if options.schedule == "two-stage" and not has_indicator:
        raise FaithsumError("the two-stage schedule trains the copy indicator first, and only --mechanism prom has one")
    limits = options.max_source_tokens, options.max_target_tokens
    if max(limits) > model.config.max_position_embeddings:
        raise FaithsumError(f"the model reads at most {model.config.max_position_embeddings} tokens: lower the limits")
    examples = Examples(Path(options.data), tokenizer, *limits, options.ngram if has_indicator else None)
    # With no copy labels, the validation loss is the summary's alone, and comparable between mechanisms.
    validation = Examples(Path(options.validation), tokenizer, *limits, None) if options.validation else None

    schedule = _schedule(replace(options, **{name: before[name] for name in _SCHEDULE if name in before}), examples)
    arguments = _arguments(options, schedule, output)
    if arguments.n_gpu > 1:  # Trainer would run threads on replicas, and multiply the batch size
        raise FaithsumError("there are several GPUs: start with torchrun, or choose one with CUDA_VISIBLE_DEVICES")
    trainer = _Trainer(
        model=model,
        args=arguments,
        train_dataset=examples,
        eval_dataset=validation,
        data_collator=examples.collate,
        processing_class=tokenizer,
    )
    trainer.model_accepts_loss_kwargs = False  # the loss is already a mean, to be divided among accumulated batches
    trainer.copy_only_steps = round(options.first_stage * schedule.steps) if options.schedule == "two-stage" else 0
    checkpoint = _last_checkpoint(output) if resume else None
    trainer.accelerator.wait_for_everyone()  # all have looked at the folder before any writes to it
    if trainer.is_world_process_zero():
        for name, rows in (("training", examples), ("validation", validation)):
            if rows is not None and rows.cut:
                print(f"Note: {rows.cut} of {len(rows)} {name} pairs are cut to the token limits", file=sys.stderr)
        print(
            f"Steps: {schedule.steps}. Warm-up: {schedule.warmup_steps}. Learning rate: {schedule.learning_rate:g}.",
            file=sys.stderr,
        )
        output.mkdir(parents=True, exist_ok=True)
        record = asdict(options) | schedule._asdict() | before
        (output / RECORD).write_text(json.dumps(record, indent=2), "utf-8")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


def _schedule(options: Training, examples: Examples) -> _Schedule:
    """Fills in what was left out, from the number and kind of the pairs.

    A summary that was moved out of its document teaches BART to invent, so data that is mostly such gets the low rate.
    """
    rate = PRE_TRAINING_RATE if 2 * examples.moved > len(examples) else RATE
    passes = PRE_TRAINING_PASSES if 2 * (examples.moved + examples.openings) > len(examples) else PASSES
    at_once = options.batch_size * options.accumulate * int(os.environ.get("WORLD_SIZE", "1"))
    steps = options.steps or min(MOST_STEPS, passes * math.ceil(len(examples) / at_once))
    return _Schedule(
        steps,
        rate if options.learning_rate is None else options.learning_rate,
        min(MOST_WARMUP_STEPS, steps // 10) if options.warmup_steps is None else options.warmup_steps,
    )


def _recorded(options: Training, output: Path, resume: bool) -> dict[str, Any]:
    """The options of the run to resume, if any. It keeps its gate and schedule where those are left out."""
    if resume and (output / RECORD).exists():
        before: dict[str, Any] = json.loads((output / RECORD).read_text("utf-8"))
        left_out = [name for name in ("open_gate", *_SCHEDULE) if getattr(options, name) is None]
        given = {name: value for name, value in asdict(options).items() if name not in left_out}
        if changed := [name for name, value in given.items() if before.get(name, value) != value]:
            raise FaithsumError(f"cannot resume: {changed[0]} was {before[changed[0]]!r} in {output / RECORD}")
        return before
    if output.exists() and any(output.iterdir()):
        raise FaithsumError(f"{output} is not empty: name another folder, or --resume a run that was started there")
    return {}


def _last_checkpoint(output: Path) -> str | None:
    """The newest whole one. Its state is written last, so a kill while saving leaves that missing or cut."""
    for folder in sorted(output.glob("checkpoint-[0-9]*"), key=lambda path: -int(path.name.rpartition("-")[2])):
        try:
            json.loads((folder / "trainer_state.json").read_text("utf-8"))
        except (OSError, ValueError):
            continue
        return str(folder)
    return None


def _starting_model(options: Training, open_by_default: bool) -> tuple[Any, Any]:
    model, tokenizer = load(options.model, torch.float32, "cpu", options.revision)
    if isinstance(model, PromForConditionalGeneration):
        if options.open_gate is not None or options.mechanism not in (None, model.config.mechanism):
            raise FaithsumError(
                f"{options.model} has its copy mechanism already: leave out --mechanism, --open-gate and --random-gate"
            )
        model.config.copy_loss_weight, model.config.mixture = (
            options.copy_loss_weight,
            options.mixture or model.config.mixture,
        )
    elif model.config.model_type != "bart":
        raise FaithsumError(f"PROM starts from a BART model, and {options.model} is a {model.config.model_type}")
    elif options.mechanism != "none":
        settings = {"mechanism": options.mechanism or "prom", "mixture": options.mixture or "logits"}
        open_gate = open_by_default if options.open_gate is None else options.open_gate
        model = PromForConditionalGeneration.from_bart(
            model, open_gate, **settings, copy_loss_weight=options.copy_loss_weight
        )
        if open_gate and options.open_gate is None and options.mixture == "probabilities":
            _start_pointing(model)
    elif options.open_gate is not None or options.mixture:
        raise FaithsumError("plain BART has no gate or mixture: leave out --open-gate, --random-gate and --mixture")
    model.config.prefix = PREFIX
    return model, tokenizer


@torch.no_grad()
def _start_pointing(model: PromForConditionalGeneration) -> None:
    """Gives copying a small share, and aims it where the decoder attends.

    Adam moves a weight by about the rate in each step, so a short run never gets there from random values.
    """
    model.copy_gate.bias.fill_(POINTING_GATE_BIAS)
    if model.config.mechanism == "prom":
        model.copy_weight.weight.copy_(torch.tensor([POINTING_WEIGHTS]))
        model.copy_weight.bias.fill_(POINTING_BIAS)


def _arguments(options: Training, schedule: _Schedule, output: Path) -> TrainingArguments:
    validating, interval = options.validation is not None, min(options.save_steps, schedule.steps)
    return TrainingArguments(
        output_dir=str(output),
        max_steps=schedule.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=schedule.learning_rate,
        warmup_steps=schedule.warmup_steps,
        lr_scheduler_type="linear",
        weight_decay=0.0,
        adam_epsilon=1e-8,
        max_grad_norm=1.0,
        bf16=options.precision == "bfloat16",
        fp16=options.precision == "float16",
        use_cpu=not torch.cuda.is_available(),
        save_steps=interval,
        save_total_limit=2,
        eval_strategy="steps" if validating else "no",
        eval_steps=interval,
        load_best_model_at_end=validating,
        prediction_loss_only=True,
        label_names=["labels"],
        logging_steps=min(50, interval),
        ddp_find_unused_parameters=options.schedule == "two-stage",  # the first stage runs no decoder
        remove_unused_columns=False,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
        seed=options.seed,
    )
