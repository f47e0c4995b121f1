"""`model.generate` on our engine.

transformers resolves the arguments and builds its logits processors and stopping criteria. We replace its forward
passes, its cache and its guidance, and apply the rest as it would, so tokens and scores are the same.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor as Guidance
from transformers.modeling_outputs import BaseModelOutput

from faithsum_fast.calls.shared import engine_for
from faithsum_fast.dropin.arguments import prompts_of, refuse_arguments, refuse_config, refuse_model_inputs, sources_of
from faithsum_fast.dropin.choosers import BeamSearcher, Chooser, Sampler
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Exchange, Generate, Lockstep, Rule, single
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.dola import candidate_layers


def generate(model: Any, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    """Takes the arguments of `model.generate` and returns the same. It also serves as its `custom_generate`.

    An argument that cannot be honoured raises FaithsumError. No key-value cache is returned.
    """
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    if caller and caller.f_code is inspect.unwrap(GenerationMixin.generate).__code__:
        # transformers has prepared the arguments. It keeps some from a callable, so they are read where it has them.
        refuse_arguments({name: caller.f_locals.get(name) for name in ("assistant_model", "synced_gpus")})
        refuse_arguments(caller.f_locals.get("kwargs", {}))
        inputs, streamer = caller.f_locals["inputs_tensor"], caller.f_locals.get("streamer")
        return _decode(model, engine_for(model), inputs, input_ids, streamer, **kwargs)

    refuse_arguments(kwargs)
    engine, streamer = engine_for(model, kwargs.pop("quantize", None)), kwargs.get("streamer")
    if input_ids is not None:
        kwargs["inputs"] = input_ids
    # With `custom_generate`, transformers loses the tokenizer that stop strings need, so it is added here.
    if (tokenizer := kwargs.pop("tokenizer", None)) is not None:
        _add_stop_strings(model, tokenizer, kwargs)

    if model.config.is_encoder_decoder:  # a stand-in, so that transformers does not run its own encoder
        if (ids := kwargs.get("inputs", kwargs.get("input_ids"))) is None:
            raise FaithsumError("an encoder-decoder model needs `input_ids`")
        kwargs["encoder_outputs"] = BaseModelOutput(ids.new_empty((len(ids), 0, 0)))

    def decode(model: Any, input_ids: Tensor, inputs_tensor: Tensor, **model_kwargs: Any) -> Any:
        return _decode(model, engine, inputs_tensor, input_ids, streamer, **model_kwargs)

    return model.generate(**kwargs, custom_generate=decode)


def _add_stop_strings(model: Any, tokenizer: Any, kwargs: dict[str, Any]) -> None:
    configured = getattr(kwargs.get("generation_config"), "stop_strings", None) or model.generation_config.stop_strings
    if strings := kwargs.get("stop_strings", configured):
        criteria = [*(kwargs.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, strings)]
        kwargs.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))


def _decode(
    source: Any,
    engine: Engine,
    inputs: Tensor,
    input_ids: Any,
    streamer: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_inputs: Any,
) -> Any:
    """`inputs` are the caller's ids. `input_ids` are what the decoder starts from, repeated for beams and samples."""
    config, processors, beams = generation_config, list(logits_processor), generation_config.num_beams
    encoder_decoder, mask = source.config.is_encoder_decoder, model_inputs.get("attention_mask")
    refuse_config(config, encoder_decoder, streamer)
    refuse_model_inputs(model_inputs, input_ids, multimodal=source.config.get_text_config() is not source.config)
    mask = None if mask is None else mask[::beams]
    prompts = prompts_of(input_ids[::beams], None if encoder_decoder else mask, "attention_mask")
    sources: Sequence[list[int] | None] = [None] * len(prompts)
    if encoder_decoder:
        sources = sources_of(inputs.repeat_interleave(len(prompts) // len(inputs), 0), mask)

    rule = Rule(convention="transformers", log_probabilities=beams > 1)
    negatives, origins = [None] * len(prompts), [0] * len(prompts)
    # transformers puts its guidance first. One that the caller made, perhaps on another model, runs as it is.
    guided = config.guidance_scale not in (None, 1)
    if guided and getattr(processors[0], "model", None) is source and type(processors[0]) is Guidance:
        guidance = processors.pop(0)
        rule = Rule(alpha=guidance.guidance_scale - 1, convention="transformers")
        negatives, origins = _negatives(guidance.unconditional_context, input_ids)
        if config.dola_layers is not None:
            raise FaithsumError("`dola_layers` cannot be combined with `guidance_scale`")
    elif config.dola_layers is not None:
        rule = Rule(dola_layers=candidate_layers(config.dola_layers, engine.model.config), convention="transformers")

    # A limit past the context or the memory is an error only if generation gets that far.
    rows, quota, sequences = [], engine.quota(), [ids for ids in (*prompts, *negatives) if ids]
    share = (quota.cache_tokens - sum(len(ids or ()) for ids in (*sequences, *sources))) // (len(sequences) * beams)
    for prompt, negative, origin, read in zip(prompts, negatives, origins, sources, strict=True):
        room = engine.model.config.context - max(len(prompt), origin + len(negative or ()))
        limit = max(1, min(config.max_length - input_ids.shape[1], room, share))
        rows.append(
            Generate(prompt, limit, negative=negative, negative_origin=origin, rule=rule, source=read, beams=beams)
        )
    stepping = input_ids, LogitsProcessorList(processors), stopping_criteria, config
    chooser = BeamSearcher(*stepping) if beams > 1 else Sampler(*stepping, streamer)
    try:
        _converse(engine, quota, rows, chooser)
    finally:
        if streamer is not None:
            streamer.end()
    return chooser.result(encoder_decoder)


def _converse(engine: Engine, quota: Quota, rows: Sequence[Generate], chooser: Chooser) -> None:
    """The user's processors and streamer run in this thread and between steps, whichever thread is stepping."""
    exchange = Exchange(engine.wake)
    try:
        handle = engine.submit(single(Lockstep(rows, exchange)), quota)
        while True:
            engine.run_until(lambda: exchange.open or handle.done())
            if handle.done():
                return handle.result()
            _, scores, logits, _ = zip(*exchange.question, strict=True)
            with torch.inference_mode(False), torch.no_grad():  # the caller may keep these tensors and change them
                exchange.answers.append(chooser.choose(torch.stack(scores), torch.stack(logits).float()))
            engine.wake()
    finally:
        engine.close(quota)


def _negatives(context: dict[str, Any], input_ids: Tensor) -> tuple[list[Any], list[int]]:
    """Each row's negative prompt and its first position, which in transformers counts the padding."""
    ids = input_ids[:, -1:] if context["input_ids"] is None else context["input_ids"]
    negatives = prompts_of(ids, context["attention_mask"], "negative_prompt_attention_mask")
    if len(input_ids) % len(negatives):
        raise FaithsumError(f"`negative_prompt_ids` has {len(negatives)} rows for {len(input_ids)} prompts")
    negatives = [negative for negative in negatives for _ in range(len(input_ids) // len(negatives))]
    return negatives, [ids.shape[1] - len(negative) for negative in negatives]
