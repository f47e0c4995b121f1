"""The two things that a call can do with a document: summarise it, or cite a summary of it."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from faithsum_fast.attribution.sources import CITE_SOURCES
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.keys import OWN_KEYS
from faithsum_fast.methods.settings import Settings, check_choice
from faithsum_fast.results.columns import Columns, field_of
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.templates import KEY_SENTENCES, Template

if TYPE_CHECKING:  # these import torch, and the commands name their task before they need it
    from faithsum_fast.methods.bart import Checkpoint
    from faithsum_fast.methods.base import Recipes
    from faithsum_fast.methods.rows import Fill
    from faithsum_fast.text.chat import ChatEncoder


class Task(ABC):
    """All that differs between summarising and citing. It holds no state."""

    settings: tuple[str, ...]  # the fields of Settings that it takes, and that its results record
    quotas: tuple[str, ...]  # its options that change only speed and memory
    writes: bool  # the summary, which citing is given

    @abstractmethod
    def check(self, settings: Settings, columns: Columns) -> None:
        """Refuses settings that it cannot follow on any model."""

    @abstractmethod
    def check_checkpoint(self, settings: Settings, checkpoint: "Checkpoint") -> None:
        """Refuses what it cannot do on BART or PROM."""

    @abstractmethod
    def needs_calibration(self, settings: Settings) -> bool:
        """On a decoder-only model."""

    @abstractmethod
    def fill(self, recipes: "Recipes") -> "Fill":
        """The recipe for a document that fits the context."""

    @abstractmethod
    def given_tokens(self, encoder: "ChatEncoder", result: Summary) -> int | None:
        """The length of the summary that the model will read, or None if it will write one."""

    @abstractmethod
    def repeated_sentences(self, recipes: "Recipes") -> int:
        """The most sentences that a prompt quotes besides the whole document."""

    @abstractmethod
    def written(self, result: Summary) -> dict[str, Any]:
        """The `summary` field, if the model wrote it: for one part of a long document."""


class Summarizing(Task):
    settings = tuple(each.name for each in fields(Settings))
    quotas = ("batch_size", "memory", "input_thread", "speculate")
    writes = True

    def check(self, settings: Settings, columns: Columns) -> None:
        own = [f"{role}_column" for role in OWN_KEYS if role in columns] + ["attribution"] * callable(
            settings.attribution
        )
        if len(own) > 1:
            raise FaithsumError(f"{own[0]} and {own[1]} each choose the key sentences: give one of them")

    def check_checkpoint(self, settings: Settings, checkpoint: "Checkpoint") -> None:
        if not settings.source.pools:
            raise FaithsumError(f"`attribution={settings.attribution!r}` does not apply to {checkpoint.KIND}")
        checkpoint.refuse_unfollowed()

    def needs_calibration(self, settings: Settings) -> bool:
        return settings.citations or (settings.decoding.drafts and settings.source.calibrated)

    def fill(self, recipes: "Recipes") -> "Fill":
        return recipes.summarize

    def given_tokens(self, encoder: "ChatEncoder", result: Summary) -> None:
        return None

    def repeated_sentences(self, recipes: "Recipes") -> int:
        return recipes.repeated_sentences

    def written(self, result: Summary) -> dict[str, Any]:
        return {"summary": result.summary}


class Citing(Task):
    settings = (
        *("attribution", "heads", "attention_layers", "check", "checker", "checking"),
        *("prompt", "system", "question"),
        *("style", "instruction", "key_sentences", "long", "show_prompts"),
        *("splitter", "language", "date", "deterministic"),
    )
    quotas = ("batch_size", "memory", "input_thread")
    writes = False

    def check(self, settings: Settings, columns: Columns) -> None:
        check_choice("attribution for citing", settings.attribution, CITE_SOURCES)
        if own := [role for role in OWN_KEYS if role in columns]:
            raise FaithsumError(f"{own[0]}_column applies only to summarising")
        if settings.prompt is not None and KEY_SENTENCES in Template(settings.prompt):
            raise FaithsumError("citing reads a summary with no key sentences, so its prompt cannot have them")

    def check_checkpoint(self, settings: Settings, checkpoint: "Checkpoint") -> None:
        """Nothing is generated, so the generation config does not matter."""

    def needs_calibration(self, settings: Settings) -> bool:
        return settings.source.calibrated

    def fill(self, recipes: "Recipes") -> "Fill":
        return recipes.cite

    def given_tokens(self, encoder: "ChatEncoder", result: Summary) -> int:
        return encoder.counts([summary_to_cite(result)])[0] + 2  # BART's start token, and one after the last

    def repeated_sentences(self, recipes: "Recipes") -> int:
        return 0

    def written(self, result: Summary) -> dict[str, Any]:
        return {}


SUMMARIZE, CITE = Summarizing(), Citing()


def summary_to_cite(result: Summary) -> str:
    summary = field_of(result.input, "summary", result.settings.get("columns"))
    if not isinstance(summary, str) or not summary.strip():
        raise FaithsumError("there is no `summary` to cite: it must be some text")
    return summary
