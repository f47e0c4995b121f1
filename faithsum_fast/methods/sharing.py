"""Runs several recipes for one document as one, so that they share its cache and any request that they both make."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from typing import Any

from faithsum_fast.engine.requests import Finished, Generate, Recipe, Request, Result, Score, advance
from faithsum_fast.ops.attention_plan import Pooling


def together(recipes: Sequence[Recipe[Result]]) -> Recipe[list[Result]]:
    """The recipes advance in rounds. A failed request is raised only in those that made it, which must catch it."""
    results: dict[int, Result] = {}
    known: dict[Hashable, Any] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(recipes)))
    while answers:
        asked = {}
        for index, answer in answers.items():
            if isinstance(step := advance(recipes[index], answer), Finished):
                results[index] = step.value
            else:
                asked[index] = step
        try:
            found = iter((yield from _answers([each for own in asked.values() for each in own], known)))
            answers = {index: [next(found) for _ in own] for index, own in asked.items()}
        except Exception:  # repeat the round one recipe at a time, to find whose request failed
            answers = {}
            for index, own in asked.items():
                try:
                    answers[index] = yield from _answers(own, known)
                except Exception as error:
                    answers[index] = error
    return [results[index] for index in range(len(recipes))]


def _answers(requests: Sequence[Request], known: dict[Hashable, Any]) -> Recipe[list[Any]]:
    """Asks the engine only for requests whose results are not yet `known`, and for each of those once."""
    keys, new = list(map(_key, requests)), dict[Hashable, Request]()
    for key, request in zip(keys, requests, strict=True):
        if key not in known and (key not in new or getattr(request, "pin_prompt", False)):
            new[key] = request
    known.update(zip(new, (yield list(new.values())), strict=True))
    return [known[key] for key in keys]


def _key(request: Request) -> Hashable:
    """Equal for requests that must have the same result."""
    if not isinstance(request, Generate | Score):
        return object()
    if isinstance(request, Generate) and request.negative is None:
        request = replace(request, rule=replace(request.rule, alpha=0.0))
    if isinstance(request, Generate) and not request.rule.temperature:
        request = replace(request, rule=replace(request.rule, top_p=1.0), seed=0)
    return tuple(
        _frozen(getattr(request, each.name))
        for each in fields(request)
        if each.name not in ("pin_prompt", "reserve_tokens", "draft_hint")
    )


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Pooling):
        return tuple(value.sentences), value.head_weights.numpy().tobytes()
    return tuple(value) if isinstance(value, list) else value
