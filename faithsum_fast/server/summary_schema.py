"""The requests of `/v1/summarize` and `/v1/cite`: an input row's fields beside the Python keywords."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from faithsum_fast.attribution.sources import CITE_SOURCES, SOURCES
from faithsum_fast.methods.settings import ATTENTION_LAYERS, CHECKING, LONG, PRESETS, Settings
from faithsum_fast.methods.table import METHODS
from faithsum_fast.methods.tasks import CITE, SUMMARIZE, Task
from faithsum_fast.results.columns import NAMEABLE, USUAL_NAMES
from faithsum_fast.server.config import MOST_CHOICES
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.openai_schema import Layers, Salt
from faithsum_fast.text.prompts import STYLES
from faithsum_fast.text.sentences import SPLITTERS

# These name a file or a model, or share out the machine.
OPERATORS = (
    *("heads", "checker", "model", "revision", "draft_model", "quantize", "dtype", "device"),
    *("memory", "batch_size", "input_thread"),
)
ROW_FIELDS = ("id", "document", "sentences", "documents", "summary")
LONGEST_TEXT = 20_000  # characters of a question or a template, which every part of a long document repeats

_CHOICES = {"method": METHODS, "attention_layers": ATTENTION_LAYERS, "style": STYLES, "preset": PRESETS}
_CHOICES |= {"long": LONG, "checking": CHECKING, "splitter": SPLITTERS}
_KINDS = {
    int: Annotated[int, Field(ge=0, lt=2**31)],
    int | None: Annotated[int, Field(ge=1, lt=2**31)],
    float: Annotated[float, Field(ge=-100, le=100)],
    str | None: Annotated[str, Field(max_length=LONGEST_TEXT)],
}
_NARROWER = {"dola_layers": Layers, "num_beams": Annotated[int, Field(ge=1, le=MOST_CHOICES)], "seed": int}


class RowRequest(BaseModel):
    """Any other field is kept in the result's `input`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    id: Any = None
    document: str | list[str] | None = Field(None, examples=["A storm closed the harbour on Friday. It reopened."])
    sentences: list[str] | None = Field(None, description="In place of `document`, if it is already split.")
    documents: list[str | dict[str, Any]] | None = Field(
        None, description="For one summary of several: texts, or objects with `document`, `id` and `title`."
    )
    summary: Any = Field(None, description="The text that /v1/cite finds sources for.")
    row: dict[str, Any] | None = Field(None, description="Fields of the row whose names are also options.")
    together: Literal[True] | None = Field(None, description="Several documents are always taken together.")
    stream: bool = Field(False, description="Send the events `progress`, `text`, `citation`, and `result` or `error`.")
    html: bool = Field(False, description="With `stream`, send the event `html` before the result.")
    cache_salt: Salt | None = None
    encoding: str = Field("utf-8", max_length=40, description="Of uploaded text files.")


def _request_for(task: Task, name: str, sources: Any) -> type[RowRequest]:
    hints, choices = get_type_hints(Settings), _CHOICES | {"attribution": sources}
    kinds: dict[str, Any] = {f"{role}_column": str for role in NAMEABLE} | ({"speculate": bool} if task.writes else {})
    for setting in (each for each in task.settings if each not in OPERATORS):
        hint: Any = Literal[tuple(choices[setting])] if setting in choices else hints[setting]
        kinds[setting] = _NARROWER.get(setting) or _KINDS.get(hint, hint)
    fields: dict[str, Any] = {setting: (kind | None, None) for setting, kind in kinds.items()}
    return create_model(name, __base__=RowRequest, __doc__=RowRequest.__doc__, **fields)


REQUESTS = {
    SUMMARIZE: _request_for(SUMMARIZE, "SummarizeRequest", SOURCES),
    CITE: _request_for(CITE, "CiteRequest", CITE_SOURCES),
}


def parsed(task: Task, given: Mapping[str, Any], is_text: bool) -> tuple[RowRequest, dict[str, Any], dict[str, Any]]:
    """The request, its row and its keywords. A form's values are all text, and are converted."""
    kind, usual = REQUESTS[task], {name for names in USUAL_NAMES.values() for name in names}
    asked = kind.model_validate(given, strict=not is_text)
    options = [name for name in kind.model_fields if name not in RowRequest.model_fields]
    columns = {value for name, value in given.items() if name in options and name.endswith("_column")}
    for name in asked.model_extra or ():
        if name in OPERATORS:
            raise ApiError.unsupported(name, "it is chosen when the server starts")
        close = name not in usual | columns and get_close_matches(name[:80], REQUESTS[SUMMARIZE].model_fields, 1, 0.8)
        if close and close[0] not in ROW_FIELDS:
            meant = "it applies only to summarising" if close == [name] else f"did you mean `{close[0]}`?"
            raise ApiError.unsupported(name, f"{meant} (a field of the row with this name goes inside `row`)")
    row = {name: value for name, value in given.items() if name in ROW_FIELDS or name not in kind.model_fields}
    keywords = {name: getattr(asked, name) for name in options if getattr(asked, name) is not None}
    return asked, row | (asked.row or {}), keywords
