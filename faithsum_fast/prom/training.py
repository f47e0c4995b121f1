"""Trains PROM, its pointer-generator baseline or plain BART on transformers' Trainer."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.models.loading import load
from faithsum_fast.models.prom import PromForConditionalGeneration
from faithsum_fast.prom.examples import PREFIX, Examples

RECORD = "training.json"


@dataclass(frozen=True)
class Training:
    """The options of `faithsum prom train`, which documents them."""

    data: str
    validation: str | None
    model: str
    mechanism: str | None
    mixture: str | None
    open_gate: bool
    ngram: int
    copy_loss_weight: float
    schedule: str
    first_stage: float
    steps: int
    batch_size: int
    accumulate: int
    learning_rate: float
    warmup_steps: int
    max_source_tokens: int
    max_target_tokens: int
    precision: str
    save_steps: int
    seed: int
    revision: str | None = None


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
    _check_output(options, output, resume)
    set_seed(options.seed)
    model, tokenizer = _starting_model(options)
    has_indicator = getattr(model.config, "mechanism", None) == "prom"
    if options.schedule == "two-stage" and not has_indicator:
        raise FaithsumError("the two-stage schedule trains the copy indicator first, and only --mechanism prom has one")
    limits = options.max_source_tokens, options.max_target_tokens
    if max(limits) > model.config.max_position_embeddings:
        raise FaithsumError(f"the model reads at most {model.config.max_position_embeddings} tokens: lower the limits")
    examples = Examples(Path(options.data), tokenizer, *limits, options.ngram if has_indicator else None)
    # With no copy labels, the validation loss is the summary's alone, and comparable between mechanisms.
    validation = Examples(Path(options.validation), tokenizer, *limits, None) if options.validation else None

    arguments = _arguments(options, output)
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
    trainer.copy_only_steps = round(options.first_stage * options.steps) if options.schedule == "two-stage" else 0
    checkpoint = _last_checkpoint(output) if resume else None
    trainer.accelerator.wait_for_everyone()  # all have looked at the folder before any writes to it
    if trainer.is_world_process_zero():
        for name, rows in (("training", examples), ("validation", validation)):
            if rows is not None and rows.cut:
                print(f"Note: {rows.cut} of {len(rows)} {name} pairs are cut to the token limits", file=sys.stderr)
        output.mkdir(parents=True, exist_ok=True)
        (output / RECORD).write_text(json.dumps(asdict(options), indent=2), "utf-8")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.accelerator.end_training()


def _check_output(options: Training, output: Path, resume: bool) -> None:
    if resume and (output / RECORD).exists():
        before = json.loads((output / RECORD).read_text("utf-8"))
        if changed := [name for name, value in asdict(options).items() if before.get(name, value) != value]:
            raise FaithsumError(f"cannot resume: {changed[0]} was {before[changed[0]]!r} in {output / RECORD}")
    elif output.exists() and any(output.iterdir()):
        raise FaithsumError(f"{output} is not empty: name another folder, or --resume a run that was started there")


def _last_checkpoint(output: Path) -> str | None:
    """The newest whole one. Its state is written last, so a kill while saving leaves that missing or cut."""
    for folder in sorted(output.glob("checkpoint-[0-9]*"), key=lambda path: -int(path.name.rpartition("-")[2])):
        try:
            json.loads((folder / "trainer_state.json").read_text("utf-8"))
        except (OSError, ValueError):
            continue
        return str(folder)
    return None


def _starting_model(options: Training) -> tuple[Any, Any]:
    model, tokenizer = load(options.model, torch.float32, "cpu", options.revision)
    if isinstance(model, PromForConditionalGeneration):
        if options.open_gate or options.mechanism not in (None, model.config.mechanism):
            raise FaithsumError(
                f"{options.model} has its copy mechanism already: leave out --mechanism and --open-gate"
            )
        model.config.copy_loss_weight, model.config.mixture = (
            options.copy_loss_weight,
            options.mixture or model.config.mixture,
        )
    elif model.config.model_type != "bart":
        raise FaithsumError(f"PROM starts from a BART model, and {options.model} is a {model.config.model_type}")
    elif options.mechanism != "none":
        settings = {"mechanism": options.mechanism or "prom", "mixture": options.mixture or "logits"}
        model = PromForConditionalGeneration.from_bart(
            model, options.open_gate, **settings, copy_loss_weight=options.copy_loss_weight
        )
    elif options.open_gate or options.mixture:
        raise FaithsumError("plain BART has no gate or mixture: leave out --open-gate and --mixture")
    model.config.prefix = PREFIX
    return model, tokenizer


def _arguments(options: Training, output: Path) -> TrainingArguments:
    validating, interval = options.validation is not None, min(options.save_steps, options.steps)
    return TrainingArguments(
        output_dir=str(output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.learning_rate,
        warmup_steps=options.warmup_steps,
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
