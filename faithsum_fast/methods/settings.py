"""The options that decide a result, with their defaults and checks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.text.prompts import STYLES, Style

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GUIDED = ("attribution", "attribution-prefix", "attribution-only", "attribution-cd", "attribution-cd-mask")
METHODS = ("plain", "cad", "adacad", "dola", *GUIDED)
CITE_SOURCES = ("attention", "contextcite", "contextcite-cached")
SOURCES = (*CITE_SOURCES, "generative")
ATTENTION_LAYERS = ("all", "last")
PRESETS = ("paper",)
PAPER_PENALISES = ("cad", "dola", "attribution-cd", "attribution-cd-mask")
CITE_OPTIONS = ("attribution", "attention_layers", "style", "instruction", "key_sentences", "show_prompts")


@dataclass(frozen=True)
class Settings:
    method: str = "attribution-cd"
    attribution: str = "attention"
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
    show_prompts: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any], known: Collection[str] | None = None) -> "Settings":
        """None stands for an option's default. A preset changes defaults, never what was given."""
        known = known or [each.name for each in fields(cls)]
        for name in options:
            if name not in known:
                guess = get_close_matches(name, known, 1)
                hint = f"did you mean {guess[0]}?" if guess else f"the options are {', '.join(known)}"
                raise FaithsumError(f"unknown option {name!r}: {hint}")
        given = {name: value for name, value in options.items() if value is not None}
        if given.get("preset") == "paper":
            penalty = 1.2 if given.get("method", cls.method) in PAPER_PENALISES else 1.0
            given = {"style": "cnndm", "repetition_penalty": penalty} | given
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("attribution", self.attribution, SOURCES)
        check_choice("attention_layers", self.attention_layers, ATTENTION_LAYERS)
        check_choice("style", self.style, tuple(STYLES))
        if self.preset is not None:
            check_choice("preset", self.preset, PRESETS)
            check_choice("style with the paper's preset", self.style, ("xsum", "ccsum", "cnndm"))
        check_count("key_sentences", self.key_sentences, 1)
        check_count("max_new_tokens", self.max_new_tokens, 1)
        check_count("min_new_tokens", self.min_new_tokens, 0)
        if self.min_new_tokens > self.max_new_tokens:
            raise FaithsumError(
                f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})"
            )
        for name in ("alpha", "alpha_floor", "repetition_penalty"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise FaithsumError(f"{name} must be a finite number, not {value!r}")
        if self.repetition_penalty <= 0:
            raise FaithsumError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        if self.instruction is not None and not (isinstance(self.instruction, str) and self.instruction.strip()):
            raise FaithsumError(f"instruction must be some text, not {self.instruction!r}")

    @property
    def wording(self) -> Style:
        style = STYLES[self.style]
        return style if self.instruction is None else style.instructed(self.instruction)

    def record(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """For a result row: what can change the answer."""
        return {k: v for k, v in asdict(self).items() if k != "show_prompts" and (names is None or k in names)}


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FaithsumError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise FaithsumError(f"{name} must be a whole number of at least {least}, not {value!r}")
