"""Measures us or the reference on one document, in a process of its own that reads and prints JSON."""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from faithsum_fast.attribution.heads import Calibration
from faithsum_fast.attribution.sources import SOURCES
from faithsum_fast.engine.batch import BatchBuilder
from faithsum_fast.engine.oom import is_out_of_memory
from faithsum_fast.engine.requests import Call, Finished, Generate, Recipe, advance
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import RUNTIME, Budget, Footprint, Sizes
from faithsum_fast.methods.calibrating import HEADS
from faithsum_fast.methods.table import METHODS
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.models.loading import load
from faithsum_fast.models.pretrained import LoadedModel, load_model
from faithsum_fast.options import Options
from faithsum_fast.profiling.meter import Meter
from faithsum_fast.profiling.plan import OURS, Plan
from faithsum_fast.profiling.stand_ins import document_of_length, small_tokenizer
from faithsum_fast.results.summary import Summary
from faithsum_fast.summarizer import owning, prepare_method

LOADING = "loading"


def _load(plan: Plan) -> tuple[Any, Any]:
    if not plan.random_weights:
        return load(plan.model, plan.dtype, plan.device, plan.revision)
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(plan.device):
        model = AutoModelForCausalLM.from_config(plan.config(), dtype=plan.torch_dtype).eval().requires_grad_(False)
    tokenizer = small_tokenizer(model.config.get_text_config().vocab_size)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, tokenizer


def _ours(plan: Plan, method: str, length: int, meter: Meter) -> Sizes:
    if plan.random_weights:
        loaded = LoadedModel.consuming(*_load(plan), plan.quantize)
    else:
        loaded = load_model(plan.model, plan.dtype, plan.device, plan.revision, plan.quantize)
    options: dict[str, Any] = {"method": method, "attribution": plan.attribution, "checker": plan.checker}
    # This style reads a document whole, as the reference does.
    options |= {"style": "brief", "long": "error", "max_new_tokens": plan.new_tokens, "min_new_tokens": plan.new_tokens}
    options |= {"memory": Budget(plan.cap, whole_process=True), "speculate": not plan.random_weights}
    with tempfile.TemporaryDirectory() as folder:
        if plan.random_weights:  # random weights cannot be calibrated, and any heads cost the same
            options["heads"] = path = Path(folder) / "heads.json"
            last = range(loaded.model.config.layers)[-HEADS:]
            Calibration("", loaded.info.fingerprint, [[layer, 0] for layer in last], 0).write(path)
        prepared = prepare_method(owning(loaded), Options.parse(SUMMARIZE, options))
    document, held, stage = document_of_length(loaded.tokenizer, length), meter.held(), ""

    def named(recipe: Recipe[Summary]) -> Recipe[Summary]:
        """The same recipe, which also tells the meter what stage each request belongs to."""
        nonlocal stage
        answer: Any = None
        while not isinstance(requests := advance(recipe, answer), Finished):
            if requests and isinstance(requests[0], Call):
                meter.enter("checking")
            elif requests:
                first = METHODS[method].two_passes and not stage
                stage = "draft" if first else "summary" if isinstance(requests[0], Generate) else "attribution"
            try:
                answer = yield requests
            except Exception as error:
                answer = error
        return requests.value

    engine, slots = prepared.engine, 0

    def before_step(batch: BatchBuilder) -> None:
        nonlocal slots
        slots = max(slots, engine.runner.pool.resident_slots, engine.scheduler.cache.slots.top)
        meter.enter(f"{stage} {'prefill' if batch.prefill else 'decoding'}")

    engine.before_step = before_step
    meter.enter("preparing")
    result = engine.run(named(prepared.recipe(document, 0)), prepared.quota)
    if result.error is not None:
        raise FaithsumError(result.error)
    weights = engine.model.weight_bytes
    return {RUNTIME: held - weights, "weights": weights, "cache": slots * Footprint.of(engine.model).slot_bytes}


def _reference(plan: Plan, method: str, length: int, meter: Meter) -> Sizes:
    from faithsum_fast.reference.methods import Reference  # its imports must not count towards our side's memory

    model, tokenizer = _load(plan)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for parameter in model.parameters():
        parameter.detach().max()  # a mapped file is only resident once it is read
    reference = Reference(model, tokenizer, max_new_tokens=plan.new_tokens, min_new_tokens=plan.new_tokens)
    document, held, stage = document_of_length(tokenizer, length), meter.held(), "draft"
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: meter.enter(f"{stage} {'prefill' if inputs[0].shape[-1] > 1 else 'decoding'}")
    )
    meter.enter("preparing")
    # The reference has no calibrated heads. Reading them would need the same attention matrices as reading all heads.
    source = "attention" if SOURCES[plan.attribution].calibrated else plan.attribution
    draft = reference.draft(document, source) if METHODS[method].drafts else None
    stage = "summary"
    reference.summarize(document, method, source, draft)
    return {RUNTIME: held - weights, "weights": weights}


def measure(plan: Plan, side: str, method: str, length: int, snapshot: str | None) -> dict[str, Any]:
    if plan.on_gpu:
        torch.cuda.set_device(torch.device(plan.device).index or 0)
        torch.cuda.set_per_process_memory_fraction(min(1.0, (plan.cap or sys.maxsize) / torch.cuda.mem_get_info()[1]))
    if snapshot:
        torch.cuda.memory._record_memory_history(max_entries=100_000)
    work: Callable[..., Sizes] = _ours if side == OURS else _reference
    meter = Meter(plan.on_gpu)
    meter.enter(LOADING)
    try:
        sizes = work(plan, method, length, meter)
    except FaithsumError as error:
        return {"outcome": "refused", "reason": str(error)}
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return {"outcome": "out of memory"}
    finally:
        if snapshot:
            torch.cuda.memory._dump_snapshot(snapshot)
    meter.enter(None)
    running = [phase for name, phase in meter.phases.items() if name != LOADING]
    peak, working = (max(each["peak_bytes"] for each in own) for own in (meter.phases.values(), running))
    sizes["working memory"] = max(0, int(working) - sum(sizes.values()))
    return {
        "outcome": "done",
        "peak_bytes": peak,
        "seconds": sum(phase["seconds"] for phase in running),
        "components": sizes | ({LOADING: peak - working} if peak > working else {}),
        "phases": meter.phases,
    }


if __name__ == "__main__":
    task = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        found = measure(Plan(**task.pop("plan")), **task)
    print(json.dumps(found))
