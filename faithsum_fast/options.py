"""The options of one call to `summarize` or `cite`, parsed once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget
from faithsum_fast.methods.settings import Settings, check_count
from faithsum_fast.methods.tasks import Task
from faithsum_fast.results.columns import Columns, take_columns


@dataclass(frozen=True)
class Options:
    """All that a caller asked for, checked as far as it can be without a model. It can be sent to a worker."""

    task: Task
    settings: Settings  # these decide the result
    given: frozenset[str]  # the settings that the caller named; a model's own defaults may replace the others
    columns: Columns
    batch_size: int | None
    memory: Budget
    speculate: bool

    @classmethod
    def parse(cls, task: Task, keywords: Mapping[str, Any]) -> "Options":
        """None stands for an option's default."""
        rest = dict(keywords)
        columns, quotas = take_columns(rest), {name: rest.pop(name, None) for name in task.quotas}
        batch_size, memory, speculate = quotas["batch_size"], Budget.of(quotas["memory"]), quotas.get("speculate")
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        if not isinstance(speculate, bool | None):
            raise FaithsumError(f"speculate must be True or False, not {speculate!r}")
        settings = Settings.of(rest, task.settings)
        given = frozenset(name for name, value in rest.items() if value is not None)
        if "max_new_tokens" in given:  # the default limit depends on the model, so it is checked in `with_defaults`
            settings.check_lengths()
        task.check(settings)
        return cls(task, settings, given, columns, batch_size, memory, speculate is not False)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """The settings, with a model's own defaults for those that were not given."""
        settings = replace(self.settings, **{name: value for name, value in defaults.items() if name not in self.given})
        settings.check_lengths()
        return settings

    def refuse(self, inapplicable: Mapping[str, Any], models: str) -> None:
        """Each inapplicable setting may be given only with the value listed for it, which changes nothing."""
        for name, harmless in inapplicable.items():
            if name in self.given and (value := getattr(self.settings, name)) != harmless:
                raise FaithsumError(f"`{name}={value!r}` does not apply to {models}")
