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
from transformers.generation import GenerateDecoderOnlyOutput

from faithsum_fast.dropin.arguments import prompts_of, refuse_arguments, refuse_config, refuse_model_inputs
from faithsum_fast.engine.loop import Limits, run_one
from faithsum_fast.engine.requests import Generate, Lockstep, Recipe, Rule
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.dola import candidate_layers
from faithsum_fast.models.base import Model
from faithsum_fast.models.prepare import prepare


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
        return _decode(model, prepare(model), input_ids, caller.f_locals.get("streamer"), **kwargs)

    refuse_arguments(kwargs)
    prepared, streamer = prepare(model), kwargs.get("streamer")
    if input_ids is not None:
        kwargs["inputs"] = input_ids
    # With `custom_generate`, transformers loses the tokenizer that stop strings need, so it is added here.
    if (tokenizer := kwargs.pop("tokenizer", None)) is not None:
        _add_stop_strings(model, tokenizer, kwargs)

    def decode(model: Any, input_ids: Tensor, **model_kwargs: Any) -> Any:
        return _decode(model, prepared, input_ids, streamer, **model_kwargs)

    return model.generate(**kwargs, custom_generate=decode)


def _add_stop_strings(model: Any, tokenizer: Any, kwargs: dict[str, Any]) -> None:
    configured = getattr(kwargs.get("generation_config"), "stop_strings", None) or model.generation_config.stop_strings
    if strings := kwargs.get("stop_strings", configured):
        criteria = [*(kwargs.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, strings)]
        kwargs.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))


def _decode(
    source: Any,
    model: Model,
    input_ids: Any,
    streamer: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_inputs: Any,
) -> Any:
    config, processors = generation_config, list(logits_processor)
    refuse_config(config)
    prompts = prompts_of(input_ids, model_inputs.get("attention_mask"), "attention_mask")
    refuse_model_inputs(model_inputs, input_ids, multimodal=source.config.get_text_config() is not source.config)

    rule, negatives, origins = Rule(convention="transformers"), [None] * len(prompts), [0] * len(prompts)
    # transformers puts its guidance first. One that the caller made, perhaps on another model, runs as it is.
    guided = config.guidance_scale not in (None, 1)
    if guided and getattr(processors[0], "model", None) is source and type(processors[0]) is Guidance:
        guidance = processors.pop(0)
        rule = Rule(alpha=guidance.guidance_scale - 1, convention="transformers")
        negatives, origins = _negatives(guidance.unconditional_context, input_ids)
        if config.dola_layers is not None:
            raise FaithsumError("`dola_layers` cannot be combined with `guidance_scale`")
    elif config.dola_layers is not None:
        rule = Rule(dola_layers=candidate_layers(config.dola_layers, model.shape), convention="transformers")

    # A limit past the context or the memory is an error only if generation gets that far.
    rows, limits, streams = [], Limits.of(model), [ids for ids in (*prompts, *negatives) if ids]
    share = (limits.cache_tokens - sum(map(len, streams))) // len(streams)
    for prompt, negative, origin in zip(prompts, negatives, origins, strict=True):
        room = model.shape.context - max(len(prompt), origin + len(negative or ()))
        limit = max(1, min(config.max_length - input_ids.shape[1], room, share))
        rows.append(Generate(prompt, limit, negative=negative, negative_origin=origin, rule=rule))
    chooser = _Chooser(input_ids, LogitsProcessorList(processors), stopping_criteria, config, streamer)

    def recipe() -> Recipe[None]:
        yield [Lockstep(rows, chooser.choose)]

    try:
        run_one(model, recipe(), limits)
    finally:
        if streamer is not None:
            streamer.end()
    if not config.return_dict_in_generate:
        return chooser.sequences
    return GenerateDecoderOnlyOutput(sequences=chooser.sequences, scores=chooser.scores, logits=chooser.logits)


def _negatives(context: dict[str, Any], input_ids: Tensor) -> tuple[list[Any], list[int]]:
    """Each row's negative prompt and its first position, which in transformers counts the padding."""
    ids = input_ids[:, -1:] if context["input_ids"] is None else context["input_ids"]
    negatives = prompts_of(ids, context["attention_mask"], "negative_prompt_attention_mask")
    if len(input_ids) % len(negatives):
        raise FaithsumError(f"`negative_prompt_ids` has {len(negatives)} rows for {len(input_ids)} prompts")
    negatives = [negative for negative in negatives for _ in range(len(input_ids) // len(negatives))]
    return negatives, [ids.shape[1] - len(negative) for negative in negatives]


class _Chooser:
    """One step of transformers' sampling loop, on the whole padded batch, as its processors expect."""

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.sequences = input_ids
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._processors, self._criteria, self._config, self._streamer = processors, criteria, config, streamer
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        # A finished row is still computed if anything can show it: returned scores, or tokens that are not padding.
        self._keeps_finished = self.scores is not None or self.logits is not None or not self._pads
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self._live = list(range(len(input_ids)))

    def choose(self, scores: Tensor, logits: Tensor) -> Sequence[int | None]:
        scores = scores.to(self.sequences.device)
        if len(self._live) < len(self.sequences):
            live_scores, scores = scores, scores.new_zeros(len(self.sequences), scores.shape[1])
            scores[self._live] = live_scores
        scores = self._processors(self.sequences, scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits.to(scores.device),)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._config.do_sample else scores.argmax(-1)
        if self._pads:
            tokens = torch.where(self._unfinished, tokens, self._config._pad_token_tensor.to(tokens.device))
        self.sequences = torch.cat([self.sequences, tokens[:, None]], 1)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        self._unfinished &= ~self._criteria(self.sequences, self.scores)

        unfinished, picked = self._unfinished.tolist(), tokens.tolist()
        going = [any(unfinished)] * len(picked) if self._keeps_finished else unfinished
        answer = [picked[row] if going[row] else None for row in self._live]
        self._live = [row for row in self._live if going[row]]
        return answer
