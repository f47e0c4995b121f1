"""The options that decide a result, with their defaults and checks."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import date
from difflib import get_close_matches
from typing import Any

from faithsum_fast.attribution.sources import SOURCES, Source
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.table import METHODS, Method
from faithsum_fast.text.prompts import STYLES, Style
from faithsum_fast.text.sentences import PUNKT, SPLITTERS, Splitter

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_CHECKER = "facebook/bart-large-mnli"
ATTENTION_LAYERS = ("all", "last")
PRESETS = ("paper",)
LONG = ("chunk", "truncate", "error")
# Options for one kind of model. The other kind refuses each, unless it has the value here, which has no effect.
PROMPT_OPTIONS = {"method": "plain"} | dict.fromkeys(
    ("style", "instruction", "alpha", "alpha_floor", "dola_layers", "preset")
)
BART_OPTIONS = {
    "num_beams": 1,
    "length_penalty": 1,
    "no_repeat_ngram_size": 0,
    "early_stopping": False,
}
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*")
_PLACEHOLDER = re.compile(r"\{\s*(?:document|text|article)\s*\}")


@dataclass(frozen=True)
class Settings:
    """The options that decide a result. Making one checks each value; docs/usage.md says what they mean."""

    method: str = "attribution-cd"
    attribution: str = "heads"
    heads: str | os.PathLike[str] | None = None
    attention_layers: str = "all"
    style: str = "brief"
    instruction: str | None = None
    key_sentences: int = 3
    alpha: float = 0.5
    alpha_floor: float = 0.3
    dola_layers: str | Sequence[int] = "low"
    repetition_penalty: float = 1.0
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    preset: str | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    early_stopping: bool | str = False
    long: str = "chunk"
    citations: bool = True
    check: bool = False
    checker: str | os.PathLike[str] = DEFAULT_CHECKER
    show_prompts: bool = False
    deterministic: bool = False
    splitter: str = Splitter.name
    language: str = Splitter.language
    # For chat templates that print today's date. None, in work that was begun without it, is each run's own day.
    date: str | None = field(default_factory=lambda: date.today().isoformat())

    @classmethod
    def of(
        cls, options: Mapping[str, Any], known: Collection[str] | None = None, stored: Mapping[str, Any] | None = None
    ) -> "Settings":
        """An option that is None takes its `stored` value, else the preset's, else the default."""
        known = known or [each.name for each in fields(cls)]
        for name in options:
            if name not in known:
                guess = get_close_matches(name, known, 1)
                hint = f"did you mean {guess[0]}?" if guess else f"the options are {', '.join(known)}"
                raise FaithsumError(f"unknown option {name!r}: {hint}")
        given = {**(stored or {}), **{name: value for name, value in options.items() if value is not None}}
        if given.get("instruction") != (stored or {}).get("instruction"):
            _check_instruction(given["instruction"])
        if given.get("preset") == "paper":
            check_choice("method", method := given.get("method", cls.method), METHODS)
            penalty = METHODS[method].paper_penalty
            paper = {"style": "cnndm", "attribution": "attention", "splitter": PUNKT.name}
            given = paper | {"repetition_penalty": penalty} | given
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("attribution", self.attribution, SOURCES)
        check_choice("attention_layers", self.attention_layers, ATTENTION_LAYERS)
        check_choice("style", self.style, STYLES)
        if self.preset is not None:
            check_choice("preset", self.preset, PRESETS)
            check_choice("style with the paper's preset", self.style, ("xsum", "ccsum", "cnndm"))
            check_choice("splitter with the paper's preset", self.splitter, (PUNKT.name,))
        check_choice("long", self.long, LONG)
        check_choice("splitter", self.splitter, SPLITTERS)
        if not (isinstance(self.language, str) and _LANGUAGE.fullmatch(self.language)):
            raise FaithsumError(f"language must be a code such as en, de or pt-BR, not {self.language!r}")
        if self.splitter == PUNKT.name and self.splitting != PUNKT:
            raise FaithsumError(f"the punkt splitter, which the paper's preset uses, has no language {self.language!r}")
        if self.date is not None and not _is_date(self.date):
            raise FaithsumError(f"date must be a day such as 2025-03-31, not {self.date!r}")
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise FaithsumError(f"early_stopping must be True, False or 'never', not {self.early_stopping!r}")
        check_count("num_beams", self.num_beams, 1)
        check_count("no_repeat_ngram_size", self.no_repeat_ngram_size, 0)
        check_count("key_sentences", self.key_sentences, 1)
        check_count("max_new_tokens", self.max_new_tokens, 1)
        check_count("min_new_tokens", self.min_new_tokens, 0)
        for name in ("alpha", "alpha_floor", "repetition_penalty", "length_penalty"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise FaithsumError(f"{name} must be a finite number, not {value!r}")
        if self.repetition_penalty <= 0:
            raise FaithsumError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        if self.instruction is not None and not (isinstance(self.instruction, str) and self.instruction.strip()):
            raise FaithsumError(f"instruction must be some text, not {self.instruction!r}")
        for name in ("citations", "check", "deterministic"):
            if not isinstance(value := getattr(self, name), bool):
                raise FaithsumError(f"{name} must be True or False, not {value!r}")
        for name in ("heads", "checker"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise FaithsumError(f"{name} must be a name or a path, not {value!r}")
        if self.checks and not self.citations:
            raise FaithsumError("checking reads the citations, so they cannot be turned off")

    def check_lengths(self) -> None:
        """Apart from the other checks, since the default `max_new_tokens` depends on the model."""
        if self.min_new_tokens > self.max_new_tokens:
            raise FaithsumError(
                f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})"
            )

    @property
    def decoding(self) -> Method:
        return METHODS[self.method]

    @property
    def source(self) -> Source:
        return SOURCES[self.attribution]

    @property
    def splitting(self) -> Splitter:
        return Splitter.of(vars(self))

    @property
    def checks(self) -> bool:
        return self.check or self.decoding.repairs

    @property
    def wording(self) -> Style:
        style = STYLES[self.style]
        return style if self.instruction is None else style.instructed(self.instruction)

    def record(self, names: Collection[str], leaving_out: Collection[str]) -> dict[str, Any]:
        """For a result row: those of the named settings that can change the answer."""
        leaving_out = (*leaving_out, "show_prompts", "heads", "date", *(() if self.checks else ("checker",)))
        leaving_out += () if self.deterministic else ("deterministic",)
        values = asdict(self) | {"checker": os.fspath(self.checker)}
        return {name: value for name, value in values.items() if name in names and name not in leaving_out}


def _check_instruction(instruction: Any) -> None:
    if isinstance(instruction, str) and (found := _PLACEHOLDER.search(instruction)):
        raise FaithsumError(
            f"the instruction is no template, so the model would read {found[0]} as it stands. Leave it out: "
            "the document goes on the line after the instruction"
        )


def _is_date(value: Any) -> bool:
    try:
        return date.fromisoformat(value).isoformat() == value
    except (TypeError, ValueError):
        return False


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise FaithsumError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise FaithsumError(f"{name} must be a whole number of at least {least}, not {value!r}")
