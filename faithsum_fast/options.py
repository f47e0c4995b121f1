"""The options of one call to `summarize` or `cite`, parsed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from faithsum_fast.attribution.heads import Head, check_heads
from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.keys import OWN_KEYS
from faithsum_fast.methods.listener import Listener
from faithsum_fast.methods.settings import Settings, check_count
from faithsum_fast.methods.tasks import Task
from faithsum_fast.results.columns import Columns, take_columns


@dataclass(frozen=True)
class Options:
    """All that a caller asked for, checked as far as it can be without a model. It can be sent to a worker."""

    task: Task
    settings: Settings  # these decide the result
    given: frozenset[str]  # the settings that the caller named
    inherited: frozenset[str]  # those that resumed work has stored; a model's own defaults may replace all others
    heads: Sequence[Head] | None  # of resumed work, in place of the model's present calibration
    columns: Columns
    batch_size: int | None
    memory: Budget
    speculate: bool
    input_thread: bool  # whether an iterator of rows may be read in a thread of its own
    listener: Listener | None = None

    @classmethod
    def parse(cls, task: Task, keywords: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> "Options":
        """A keyword that is None or missing takes its default, or its value in the `stored` settings of a result."""
        rest = dict(keywords)
        columns, quotas = take_columns(rest), {name: rest.pop(name, None) for name in task.quotas}
        batch_size, memory = quotas["batch_size"], Budget.of(quotas["memory"])
        switches = {name: quotas.get(name) for name in ("speculate", "input_thread")}
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        for name, value in switches.items():
            if not isinstance(value, bool | None):
                raise FaithsumError(f"{name} must be True or False, not {value!r}")
        inherited = {name: value for name, value in (stored or {}).items() if name in task.settings}
        heads = inherited.pop("heads", None)  # a result holds the heads themselves, and the setting names a file
        if heads is not None:
            check_heads(heads)
        if "question" in columns and "style" not in inherited and rest.get("instruction") and not rest.get("style"):
            rest["style"] = "prose"  # an instruction alone would choose a style that takes no question
        settings = Settings.of(rest, task.settings, inherited)
        given = frozenset(name for name, value in rest.items() if value is not None)
        if "max_new_tokens" in given:  # the default limit depends on the model, so it is checked in `with_defaults`
            settings.check_lengths()
        task.check(settings, columns)
        has_keys = callable(settings.attribution) or any(role in columns for role in OWN_KEYS)
        if has_keys and not settings.decoding.drafts and "method" not in {*given, *inherited}:
            raise FaithsumError("the prompt has no {key_sentences}, so yours would not be used")
        heads = None if "heads" in given else heads
        speculate, threaded = (value is not False for value in switches.values())
        return cls(task, settings, given, frozenset(inherited), heads, columns, batch_size, memory, speculate, threaded)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """The settings, with a model's own defaults for those that were neither given nor stored."""
        fixed = self.given | self.inherited
        settings = replace(self.settings, **{name: value for name, value in defaults.items() if name not in fixed})
        settings.check_lengths()
        return settings

    def refuse(self, inapplicable: Mapping[str, Any], models: str) -> None:
        """Each inapplicable setting may be given only with the value listed for it, which changes nothing."""
        for name, harmless in inapplicable.items():
            if name in self.given and (value := getattr(self.settings, name)) != harmless:
                raise FaithsumError(f"`{name}={value!r}` does not apply to {models}")
