"""Which file holds a variant's summaries. A variant keeps its file, whatever it is later compared with."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, count
from typing import Any

from faithsum_fast.evaluation.comparison.variants import DECODING, Entry, Variant

LONGEST_SUFFIX = 40


class Names:
    """Owns the list of files in comparison.json. A file that is not on it has the folder's own model and wording."""

    def __init__(self, settings: Mapping[str, Any], listed: Mapping[str, Variant]) -> None:
        self._own: dict[str, Any] = {name: settings.get(name) for name in Variant._fields if name not in DECODING}
        self.listed = dict(listed)

    def find(self, variant: Variant) -> str | None:
        """The name that its file has, if it has one."""
        unlisted = variant.stem if variant == variant._replace(**self._own) else None
        return next((name for name, each in self.listed.items() if each == variant), unlisted)

    def alike(self, name: str, variant: Variant, fields: Sequence[str]) -> bool:
        """Whether a file agrees with the variant in these fields, which are not of the decoding."""
        return self.listed.get(name, variant._replace(**self._own)).only(fields) == variant.only(fields)

    def assign(self, entry: Entry, files: Collection[str]) -> str:
        """A new file is named for what sets it apart."""
        name = self.find(entry.variant)
        if name is not None and (name in files or name in self.listed or not entry.suffixes):
            return name
        suffixes = (re.sub(r"[^a-z0-9.]+", "-", each.lower())[:LONGEST_SUFFIX] for each in entry.suffixes)
        wanted = "_".join([entry.variant.stem, *suffixes])
        numbered = chain([wanted], (f"{wanted}-{number}" for number in count(2)))
        name = next(each for each in numbered if each not in files and each not in self.listed)
        self.listed[name] = entry.variant
        return name
