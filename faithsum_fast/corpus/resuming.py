"""Stored work goes on with the settings that it was begun with, whatever today's defaults are."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

# Each setting that stored work may lack, with the value that gives the behaviour from before the setting existed.
# Every new setting needs an entry here. An entry never changes, even when the setting's default does.
WHEN_ABSENT: dict[str, Any] = {
    "revision": None,
    "quantize": None,
    "deterministic": False,
    "draft_model": None,
    "splitter": "punkt",
    "language": "en",
    "date": None,
    "checking": "entailment",
    "max_sentences": None,
    "max_words": None,
    "bullets": False,
    "question": None,
    "prompt": None,
    "negative_prompt": None,
    "system": None,
    "temperature": 0.0,
    "top_p": 1.0,
    "seed": 0,
    "logprobs": False,
}


class Change(NamedTuple):
    name: str
    was: Any
    now: Any


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with those that were added after they were written."""
    return {**stored, **{name: value for name, value in WHEN_ABSENT.items() if name not in stored}}


def reads_plain_files(stored: Mapping[str, Any]) -> bool:
    """Whether a result's own settings are from version 0.1.0, which knew no other files and recorded no splitter."""
    return bool(stored) and "splitter" not in stored


def changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """Between two whole records of settings. `now` is compared as JSON would store it."""
    stored, now = completed(stored), json.loads(json.dumps(completed(now)))
    every = (Change(name, stored.get(name), now.get(name)) for name in stored | now)
    return [change for change in every if change.was != change.now]


def conflicts(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[Change]:
    """The given flags that contradict stored settings. `--heads` names a file, so it is compared once it is read."""
    named = {name: value for name, value in given.items() if name in stored and name != "heads"}
    return changes(stored, {**stored, **named})


def stored_flags(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that choose the model and the input's columns. `Options.parse` takes the other settings itself."""
    flags = {name: stored[name] for name in ("model", "revision", "dtype", "quantize", "plain_files") if name in stored}
    return flags | {f"{role}_column": name for role, name in (stored.get("columns") or {}).items()}
