"""The variants that a comparison writes, and the settings that they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.settings import Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.results.columns import take_columns

LEAD = "lead-3"
DECODING, WORDING = ("method", "attribution", "alpha"), ("style", "prompt", "negative_prompt", "system")
# The defaults of these depend on the method or on the model, so the folder stores None unless they are given.
RECORDED_AS_GIVEN = ("repetition_penalty", "max_new_tokens", "min_new_tokens")


class Variant(NamedTuple):
    """All that may differ between the summaries in one folder. None stands for an option that is not used."""

    method: str
    attribution: str | None = None
    alpha: float | None = None
    style: str | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    system: str | None = None
    model: str = ""  # see `located`
    revision: str | None = None
    quantize: str | None = None

    @property
    def stem(self) -> str:
        """How its file's name begins."""
        return "_".join(str(part) for part in self.only(DECODING).values() if part is not None)

    def label(self, varying: Sequence[str]) -> str:
        alpha = None if self.alpha is None else f"α {self.alpha}"
        return ", ".join(filter(None, (self.method, self.attribution, alpha, *varying)))

    def only(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


class Entry(NamedTuple):
    """A variant as one run asks for it."""

    variant: Variant
    model: str  # as the user wrote it
    keywords: Mapping[str, Any]  # of `summarize`, on top of those that all variants share
    label: str  # with the wording, model and quantisation where they vary in this run
    suffixes: Sequence[str]  # of a new file's name: those, and any that is not the folder's own
    prompt_name: str | None


class _Choice(NamedTuple):
    """One value of a dimension."""

    name: str
    values: Mapping[str, Any]  # the fields of Variant that it sets


@dataclass(frozen=True)
class Grid:
    """The lists that multiply. An empty one of the last four stands for the folder's own setting."""

    methods: Sequence[str] | None  # None for the one that `summarize` takes with each wording
    attributions: Sequence[str]
    alphas: Sequence[float]
    styles: Sequence[str] = ()
    prompts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by name, texts for fields of WORDING
    models: Sequence[str] = ()
    quantizations: Sequence[str | None] = ()

    def firsts(self) -> dict[str, Any]:
        """A new folder takes these as its own settings."""
        lists = {"style": self.styles, "model": self.models, "quantize": self.quantizations}
        return {name: values[0] for name, values in lists.items() if values}

    def entries(self, settings: Mapping[str, Any]) -> list[Entry]:
        """A model's variants are neighbours. `settings` are the folder's."""
        own: dict[str, Any] = {name: settings.get(name) for name in Variant._fields}
        own["model"] = located(settings["model"])
        models = {located(model): model for model in self.models or [settings["model"]]}
        quantizations = dict.fromkeys(self.quantizations or [own["quantize"]])
        dimensions = (
            list(_models(models, own)),
            [_Choice(each or "unquantised", {"quantize": each}) for each in quantizations],
            self._wordings(own),
        )
        entries: dict[Variant, Entry] = {}
        for chosen in product(*dimensions):
            values, wording = own | {name: value for each in chosen for name, value in each.values.items()}, chosen[-1]
            varying = [choice.name for choice, every in zip(chosen, dimensions, strict=True) if len(every) > 1]
            suffixes = [each.name for each in chosen if each.name in varying or not each.values.items() <= own.items()]
            prompt_name = wording.name if wording.name in self.prompts else None
            for decoding in self._decodings(wording.name, values["prompt"], values["negative_prompt"]):
                variant, keywords = Variant(**values | decoding), {**wording.values, **decoding}
                entry = Entry(variant, models[variant.model], keywords, variant.label(varying), suffixes, prompt_name)
                entries.setdefault(variant, entry)
        return list(entries.values())

    def _decodings(self, name: str, prompt: str | None, negative: str | None) -> Iterator[dict[str, Any]]:
        """A source, an α or a negative prompt goes only to the methods that it affects."""
        methods: Sequence[str | None] = [None] if self.methods is None else self.methods
        for method in methods:
            used = {"negative_prompt": None if method and METHODS[method].negative is None else negative}
            try:
                settings = Settings.of({"method": method, "prompt": prompt, **used})
            except FaithsumError as error:
                raise FaithsumError(f"{name}: {error}") from None
            sources = self.attributions if settings.decoding.drafts else [None]
            for source, alpha in product(sources, self.alphas if settings.decoding.weighted else [None]):
                yield {"method": settings.method, "attribution": source, "alpha": alpha, **used}

    def _wordings(self, own: Mapping[str, Any]) -> list[_Choice]:
        """The styles, and after them the user's prompts."""
        built_in = {"prompt": None, "negative_prompt": None}
        choices = [_Choice(style, {"style": style, **built_in}) for style in dict.fromkeys(self.styles)]
        choices = choices or [_Choice("own prompt" if own["prompt"] else own["style"], {})]
        for name, texts in self.prompts.items():
            for other in choices:
                if other.name == name:
                    raise FaithsumError(f"a prompt is named {name!r}, as a style is: give it another name")
                if {**own, **other.values} == {**own, **texts}:
                    raise FaithsumError(f"the prompts {other.name!r} and {name!r} are the same: leave one out")
            choices.append(_Choice(name, texts))
        return choices


def _models(models: Mapping[str, str], own: Mapping[str, Any]) -> Iterator[_Choice]:
    """Each goes by the end of its name, if that tells it apart. The folder's revision is of the folder's model."""
    endings = Counter(Path(model).name for model in models)
    for model, written in models.items():
        name = Path(model).name if endings[Path(model).name] == 1 else written
        yield _Choice(name, {"model": model, "revision": own["revision"] if model == own["model"] else None})


def located(model: str) -> str:
    """A model's folder is stored by its full path, so that a comparison can be resumed from anywhere."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def shared_settings(options: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The folder's own settings, besides the model. `stored` are those that it has so far."""
    options = dict(options)
    columns = take_columns(options) or None
    given = {
        name: stored.get(name) if (value := options.pop(name, None)) is None else value for name in RECORDED_AS_GIVEN
    }
    inherited = {each.name: stored[each.name] for each in fields(Settings) if each.name in stored.keys() - given.keys()}
    settings = asdict(Settings.of(options, stored=inherited)) | {"columns": columns} | given
    return {name: value for name, value in settings.items() if name not in (*DECODING, "show_prompts")}
