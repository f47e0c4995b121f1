"""The options that decide a result, with their defaults and checks."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from datetime import date
from difflib import get_close_matches
from typing import Any

from faithsum_fast.attribution.sources import SOURCES, Source
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.keys import reads_draft
from faithsum_fast.methods.table import METHODS, Method
from faithsum_fast.methods.wording import method_for, with_templates, wording_for
from faithsum_fast.text.limits import ARTICLE, MOST_SENTENCES, Length
from faithsum_fast.text.prompts import STYLES, Style
from faithsum_fast.text.sentences import PUNKT, SPLITTERS, Splitter
from faithsum_fast.text.templates import DOCUMENT, KEY_SENTENCES, QUESTION, Template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_CHECKER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli,google/flan-t5-base"
ATTENTION_LAYERS = ("all", "last")
PRESETS = ("paper",)
CHECKING = ("combined", "entailment")
LONG = ("chunk", "truncate", "error")
# Options for one kind of model. The other kind refuses each, unless it has the value here, which has no effect.
PROMPT_OPTIONS = {"method": "plain", "bullets": False, "temperature": 0, "top_p": 1} | dict.fromkeys(
    (
        *("style", "instruction", "alpha", "alpha_floor", "dola_layers", "preset", "max_sentences", "max_words"),
        *("question", "prompt", "negative_prompt", "system", "seed"),
    )
)
BART_OPTIONS = {
    "num_beams": 1,
    "length_penalty": 1,
    "no_repeat_ngram_size": 0,
    "early_stopping": False,
}
# A result records these only when they are not at their defaults.
OCCASIONAL = (
    *("deterministic", "max_sentences", "max_words", "bullets", "question", "prompt", "negative_prompt", "system"),
    *("temperature", "top_p", "seed", "logprobs"),
)
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})*")
_PLACEHOLDER = re.compile(r"\{\s*(?:document|text|article)\s*\}")


@dataclass(frozen=True)
class Settings:
    """The options that decide a result. Making one checks each value; docs/usage.md says what they mean."""

    method: str = "attribution-cd"
    attribution: str | Callable[..., Any] = "heads"
    heads: str | os.PathLike[str] | None = None
    attention_layers: str = "all"
    style: str = "prose"
    instruction: str | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    system: str | None = None
    question: str | None = None
    max_sentences: int | None = None
    max_words: int | None = None
    bullets: bool = False
    key_sentences: int = 3
    alpha: float = 0.5
    alpha_floor: float = 0.3
    dola_layers: str | Sequence[int] = "low"
    repetition_penalty: float = 1.0
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    logprobs: bool = False
    preset: str | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    early_stopping: bool | str = False
    long: str = "chunk"
    citations: bool = True
    check: bool = False
    checker: str | os.PathLike[str] = DEFAULT_CHECKER
    checking: str = "combined"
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
        if isinstance(given.get("prompt"), str):
            negative = given.get("negative_prompt")
            method = method_for(Template(given["prompt"]), Template(negative) if isinstance(negative, str) else None)
            given = {"method": method} | given if "method" in known else given
        if given.get("preset") == "paper":
            check_choice("method", method := given.get("method", cls.method), METHODS)
            penalty = METHODS[method].paper_penalty
            paper = {"style": "cnndm", "attribution": "attention", "splitter": PUNKT.name}
            given = paper | {"repetition_penalty": penalty} | given
        if given.get("instruction") is not None and given.get("question") is None:
            given = {"style": "brief"} | given  # an instruction has always come before the document
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        if callable(self.attribution):
            reads_draft(self.attribution)
        else:
            check_choice("attribution", self.attribution, SOURCES)
        check_choice("attention_layers", self.attention_layers, ATTENTION_LAYERS)
        check_choice("style", self.style, STYLES)
        if self.preset is not None:
            check_choice("preset", self.preset, PRESETS)
            check_choice("style with the paper's preset", self.style, ("xsum", "ccsum", "cnndm"))
            check_choice("splitter with the paper's preset", self.splitter, (PUNKT.name,))
        check_choice("checking", self.checking, CHECKING)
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
        for name in ("alpha", "alpha_floor", "repetition_penalty", "length_penalty", "temperature", "top_p"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise FaithsumError(f"{name} must be a finite number, not {value!r}")
        if self.repetition_penalty <= 0:
            raise FaithsumError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        if self.temperature < 0 or not 0 < self.top_p <= 1:
            raise FaithsumError("temperature must be at least 0, and top_p above 0 and at most 1")
        check_count("seed", self.seed, 0)
        for name in ("max_sentences", "max_words"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, 1)
        for name in ("instruction", "prompt", "negative_prompt", "system", "question"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, str) and value.strip()):
                raise FaithsumError(f"{name} must be some text, not {value!r}")
        self._check_templates()
        for name in ("citations", "check", "deterministic", "bullets", "logprobs"):
            if not isinstance(value := getattr(self, name), bool):
                raise FaithsumError(f"{name} must be True or False, not {value!r}")
        for name in ("heads", "checker"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise FaithsumError(f"{name} must be a name or a path, not {value!r}")
        if self.checks and not self.citations:
            raise FaithsumError("checking reads the citations, so they cannot be turned off")

    def _check_templates(self) -> None:
        positive, negative = self._templates
        if positive:
            positive.check("prompt")
            if DOCUMENT not in positive and KEY_SENTENCES not in positive:
                raise FaithsumError("the prompt has no {document}, so the model would not see it")
            if self.instruction is not None:
                raise FaithsumError("give a prompt or an instruction, not both: the prompt holds its own instruction")
        if negative:
            negative.check("negative_prompt")
            if METHODS[self.method].negative is None:
                raise FaithsumError(f"the method {self.method} has no negative prompt: choose one such as cad")
        if self.system:
            Template(self.system).check("system", [QUESTION])
        if self.decoding.repairs and self.decoding.drafts:
            raise FaithsumError(f"the method {self.method} has no key sentences to put into the prompt")
        if self.question is not None and self.decoding.repairs and not self.needs_question:
            raise FaithsumError(f"the method {self.method} answers no question: choose another, and add --check")
        if self.question is not None and not self.takes_question:
            where = "{question} in the prompt" if positive else "the style prose, or a prompt with {question}"
            raise FaithsumError(f"a question needs {where}")

    def check_lengths(self) -> None:
        """Apart from the other checks, since the default `max_new_tokens` depends on the model."""
        if self.min_new_tokens > self.max_new_tokens:
            raise FaithsumError(
                f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})"
            )

    @property
    def decoding(self) -> Method:
        return with_templates(METHODS[self.method], *self._templates)

    @property
    def source(self) -> Source:
        """A function is none of the table's: it neither pools nor quotes."""
        return Source() if callable(self.attribution) else SOURCES[self.attribution]

    @property
    def length(self) -> Length:
        given = Length(self.max_sentences, self.max_words, self.bullets)
        return given if given or not self.sizes_itself else ARTICLE

    @property
    def sizes_itself(self) -> bool:
        """Whether a summary's length follows its document's, and a long document is read in sections."""
        return self.style == "prose" and self.prompt is None

    @property
    def needs_question(self) -> bool:
        return any(QUESTION in Template(text) for text in (self.prompt, self.negative_prompt, self.system) if text)

    @property
    def takes_question(self) -> bool:
        return (self.sizes_itself and not self.decoding.repairs) or self.needs_question

    @property
    def default_new_tokens(self) -> int:
        """Enough for the length, so that the limit of tokens does not cut a summary that keeps to it."""
        longest = Length(MOST_SENTENCES) if self.sizes_itself else Length()
        return Length(self.max_sentences, self.max_words).most_tokens or longest.most_tokens or Settings.max_new_tokens

    @property
    def _templates(self) -> tuple[Template | None, Template | None]:
        positive, negative = (text and Template(text, self.question) for text in (self.prompt, self.negative_prompt))
        return positive or None, negative or None

    @property
    def splitting(self) -> Splitter:
        return Splitter.of(vars(self))

    @property
    def checks(self) -> bool:
        return self.check or self.decoding.repairs

    @property
    def wording(self) -> Style:
        positive, negative = self._templates
        return wording_for(STYLES[self.style], self.instruction, self.length, (positive, positive and negative))

    def record(self, names: Collection[str], leaving_out: Collection[str]) -> dict[str, Any]:
        """For a result row: those of the named settings that can change the answer."""
        leaving_out = (*leaving_out, "show_prompts", "heads", "date", *(() if self.checks else ("checker", "checking")))
        leaving_out += tuple(name for name in OCCASIONAL if getattr(self, name) == getattr(Settings, name))
        values = vars(self) | {"checker": os.fspath(self.checker), "dola_layers": copy(self.dola_layers)}
        if callable(function := self.attribution):
            values["attribution"] = f"function {getattr(function, '__qualname__', type(function).__qualname__)}"
        return {name: value for name, value in values.items() if name in names and name not in leaving_out}


def _check_instruction(instruction: Any) -> None:
    if isinstance(instruction, str) and (found := _PLACEHOLDER.search(instruction)):
        raise FaithsumError(
            f"the instruction is no template, so the model would read {found[0]} as it stands. "
            "For a template, use --prompt with {document}"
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
