"""The rows of a comparison, and the settings that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.results.columns import take_columns

# The defaults of these depend on the method or on the model, so the folder stores None unless they are given.
RECORDED_AS_GIVEN = ("repetition_penalty", "max_new_tokens", "min_new_tokens")


class Variant(NamedTuple):
    """One row of a comparison. None stands for an option that the method does not use."""

    method: str
    attribution: str | None = None
    alpha: float | None = None

    @property
    def name(self) -> str:
        """Its file's name, which does not depend on what else is compared."""
        return "_".join(str(part) for part in self if part is not None)

    @property
    def label(self) -> str:
        parts = (self.method, self.attribution, None if self.alpha is None else f"α {self.alpha}")
        return ", ".join(filter(None, parts))

    def keywords(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The shared options with its own, as keywords of `summarize`."""
        return {name: value for name, value in {**options, **self._asdict()}.items() if value is not None}


LEAD = Variant("lead-3")


def variants_of(methods: Sequence[str], sources: Sequence[str], alphas: Sequence[float]) -> list[Variant]:
    """A source or an α multiplies only the methods that it affects."""
    every = (
        Variant(method, source if METHODS[method].drafts else None, alpha if METHODS[method].weighted else None)
        for method in methods
        for source in sources
        for alpha in alphas
    )
    return list(dict.fromkeys(every))


def shared_settings(options: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """What must be the same for summaries to stand in one table, besides the model. `stored` are the folder's."""
    options = dict(options)
    columns = take_columns(options) or None
    given = {
        name: stored.get(name) if (value := options.pop(name, None)) is None else value for name in RECORDED_AS_GIVEN
    }
    inherited = {each.name: stored[each.name] for each in fields(Settings) if each.name in stored.keys() - given.keys()}
    settings = asdict(Settings.of(options, stored=inherited)) | {"columns": columns} | given
    return {name: value for name, value in settings.items() if name not in (*Variant._fields, "show_prompts")}
